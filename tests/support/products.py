"""Records what a piece of training dequantizes, and which products it runs in 16 bits."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from xpu_llm import internals
from xpu_llm.quant.matrix import PackedMatrix

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addmm_", "_scaled_dot_product_flash_attention")


@dataclass
class Work:
    decoded: list[tuple[int, int]] = field(default_factory=list)
    """The rows and columns of each matrix that was dequantized."""
    slow: list[str] = field(default_factory=list)
    """The products that reached PyTorch's own kernels in 16 bits."""


def _slow_products(events):
    # A product with a packed weight goes on to our code, whose own products are events too.
    ours = [each.start_ns() for each in events if each.name() == "PythonSubclass"]
    for each in events:
        name = each.name().removeprefix("aten::").partition("_for_cpu")[0]
        if name in _PRODUCTS and {"c10::BFloat16", "c10::Half"} & set(each.dtypes()):
            span = range(each.start_ns(), each.end_ns())
            if not any(start in span for start in ours):
                yield f"{name} {each.shapes()}"


@contextmanager
def recording():
    """As on a processor without bfloat16 instructions."""
    work, decode = Work(), PackedMatrix.decode

    def spy(matrix, dtype):
        work.decoded.append(matrix.sizes)
        return decode(matrix, dtype)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(internals, "CPU_HAS_BFLOAT16", False))
        stack.enter_context(mock.patch.object(PackedMatrix, "decode", spy))
        # Stopping early leaves an event for a product that never runs.
        stack.enter_context(set_checkpoint_early_stop(False))
        activities = [torch.profiler.ProfilerActivity.CPU]
        profile = stack.enter_context(
            torch.profiler.profile(activities=activities, record_shapes=True)
        )
        yield work
    work.slow += _slow_products(profile.profiler.kineto_results.events())
