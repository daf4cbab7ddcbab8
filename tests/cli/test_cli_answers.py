"""Sampling options, reasoning, pictures and the commands of a chat."""

import json
import shutil

import gguf
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from support import DATA, VOCABULARY, tiny
from support.chat import CHATML, REASONING, letter_tokenizer, recorded_prompts, scripted
from support.cli import command, saved, word_tokenizer
from support.gguf_writer import Contents
from xpu_llm.cli import chat
from xpu_llm.cli.answering import Answerer
from xpu_llm.cli.reasoning import Splitter

EXACTLY = "--low-bit=none", "-n8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), tiny())


def piped(folder, *lines, options=()):
    return command("chat", folder, *EXACTLY, *options, stdin="\n".join(lines).encode())


def typed(folder, *lines, options=()):
    rest = iter([*lines, "/bye"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat, "is_typed", lambda: True)
        patch.setattr("builtins.input", lambda: next(rest))
        return command("run", folder, *EXACTLY, *options)


def test_each_sampling_option_reaches_the_sampler(folder):
    def answer(*options):
        return command("generate", folder, "w9", *EXACTLY, "--seed=1", *options).out

    likeliest = answer()
    assert answer("--temp=5") != likeliest != answer("--top-k=0")
    for narrowest in ("--top-k=1", "--top-p=0", "--min-p=1"):
        assert answer("--temp=5", narrowest) == likeliest
    ids = tiny().generate(torch.tensor([[2, 9, 3]]), max_new_tokens=8, repetition_penalty=0.05)
    assert answer("--repeat-penalty=.05") == word_tokenizer().decode(ids[0, 3:]) + "\n" != likeliest


def test_set_does_what_the_options_do(folder):
    options = ["--temp=5", "--top-k=9", "--seed=3", "-n4", "--system=w7 w8"]
    lines = ["/set parameter temperature 5", "/set top-k 9", "/set seed 3", "/set num_predict 4"]
    done = piped(folder, *lines, '/set system """w7', 'w8"""', "w9")
    assert done.out == piped(folder, "w9", options=options).out != piped(folder, "w9").out
    done = piped(folder, "/set temperature default", "w9", options=["--temp=5"])
    assert done.out == piped(folder, "w9").out


def test_no_command_reaches_the_model_and_no_mistake_ends_a_chat(folder, tmp_path):
    mistakes = {
        "/sav x": "Did you mean /save?",
        "/no_think w9": "no command /no_think",
        "/": "no command /.",
        "/set heat 1": "no setting heat",
        "/set top_p 7": "from 0 to 1",
        "/set top_p": "Give a value",
        "/set num_ctx 99999": "context holds",
        "/save": "Name a file",
        f"/save {tmp_path}/absent/a": "No such file",
        "/load llama3": "no chat that /save has written",
        "/image a.png": "with --image",
    }
    with recorded_prompts() as prompts:
        done = typed(folder, *mistakes, "/?", "/etc/hosts w9", '"""/no_think w9"""')
    assert done.status == 0 and all(each in done.err for each in mistakes.values())
    assert len(done.out.splitlines()) == 2 and "w9" in prompts[-1]
    # A script must not go on as if it had worked.
    assert (done := piped(folder, "/load absent", "w9")).status == 2 and not done.out


def test_a_saved_chat_goes_on_where_it_was(folder, tmp_path):
    path, options = tmp_path / "my chat.json", ["--system=w7", "--repeat-penalty=3"]
    whole = piped(folder, "w9", f"/save {path}", f'/save "{path}"', "w12", options=options)
    expected = whole.out.splitlines()[1]
    assert (
        piped(folder, "w5", f"/load {path.with_suffix('')}", "w12").out.splitlines()[1] == expected
    )
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content), "utf-16")
    assert piped(folder, f"/load {path}", "w12").out == expected + "\n"
    for change in ({"messages": content["messages"][::-1]}, {"settings": {"top_p": "x"}}):
        path.write_text(json.dumps(content | change))
        assert piped(folder, f"/load {path}").status == 2
    path.write_text("{}")
    assert "no saved chat" in piped(folder, f"/save {path}").failure and path.read_text() == "{}"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "answer"),
    [
        ("", "\n<think>\na < b\n</think>\n\nc </think>", "a < b", "c </think>"),
        ("<think>\n", " a </th</think>b", "a </th", "b"),
        ("", "<think>\n\n</think>\n\nb", "", "b"),
        ("", " <thin air> <think>a", "", " <thin air> <think>a"),
        ("", "<thi", "", "<thi"),
        ("", "[THINK]cut [/TH", "cut [/TH", ""),
        ("", "<|channel|>final<|message|>b", "", "b"),
    ],
)
@given(cuts=st.sets(st.integers(0, 50)))
def test_reasoning_is_found_however_the_text_is_cut(prompt, text, reasoning, answer, cuts):
    splitter, ends = Splitter(prompt), sorted({*cuts, 0, 50})
    parts = [part for a, b in zip(ends, ends[1:]) for part in splitter.feed(text[a:b])]  # noqa: B905, RUF007
    parts += splitter.finish()
    found = ["".join(text for kind, text in parts if kind == each) for each in (True, False)]
    assert found == [reasoning, answer]


@pytest.mark.parametrize("kind", ["written", "special", "opened by the template"])
def test_reasoning_is_apart_from_the_answer(kind, tmp_path):
    is_opened = kind.startswith("opened")
    tokenizer = letter_tokenizer(REASONING if is_opened else CHATML)
    if kind == "special":
        tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    chain = ["\n", *["<think>"] * (not is_opened), "H", "m", "</think>", "o", "k", "<|im_end|>"]
    folder = scripted(tmp_path, [chain], tokenizer)
    done = piped(folder, "a", f"/save {tmp_path}/chat")
    assert done.out == "ok\n" and "Thinking...\nHm\n...done thinking." in done.err
    answer = json.loads((tmp_path / "chat.json").read_text())["messages"][1]
    assert answer == {"role": "assistant", "content": "ok", "reasoning_content": "Hm"}


def test_thinking_is_turned_on_and_off(tmp_path, folder):
    template = CHATML + "{{ '<think></think>' if enable_thinking is false }}"
    switched = scripted(tmp_path, tokenizer=letter_tokenizer(template))
    with recorded_prompts() as prompts:
        done = piped(switched, "a", "/clear", "/set think", "b", options=["--no-think"])
    ends = [each.endswith("«</think>»") for each in prompts if "assistant" in each]
    assert ends == [True, False] and "no switch" not in done.err
    assert "no switch" in piped(folder, options=["--think"]).err


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    from PIL import Image

    folder, tokenizer = tmp_path_factory.mktemp("llava"), word_tokenizer(None)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    template = (
        "{% for m in messages %}{{ m.role }} {% for p in m.content %}"
        "{{ p.text or '<image>' }} {% endfor %}{% endfor %}assistant"
    )
    sizes = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(**sizes), tokenizer, 4, "full", template,
        num_additional_image_tokens=1,
    )  # fmt: skip
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=tower | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 2},
        text_config=tiny(vocab_size=VOCABULARY + 1).config,
        image_token_index=VOCABULARY,
        vision_feature_select_strategy="full",
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.linear_2.weight.data *= 100
    model.save_pretrained(folder), processor.save_pretrained(folder)
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(folder / f"{colour}.png")

    def answer(text, *colours):
        pictures = [Image.open(folder / f"{each}.png") for each in colours] or None
        inputs = processor(images=pictures, text=text, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=8)[0, inputs.input_ids.shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True)

    return folder, answer


def test_pictures_give_the_answers_of_transformers(llava, runs):
    folder, answer = llava
    red, blue = (answer("user <image> w9 assistant", each) for each in ("red", "blue"))
    more = answer(f"user <image> w9 assistant {blue} user w12 assistant", "blue")
    lines = "w9", "/clear", f"/image {folder}/blue.png", "w9", "w12", "/clear", "w9 <image>"
    done = piped(folder, *lines, options=["--image", folder / "red.png"])
    assert done.out.splitlines()[:3] == [red, blue, more] and red != blue and done.status == 0
    assert runs.fused.count("cpu") >= 24
    assert command("run", folder, "w9", *EXACTLY).out == answer("user w9 assistant") + "\n"
    assert command("run", folder, "w9", "--image", folder / "red.png", "-n2").status == 0
    assert command("fit", folder).status == 0


def test_a_gguf_file_sees_with_the_projector_beside_it(llava, tmp_path, monkeypatch):
    reader = gguf.GGUFReader(DATA / "gguf/gemma3-vision.gguf")
    values = {key: each.contents() for key, each in reader.fields.items() if key[:5] != "GGUF."}
    values["tokenizer.chat_template"] = (
        "{% for p in messages[0].content %}{{ p.text or '<start_of_image>' }}{% endfor %}"
    )
    held = {each.name: (each.data, each.tensor_type) for each in reader.tensors}
    path = Contents(values.pop("general.architecture"), values, held).write(tmp_path / "m.gguf")
    words = "generate", path, "a", "-n8", "--image", llava[0] / "red.png"
    assert "no mmproj file" in command(*words).failure
    shutil.copy(DATA / "gguf/gemma3-vision.mmproj.gguf", tmp_path)
    calls, generate = [], Answerer._generate
    monkeypatch.setattr(Answerer, "_generate", lambda *a, **k: calls.append(k) or generate(*a, **k))
    done = command(*words)
    assert done.status == 0 and "pixel_values" in calls[0], done.err


def test_a_picture_that_cannot_be_used(llava, folder):
    def failure(model, picture):
        return command("generate", model, "w9", "--image", llava[0] / picture).failure

    assert "takes no pictures" in failure(folder, "red.png")
    assert "is no picture" in failure(llava[0], "config.json")
    assert "No such file" in failure(llava[0], "absent.png")
    assert "`xpu-llm chat` does" in command("bench", llava[0]).failure
