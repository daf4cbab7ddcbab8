"""With XPU_LLM_PROFILE=1, times each op by itself, and prints a table when Python ends."""

import atexit
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from . import ops
from .step import Batch, KvPages, Step


@dataclass
class Totals:
    calls: int = 0
    seconds: float = 0
    bytes: float = 0
    operations: float = 0


def bytes_of(op: ops.Op, step: Step, length: int) -> float:
    """The least that the op has to move: its buffers, its weights and its state."""
    batch = step.batch
    rows = 4 * batch.tokens * sum(each.width for each in ops.buffers_of(op))
    weights = sum(each.data.nbytes for each in ops.segments_of(op))
    state: Any = step.kv.layers[op.layer] if hasattr(op, "layer") else None
    match op:
        case ops.Embed():
            return rows + weights * batch.tokens / op.table.rows
        case ops.ExpertLinear():
            # As if the choices were even and independent.
            passed_over = 1 - op.chosen / len(op.experts.data)
            return rows + weights * (1 - passed_over**batch.tokens)
        case ops.RopeAppend():
            return rows + batch.tokens * (4 * op.heads.query_width + _bytes_per_key(state))
        case ops.LatentAppend():
            return rows + batch.tokens * _bytes_per_key(state)
        case ops.Attention() | ops.LatentAttention():
            counts = [length] * batch.sequences if batch.starts is None else batch.key_counts
            keys = sum(min(count, getattr(op, "window", None) or count) for count in counts)
            return rows + keys * _bytes_per_key(state)
        case ops.CausalConv():
            return rows + op.weight.nbytes + 2 * batch.sequences * state.inputs[0].nbytes
        case ops.DeltaRule() | ops.SelectiveScan():
            return rows + 2 * batch.sequences * state.matrices[0].nbytes
    return rows + weights


def operations_of(op: ops.Op, step: Step, length: int) -> float:
    """The multiplications and additions in the op's products. The rest is too little to count."""
    batch = step.batch
    weights = sum(each.rows * each.columns for each in ops.segments_of(op))
    match op:
        case ops.Linear():
            return 2 * batch.tokens * weights
        case ops.ExpertLinear():
            return 2 * batch.tokens * op.chosen * weights
        case ops.Attention():
            return 4 * _pairs(batch, length, op.causal, op.window) * op.heads.query_width
        case ops.LatentAttention():
            channels = 2 * op.heads.latent_dim + op.heads.rope_dim
            return 2 * _pairs(batch, length, True, None) * op.heads.queries * channels
        case ops.CausalConv():
            return 2 * batch.tokens * op.weight.numel()
        case ops.DeltaRule():
            # The state decays, meets the key and the query, and is updated.
            return 7 * batch.tokens * op.heads.value_width * op.heads.key_dim
        case ops.SelectiveScan():
            return 5 * batch.tokens * op.heads.width * op.heads.state_dim
    return 0


def _pairs(batch: Batch, length: int, causal: bool, window: int | None) -> int:
    """Of a query and a key that it sees."""
    counts = [length] * batch.sequences if batch.starts is None else batch.key_counts
    return sum(
        min(keys - later * causal, window or keys)
        for queries, keys in zip(batch.query_counts, counts, strict=True)
        for later in range(queries)
    )


def _bytes_per_key(pages: KvPages) -> int:
    """With its value."""
    return pages.keys[0, :, 0].nbytes + pages.values[0, :, 0].nbytes


class Profile:
    def __init__(self) -> None:
        self.totals: dict[tuple[str, str], Totals] = defaultdict(Totals)
        """By phase, and by kind of op."""

    @contextmanager
    def timing(self, op: ops.Op, step: Step, length: int, device: torch.device) -> Iterator[None]:
        wait = torch.get_device_module(device).synchronize
        wait(device)
        start = perf_counter()
        yield
        wait(device)
        seconds, is_decode = perf_counter() - start, max(step.batch.query_counts) == 1
        totals = self.totals["decode" if is_decode else "prefill", type(op).__name__]
        totals.calls += 1
        totals.seconds += seconds
        totals.bytes += bytes_of(op, step, length)
        totals.operations += operations_of(op, step, length)

    def __str__(self) -> str:
        lines = [f"{'phase':<9}{'op':<16}{'calls':>9}{'ms':>11}{'share':>7}{'MB':>12}{'GB/s':>8}"]
        rows = sorted(self.totals.items(), key=lambda row: (row[0][0], -row[1].seconds))
        for (phase, name), each in rows:
            whole = sum(other.seconds for key, other in rows if key[0] == phase)
            lines.append(
                f"{phase:<9}{name:<16}{each.calls:>9,}{each.seconds * 1e3:>11.2f}"
                f"{each.seconds / whole:>7.0%}{each.bytes / 1e6:>12,.1f}"
                f"{each.bytes / each.seconds / 1e9:>8.1f}"
            )
        return "\n".join(lines)


current = Profile() if os.environ.get("XPU_LLM_PROFILE") == "1" else None
if current is not None:
    atexit.register(print, current, file=sys.stderr)
