"""Continuous batching on simulated devices. Nothing here runs on an Intel GPU."""

from types import SimpleNamespace

import torch

from support import needs_sycl, pair, tiny
from support.batching import (
    assert_as_alone,
    configs,
    finished,
    prompts_of,
)
from support.simulated_xpu import SimulatedXpu, needs_simulation

pytestmark = [needs_sycl, needs_simulation]


def test_pages_are_on_the_device_and_leave_it_for_a_pause(runs, monkeypatch):
    xpu, memory = SimulatedXpu(monkeypatch), 2**22
    properties = SimpleNamespace(total_memory=memory)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    # Other tests run the SYCL kernels on pages, and each device takes seconds to compile them.
    ours, stock = pair(tiny(), kv_cache="normal", backend="torch")
    with ours.to("xpu").continuous_batching_context_manager(**configs(num_blocks=None)) as manager:
        runs.clear()
        manager.add_requests(prompts_of(23, 9), streaming=True)
        manager.get_result(timeout=60)
        before = xpu.baseline()
        with manager.pause(release_memory=True) as released:
            assert released == memory / 2 <= before - xpu.live_bytes
        outputs = finished(manager, 2).values()
    assert set(runs.fused) == {"torch"}
    assert_as_alone(outputs, stock)
