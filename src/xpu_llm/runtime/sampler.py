"""Chooses tokens with the sampling op, on the device that has the logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends import Plan, get_backend, ops
from ..backends.host import host_tensor_like, start_copy
from ..backends.split import plan_of
from ..backends.step import Batch, Step

# A float holds an integer of this many bits.
_SEED_BITS = 24
# Below it, only the best token would ever be drawn.
_COLDEST = 1e-5
_PRECISIONS: dict[torch.dtype, ops.Precision] = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}

History = tuple[Sequence[int], int]
"""All of a row's tokens, and how many of them are its prompt."""


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _COLDEST

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


def _row(sampling: Sampling, draws: int) -> list[float]:
    seed = (sampling.seed ^ sampling.seed % 2**64 >> 2 * _SEED_BITS) % 2 ** (2 * _SEED_BITS)
    values = vars(sampling) | {"draws": draws, "low_seed": seed % 2**_SEED_BITS}
    values |= {"high_seed": seed >> _SEED_BITS}
    values |= {"temperature": 0 if sampling.is_greedy else sampling.temperature}
    return [values[name] for name in ops.SAMPLING_SETTINGS]


def _counts(histories: Sequence[History], vocabulary: int) -> Tensor:
    # The last column is for ids that the head cannot give.
    counts = np.zeros((len(histories), vocabulary + 1), np.float32)
    for row, (tokens, prompt) in zip(counts, histories, strict=True):
        ids = np.asarray(tokens, np.int64).clip(max=vocabulary)
        row[ids[:prompt]] = 0.5
        np.add.at(row, ids[prompt:], 1)
    return torch.from_numpy(counts)[:, :-1].contiguous()


@lru_cache(maxsize=16)
def _plan(
    backend: str,
    device: torch.device,
    width: int,
    penalizes: bool,
    masks: bool,
    precision: ops.Precision,
) -> Plan:
    op = ops.Sample(
        ops.Buffer("logits", width),
        ops.Buffer("settings", len(ops.SAMPLING_SETTINGS)),
        ops.Buffer("tokens", 1),
        ops.Buffer("counts", width) if penalizes else None,
        ops.Buffer("mask", width) if masks else None,
        precision,
    )
    return plan_of([op], [get_backend(backend, device)], ())


class Sampler:
    """Draws for the same rows again and again. Their counts and draws stay on the device."""

    def __init__(
        self,
        backend: str,
        like: Tensor,
        settings: Sequence[Sampling],
        histories: Sequence[History],
        dtype: torch.dtype = torch.float32,
        mask: Tensor | None = None,
    ) -> None:
        """`like` has the logits' shape and device. They are rounded to `dtype` first.

        Each draw adds what is then in `mask`.
        """
        (rows, width), device = like.shape, like.device
        penalizes = any(each.penalizes for each in settings)
        precision = _PRECISIONS.get(dtype, "float32")
        self._plan = _plan(backend, device, width, penalizes, mask is not None, precision)
        op = self._plan.ops[0]
        assert isinstance(op, ops.Sample)
        draws = (len(tokens) - prompt for tokens, prompt in histories)
        table = list(map(_row, settings, draws))
        self._table = torch.tensor(table, dtype=torch.float32, device=device)
        given = {op.settings: self._table}
        if op.mask is not None and mask is not None:
            given[op.mask] = mask
        if op.counts is not None:
            given[op.counts] = _counts(histories, width).to(device)
        self.ids = torch.zeros(rows, dtype=torch.int64, device=device)
        """The last draw, for the next step to embed."""
        self._step = Step(Batch.dense(rows, 1, 1), self._plan.allocate(rows, given), ids=self.ids)
        self._logits, self._tokens = op.logits, self._step.buffers[op.output][:, 0]
        self._run: Callable[[int], None] | None = None
        self._wait: Callable[[], None] | None = None
        self._on_host = self._tokens if like.is_cpu else host_tensor_like(self._tokens)
        self._read = self._on_host.numpy().data

    def change(self, name: str, value: Any) -> None:
        """Give every row another value for a setting that it already uses."""
        column = ops.SAMPLING_SETTINGS.index(name)
        self._table[:, column] = _row(Sampling(**{name: value}), 0)[column]

    def draw(self, logits: Tensor) -> None:
        """This overwrites float32 `logits`, and does not wait for the device."""
        buffers = self._step.buffers
        if logits is not buffers[self._logits]:
            is_usable = logits.dtype == torch.float32 and logits.is_contiguous()
            if is_usable:
                buffers[self._logits], self._run = logits, None
            else:
                buffers[self._logits].copy_(logits)
        self._run = self._run or self._plan.bind(self._step, 1)
        self._run(1)
        if self._on_host is not self._tokens:
            self._wait = start_copy(self._on_host, self._tokens)

    def read(self) -> list[int]:
        """The last draw, which does not wait for later work. `ops.Sample` lists the failures."""
        if self._wait is not None:
            self._wait()
        return list(map(int, self._read))
