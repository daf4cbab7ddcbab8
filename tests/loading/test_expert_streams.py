"""Loading packs one expert at a time."""

from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from census import tiny_model
from support import needs_sycl, run_python, same_tensors, tiny
from support.simulated_xpu import SimulatedXpu, needs_simulation
from xpu_llm import AutoModelForCausalLM, CheckpointError, optimize_model
from xpu_llm.transformers import AutoModelForImageTextToText

_PEAK = """
import sys
from pathlib import Path
from xpu_llm import AutoModelForCausalLM
from xpu_llm.checkpoints.mapped import MappedFiles

def status(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(name + ":")[1].split()[0])

models, own, release = [], [], MappedFiles.release
MappedFiles.release = lambda *args: own.append(status("RssAnon")) or release(*args)
for folder in sys.argv[1:]:
    Path("/proc/self/clear_refs").write_text("5"), own.clear()
    before = status("VmRSS"), status("RssAnon")
    options = {"load_in_low_bit": "sym_int8", "optimize_llm": False}
    models.append(AutoModelForCausalLM.from_pretrained(folder, **options))
    size = models[-1].get_memory_footprint()
    print(status("VmHWM") - before[0] - size, max(own) - before[1] - size)
"""


def saved(folder, is_stacked, experts, hidden, inner):
    """Returns the bytes of the floats of its one layer's experts."""
    sizes = {"num_experts": experts, "hidden_size": hidden, "moe_intermediate_size": inner}
    model = tiny("qwen3_moe", num_hidden_layers=1, num_experts_per_tok=2, head_dim=16, **sizes)
    model.save_pretrained(folder, save_original_format=not is_stacked)
    return sum(each.nbytes for each in model.model.layers[0].mlp.experts.parameters())


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="Linux counts the peak")
def test_the_process_never_holds_a_layers_floats(tmp_path):
    folders = [tmp_path / name for name in ("for the imports", "apart", "stacked")]
    saved(folders[0], False, 2, 512, 128)
    floats = min(saved(folders[1 + each], each, 128, 512, 128) for each in (False, True))
    _, *lines = run_python("-c", _PEAK, *folders).splitlines()
    resident, own = zip(*(map(int, line.split()) for line in lines), strict=True)
    # Beside a page that is read, the system maps those of its neighbours that are in its cache.
    assert len(own) == 2 and max(own) < floats / 8 and max(resident) < floats


@needs_sycl
@needs_simulation
@pytest.mark.parametrize("is_stacked", [False, True])
def test_nor_does_a_gpu(is_stacked, tmp_path, monkeypatch):
    xpu, floats = SimulatedXpu(monkeypatch), saved(tmp_path, is_stacked, 64, 96, 64)
    options = {"load_in_low_bit": "fp8", "optimize_llm": False, "device_map": "xpu"}
    xpu.baseline()
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert {each.device.type for each in model.parameters()} == {"xpu"}
    assert xpu.peak_bytes - xpu.live_bytes < floats / 4


def test_a_stack_that_is_stored_transposed_is_not_copied(tmp_path, monkeypatch):
    text = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    text |= {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 32, "head_dim": 16}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    model.save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(file := tmp_path / "model.safetensors")
    turned = {k: (v.mT.contiguous() if "down_proj" in k else v.clone()) for k, v in tensors.items()}
    save_file(turned, file, {"format": "pt"})
    monkeypatch.delattr(transformers.core_model_loading.Transpose, "convert")
    loaded = AutoModelForImageTextToText.from_pretrained(
        tmp_path, load_in_4bit=True, optimize_llm=False
    )
    assert same_tensors(loaded.state_dict(), optimize_model(model, optimize_llm=False).state_dict())


def test_nor_is_one_whose_gates_and_ups_alternate(tmp_path, monkeypatch):
    model, op = tiny_model("inkling2_text"), transformers.core_model_loading.Interleave
    model.save_pretrained(tmp_path)
    seen, convert = [], op.convert

    def spy(self, tensors, *args, **kwargs):
        if "shared" not in kwargs.get("full_layer_name", ""):
            seen.extend(len(x) for (x,) in tensors.values() if x.ndim == 3)
        return convert(self, tensors, *args, **kwargs)

    monkeypatch.setattr(op, "convert", spy)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, optimize_llm=False)
    assert set(seen) == {1}
    assert same_tensors(loaded.state_dict(), optimize_model(model, optimize_llm=False).state_dict())


@pytest.mark.parametrize("fault", ["narrow", "half missing"])
def test_a_wrong_expert_is_refused(fault, tmp_path):
    saved(tmp_path, False, 4, 96, 40)
    file = tmp_path / "model.safetensors"
    tensors = {k: v.clone() for k, v in load_file(file).items()}
    name = "model.layers.0.mlp.experts.2.up_proj.weight"
    weight = tensors.pop(name)
    save_file(tensors | ({name: weight[:39]} if fault == "narrow" else {}), file, {"format": "pt"})
    with pytest.raises(CheckpointError, match="gate_up_proj"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
