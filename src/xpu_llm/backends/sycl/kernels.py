"""A set of compiled kernels on one device, and plans that run on it."""

import copy
import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import boundary
from ..base import bad_id_error
from ..boundary import checks
from ..native import NativePlan
from ..ops import Attention, LatentAttention, Op, Segment, WeightFormat, segments_of
from ..structs import OP_SIZE
from .launcher import Launcher
from .xmx import Staging

SPIRV = Path(__file__).parent / "spirv"

# Each work-group of split-K attention is 8 sub-groups, and writes up to 8 heads of 256 + 2 floats.
# Rounding up can double their number.
_WORKSPACE_FLOATS_PER_SUB_GROUP = 2 * 258


def spirv_of(name: str) -> bytes:
    return (SPIRV / f"{name}.spv").read_bytes()


def kernel_names() -> list[str]:
    return sorted(path.stem for path in SPIRV.glob("*.spv"))


class KernelSet:
    """`provide(names)` must add the kernels that a call turns out to need, or raise."""

    def __init__(
        self,
        launcher: Launcher,
        device: torch.device,
        queue: Callable[[], int],
        sub_groups: int,
        provide: Callable[[list[str]], None] | None = None,
    ) -> None:
        self.launcher = launcher
        self.device = device
        self.queue = queue
        self.sub_groups = sub_groups
        self.handle = launcher.create("open", queue())
        self.loaded: set[str] = set()
        self.formats: dict[str, WeightFormat] = {}
        """Those that plans have used, for whoever has to test a kernel on them."""
        self.replays = False
        """Whether a bound step may become a graph."""
        self._provide = provide or self._load_all
        self._bad_id = _host_flags(device)
        self._waits = device.type == "cpu"

    def load(self, name: str) -> None:
        if name not in self.loaded:
            spirv = spirv_of(name)
            self.launcher.call("load", self.handle, name.encode(), spirv, len(spirv))
            self.loaded.add(name)

    def _load_all(self, names: list[str]) -> None:
        for name in names:
            self.load(name)

    def adopt(self, name: str, source: "KernelSet") -> None:
        source.load(name)
        self.launcher.call("adopt", self.handle, source.handle, name.encode())
        self.loaded.add(name)

    @property
    def launches(self) -> int:
        return self.launcher.launches(self.handle)

    def enqueue(self, function: str, *arguments: Any) -> None:
        queue = self.queue()
        while missing := self.launcher.call(function, self.handle, queue, *arguments):
            self._provide(missing)

    def finish(self) -> None:
        # PyTorch's CPU ops are not on the queue, so nothing else keeps them in order with ours.
        if self._waits:
            self.launcher.call("wait", self.queue())
            self.raise_pending()

    def _submit(self, function: str, *arguments: Any) -> None:
        self.enqueue(function, *arguments)
        self.finish()

    def run(
        self,
        ops_address: int,
        count: int,
        step: Any,
        attends: bool,
        lanes: bytes | None = None,
        staged_floats: int = 0,
    ) -> None:
        self.raise_pending()
        step.bad_id = self._bad_id.ctypes.data
        if attends or staged_floats:
            # PyTorch's allocator reuses memory in queue order, so this may be freed at once.
            splits = attends * self.sub_groups * _WORKSPACE_FLOATS_PER_SUB_GROUP
            workspace = self.new_workspace(max(splits, staged_floats))
            step.workspace, step.workspace_floats = checks.address_of(workspace), len(workspace)
        self._submit("run", ops_address, count, ctypes.addressof(step), self.sub_groups, lanes)

    def new_workspace(self, floats: int) -> Tensor:
        return torch.empty(floats, dtype=torch.float32, device=self.device)

    def decode(self, segment: Segment, dtype: torch.dtype) -> Tensor:
        """The segment's weights as a float matrix, times their column scales."""
        encoded = boundary.Encoder([], self.device).table(segment, segment.columns)
        out = torch.empty(segment.rows, segment.columns, dtype=dtype, device=self.device)
        code = boundary.FLOAT_DTYPES.index(dtype)
        address = checks.address_of(out)
        self._submit("decode", ctypes.addressof(encoded), segment.columns, address, code)
        return out

    def raise_pending(self) -> None:
        if self._bad_id[0]:
            self._bad_id[0] = 0
            raise bad_id_error(int(self._bad_id[1]))


def _host_flags(device: torch.device) -> Any:
    """Pinned memory, which a kernel can write and the host can read without a wait or a copy."""
    return torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu").numpy()


class KernelPlan(NativePlan):
    """Runs every op on the SYCL kernels."""

    checks_ids_on_host = False
    lanes: bytes | None = None
    """For each op, the form of the XMX kernels that it runs on, or 0."""

    def __init__(self, ops: Sequence[Op], kernels: KernelSet) -> None:
        super().__init__(ops, kernels.device)
        self.kernels = kernels
        self._attends = any(isinstance(op, Attention | LatentAttention) for op in ops)
        segments = (segment for op in ops for segment in segments_of(op))
        kernels.formats.update({segment.format.name: segment.format for segment in segments})

    def use_xmx(self, lanes: bytes) -> None:
        self.lanes = lanes if any(lanes) else None
        chosen = (op for op, form in zip(self.ops, lanes, strict=True) if form)
        self._stagings = set(filter(None, map(Staging.of, chosen)))

    def on_xmx(self, lanes: bytes) -> "KernelPlan":
        """A copy that shares the encoded ops."""
        plan = copy.copy(self)
        plan.use_xmx(lanes)
        return plan

    def _xmx_arguments(self, ops_address: int, count: int, step: Any) -> tuple[bytes | None, int]:
        if self.lanes is None:
            return None, 0
        is_whole = count == len(self.ops)
        first = 0 if is_whole else (ops_address - step.encoder.op_address(0)) // OP_SIZE
        floats = max((each.floats(step.tokens) for each in self._stagings), default=0)
        return self.lanes[first:], floats

    def _launch(self, ops_address: int, count: int, step: Any) -> None:
        self.launch_on(self.kernels, ops_address, count, step)

    def launch_on(self, kernels: KernelSet, ops_address: int, count: int, step: Any) -> None:
        xmx = self._xmx_arguments(ops_address, count, step)
        kernels.run(ops_address, count, step, self._attends, *xmx)
