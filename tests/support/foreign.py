"""Checkpoints of other tools, to change and to load."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

import xpu_llm
from support import DATA, dequantized
from xpu_llm import explain
from xpu_llm.quant.convert import packed_weights
from xpu_llm.transformers import AutoModelForImageTextToText

SAMPLES = DATA / "imported"
_FLOATS = re.compile(r"emb|wte|lm_head|conv|visual|vision")
_STACKS = re.compile(r"_proj$|(_proj|_linear)\.weight$")


def load(path, **options):
    config = path / "config.json" if hasattr(path, "is_dir") else None
    has_eyes = config and config.exists() and "vision_config" in config.read_text()
    auto = AutoModelForImageTextToText if has_eyes else xpu_llm.AutoModelForCausalLM
    return auto.from_pretrained(path, **options)


class Folder:
    """A checkpoint to change. `load` writes it first."""

    def __init__(self, path, config, tensors):
        self.path, self.config, self.tensors = path, config, tensors
        self.quantization = config["quantization_config"]

    @classmethod
    def copy_of(cls, source, path):
        config = json.loads((source / "config.json").read_text())
        return cls(path, config, load_file(source / "model.safetensors"))

    def write(self):
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "config.json").write_text(json.dumps(self.config))
        tensors = {name: each.contiguous().clone() for name, each in self.tensors.items()}
        # A model that was loaded earlier still maps the old file.
        (self.path / "model.safetensors").unlink(missing_ok=True)
        save_file(tensors, self.path / "model.safetensors")
        return self.path

    def load(self, **options):
        return load(self.write(), **options)


def words_of(codes, order=range(8)):
    eights = codes.long().unflatten(1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def packed(model, path, method, suffixes=("_proj", "c_fc", "c_attn"), group=32):
    """A checkpoint of `model` with random 4-bit weights, which `model` gets as floats."""
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    for name, module in model.named_modules():
        if not name.endswith(suffixes):
            continue
        weight = module.weight.T if isinstance(module, torch.nn.Linear) else module.weight
        codes = torch.randint(16, weight.shape)
        zeros = torch.randint(5, 11, (-(-len(codes) // group), codes.shape[1]))
        scales, groups = (
            (torch.rand(zeros.shape) / 50 + 0.01).half(),
            torch.arange(len(codes)) // group,
        )
        weight.copy_((codes - zeros[groups]) * scales[groups].float())
        order = (0, 2, 4, 6, 1, 3, 5, 7) if method == "awq" else range(8)
        del tensors[f"{name}.weight"]
        tensors |= {
            f"{name}.qweight": words_of(codes, order) if method == "awq" else words_of(codes.T).T,
            f"{name}.qzeros": words_of(zeros - int(method == "gptq"), order),
            f"{name}.scales": scales,
        }
    quantization = {"quant_method": method, "bits": 4, "group_size": group}
    return Folder(path, model.config.to_dict() | {"quantization_config": quantization}, tensors)


def has_note(model, words):
    return any(words in note for note in explain(model).notes)


def fp8_differences(stock, path):
    """The tensors that importing gets wrong, with each saved matrix in FP8 and its own scale."""
    stock.save_pretrained(path)
    floats = {key: each.clone() for key, each in load_file(path / "model.safetensors").items()}
    config = json.loads((path / "config.json").read_text())
    described = {"quantization_config": {"quant_method": "fp8"}}
    folder = Folder(path / "fp8", config | described, dict(floats))
    for index, (key, weight) in enumerate(floats.items()):
        is_matrix = weight.ndim == 2 and key.endswith(".weight") and not _FLOATS.search(key)
        if is_matrix or (weight.ndim == 3 and _STACKS.search(key)):
            scale = 2.0 ** -(3 + (index + torch.arange(weight[..., 0, 0].numel())) % 4)
            scale = scale.view(*weight.shape[:-2], 1, 1)
            codes = folder.tensors[key] = (weight / scale).to(torch.float8_e4m3fn)
            folder.tensors[f"{key}_scale_inv"], floats[key] = scale, codes.float() * scale
    save_file(floats, path / "new.safetensors", {"format": "pt"})
    (path / "new.safetensors").replace(path / "model.safetensors")
    expected = dequantized(type(stock).from_pretrained(path))
    model = folder.load(optimize_llm=False)
    assert any(packed_weights(model))
    return [name for name, each in dequantized(model).items() if not each.equal(expected[name])]
