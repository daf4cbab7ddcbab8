"""`xpu-llm fit`."""

import argparse
import json
from typing import Any

import torch

from xpu_llm_cli.arguments import DEFAULT_FORMAT

from ..kv import cache_name
from ..runtime.sizing import free_bytes
from .cache_sizes import CacheSizes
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


def forecast(chosen: ModelOptions, contexts: list[int] | None = None) -> dict[str, Any]:
    device, weights = torch.device(chosen.best_device()), weight_sizes(chosen)
    contexts = _contexts(weights.empty.config, contexts)
    asked = chosen.kv_cache.lower()
    kind = cache_name(weights.kv_cache if asked == "auto" else asked, device, 1)
    cache = CacheSizes(weights.empty, kind)
    return {
        "model": chosen.model,
        "device": str(device),
        "free_bytes": free_bytes(device),
        "kv_cache": kind,
        "weight_bytes": dict(sorted(weights.by_format.items(), key=lambda pair: pair[1])),
        "cache_bytes": {tokens: cache.after(tokens) for tokens in contexts},
        "scratch_bytes": {tokens: scratch_bytes(weights.empty, tokens) for tokens in contexts},
        "notes": weights.notes + cache.notes,
    }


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
        title = name + " (default)" * (name == DEFAULT_FORMAT)
        rows.append([title, cell(weights), *(cell(weights + each) for each in extras)])
    all_fit = max(report["weight_bytes"].values()) + max(extras) <= free
    verdict = "All of these fit." if all_fit else f"Those with a {_TOO_LARGE} do not fit."
    return "\n".join(
        [
            f"{report['model']}: weights, and totals with one sequence's cache and scratch\n",
            table(rows, text_columns=1),
            f"\n{report['device']} has {size(free)} free. {verdict}",
            *report["notes"],
        ]
    )


def run(options: argparse.Namespace) -> int:
    report = forecast(ModelOptions.of(options), options.context)
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 0
