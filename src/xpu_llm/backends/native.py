"""What the plans of both native backends share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from .base import Plan, check_ids
from .boundary import Encoder
from .ops import Attention, Embed, Op, RopeAppend
from .step import Step


class NativePlan(Plan):
    checks_ids_on_host = True

    def __init__(self, ops: Sequence[Op], device: torch.device) -> None:
        super().__init__(ops, device)
        self._encoder = Encoder(self.ops, device)
        self._lookups = [(i, op.table.rows) for i, op in enumerate(ops) if isinstance(op, Embed)]
        self._kv_ops = [i for i, op in enumerate(ops) if isinstance(op, RopeAppend | Attention)]

    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        indices = range(len(self.ops))[start:stop]
        if not indices or step.batch.tokens == 0:
            return
        uses_kv = any(index in indices for index in self._kv_ops)
        encoder = self._encoder
        if encoder.addresses.have_moved():
            encoder = self._encoder = Encoder(self.ops, self.device)
        encoded = encoder.step(step, self.buffers(start, stop), uses_kv)
        for index, rows in self._lookups:
            if index in indices:
                if step.ids is None:
                    raise ValueError("An embedding lookup needs the step's ids.")
                if self.checks_ids_on_host:
                    check_ids(step.ids, rows)
        self._launch(encoder.op_address(indices.start), len(indices), encoded)

    @abstractmethod
    def _launch(self, ops_address: int, count: int, step: Any) -> None:
        """Make the one native call."""
