"""From a name to its GGUF files: in folders, on a Hub of our own, and among Ollama's blobs."""

import hashlib
import json
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants

import xpu_llm.transformers
from support import DATA, dequantized, greedy, same_tensors, tiny
from support.cli import command
from support.gguf_writer import Contents, converted
from support.mock_hub import mock_hub
from xpu_llm import AutoModelForCausalLM, CheckpointError, explain
from xpu_llm.importers.gguf import finding
from xpu_llm.importers.gguf.finding import find, find_if_gguf
from xpu_llm.importers.gguf.header import read_header
from xpu_llm.importers.gguf.tags import choices_in, choose_model, choose_projector

load, from_pretrained = AutoModelForCausalLM.from_gguf, AutoModelForCausalLM.from_pretrained
SPLIT = DATA / "gguf_split"
PARTS = [f"Q4_0/m-Q4_0-0000{index}-of-00003.gguf" for index in (1, 2, 3)]
TOKENS = ["<unk>", "<s>", "</s>", "<|im_start|>", "\u2581", "a"]


def contents(kind=Type.Q8_0, **keys):
    model = tiny(hidden_size=64, intermediate_size=256, num_attention_heads=4)
    keys = {"model": "llama", "tokens": TOKENS, "token_type": [2, 3, 3, 3, 1, 1]} | keys
    return converted(model, kind).update({f"tokenizer.ggml.{k}": v for k, v in keys.items()})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return {
        kind: contents(Type[kind]).write(folder / kind).read_bytes() for kind in ("Q5_0", "Q8_0")
    }


@pytest.fixture(autouse=True)
def hub(data, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    parts = [each.read_bytes() for each in sorted(SPLIT.glob("bare_first*"))]
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.files = hub.repositories["org/m-GGUF"] = dict(zip(PARTS, parts, strict=True)) | {
            "config.json": b'{"model_type": "llama"}',
            "m-Q4_K_M.gguf": data["Q5_0"],
            "m-Q8_0.gguf": data["Q8_0"],
        }
        yield hub


def format_of(model):
    return explain(model).low_bit


NAMES = """
    m-BF16.gguf m-F16.gguf m-Q4_K_M.gguf m-UD-Q4_K_XL.gguf m-Q2_K.gguf m-Q2_K_L.gguf m-UD-Q2_K.gguf
    m.i1-IQ3_XXS.gguf m_q5_k_s.gguf Q6_K/m-00001-of-00002.gguf Q6_K/m-00002-of-00002.gguf
    m-q8_0.gguf m-q8_0-00001-of-00002.gguf m-q8_0-00002-of-00002.gguf MTP/m-Q8_0-MTP.gguf
    m-MXFP4_MOE.gguf mtp-m-Q4_K_M.gguf mmproj-F16.gguf imatrix_m.gguf README.md
    """.split()  # noqa: SIM905


def chosen(names, tag=""):
    return choose_model(choices_in(dict.fromkeys(names, 2 * 10**9)), "here", tag, True).files


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        ("f16", "m-F16.gguf"),
        ("Q2_K", "m-Q2_K.gguf"),
        ("ud-q2_k", "m-UD-Q2_K.gguf"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("i1-IQ3_XXS", "m.i1-IQ3_XXS.gguf"),
        ("Q5_K_S", "m_q5_k_s.gguf"),
        ("Q8_0", "m-q8_0.gguf"),
        ("mxfp4_moe", "m-MXFP4_MOE.gguf"),
        ("Q6_K", "Q6_K/m-00001-of-00002.gguf Q6_K/m-00002-of-00002.gguf"),
        ("m-q8_0-00002-of-00002.gguf", "m-q8_0-00001-of-00002.gguf m-q8_0-00002-of-00002.gguf"),
        ("MTP/m-Q8_0-MTP.gguf", "MTP/m-Q8_0-MTP.gguf"),
    ],
)
def test_a_tag_chooses_a_file(tag, expected):
    assert list(chosen(NAMES, tag)) == expected.split()


def test_defaults_and_doubts():
    assert chosen(["m-F16.gguf", "m-Q8_0.gguf", "m-Q5_0.gguf"]) == ("m-Q8_0.gguf",)
    assert chosen(["m-BF16.gguf", "m-Q3_K_S.gguf", "m-Q5_0.gguf"]) == ("m-Q5_0.gguf",)
    assert chosen(["model.gguf", "mmproj.gguf"]) == ("model.gguf",)
    with pytest.raises(ValueError, match=r"no model tagged Q4_K\. .* Q6_K \(4\.0 GB\)"):
        chosen(NAMES, "Q4_K")
    with pytest.raises(ValueError, match=r"several models.* a-Q4_K_M\.gguf \(2\.0 GB\), b-Q4"):
        chosen(["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf", "mmproj-F16.gguf"),
        ("mmproj-other-f16.gguf m.mmproj-Q8_0.gguf", "m.mmproj-Q8_0.gguf"),
        ("mmproj-F16.gguf Q4_0/mmproj-F32.gguf", "Q4_0/mmproj-F32.gguf"),
        ("Q8_0/mmproj-F16.gguf", None),
    ],
)
def test_a_projector_is_chosen(names, expected):
    found = choose_projector(choices_in(dict.fromkeys(names.split(), 1)), PARTS[0])
    assert (found and found.files[0]) == expected


@pytest.mark.parametrize(
    "name", ["org/m-GGUF:q8_0", "hf.co/org/m-GGUF:Q8_0", "https://huggingface.co/org/m-GGUF:Q8_0"]
)
def test_only_the_tagged_file_is_downloaded(name, hub):
    model, tokenizer = load(name)
    assert (format_of(model), tokenizer("a").input_ids) == ("sym_int8", [1, 4, 5])
    assert hub.downloads == ["m-Q8_0.gguf"]
    sent = hub.sent
    load(name)
    assert hub.sent == sent


def test_a_split_file_in_a_subfolder(hub):
    model, _ = load("org/m-GGUF:Q4_0")
    assert hub.downloads == PARTS
    assert same_tensors(dequantized(model), dequantized(load(SPLIT / "whole.gguf")[0]))


def test_from_pretrained(hub, tmp_path):
    assert format_of(from_pretrained("org/m-GGUF", trust_remote_code=True)) == "sym_int5"
    assert hub.downloads == ["m-Q4_K_M.gguf"]
    model = from_pretrained("org/m-GGUF", gguf_file="m-Q8_0.gguf", cache_dir=tmp_path / "own")
    assert format_of(model) == "sym_int8" and any(tmp_path.glob("own/*/snapshots/*/m-Q8_0.gguf"))
    with pytest.warns(UserWarning, match="keeps the formats"):
        model = xpu_llm.transformers.AutoModelForCausalLM.from_pretrained(
            "org/m-GGUF:Q8_0", load_in_4bit=True, torch_dtype=torch.bfloat16, use_cache=False
        )
    assert (format_of(model), model.dtype) == ("sym_int8", torch.bfloat16)
    assert model.generation_config.use_cache is False
    with pytest.raises(ValueError, match="is a GGUF file, which takes no"):
        from_pretrained("org/m-GGUF", speculative=True)
    with pytest.raises(ValueError, match="only AutoModelForCausalLM"):
        xpu_llm.transformers.AutoModel.from_pretrained("org/m-GGUF")


def test_a_repository_with_safetensors_stays_a_checkpoint(hub):
    hub.files["model.safetensors"] = b""
    assert find_if_gguf("org/m-GGUF", {}) is None and find_if_gguf("org/absent", {}) is None
    assert find("org/m-GGUF", {}).model.names == ("m-Q4_K_M.gguf",)


def test_the_cache_serves_without_the_hub(hub, monkeypatch):
    load("org/m-GGUF:Q4_0")
    # The next file lands in the snapshot of a later commit.
    hub.files["README.md"] = b""
    load("org/m-GGUF:Q8_0")
    hub.is_down = True
    assert format_of(load("org/m-GGUF:Q4_0")[0]) == "sym_int4"
    hub.requests.clear()
    assert (
        format_of(load("org/m-GGUF:Q8_0", local_files_only=True, revision="main")[0]) == "sym_int8"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert format_of(from_pretrained("org/m-GGUF")) == "sym_int8"
    with pytest.raises(ValueError, match=r"not reached.* no model tagged Q4_K_M.* Q4_0 .* Q8_0"):
        load("org/m-GGUF:Q4_K_M")
    assert hub.requests == []


def test_a_wrong_name_and_a_private_repository(hub):
    with pytest.raises(ValueError, match=r"Q4_0 \(0\.0 MB\), Q4_K_M \(0\.1 MB\), Q8_0 \(0\.2 MB\)"):
        load("org/m-GGUF:Q9")
    hub.token = "made-up"
    with pytest.raises(FileNotFoundError, match="hf auth login"):
        load("org/m-GGUF:Q8_0")
    assert format_of(load("org/m-GGUF:Q8_0", token=hub.token)[0]) == "sym_int8"


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"*.attention.causal": False}, "causal"), ({"tokenizer.ggml.model": "rwkv"}, "'rwkv'")],
)
def test_a_file_that_will_not_open_is_not_downloaded(values, cause, hub, tmp_path):
    values = values | {"general.base_model.0.repo_url": "org/m"}
    data = contents().update(values).write(tmp_path / "m").read_bytes()
    hub.files["m-Q8_0.gguf"] = data
    with pytest.raises(ValueError, match=f"{cause}.* made from org/m. No weights were downloaded"):
        load("org/m-GGUF:Q8_0")
    assert hub.downloads == [] and 0 < hub.sent < len(data) / 8


def test_a_damaged_repository_is_not_downloaded(hub):
    del hub.files[PARTS[1]]
    hub.files["m-Q8_0.gguf"] = hub.files["m-Q8_0.gguf"][:-100]
    for tag, cause in {"Q4_0": "00002-of-00003.gguf is missing", "Q8_0": "truncated"}.items():
        with pytest.raises(CheckpointError, match=cause):
            load(f"org/m-GGUF:{tag}")
    assert hub.downloads == []


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_long_header_is_read_in_pieces(has_ranges, hub, tmp_path):
    values = {"tokenizer.ggml.tokens": [f"é{each}" for each in range(20000)]}
    hub.files["m-Q8_0.gguf"] = contents().update(values).write(tmp_path / "m").read_bytes()
    hub.has_ranges = has_ranges
    header = find("org/m-GGUF:Q8_0", {}).model.header()
    assert header.values.items() >= values.items() and hub.downloads == []
    assert header.tensors.keys() == read_header(tmp_path / "m").tensors.keys()


def test_the_commands(hub, tmp_path):
    (tmp_path / "m.gguf").write_bytes(hub.files["m-Q8_0.gguf"])
    remote, own = (
        json.loads(command("fit", each, "--json").out)["weight_bytes"]
        for each in ("org/m-GGUF:Q8_0", tmp_path / "m.gguf")
    )
    assert remote == own and hub.downloads == []
    assert "Q4_K_M (" in command("chat", "org/m-GGUF:Q9").failure
    assert "Leave out --low-bit" in command("chat", "org/m-GGUF", "--low-bit=q6_k").failure
    assert command("generate", "org/m-GGUF", "a", "--max-new-tokens=2").status == 0
    assert command("generate", f"{tmp_path}:m", "a", "--max-new-tokens=2").status == 0
    assert hub.downloads == ["m-Q4_K_M.gguf"]


@pytest.mark.parametrize("name", ["usual", "bare_first"])
def test_the_parts_that_llama_gguf_split_writes(name, tmp_path):
    parts = [shutil.copy(each, tmp_path) for each in sorted(SPLIT.glob(f"{name}-*"))]
    expected = dequantized(load(SPLIT / "whole.gguf")[0])
    for each in (parts[0], parts[-1], tmp_path):
        assert same_tensors(dequantized(from_pretrained(each)), expected)


def test_a_folder(data, tmp_path, hub):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "m-Q8_0.gguf").write_bytes(data["Q8_0"])
    assert format_of(from_pretrained(tmp_path)) == "sym_int8"
    (tmp_path / "m-Q5_0.gguf").write_bytes(data["Q5_0"])
    with pytest.raises(ValueError, match=r"several models.* Q5_0 \(.* Q8_0 \("):
        load(tmp_path)
    assert format_of(load(f"{tmp_path}:q5_0")[0]) == "sym_int5"
    assert format_of(from_pretrained(tmp_path, gguf_file="m-Q5_0.gguf")) == "sym_int5"
    for name in (r"C:\models\m.gguf", "C:/models/m", "C:m.gguf", "models/m.gguf", "./a/b:Q8_0"):
        with pytest.raises(FileNotFoundError, match="is not a file or a folder"):
            load(name)
    assert hub.requests == []


def test_a_projector_is_found_checked_and_fetched(hub, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(finding, "check", lambda *headers: checked.append(headers))

    def projector(name, mmproj):
        return find(str(name), {}).with_projector(mmproj).fetch(True)[1]

    with pytest.raises(FileNotFoundError, match="no mmproj file beside it"):
        load("org/m-GGUF:Q4_0", mmproj=True)
    own = Contents("clip", {}, {}).write(tmp_path / "own.gguf")
    hub.files |= dict.fromkeys(["mmproj-F16.gguf", "mmproj-F32.gguf"], own.read_bytes())
    path = projector("org/m-GGUF:Q4_0", True)
    assert path.name == "mmproj-F16.gguf" and hub.downloads == [*PARTS, path.name]
    assert [header.values["general.architecture"] for header in checked[0]] == ["llama", "clip"]
    model = find("org/m-GGUF:Q8_0", {}).fetch(True)[0]
    assert projector(model, True) == path and projector(model, own) == own
    assert projector("org/m-GGUF:Q4_0", "mmproj-F32.gguf").name == "mmproj-F32.gguf"
    with pytest.raises(FileNotFoundError, match=r"no absent\.gguf"):
        projector(model, "absent.gguf")
    whole = contents().add_floats("v.post_ln.weight", [1]).write(tmp_path / "whole.gguf")
    assert projector(whole, True) == whole


def pull(root, name, **layers):
    """Returns the blobs."""
    listed, blobs = [], {}
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = root / "blobs" / f"sha256-{digest}"
        blobs[kind].write_bytes(data)
        layer = {"mediaType": f"application/vnd.ollama.image.{kind}", "size": len(data)}
        listed.append(layer | {"digest": f"sha256:{digest}"})
    (manifest := root / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return blobs


def test_one_of_ollamas_models(data, tmp_path, hub):
    parameters = json.dumps({"stop": ["<|im_start|>", "</s>", "User:"], "top_k": 3}).encode()
    name, more = "registry.ollama.ai/library/lm/135m", {"system": b"Be brief", "projector": b"p"}
    blobs = pull(tmp_path / "ollama", name, model=data["Q8_0"], params=parameters, **more)
    model, _ = load("lm:135M")
    assert model.generation_config.eos_token_id == [2, 3]
    assert greedy(model, torch.tensor([[1, 5]]), sequence_bias=[[[3], 1e4]]).tolist() == [[1, 5, 3]]
    notes = " ".join(explain(model).notes)
    assert "stop_strings=['User:']" in notes and "not applied: system" in notes
    assert find("lm:135m", {}).with_projector(True).fetch(True)[1] == blobs["projector"]
    assert format_of(from_pretrained(blobs["model"])) == "sym_int8"
    assert command("generate", "lm:135m", "a", "--max-new-tokens=2").status == 0
    pull(tmp_path / "ollama", "hf.co/org/m-GGUF/Q8_0", model=data["Q8_0"])
    assert find("hf.co/org/m-GGUF:Q8_0", {}).fetch(True)[0] == blobs["model"]
    assert hub.requests == []


def test_ollamas_usual_folder_and_its_faults(data, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    root = tmp_path / ".ollama/models"
    blobs = pull(root, "registry.ollama.ai/library/lm/latest", model=data["Q8_0"])
    pull(root, "registry.ollama.ai/ada/lm/tuned", model=data["Q8_0"], adapter=b"a")
    assert find("lm", {}).fetch(True) == (blobs["model"], None)
    assert find_if_gguf("lm", {}) is None
    with pytest.raises(ValueError, match="has an adapter"):
        load("ada/lm:tuned")
    with pytest.raises(FileNotFoundError, match=r"ada/lm:tuned, lm:latest.* `ollama pull lm:7b`"):
        load("lm:7b")
    blobs["model"].unlink()
    with pytest.raises(CheckpointError, match=r"is missing\. Run `ollama pull lm:latest`"):
        load("lm")
