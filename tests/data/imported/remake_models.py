"""Writes the checkpoints in models/ with the formats' own tools. README.md says how to run it."""

import json
import re
import shutil
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from census_models import tiny_model
from data.imported import remake
from data.imported.remake import fp8, int4, scheme

HERE = Path(__file__).parent / "models"
IDS = torch.arange(24).view(2, 12) * 7 % 29
_ROUTERS = ("gate", "router", "shared_expert_gate")
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_position_embeddings": 4}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_SIZES = {
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "intermediate_size": 32,
        "qk_rope_head_dim": 32,
        "head_dim": 32,
    },
    "llama4_text": {"intermediate_size": 32},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3},
    "qwen3_5_moe": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "qwen3_vl_moe": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    },
}


def auto_class(config):
    is_wrapper = hasattr(config, "vision_config")
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_wrapper else 'CausalLM'}")


def model_of(kind, experts=4, **sizes):
    default = transformers.AutoConfig.for_model(kind)
    text, own = default.get_text_config(), _SIZES.get(kind, {}) | sizes
    small = {"num_hidden_layers": 1, "vocab_size": 32, "intermediate_size": 64, "head_dim": 16}
    small |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], experts)
    small |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    sizes = {key: each for key, each in small.items() if hasattr(text, key)} | own
    if text is not default:
        sizes = {"text_config": sizes, "vision_config": _VISION | {"patch_size": 2}}
        sizes["vision_config"]["deepstack_visual_indexes"] = []
    return tiny_model(kind, auto=auto_class(default), **sizes).bfloat16()


def published(model):
    """Its tensors as Transformers saves them, which for most types is one expert at a time."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {k: each.clone() for k, each in load_file(f"{folder}/model.safetensors").items()}


def loaded(folder, **options):
    auto = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"], report
    return model


def logits_with(config, tensors):
    """Stock Transformers decides where each of these floats goes."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        entries = json.loads((file := Path(folder, "config.json")).read_text())
        file.write_text(json.dumps(entries | {"quantization_config": None}))
        tensors = {key: each.float().contiguous().clone() for key, each in tensors.items()}
        save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
        return loaded(folder, dtype=torch.float32)(IDS).logits


def write(folder, config, tensors, quantization):
    holder = types.SimpleNamespace(config=config, state_dict=lambda: tensors)
    remake.save(holder, folder, quantization)


def by_packer(packer, model, *args, floats=_ROUTERS, **options):
    """One of remake.py's packers gets a linear for each saved matrix, as its tool would make."""

    def recipe(folder):
        tensors, tree = published(whole := model()), nn.Module()
        tree.config = whole.config
        for key, tensor in sorted(tensors.items(), reverse=True):
            *path, name, attribute = key.split(".")
            parent = tree
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = getattr(parent, part)
            is_linear = (
                tensor.ndim == 2 and not re.search("embed|visual", key) and name not in floats
            )
            if is_linear or not hasattr(parent, name):
                module = nn.Linear(*tensor.shape[::-1], False) if is_linear else nn.Module()
                parent.add_module(name, module)
            setattr(getattr(parent, name), attribute, nn.Parameter(tensor))
        values = packer(folder, tree, *args, **options)
        return logits_with(whole.config, tensors | {f"{k}.weight": v for k, v in values.items()})

    return recipe


def autoround(folder, model, **options):
    """Its whole pipeline, without tuning. The logits are those of a run that does not pack."""
    from auto_round import AutoRound

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    plain = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "amp": False}
    samples = {"dataset": list(IDS[:, None]), "nsamples": len(IDS), "seqlen": IDS.shape[1]}
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(source := Path(temporary, "source"))
        first, second = (
            AutoRound(
                loaded(source, dtype=torch.float32),
                tokenizer=tokenizer,
                **plain | samples | options,
            )
            for _ in range(2)
        )
        logits = first.quantize()[0](IDS).logits
        second.quantize_and_save(f"{temporary}/target", format="auto_round")
        written = next(Path(temporary, "target").rglob("config.json")).parent
        shutil.copytree(written, folder, ignore=shutil.ignore_patterns("token*", "generation*"))
    return logits


def autoround_model_free(folder, model):
    """It then converts the files without a model. Its linear layers unpack them."""
    from auto_round import AutoRound
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(source := f"{temporary}/source")
        tool = AutoRound(source, model_free=True, iters=0, disable_opt_rtn=True, group_size=32)
        tool.quantize_and_save(f"{temporary}/target", format="auto_round")
        written = next(Path(temporary, "target").rglob("config.json")).parent
        shutil.copytree(written, folder, ignore=shutil.ignore_patterns("generation*"))
    tensors, stored = published(model), load_file(folder / "model.safetensors")
    for name in [key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")]:
        rows, columns = tensors[f"{name}.weight"].shape
        linear = QuantLinear(4, 32, columns, rows, False).float()
        linear.load_state_dict({part: stored[f"{name}.{part}"] for part in linear.state_dict()})
        tensors[f"{name}.weight"] = linear(torch.eye(columns)).T
    return logits_with(model.config, tensors)


def modelopt(folder, model, recipe, mixed=()):
    """The modules whose names match one of `mixed` get FP8."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors, config = published(model), getattr(quantization, recipe)
    eight = {"cfg": {"num_bits": (4, 3), "axis": None}}
    more = [{"quantizer_name": f"{name}*_quantizer"} | eight for name in mixed]
    config = config | {"quant_cfg": [*config["quant_cfg"], *more]}
    quantization.quantize(model, config, lambda m: m(IDS))
    export_hf_checkpoint(model, torch.bfloat16, folder)
    (folder / "generation_config.json").unlink()
    stored = load_file(folder / "model.safetensors")
    for key, old in tensors.items():
        stem = key if key.endswith("weight") else f"{key}_weight"
        if (scales := stored.get(f"{stem}_scale")) is None:
            continue
        if (whole := stored.get(f"{stem}_scale_2")) is None:
            tensors[key] = stored[key].float() * scales.view(-1, 1)
            continue
        turn = (lambda x: x.mT.contiguous()) if old.ndim == 3 else torch.clone
        packed = NVFP4QTensor(turn(old).shape, torch.float32, turn(stored[key]))
        parts = {"scale": turn(scales), "double_scale": whole, "block_sizes": {-1: 16}}
        tensors[key] = turn(packed.dequantize(**parts))
    return logits_with(model.config, tensors)


def stacked_fp8(folder, model):
    """As Qwen3-VL is published: each stack whole, with inputs before outputs."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(128, 128))
    quantizer, tensors = types.SimpleNamespace(quantization_config=config), published(model)
    stored = dict(tensors)
    for key in [key for key in tensors if ".experts." in key]:
        # Transformers takes a square stack as it is.
        is_square = tensors[key].shape[1] == tensors[key].shape[2]
        tensors[key] = tensors[key] if is_square else tensors[key].mT.contiguous()
        stored |= (parts := Fp8Quantize(quantizer).convert({key: tensors[key]}))
        parts = dict(zip(("weight", "weight_scale_inv"), parts.values(), strict=True))
        tensors[key] = Fp8Dequantize(quantizer).convert(parts)["weight"]
    write(folder, model.config, stored, config.to_dict())
    return logits_with(model.config, tensors)


def gpt_oss(folder, model):
    """Transformers packs these only on a GPU, so ModelOpt does, and Transformers unpacks them."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = dict(tensors := published(model))
    for key in [key for key in tensors if key.endswith("_proj")]:
        stack = stored.pop(key).mT.contiguous()
        packed, scales = MXFP4QTensor.quantize(stack, 32)
        blocks = stored[f"{key}_blocks"] = packed._quantized_data.view(*stack.shape[:2], -1, 16)
        scales = stored[f"{key}_scales"] = scales.view(blocks.shape[:3])
        tensors[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    write(folder, model.config, stored, transformers.Mxfp4Config(["lm_head"]).to_dict())
    return logits_with(model.config, tensors)


def bitsandbytes(folder, model, is_stacked=False, **options):
    """Transformers quantizes the linears. It leaves experts to the functions of bitsandbytes."""
    from bitsandbytes import functional

    tensors = published(model)
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        config = transformers.BitsAndBytesConfig(**options)
        auto = auto_class(model.config)
        stored = published(packed := auto.from_pretrained(source, quantization_config=config))
    if is_stacked:
        stacks = {k: each for k, each in model.state_dict().items() if ".experts." in k}
        stored, tensors = (
            {k: each for k, each in both.items() if ".experts." not in k} | stacks
            for both in (stored, tensors)
        )
    for key in [key for key in tensors if ".experts." in key]:
        stored[key], state = functional.quantize_4bit(
            tensors[key],
            compress_statistics=config.bnb_4bit_use_double_quant,
            quant_type=config.bnb_4bit_quant_type,
        )
        stored |= {f"{key}.{part}": each for part, each in state.as_dict(packed=True).items()}
    for key in tensors:
        if parts := {k: each for k, each in stored.items() if k.startswith(f"{key}.")}:
            state = functional.QuantState.from_dict(parts, "cpu")
            state.dtype = torch.float32
            tensors[key] = functional.dequantize_4bit(stored[key], state)
        elif (peaks := stored.get(key.removesuffix("weight") + "SCB")) is not None:
            tensors[key] = functional.int8_vectorwise_dequant(stored[key], peaks)
    write(folder, model.config, stored, packed.config.quantization_config.to_dict())
    return logits_with(model.config, tensors)


def of(kind, **sizes):
    return partial(model_of, kind, **sizes)


def by_tool(tool, model, *args, **options):
    return lambda folder: tool(folder, model(), *args, **options)


_FP4 = partial(scheme, "Linear", num_bits=4, type="float")
_WIDE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "experts": 2}
_NVFP4 = {"bits": 4, "group_size": 16, "data_type": "nv_fp", "act_bits": 16}
_MIXED = {
    "model.layers.0.self_attn.q_proj": {"bits": 2, "group_size": 32},
    "model.layers.0.self_attn.k_proj": {"bits": 16},
    "o_proj": {"bits": 8},
    "model.layers.0.mlp.experts.1.down_proj": {"bits": 8},
    "experts.2.up_proj": {"bits": 3},
}
RECIPES = {
    "autoround_mixed": by_tool(autoround, of("qwen3_moe"), group_size=64, layer_config=_MIXED),
    "autoround_awq": by_tool(autoround, of("qwen3_5_moe_text"), group_size=32, sym=False),
    "autoround_asymmetric": by_tool(
        autoround, of("llama"), bits=3, group_size=64, sym=False, layer_config={"mlp": {"bits": 5}}
    ),
    "autoround_model_free": by_tool(autoround_model_free, of("qwen3_moe")),
    "autoround_gpt_oss": by_tool(autoround, of("gpt_oss", swiglu_limit=7.0), group_size=32),
    "autoround_mxfp4": by_tool(autoround, of("llama"), scheme="MXFP4", act_bits=16),
    "autoround_nvfp4": by_tool(autoround, of("llama"), scheme=_NVFP4),
    "autoround_fp8": by_tool(autoround, of("llama"), scheme="FPW8A16"),
    "gptqmodel_mixtral": by_packer(
        remake.gptqmodel,
        of("mixtral"),
        format="gptq",
        group_size=64,
        sym=False,
        desc_act=False,
        dynamic={r".*\.w1": {"bits": 3}, r".*\.1\.w2": {"bits": 2}},
    ),
    "gptqmodel_act_order": by_packer(
        remake.gptqmodel, of("mixtral"), format="gptq_v2", group_size=32, desc_act=True
    ),
    "autoawq_mla": by_packer(remake.autoawq, of("deepseek_v3"), 32),
    "autoawq_split": by_packer(remake.autoawq, of("sarvam_moe", num_hidden_layers=2), 32),
    "compressed_hybrid": by_packer(
        remake.compressed_tensors,
        of("nemotron_h", hidden_size=128, moe_intermediate_size=128, experts=2, n_group=1),
        "pack-quantized",
        [
            int4(r"re:.*\.experts", strategy="group", group_size=128),
            scheme("Linear", num_bits=3, type="int", symmetric=False, strategy="channel"),
        ],
    ),
    "compressed_nvfp4": by_packer(
        remake.compressed_tensors,
        of("qwen3_moe"),
        "nvfp4-pack-quantized",
        [_FP4(strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn)],
        floats=(),
    ),
    "compressed_mx": by_packer(
        remake.compressed_tensors,
        of("qwen3_5_moe"),
        None,
        [
            _FP4(strategy="group", group_size=32, scale_dtype=torch.uint8),
            fp8("re:.*o_proj", strategy="group", group_size=32, scale_dtype=torch.uint8),
        ],
    ),
    "transformers_fp8_hybrid": by_packer(remake.transformers_fp8, of("qwen3_next", **_WIDE)),
    "transformers_fp8_stacked": by_tool(
        stacked_fp8, of("qwen3_vl_moe", moe_intermediate_size=128, **_WIDE)
    ),
    "modelopt_mixed": by_tool(
        modelopt, of("qwen3_moe"), "NVFP4_DEFAULT_CFG", ["*self_attn.?_proj"]
    ),
    "modelopt_stacked": by_tool(modelopt, of("llama4_text"), "NVFP4_DEFAULT_CFG"),
    "modelopt_fp8_rows": by_tool(modelopt, of("mixtral"), "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "gpt_oss": by_tool(gpt_oss, of("gpt_oss")),
    "bitsandbytes_nf4": by_tool(
        bitsandbytes,
        of("mixtral"),
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage="bfloat16",
    ),
    "bitsandbytes_fp4": by_tool(bitsandbytes, of("qwen3_moe"), True, load_in_4bit=True),
    "bitsandbytes_int8": by_tool(bitsandbytes, of("llama"), load_in_8bit=True),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for recipe in sys.argv[1:]:
        shutil.rmtree(HERE / recipe, ignore_errors=True)
        torch.manual_seed(0)
        logits = RECIPES[recipe](HERE / recipe)
        save_file({"ids": IDS, "logits": logits}, HERE / recipe / "expected.safetensors")
