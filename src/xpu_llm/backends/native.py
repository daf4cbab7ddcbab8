"""What the plans of both native backends share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from . import profiler
from .base import Plan, bad_id_error, check_ids
from .boundary import Encoder
from .ops import Embed, Op
from .step import Step


class NativePlan(Plan):
    checks_ids_on_host = True

    def __init__(self, ops: Sequence[Op], device: torch.device) -> None:
        super().__init__(ops, device)
        self._encoder = Encoder(self.ops, device)
        self._lookups = [(i, op.table.rows) for i, op in enumerate(ops) if isinstance(op, Embed)]
        self._kv_ops = [i for i, op in enumerate(ops) if hasattr(op, "layer")]

    def _encode(self, step: Step, start: int = 0, stop: int | None = None) -> Any:
        indices = range(len(self.ops))[start:stop]
        encoder = self._encoder
        if encoder.addresses.have_moved():
            encoder = self._encoder = Encoder(self.ops, self.device)
        uses_kv = any(index in indices for index in self._kv_ops)
        encoded = encoder.step(step, self.buffers(start, stop), uses_kv)
        # Another thread may replace ours.
        encoded.encoder = encoder
        return encoded

    def _submit(self, indices: range, step: Step, encoded: Any) -> None:
        for index, rows in self._lookups:
            if index in indices:
                if step.ids is None:
                    raise ValueError("An embedding lookup needs the step's ids.")
                if self.checks_ids_on_host:
                    check_ids(step.ids, rows)
        address_of = encoded.encoder.op_address
        if profiler.current is None:
            return self._launch(address_of(indices.start), len(indices), encoded)
        for index in indices:
            with profiler.current.timing(self.ops[index], step, encoded.max_length, self.device):
                self._launch(address_of(index), 1, encoded)

    def run(self, step: Step, start: int = 0, stop: int | None = None) -> None:
        indices = range(len(self.ops))[start:stop]
        if indices and step.batch.tokens:
            self._submit(indices, step, self._encode(step, start, stop))

    def bind(self, step: Step, longest: int) -> Callable[[int], None]:
        """Only the length changes, so checking the first and the last checks them all."""
        first, indices = step.batch.key_counts[0], range(len(self.ops))
        self._encode(step.at_length(first))
        encoded = self._encode(step.at_length(longest))
        address, rows = encoded.encoder.op_address(0), min((n for _, n in self._lookups), default=0)
        if rows and step.ids is None:
            return super().bind(step, longest)
        # After a step, the processor's caches hold none of PyTorch's code, nor of NumPy's.
        ids: Any = step.ids
        ids = ids.numpy().data if rows and self.checks_ids_on_host else ()
        launch = self._relauncher(address, len(indices), encoded)

        def run(length: int) -> None:
            if not first <= length <= longest:
                return self.run(step.at_length(length))
            encoded.max_length = length
            for each in ids:
                if not 0 <= each < rows:
                    raise bad_id_error(each)
            if profiler.current is not None:
                return self._submit(indices, step, encoded)
            launch()

        return run

    def _relauncher(self, ops_address: int, count: int, step: Any) -> Callable[[], None]:
        """For a bound step. It is now at its longest, and only `max_length` will change."""
        return partial(self._launch, ops_address, count, step)

    @abstractmethod
    def _launch(self, ops_address: int, count: int, step: Any) -> None:
        """Make the one native call."""
