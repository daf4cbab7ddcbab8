"""`xpu-llm bench`."""

import argparse
import json
import sys
import time
from statistics import median
from typing import Any

import psutil
import torch
from transformers import GenerationConfig

from ..explain import explain
from .model import ModelOptions, context_of
from .terminal import progress, size, table


def _peak_memory(device: torch.device) -> int:
    if device.type == "xpu":
        return torch.xpu.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _seconds(model: Any, ids: torch.Tensor, new: int) -> float:
    start = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new).cpu()
    return time.perf_counter() - start


def token_rates(model: Any, options: argparse.Namespace) -> dict[str, list[float]]:
    # Greedy, and without an end token, so that every run writes as much.
    model.generation_config = GenerationConfig(do_sample=False, use_cache=True, pad_token_id=0)
    shape, new = (options.batch, options.prompt_tokens), options.new_tokens
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    ids = ids.to(model.device)
    runs = [
        (
            ids.numel() / _seconds(model, ids, 1),
            options.batch * new / _seconds(model, ids[:, :1], new),
        )
        for _ in progress(range(1 + options.runs), "Timing")
    ]
    # The first run only warms up.
    prefill, decode = map(list, zip(*runs[1:], strict=True))
    return {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}


def _spread(rates: list[float], tokens: int, batch: int) -> str:
    return (
        f"{median(rates):,.1f} tokens/s ({min(rates):,.1f} to {max(rates):,.1f}), for "
        f"{f'{batch} x ' if batch > 1 else ''}{tokens:,} tokens"
    )


def run(options: argparse.Namespace) -> int:
    chosen, start = ModelOptions.of(options), time.perf_counter()
    model, _ = chosen.load_and_report()
    loading = time.perf_counter() - start
    context_of(model.config, options.prompt_tokens, "--prompt-tokens")
    context_of(model.config, options.new_tokens, "--new-tokens")
    rates, found = token_rates(model, options), explain(model)
    peak = _peak_memory(model.device)
    if options.json:
        asked = ("model", "batch", "prompt_tokens", "new_tokens")
        facts = ("kv_cache", "backend", "runs_on", "fused", "weight_bytes")
        report = {name: getattr(options, name) for name in asked}
        report |= {name: getattr(found, name) for name in facts}
        report["low_bit"] = chosen.format_of(found)
        report |= {"load_seconds": loading, "peak_bytes": peak} | rates
        print(json.dumps(report, indent=2))
        return 0
    whose = "the whole process" if model.device.type == "cpu" else f"on {model.device}"
    rows = {
        "load": f"{loading:,.1f} s",
        "prefill": _spread(rates["prefill_tokens_per_s"], options.prompt_tokens, options.batch),
        "decode": _spread(rates["decode_tokens_per_s"], options.new_tokens, options.batch),
        "peak memory": f"{size(peak)}, {whose}",
    }
    print(table(rows.items()))
    return 0
