"""Runs a calibration on a low-bit stand-in for the float model."""

import ctypes
import gc
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash
from filelock import FileLock
from torch import Tensor, nn
from transformers.utils import logging

from ..errors import SlowPathWarning
from ..parallel import Ranks
from ..patches import fused_decoders
from ..patches.arguments import cache_argument
from ..patches.self_check import evaluating
from ..quant.calibration import Statistics, text
from ..quant.calibration.budget import Budget
from ..quant.calibration.hessians import WIDEST_SPAN, measure_inputs
from ..quant.calibration.journal import Journal, journal_for, journals_folder
from ..quant.calibration.sensitivity import measure_sensitivities
from ..quant.convert import packed_weights
from ..quant.weight import PackedWeight
from ..settings import Settings
from .config import FORMAT_VERSION

StandIn = Callable[[Settings], AbstractContextManager[Any]]
# Sampled for each column of the widest Hessian.
_TOKENS_PER_COLUMN = 4


def _return_freed_memory() -> None:
    """glibc keeps the gigabytes that a stage has freed, and the next stage cannot use the holes."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _key(model: nn.Module, calibration: text.Calibration) -> str:
    config: Any = getattr(model, "config", None)
    digest = xxhash.xxh3_128(f"{FORMAT_VERSION} {config!r}".encode())
    tensors = [*model.parameters(), *([] if calibration == "self" else calibration)]
    for each in tensors:
        data = each.packed if isinstance(each, PackedWeight) else each.detach()
        digest.update(f"{each.shape} {each.dtype}".encode())
        if not data.is_meta:
            digest.update(data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _sampled(model: Any, journal: Journal) -> list[Tensor]:
    widest = max((weight.matrix.columns for _, weight in packed_weights(model)), default=1)
    tokens = _TOKENS_PER_COLUMN * min(widest, WIDEST_SPAN)
    rounds, steps = -(-tokens // (text.SAMPLES_AT_ONCE * text.SAMPLE_LENGTH)), text.SAMPLE_LENGTH
    texts: list[Tensor] = []
    with logging.tqdm(total=rounds * (steps - 1), desc="Sampling", delay=1) as bar:

        def sample(seed: int) -> dict[str, Tensor]:
            return {"ids": text.sample(model, cache_argument(type(model)), seed, bar.update)}

        for seed in range(rounds):
            texts += journal.once(f"text {seed}", partial(sample, seed))["ids"]
    return texts


def gather(
    model: nn.Module, calibration: text.Calibration, journal: Journal, budget: Budget | None
) -> Statistics:
    """Text is sampled on the fused tier, if the model has one. All else needs its own forwards."""
    with torch.no_grad(), evaluating(model), ExitStack() as stack:
        ids = _sampled(model, journal) if calibration == "self" else calibration
        batches = text.batches_of(model, ids)
        _return_freed_memory()
        for decoder, _ in fused_decoders(model):
            stack.enter_context(decoder.fusion.bypassed())
        statistics = Statistics(journal, measure_inputs(model, batches, journal))
        if budget is None:
            return statistics
        _return_freed_memory()

        def measure() -> dict[str, Tensor]:
            found = measure_sensitivities(model, batches, statistics.inputs)
            return {name: torch.tensor(each, device="cpu") for name, each in found.items()}

        costs = {name: float(each) for name, each in journal.once("costs", measure).items()}
        return replace(statistics, formats=budget.spend(costs))


@contextmanager
def calibrated(
    stand_in: StandIn, settings: Settings, calibration: text.Calibration, ranks: Ranks | None = None
) -> Iterator[Statistics]:
    """They can be read until the block ends. The stand-in is gone before it starts."""
    with ExitStack() as held:
        with ExitStack() as stack:
            if ranks is not None:
                # One at a time, so that a machine's first does the work and the others find it.
                stack.enter_context(FileLock(journals_folder() / "ranks.lock"))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", SlowPathWarning)
            rough = replace(settings, low_bit=settings.recipe.of_stand_in, kv_cache="normal")
            model = stack.enter_context(stand_in(rough))
            text.check_fits(model, calibration)
            bits, key = settings.low_bit, _key(model, calibration)
            budget = Budget(model, bits) if isinstance(bits, float) else None
            journal = Journal(f"{key}-ranks") if ranks else held.enter_context(journal_for(key))
            statistics = gather(model, calibration, journal, budget)
            del model
        _return_freed_memory()
        yield statistics
        if ranks is not None:
            ranks.everyones(None)
            journal.discard()
