"""Writes this folder's checkpoints with the formats' own packers. README.md says how to run it."""

import hashlib
import importlib
import importlib.util
import json
import shutil
import sys
import types
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
# Coprime with the eight codes of a word, so that the kept rows take every place in one.
ROW_STEP = 9


def digest(values):
    """Adding zero makes a negative zero positive."""
    return hashlib.sha256((values.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()


def llama(dtype=torch.float16, **sizes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2} | sizes
    config = transformers.LlamaConfig(
        num_hidden_layers=1, num_key_value_heads=1, vocab_size=32, initializer_range=0.1, **sizes
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def linears(model, head=False):
    found = {n: each for n, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    return {name: each for name, each in found.items() if head or name != "lm_head"}


def import_alone(name):
    """Without its packages' `__init__`, which need CUDA or an old Transformers."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        if package not in sys.modules:
            module = types.ModuleType(package)
            module.__path__ = importlib.util.find_spec(package).submodule_search_locations
            sys.modules[package] = module
    return importlib.import_module(name)


def round_to_groups(linear, bits, group, symmetric, act_order=False, lowest_zero=0):
    """Put the weight on a grid, as the algorithms do before they pack it."""
    weight, top = linear.weight.data.float(), 2**bits - 1
    columns = weight.shape[1]
    places = torch.randperm(columns) if act_order else torch.arange(columns)
    groups = places // (columns if group == -1 else group)
    parts = [weight[:, groups == each] for each in groups.unique()]
    scales = (torch.stack([part.abs().amax(1) for part in parts], 1) * 2 / top).half()
    # Random zero points take every value, the ends of the range too.
    zeros = torch.randint(lowest_zero, top + 1, scales.shape).float()
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return scales, zeros, groups.int()


def save(model, folder, quantization, file="model.safetensors"):
    model.config.save_pretrained(folder)
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        text = json.dumps(config | {"quantization_config": quantization}, indent=2)
        (folder / "config.json").write_text(text + "\n")
    tensors = {name: each.contiguous().clone() for name, each in model.state_dict().items()}
    save_file(tensors, folder / file, {"format": "pt"})


def autogptq(folder, model, group, symmetric, act_order, is_old=False):
    module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    values = {}
    for name, linear in linears(model).items():
        rows, columns = linear.weight.shape
        grid = round_to_groups(linear, 4, group, symmetric, act_order, lowest_zero=1)
        packed = module.QuantLinear(4, group, columns, rows, bias=True)
        packed.pack(linear, *grid)
        packed.scales = packed.scales.float()
        values[name] = packed(torch.eye(columns)).T
        model.set_submodule(name, packed.half())
    entries = {"bits": 4, "group_size": group, "desc_act": act_order, "sym": symmetric}
    if is_old:
        save(model, folder, None, f"gptq_model-4bit-{group}g.safetensors")
        (folder / "quantize_config.json").write_text(json.dumps(entries, indent=2) + "\n")
    else:
        save(model, folder, entries | {"quant_method": "gptq"})
    return values


def gptqmodel(folder, model, **options):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as utils
    from gptqmodel.version import __version__

    config = QuantizeConfig(bits=4, offload_to_disk=False, **options)
    config.meta_set_versionable("quantizer", [f"gptqmodel:{__version__}"])
    values = {}
    for name, linear in linears(model, config.lm_head).items():
        if config.dynamic_get(name) is False:
            continue
        keys = "bits", "group_size", "sym", "desc_act"
        own = [config.dynamic_get(name, key, getattr(config, key)) for key in keys]
        rows, columns = linear.weight.shape
        packed = TorchLinear(*own, columns, rows)
        packed.pack_original(linear, *round_to_groups(linear, *own))
        if config.format == "gptq":
            utils.convert_gptq_v2_to_v1_format_module(packed, config)
        model.set_submodule(name, packed)

        loaded = TorchLinear(*own, columns, rows)
        loaded.load_state_dict(packed.state_dict())
        if config.format == "gptq":
            utils.convert_gptq_v1_to_v2_format_module(loaded, own[0], torch.int32)
        loaded.post_init()
        loaded.scales = loaded.scales.float()
        values[name] = loaded.dequantize_weight().T
    entries = config.to_dict()
    entries["meta"] = {"quantizer": entries["meta"]["quantizer"]}
    save(model, folder, entries)
    return values


def gptqmodel_fp8(folder, model, **options):
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.quantization.config import FP8Config

    config = FP8Config(offload_to_disk=False, **options)
    values = {}
    for name, linear in linears(model).items():
        own = config.quant_linear_init_kwargs() | (config.dynamic_get(name) or {})
        packed = TorchFP8Linear(8, -1, True, False, *linear.weight.shape[::-1], **own)
        packed.pack_original(linear, None, None)
        values[name] = packed.dequantize_weight().T
        model.set_submodule(name, packed)
    save(model, folder, config.to_dict())
    return values


def autoround(folder, model, group):
    """The values are those that it was given: its own reader does not undo the borrowing."""
    from auto_round import __version__
    from auto_round.export.export_to_autogptq.export import save_quantized_as_autogptq

    entries = {"bits": 4, "group_size": group, "sym": False, "data_type": "int"}
    values, layers = {}, {}
    for name, linear in linears(model).items():
        scale, zp, _ = round_to_groups(linear, 4, group, False)
        vars(linear).update(entries, scale=scale, zp=zp)
        values[name], layers[name] = linear.weight.data.clone(), entries | {"in_blocks": True}
    entries |= {"iters": 0, "autoround_version": __version__}
    save_quantized_as_autogptq(str(folder), model, layer_config=layers, serialization_dict=entries)
    (folder / "generation_config.json").unlink()
    return values


def modelopt(folder, model):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight

    model.config.architectures = [type(model).__name__]
    names = list(linears(model))
    quantization.quantize(model, quantization.FP8_DEFAULT_CFG, lambda m: m(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink()
    stored = load_file(folder / "model.safetensors")
    return {
        name: from_quantized_weight(
            stored[f"{name}.weight"], stored[f"{name}.weight_scale"], "fp8", torch.float32
        )
        for name in names
    }


def autoawq(folder, model, group, symmetric=False):
    unpack = import_alone("awq.utils.packing_utils").dequantize_gemm
    packer = import_alone("awq.modules.linear.gemm").WQLinear_GEMM
    values = {}
    for name, linear in linears(model).items():
        scales, zeros, _ = round_to_groups(linear, 4, group, symmetric)
        packed = packer.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        values[name] = unpack(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
        model.set_submodule(name, packed)
    config = import_alone("awq.models._config").AwqConfig(q_group_size=group)
    save(model, folder, config.to_transformers_dict())
    return values


def observe(module):
    """Set a module's scales, as a calibration would."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight.data.float()
    if hasattr(module, "weight_g_idx"):
        order = torch.randperm(weight.shape[1])
        module.weight_g_idx.data = (order.argsort() // args.group_size).int()
        weight = weight[:, order]
    height = 1 if args.strategy in ("channel", "group", "tensor_group") else len(weight)
    height, width = args.block_structure or (height, args.group_size or weight.shape[1])
    pool = partial(torch.nn.functional.max_pool2d, kernel_size=(height, width), ceil_mode=True)
    whole = {}
    if hasattr(module, "weight_global_scale"):
        whole["global_scale"] = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.data = whole["global_scale"]
    found = calculate_qparams(-pool(-weight[None])[0], pool(weight[None])[0], args, **whole)
    for part, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if (parameter := getattr(module, part, None)) is not None:
            parameter.data = values.reshape(parameter.shape).to(parameter.dtype)


def compressed_tensors(folder, model, format, groups, ignore=("lm_head",), **entries):
    import compressed_tensors as library
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore), **entries)
    apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            parameter.data.fill_(name.endswith("_scale"))
    schemes = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            observe(module)
            schemes[name] = module.quantization_scheme
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    save(model, folder, None)
    compressor.update_config(folder)

    values = {}
    for name, scheme in schemes.items():
        state = dict(model.get_submodule(name).state_dict())
        if state["weight_scale"].itemsize > 1:
            state["weight_scale"] = state["weight_scale"].float()
        if "weight_global_scale" in state:
            # Its decompressor would round to bfloat16.
            from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
            from compressed_tensors.quantization.lifecycle.forward import dequantize

            pairs, scales = state["weight_packed"], state["weight_scale"].float()
            levels = unpack_fp4_from_uint8(pairs, len(pairs), 2 * pairs.shape[1], torch.float32)
            whole = state["weight_global_scale"]
            values[name] = dequantize(levels, scales, args=scheme.weights, global_scale=whole)
        elif library.__version__.startswith("0.13."):
            unpacker = BaseCompressor.load_from_registry(format)
            values[name] = unpacker.decompress_weight(state, scheme.weights)
        else:
            unpacker = BaseCompressor.get_value_from_registry(format or scheme.format)
            values[name] = unpacker.decompress(state, scheme)["weight"]
    return values


def transformers_fp8(folder, model):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 128))
    quantizer = types.SimpleNamespace(quantization_config=config)
    values = {}
    for name, linear in linears(model).items():
        parts = Fp8Quantize(quantizer).convert({"layer.weight": linear.weight.data})
        parts = {key.removeprefix("layer."): part for key, part in parts.items()}
        if len(parts) == 2:
            values[name] = Fp8Dequantize(quantizer).convert(parts)["weight"]
            for key, part in parts.items():
                setattr(linear, key, torch.nn.Parameter(part, requires_grad=False))
    save(model, folder, config.to_dict())
    return values


def scheme(target, inputs=None, **weights):
    return {"targets": [target], "weights": weights, "input_activations": inputs}


int4 = partial(scheme, num_bits=4, type="int")
fp8 = partial(scheme, num_bits=8, type="float")
GROUPS = {"strategy": "group", "group_size": 32}

RECIPES = {
    "autogptq_old": lambda to: autogptq(to, llama(), 32, True, False, is_old=True),
    "autogptq_act_order": lambda to: autogptq(to, llama(), 64, False, True),
    "gptqmodel_v1": lambda to: gptqmodel(
        to, llama(), format="gptq", group_size=32, sym=False, lm_head=True
    ),
    "gptqmodel_v2": lambda to: gptqmodel(
        to,
        llama(),
        format="gptq_v2",
        group_size=32,
        sym=False,
        desc_act=True,
        dynamic={
            r"-:.*\.k_proj": {},
            r"+:.*\.v_proj": {"bits": 8, "sym": True},
            r".*\.up_proj": {"group_size": -1},
        },
    ),
    "gptqmodel_fp8": lambda to: gptqmodel_fp8(
        to,
        llama(),
        dynamic={
            r".*\.k_proj": {"weight_scale_method": "tensor"},
            r".*\.down_proj": {"weight_scale_method": "block", "weight_block_size": [16, 96]},
        },
    ),
    "autoround_gptq": lambda to: autoround(to, llama(), 32),
    "modelopt_fp8": lambda to: modelopt(to, llama()),
    "autoawq": lambda to: autoawq(to, llama(), 32),
    "compressed_int4": lambda to: compressed_tensors(
        to,
        llama(torch.bfloat16),
        "pack-quantized",
        [
            int4("Linear", **GROUPS),
            int4("re:.*(gate|down)_proj", symmetric=False, **GROUPS),
            int4("model.layers.0.self_attn.o_proj", symmetric=False, strategy="channel"),
            scheme("re:.*v_proj", num_bits=8, type="int", strategy="channel"),
        ],
        ignore=["lm_head", "re:.*k_proj"],
    ),
    "compressed_act_order": lambda to: compressed_tensors(
        to,
        llama(torch.bfloat16),
        "pack-quantized",
        [int4("Linear", symmetric=False, actorder="group", **GROUPS)],
    ),
    "compressed_int8": lambda to: compressed_tensors(
        to,
        llama(),
        "int-quantized",
        [scheme("Linear", {"strategy": "token", "dynamic": True}, strategy="channel")],
    ),
    "compressed_fp8": lambda to: compressed_tensors(
        to,
        llama(torch.bfloat16, intermediate_size=160),
        None,
        [
            fp8("re:.*[qk]_proj", {"type": "float", "strategy": "tensor"}, strategy="tensor"),
            fp8(
                "re:.*[vo]_proj",
                {"type": "float", "strategy": "token", "dynamic": True},
                strategy="channel",
            ),
            fp8("re:.*mlp.*proj", strategy="block", block_structure=[128, 128]),
        ],
        kv_cache_scheme={"type": "float", "strategy": "tensor"},
    ),
    "transformers_fp8": lambda to: transformers_fp8(
        to, llama(hidden_size=32, intermediate_size=256, num_attention_heads=1)
    ),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for recipe in sys.argv[1:]:
        shutil.rmtree(HERE / recipe, ignore_errors=True)
        unpacked = RECIPES[recipe](HERE / recipe)
        save_file(
            {name: each[::ROW_STEP].float().contiguous() for name, each in unpacked.items()},
            HERE / recipe / "unpacked.safetensors",
            {name: digest(each) for name, each in unpacked.items()},
        )
