"""`xpu-llm fit`."""

import argparse
import json
from typing import Any

import torch

from xpu_llm_cli.options import DEFAULT_FORMAT

from ..kv.memory import free_bytes
from ..loading.expert_split import Weights
from .cache_sizes import CacheSizes
from .expert_places import host_experts
from .model import ModelOptions, context_of
from .scratch_sizes import scratch_bytes
from .terminal import size, table
from .weight_sizes import weight_sizes

_CONTEXTS = (2048, 8192, 32768, 131072)
_TOO_LARGE = "*"


def _contexts(config: Any, asked: list[int] | None) -> list[int]:
    if asked:
        context_of(config, max(asked), "--context")
        return sorted(set(asked))
    if (longest := context_of(config)) is None:
        return list(_CONTEXTS)
    return [*(each for each in _CONTEXTS if each < longest), longest]


def _split(weights: Weights, memory: int, working: int) -> dict[str, int]:
    hosted = host_experts(weights, memory, working)
    return {
        "host_layers": len(hosted),
        "host_bytes": sum(hosted.values()),
        "gpu_bytes": weights.total - sum(hosted.values()) + working,
    }


def forecast(chosen: ModelOptions, contexts: list[int] | None = None) -> dict[str, Any]:
    device, memory = torch.device(chosen.best_device()), chosen.memory()
    if chosen.gpu_memory is not None and device.type == "cpu":
        # The card need not be in this machine.
        device = torch.device("xpu")
    sizes = weight_sizes(chosen)
    contexts = _contexts(sizes.empty.config, contexts)
    kind = sizes.cache_name(chosen.kv_cache, device)
    cache = CacheSizes(sizes.empty, kind)
    caches = {tokens: cache.after(tokens) for tokens in contexts}
    scratch = {tokens: scratch_bytes(sizes.empty, tokens) for tokens in contexts}
    by_format = dict(sorted(sizes.by_format.items(), key=lambda pair: pair[1].total))
    layers = 0 if device.type == "cpu" else len(next(iter(by_format.values())).experts)
    return {
        "model": chosen.model,
        "device": str(device),
        "free_bytes": memory,
        "kv_cache": kind,
        "weight_bytes": {name: weights.total for name, weights in by_format.items()},
        "cache_bytes": caches,
        "scratch_bytes": scratch,
        "expert_layers": layers,
        "splits": {
            name: {n: _split(weights, memory, caches[n] + scratch[n]) for n in contexts}
            for name, weights in by_format.items()
            if layers
        },
        "notes": sizes.notes + cache.notes,
    }


def _title(name: str) -> str:
    return name + " (default)" * (name == DEFAULT_FORMAT)


def _splits_as_text(report: dict[str, Any]) -> list[str]:
    splits, free = report["splits"], report["free_bytes"]
    if not any(each["host_layers"] for row in splits.values() for each in row.values()):
        return []

    def cell(split: dict[str, int]) -> str:
        text = f"{split['host_layers']}: {size(split['host_bytes'])}"
        mark = _TOO_LARGE if split["gpu_bytes"] > free else " "
        return (text if split["host_layers"] else "0") + mark

    rows = [["", *(f"{tokens:,} tokens " for tokens in report["cache_bytes"])]]
    rows += [[_title(name), *map(cell, row.values())] for name, row in splits.items()]
    return [
        f"\nExperts that the GPU has no room for run on the CPU. Their layers, of "
        f"{report['expert_layers']}, and their bytes:\n",
        table(rows, text_columns=1),
        f"\nThe host has {size(free_bytes(torch.device('cpu')))} free. With a {_TOO_LARGE}, the "
        "rest does not fit on the GPU even so.",
    ]


def _as_text(report: dict[str, Any]) -> str:
    free, caches = report["free_bytes"], report["cache_bytes"]
    extras = [cache + report["scratch_bytes"][tokens] for tokens, cache in caches.items()]

    def cell(count: int) -> str:
        return size(count) + (_TOO_LARGE if count > free else " ")

    rows = [["", "weights ", *(f"{tokens:,} tokens " for tokens in caches)]]
    rows.append([f"{report['kv_cache']} cache", "", *map(cell, caches.values())])
    rows.append(["scratch", "", *map(cell, report["scratch_bytes"].values())])
    rows.append([""])
    for name, weights in report["weight_bytes"].items():
        rows.append([_title(name), cell(weights), *(cell(weights + each) for each in extras)])
    all_fit = max(report["weight_bytes"].values()) + max(extras) <= free
    verdict = "All of these fit." if all_fit else f"Those with a {_TOO_LARGE} do not fit."
    if report["splits"] and not all_fit:
        verdict = f"Those with a {_TOO_LARGE} do not fit whole."
    return "\n".join(
        [
            f"{report['model']}: weights, and totals with one sequence's cache and scratch\n",
            table(rows, text_columns=1),
            f"\n{report['device']} has {size(free)} free. {verdict}",
            *_splits_as_text(report),
            *report["notes"],
        ]
    )


def run(options: argparse.Namespace) -> int:
    report = forecast(ModelOptions.of(options), options.context)
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 0
