"""Scripts in ipex-llm's style, on real models, with nothing changed but the package's name."""

import os
import re
import runpy
from pathlib import Path

import pytest

from support import DATA
from support.gguf_writer import real_model
from xpu_llm import llm_unpatch

FOLDER = DATA / "ipex_llm_scripts"
# What each prints, and whether it runs fused.
EXPECTED = {
    "embed": ("dog", True),
    "generate": ("Paris", True),
    "gguf_file": ("Paris", True),
    "lookahead": ("Paris", True),
    "low_memory_init": ("Paris", True),
    "patched_qlora": ("The loss fell", False),
    "save_and_load": ("Paris", True),
    "speculative": (r"(?s)Paris.*\d+ tokens, the first after", True),
    "transcribe": (r"<\|de\|><\|transcribe\|>", False),
    "translate": ("Haus", False),
}


@pytest.mark.grad
@pytest.mark.filterwarnings("ignore:.*training mode:xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("script", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_script(script, tmp_path, monkeypatch, capsys, runs, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    request.addfinalizer(llm_unpatch)
    if "model.gguf" in script.read_text():
        real_model().write("model.gguf")
    Path("script.py").write_text(script.read_text().replace("from ipex_llm", "from xpu_llm"))
    runpy.run_path("script.py", run_name="__main__")
    printed, is_fused = EXPECTED[script.stem]
    assert re.search(printed, capsys.readouterr().out)
    assert runs.backends == {"cpu"} and (runs.fused or not is_fused)
