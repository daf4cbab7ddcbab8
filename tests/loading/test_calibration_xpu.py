"""Calibration on a simulated GPU, which refuses to mix its tensors with the host's.

It has no backward pass, which a budget needs.
"""

import pytest
import torch

from census import tiny_model
from support import ids_of, needs_sycl
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import AutoModelForCausalLM, explain
from xpu_llm.quant import feedback
from xpu_llm.quant.calibration import journal, text

pytestmark = [needs_sycl, needs_simulation]
IDS = ids_of(4, 16) % 100


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"load_in_4bit": True, "calibration": "self"}),
        ("llama", {"load_in_low_bit": "rot_tcq3", "calibration": IDS, "cpu_embedding": True}),
        ("mixtral", {"load_in_4bit": True, "calibration": IDS}),
    ],
    ids=["self", "trellis", "experts"],
)
def test_a_gpu_calibrates_as_well_as_the_host(kind, options, tmp_path, monkeypatch):
    SimulatedXpu(monkeypatch)
    monkeypatch.setattr(journal, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(text, "SAMPLE_LENGTH", 8)
    stock = tiny_model(kind, num_hidden_layers=1)
    stock.save_pretrained(tmp_path / "float")
    encode, devices, errors = feedback.Feedback.encode, set(), {}
    monkeypatch.setattr(
        feedback.Feedback, "encode", lambda self, x: devices.add(x.device.type) or encode(self, x)
    )
    for device in ("cpu", "xpu"):
        devices.clear()
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path / "float", device_map=device, backend="torch", **options
        )
        errors[device] = torch.dist(model(IDS.to(device)).logits.cpu(), stock(IDS).logits)
        assert devices == {device} and explain(model).fused
    assert errors["xpu"] < 1.2 * errors["cpu"]
