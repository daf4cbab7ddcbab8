"""`xpu-llm doctor --report`: the doctor's findings and a model's speed, in one file."""

import argparse
import json
import warnings
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ..backends import profiler
from ..doctor import Save, examine, rates_of, stage
from ..doctor.privacy import anonymous
from ..doctor.random_model import random_llama, shape_for
from ..explain import explain
from .bench import token_rates
from .model import ModelOptions, context_of
from .terminal import say

_PROMPT_TOKENS, _NEW_TOKENS, _RUNS = 512, 64, 3
_PROFILED_TOKENS = 5


def _check_free(path: Path) -> None:
    """Only an earlier report may be replaced."""
    if not path.exists():
        return
    with suppress(ValueError, TypeError, OSError), path.open("rb") as file:
        if {"versions", "problems"} <= set(json.loads(file.read(1 << 22))):
            return
    raise ValueError(
        f"{path} exists, and is no report. Give --report a new file, and a model with --model."
    )


def _write(path: Path, report: dict[str, Any]) -> None:
    path.write_text(json.dumps(anonymous(report), indent=2) + "\n", encoding="utf-8")


def _ops_of(model: Any, prompt_tokens: int, report: dict[str, Any]) -> dict[str, Any]:
    """Each op is waited for, so together they take longer than a step does."""
    ids = torch.ones(1, prompt_tokens, dtype=torch.int64, device=model.device)
    before, profile = profiler.current, profiler.Profile()
    profiler.current = profile
    try:
        model.generate(ids, attention_mask=ids, max_new_tokens=_PROFILED_TOKENS)
    finally:
        profiler.current = before
    found: dict[str, Any] = {}
    for (phase, op), totals in profile.totals.items():
        figures = {"calls": totals.calls, "seconds": totals.seconds}
        found.setdefault(phase, {})[op] = figures | rates_of(totals, report)
    return found


def _time_model(chosen: ModelOptions, report: dict[str, Any]) -> None:
    if chosen.model:
        # The folders above it are nobody else's business.
        name = chosen.path.resolve().name if chosen.path.exists() else chosen.model
        result = report["model"] = {"name": name}
        model, _ = chosen.load_and_report()
    else:
        shape = shape_for(device := torch.device(chosen.best_device()))
        result = report["model"] = {"name": f"a Llama of {shape} random weights"}
        say(f"Timing {result['name']}.")
        model = random_llama(shape, device)
    context = context_of(model.config) or _PROMPT_TOKENS + _PROFILED_TOKENS
    sizes = argparse.Namespace(
        prompt_tokens=min(_PROMPT_TOKENS, context - _PROFILED_TOKENS),
        new_tokens=min(_NEW_TOKENS, context - 1),
        batch=1,
        runs=_RUNS,
    )
    rates, found = token_rates(model, sizes), explain(model)
    facts = ("formats", "kv_cache", "backend", "runs_on", "fused", "weight_bytes", "notes")
    report["model"] |= {name: getattr(found, name) for name in facts} | vars(sizes)
    report["model"] |= {name: median(each) for name, each in rates.items()}
    report["model"]["ops"] = _ops_of(model, sizes.prompt_tokens, report)


def examine_and_write(options: argparse.Namespace, show: Save) -> dict[str, Any]:
    path, chosen = (
        options.report.expanduser(),
        ModelOptions(options.model or "", device=options.device),
    )
    if options.model:
        ModelOptions(options.model).check()
    _check_free(path)

    def save(report: dict[str, Any]) -> None:
        _write(path, report)
        show(report)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        report = examine(options.device, options.kernels, save)
        # A device that is missing is a problem already.
        if torch.device(options.device or "cpu").type == "cpu" or "sycl" in report:
            with stage("the model", report, save):
                _time_model(chosen, report)
    report["notes"] += dict.fromkeys(str(each.message) for each in caught)
    save(report)
    say(f"Wrote {path}, which you can attach to a bug report.")
    return report
