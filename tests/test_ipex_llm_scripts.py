"""Scripts in ipex-llm's style, on real models, with nothing changed but the package's name."""

import json
import os
import re
import runpy
from pathlib import Path

import gguf
import pytest
import transformers

from gguf_writer import converted
from xpu_llm import llm_unpatch

FOLDER = Path(__file__).parent / "ipex_llm_scripts"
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


def write_gguf(path, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids, kinds = range(len(tokenizer)), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.added_tokens_decoder
    keys = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokenizer.convert_ids_to_tokens(ids),
        "token_type": [int(kinds.CONTROL if each in special else kinds.NORMAL) for each in ids],
        "merges": [" ".join(pair) for pair in merges],
        "eos_token_id": tokenizer.eos_token_id,
    }
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    values["tokenizer.chat_template"] = tokenizer.chat_template
    converted(model, gguf.GGMLQuantizationType.Q8_0).update(values).write(path)


@pytest.mark.grad
@pytest.mark.filterwarnings("ignore:.*training mode:xpu_llm.SlowPathWarning")
@pytest.mark.parametrize("script", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_script(script, tmp_path, monkeypatch, capsys, runs, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    request.addfinalizer(llm_unpatch)
    if "model.gguf" in script.read_text():
        write_gguf("model.gguf")
    Path("script.py").write_text(script.read_text().replace("from ipex_llm", "from xpu_llm"))
    runpy.run_path("script.py", run_name="__main__")
    printed, is_fused = EXPECTED[script.stem]
    assert re.search(printed, capsys.readouterr().out)
    assert runs.backends == {"cpu"} and (runs.fused or not is_fused)
