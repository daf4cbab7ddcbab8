"""Tiny random models, and ways to compare them."""

import copy
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from xpu_llm import optimize_model
from xpu_llm.patches.arguments import cache_argument
from xpu_llm.quant import PackedWeight
from xpu_llm.runtime.sampler import Sampler

# No test reads or fills the user's cache of quantized models. Its own tests have another folder.
os.environ["XPU_LLM_CACHE_GB"] = "0"

TESTS = Path(__file__).resolve().parents[1]
DATA = TESTS / "data"
HAS_SYCL = platform.machine() in ("x86_64", "AMD64")
needs_sycl = pytest.mark.skipif(not HAS_SYCL, reason="Intel's SYCL runtime is x86-64 only")
BACKENDS = ["torch", "cpu", pytest.param("sycl", marks=needs_sycl)]
CACHE = cache_argument(transformers.LlamaModel)
VOCABULARY = 203
FAMILIES = ["llama", "starcoder2"]
# Relative errors in logits: from float32 arithmetic, and from rounding activations to int8.
EXACT = 1e-4
ROUNDED = 0.05

_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def tiny(model_type="llama", auto=transformers.AutoModelForCausalLM, **overrides):
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | overrides)
    # SDPA would leave the cap out.
    is_capped = getattr(config, "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if is_capped else {}
    return randomized(auto.from_config(config, **options))


def randomized(model):
    """Default weights hide faults: zero biases, unit norms and nearly uniform attention."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.copy_(noise * 0.2 + name.endswith("weight"))
            else:
                gain = 1.5 if "q_proj" in name or "k_proj" in name else 1
                parameter.copy_(noise * gain / parameter.shape[-1] ** 0.5)
    return model.eval()


def pair(model, low_bit=None, **options):
    """An optimized copy of `model`, and a stock one that holds the same, dequantized, weights."""
    ours, stock = optimize_model(copy.deepcopy(model), low_bit, **options), copy.deepcopy(model)
    for name, parameter in ours.named_parameters():
        if isinstance(parameter, PackedWeight):
            stock.get_parameter(name).data = parameter.dequantize().contiguous()
    return ours, stock


def dequantized(model):
    return {
        name: each.dequantize() if isinstance(each, PackedWeight) else each.detach().clone()
        for name, each in model.named_parameters()
    }


def same_tensors(a, b):
    return a.keys() == b.keys() and all(
        a[name].dtype == b[name].dtype and torch.equal(a[name], b[name]) for name in a
    )


def cache_of(output):
    return output[CACHE]


def in_steps(model, ids, sizes, mask=None, cache=None):
    """Logits for all of `ids`, fed through the cache `sizes` tokens at a time."""
    logits, first = [], 0
    for size in sizes:
        options = {CACHE: cache}
        if mask is not None:
            positions = (mask.cumsum(1) - 1).clamp_min(0)[:, first : first + size]
            options |= {"attention_mask": mask[:, : first + size], "position_ids": positions}
        output = model(ids[:, first : first + size], use_cache=True, **options)
        logits.append(output.logits)
        cache, first = cache_of(output), first + size
    return torch.cat(logits, 1)


def greedy(model, ids, new_tokens=12, **options):
    options.setdefault("attention_mask", torch.ones_like(ids))
    return model.generate(ids, max_new_tokens=new_tokens, do_sample=False, **options)


def ids_of(*shape, seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(lengths):
    ids = ids_of(len(lengths), max(lengths))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return ids * mask, mask


def error(actual, expected):
    """The largest error, relative to the largest expected value."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).abs().max() / expected.abs().max())


def run_python(*arguments, **environment):
    """Run a new interpreter that can import the tests' helpers, and return what it printed."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sample(logits, settings, histories):
    sampler = Sampler("cpu", logits, settings, histories)
    sampler.draw(logits)
    return sampler.read()
