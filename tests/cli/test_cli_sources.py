"""What MODEL may be, `xpu-llm list`, and the advice for what is no model."""

import hashlib
import json

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType, LlamaFileType
from huggingface_hub import constants
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from support import greedy, tiny
from support.chat import recorded_prompts
from support.cli import TEMPLATE, command, saved, word_tokenizer
from support.gguf_writer import converted
from support.mock_hub import mock_hub
from xpu_llm import AutoModelForCausalLM, explain
from xpu_llm.cli.model import ModelOptions


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    with mock_hub(monkeypatch, tmp_path / "hub") as hub:
        yield hub


def publish(hub, name, folder):
    hub.repositories[name] = {each.name: each.read_bytes() for each in folder.iterdir()}


def gguf_file(path, values=None):
    tokens = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "b"]}
    tokens |= {"token_type": [2, 3, 3, 1, 1, 1]}
    contents = converted(tiny(intermediate_size=64), GGMLQuantizationType.Q5_0)
    contents.update({f"tokenizer.ggml.{key}": value for key, value in tokens.items()})
    return contents.update(values or {}).write(path)


def pull(tmp_path, name, values=None, **layers):
    root, listed = tmp_path / "ollama", []
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, data in (layers | {"model": gguf_file(tmp_path / "a", values).read_bytes()}).items():
        digest = hashlib.sha256(data).hexdigest()
        (root / f"blobs/sha256-{digest}").write_bytes(data)
        kind = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": kind, "digest": f"sha256:{digest}"})
    manifest = root / "manifests/registry.ollama.ai/library" / name.replace(":", "/")
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": listed}))


def settings_in(done):
    return dict(line.split(maxsplit=1) for line in done.err.splitlines()[1:])


def test_one_of_ollamas_models_with_its_settings(tmp_path, hub):
    values = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    values |= {"general.sampling.top_p": 0.95, "general.sampling.top_k": 9}
    values |= {"general.file_type": int(LlamaFileType.MOSTLY_Q4_K_M)}
    pull(tmp_path, "lm:latest", values, system=b"bb", params=b'{"top_k": 3, "num_ctx": 9}')
    done = command("chat", "lm", "--min-p=.1", stdin=b"/show")
    expected = {"system": "bb", "temperature": "0.8", "top_p": "0.95", "top_k": "3", "min_p": "0.1"}
    assert done.err.startswith("lm: Q4_K_M, ") and settings_in(done).items() >= expected.items()
    with recorded_prompts() as prompts:
        assert command("run", "lm", "a", "-n1").status == 0
        assert command("run", "lm", "-n1", "--system=a", stdin=b"a\na").status == 0
    assert "bba" in prompts[0] and "b" not in prompts[1] and hub.requests == []
    pull(tmp_path, "old:1b", template=b"{{ .Prompt }}")
    assert "Ollama's own language" in command("chat", "old:1b").failure


@pytest.mark.parametrize(
    ("values", "expected", "unused"),
    [
        ({"temp": 0.6, "min_p": 0.05}, {"do_sample": True, "temperature": 0.6, "min_p": 0.05}, ""),
        ({"temp": 0.0, "top_k": 4, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1}, ""),
        ({"top_p": 7.0, "temp": "hot", "mirostat": 2}, {}, "top_p, temperature, mirostat"),
    ],
)
def test_a_gguf_files_own_sampling(values, expected, unused, tmp_path):
    path = gguf_file(tmp_path / "a.gguf", {f"general.sampling.{k}": v for k, v in values.items()})
    model, _ = AutoModelForCausalLM.from_gguf(path)
    names = "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
    assert {n: v for n in names if (v := getattr(model.generation_config, n))} == expected
    notes = [each.partition("not applied: ")[2] for each in explain(model).notes]
    assert "".join(notes) == unused


def test_a_folder_with_one_gguf_file(tmp_path):
    gguf_file(tmp_path / "m-UD-Q4_K_XL.gguf")
    assert f"{tmp_path}: UD-Q4_K_XL, " in command("generate", tmp_path, "a", "-n1").err


def bert(folder):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    return saved(folder, transformers.BertModel(transformers.BertConfig(vocab_size=203, **sizes)))


def test_advice_is_true(tmp_path, hub, monkeypatch):
    def advice(name):
        line = command("generate", name, "w9").failure
        assert "again" not in line and ("auth login" in line) == ("no such model" in line)
        return line

    publish(hub, "org/bert", bert(tmp_path / "bert"))
    assert "is an encoder" in advice("org/bert") and "model.safetensors" not in hub.downloads
    folder = saved(tmp_path / "model", tiny())
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    assert "is an embedding model" in advice(folder)
    (folder / "config.json").write_text('{"model_type": "llama",}')
    publish(hub, "org/comma", folder)
    assert "not valid JSON" in advice(folder) and "not valid JSON" in advice("org/comma")
    pull(tmp_path, "lm:135m")
    pull(tmp_path, "embed:latest", {"*.pooling_type": 1})
    assert "is an embedding model" in advice("embed")
    assert "Ollama has pulled lm:135m" in advice("lm")
    assert "`ollama pull llama3.2`" in advice("llama3.2")
    assert "`ollama pull lm:7b`" in advice("lm:7b")
    assert "`ollama pull ada/lm:7b`" in advice("ada/lm:7b")
    assert "no such model" in advice("org/absent") and "is empty" in advice("")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in advice("org/other") and "HF_HUB_OFFLINE" in advice("org/other:Q8_0")


def test_list(tmp_path, hub, monkeypatch):
    assert "no models" in command("list").err
    publish(hub, "org/floats", folder := saved(tmp_path / "model", tiny(hidden_size=384)))
    publish(hub, "org/only-config", folder), publish(hub, "org/bert", bert(tmp_path / "bert"))
    hub.repositories["org/m-GGUF"] = {"m-Q5_0.gguf": gguf_file(tmp_path / "a").read_bytes()}
    pull(tmp_path, "lm:135m"), pull(tmp_path, "odd:1", {"*.block_count": 77})
    ModelOptions("org/floats").load(), ModelOptions("org/m-GGUF:Q5_0").load()
    transformers.AutoModel.from_pretrained("org/bert"), command("fit", "org/only-config")
    told = json.loads(command("fit", "lm:135m", "--json").out)
    needed = told["weight_bytes"]["as stored"]
    needed += max(told["cache_bytes"].values()) + max(told["scratch_bytes"].values())
    monkeypatch.setattr(ModelOptions, "memory", lambda self: needed)
    hub.requests.clear()
    rows = {each["name"]: each for each in json.loads(command("list", "--json").out)["models"]}
    assert {name: row["fits"] for name, row in rows.items()} == {
        "lm:135m": "yes",
        "odd:1": "`xpu-llm fit` tells why not",
        "org/bert": "not for chat",
        "org/floats": "no",
        "org/m-GGUF:Q5_0": "yes",
    }
    assert rows["lm:135m"]["needed_bytes"] == needed and hub.requests == []
    assert rows["org/floats"]["disk_bytes"] == (folder / "model.safetensors").stat().st_size
    assert command("ls").out.splitlines()[1].split()[::6] == ["lm:135m", "yes"]


def adapted(base, folder, config=None):
    config = config or LoraConfig(
        target_modules="all-linear", init_lora_weights=False, lora_alpha=32
    )
    model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return model


def test_an_adapter(tmp_path, hub, runs):
    base, adapter = saved(tmp_path / "base", tiny()), tmp_path / "adapter"
    model, exactly = adapted(base, adapter), ["w9", "--low-bit=none", "-n6"]

    def expected(ids):
        return word_tokenizer().decode(greedy(model, torch.tensor([ids]), 6)[0, -6:]) + "\n"

    publish(hub, "org/adapter", adapter)
    for names in ([base, "--adapter", adapter], [adapter], ["org/adapter"]):
        runs.clear()
        done = command("generate", *names, *exactly)
        assert done.out == expected([2, 9, 3]), done.err
        assert runs.fused.count("cpu") >= 6
    assert command("generate", base, *exactly).out != expected([2, 9, 3])
    assert " fused," in command("generate", adapter, "w9", "-n2").err
    word_tokenizer(TEMPLATE + " w5").save_pretrained(adapter)
    assert command("generate", adapter, *exactly).out == expected([2, 9, 3, 5])
    assert "takes no adapter" in command("convert", adapter, tmp_path / "out").failure


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    base, adapter = saved(tmp_path / "base", tiny()), tmp_path / "adapter"
    adapted(base, adapter, LoraConfig(target_modules=["q_proj"]))

    def failure(model, adapter):
        return command("generate", model, "w9", "--adapter", adapter).failure

    for change in ({"hidden_size": 192}, {"num_hidden_layers": 1}, {"num_hidden_layers": 5}):
        assert "does not fit" in failure(saved(tmp_path / "other", tiny(**change)), adapter)
    assert "that PEFT or TRL has saved" in failure(base, base)
    assert "an adapter itself" in failure(adapter, adapter)
    prompted = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapted(base, tmp_path / "prompted", prompted)
    assert "not plain LoRA" in failure(base, tmp_path / "prompted")
    base.rename(tmp_path / "moved")
    assert "not on this machine" in command("chat", adapter).failure
