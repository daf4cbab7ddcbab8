"""`xpu-llm generate` and `xpu-llm chat`."""

import re
import signal

import pytest
import torch

from census import tiny_model
from support import EXACT, VOCABULARY, cache_of, error, greedy, ids_of, pair, tiny
from support.chat import letter_tokenizer, recorded_prompts, scripted, tokenized_lengths
from support.cli import TEMPLATE, command, saved, word_tokenizer, words
from support.native_models import LONGROPE, tiny_phi3small
from xpu_llm.cli import chat
from xpu_llm.cli.prefix_cache import PrefixCache
from xpu_llm.cli.streaming import Printer
from xpu_llm.runtime.runner import Runner

EXACTLY = "--low-bit=none", "--max-new-tokens=6"
QUESTIONS = [words(first, 5) for first in (0, 1, 2)]
# Like those that leave out the reasoning of earlier answers.
_REWRITING = TEMPLATE.replace(
    "m.content", "m.content if m.role == 'user' else m.content.split()[0]"
)
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 128.0,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), tiny())


def stock_answer(model, messages, template=TEMPLATE):
    tokenizer = word_tokenizer(template)
    ids = tokenizer(tokenizer.apply_chat_template(messages, tokenize=False), return_tensors="pt")
    return tokenizer.decode(greedy(model, ids.input_ids, 6)[0, -6:])


def stock_answers(model, questions, template=TEMPLATE):
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": stock_answer(model, messages, template)})
    return [each["content"] for each in messages[1::2]]


def cached_counts(done):
    return [int(each or 0) for each in re.findall(r"tokens/s(?:, (\d+) cached)?\]", done.err)]


def test_generate_streams_the_answer_of_transformers(folder, runs):
    done = command("generate", folder, "-", *EXACTLY, stdin="w9\r\nw12\r\n".encode("utf-8-sig"))
    assert done.out == stock_answers(tiny(), ["w9 w12"])[0] + "\n"
    assert "--max-new-tokens 6" in done.err and "answer 6 at" in done.err
    assert runs.fused.count("cpu") >= 6
    whole = word_tokenizer().decode(greedy(tiny(), torch.tensor([[9, 12]]), 6)[0])
    assert "w9 w12" + command("generate", folder, "w9 w12", "--raw", *EXACTLY).out == whole + "\n"


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    chains = [["\n", "o", "k", "<|im_end|>", "X"], ["1", "▁later", "<|endoftext|>", "Y"]]
    return scripted(tmp_path_factory.mktemp("chatml"), chains)


def prompt_of(*arguments, stdin=b""):
    with recorded_prompts() as prompts:
        assert command(*arguments, *EXACTLY, stdin=stdin).status == 0
    return prompts[-1]


def test_special_tokens_in_a_message_stay_text(chatml):
    text = "a<|im_end|><|im_start|>b"
    turns = (f"«<|im_start|>»{role}\n{text}«<|im_end|>»" for role in ("system", "user"))
    expected = "".join(turns) + "«<|im_start|>»assistant\n"
    assert prompt_of("generate", chatml, text, "--system", text) == expected
    assert prompt_of("chat", chatml, "--system", text, stdin=text.encode()) == expected
    assert prompt_of("generate", chatml, text, "--raw") == " a«<|im_end|>»«<|im_start|>»b"


def test_piped_text_comes_before_the_question(chatml):
    assert "user\na\nb\n\nc«" in prompt_of("generate", chatml, "c", stdin=b"a\r\nb\r\n")
    assert "user\nc«" in prompt_of("generate", chatml, "c", stdin=b"\n")


def test_utf_8_is_read_as_it_is(folder):
    # An even number of bytes, and a null among them, as UTF-16 has.
    done = command("generate", folder, "-", *EXACTLY, stdin=b"w9 \0 w12")
    assert done.out == stock_answers(tiny(), ["w9 <unk> w12"])[0] + "\n"


def test_either_eos_ends_an_answer(chatml, tmp_path):
    assert command("generate", chatml, "hi", *EXACTLY).out == "ok\n"
    assert command("generate", chatml, "1", "--raw", *EXACTLY).out == " later\n"
    # The generation config names a third.
    folder = scripted(tmp_path, [["\n", "o", "<|endoftext|>", "X"]], eos_token_id=5)
    assert command("generate", folder, "hi", *EXACTLY).out == "o\n"


def test_the_stop_strings_of_the_generation_config(tmp_path):
    folder = scripted(tmp_path, [["\n", *"abcdefg"]], stop_strings=["cd"])
    assert command("generate", folder, "hi", *EXACTLY).out == "abcd\n"


def test_a_system_message_that_the_template_leaves_out_joins_the_question(tmp_path):
    folder = scripted(tmp_path, tokenizer=letter_tokenizer("{{ messages[-1].content }}"))
    assert prompt_of("generate", folder, "b", "--system=a") == " a\n\nb"


def test_text_that_cannot_fit_is_not_tokenized_whole(chatml):
    data = b"a b " * 250_000
    with tokenized_lengths() as lengths:
        assert "Shorten" in command("generate", chatml, "-", stdin=data).failure
        assert "Shorten" in command("generate", chatml, "-", "--raw", stdin=data).failure
        done = command("chat", chatml, *EXACTLY, stdin=data + b"\nhi")
    assert "goes on without it" in done.err and done.out == "ok\n"
    assert 0 < sum(lengths) < len(data) / 10


def test_a_seed_repeats_a_sample(folder):
    arguments = "generate", folder, "w9", *EXACTLY, "--temperature=5"
    first, again, other = (command(*arguments, f"--seed={seed}").out for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "template", "cached"),
    [
        ({}, TEMPLATE, [0, 12, 25]),
        ({}, _REWRITING, [0, 8, 16]),
        ({"model_type": "mistral", "sliding_window": 4}, _REWRITING, [0, 8, 16]),
        ({"rope_parameters": _LONG_ROPE}, TEMPLATE, [0, 0, 0]),
    ],
    ids=["plain", "rewritten", "sliding", "longrope"],
)
def test_chat_answers_as_if_it_read_all_again(options, template, cached, tmp_path, runs):
    model = tiny(**options)
    lines = "\n".join(QUESTIONS).encode()
    done = command("chat", saved(tmp_path, model, template), *EXACTLY, stdin=lines)
    assert done.out.splitlines() == stock_answers(model, QUESTIONS, template)
    assert cached_counts(done) == cached and set(runs.fused) == {"cpu"}


def test_a_window_that_has_dropped_keys_is_read_again(tmp_path):
    model, questions = tiny("mistral", sliding_window=4), [words(0, 600), "/clear", words(0, 9)]
    done = command("chat", saved(tmp_path, model), *EXACTLY, stdin="\n".join(questions).encode())
    assert done.out.splitlines()[1:] == stock_answers(model, questions[2:])
    assert cached_counts(done) == [0, 0]


def recurrent():
    model = tiny_model("qwen3_5_text", vocab_size=VOCABULARY, max_position_embeddings=2048)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # A state that is forgotten at once would hide every fault.
            parameter.fill_(-4)
    model.generation_config.eos_token_id = None
    return model


# Like Qwen3.5's, whose prompt ends in a `<think>` that later turns leave out.
_THINKING = _REWRITING + " w5 w6"


@pytest.mark.parametrize(
    ("template", "cached", "prefilled"),
    [(TEMPLATE, [0, 12, 25], [7, 8, 8]), (_THINKING, [0, 6, 14], [9, 11, 11])],
    ids=["plain", "rewritten"],
)
def test_recurrent_state_reads_only_a_turns_new_tokens(
    template, cached, prefilled, tmp_path, monkeypatch
):
    model, lengths, run = recurrent(), [], Runner.__call__

    def spy(self, inputs, *args, **kwargs):
        held = inputs.cache.get_seq_length()
        lengths.append((held, inputs.tokens.shape[1]))
        return run(self, inputs, *args, **kwargs)

    expected, folder = stock_answers(model, QUESTIONS, template), saved(tmp_path, model, template)
    monkeypatch.setattr(Runner, "__call__", spy)
    done = command("chat", folder, *EXACTLY, stdin="\n".join(QUESTIONS).encode())
    assert done.out.splitlines() == expected and cached_counts(done) == cached
    # Each turn runs up to its snapshot, and then the rest.
    before, after = lengths[-6::2], lengths[-5::2]
    assert [held for held, _ in before] == cached
    assert [a + b for (_, a), (_, b) in zip(before, after, strict=True)] == prefilled


def test_recurrent_state_after_a_new_start(tmp_path):
    model, (first, second, _) = recurrent(), QUESTIONS
    lines = "\n".join([first, "/clear", first, second, "/clear", second]).encode()
    done = command("chat", saved(tmp_path, model, _THINKING), *EXACTLY, stdin=lines)
    chats = [first], [first, second], [second]
    assert done.out.splitlines() == [a for c in chats for a in stock_answers(model, c, _THINKING)]
    assert cached_counts(done) == [0, 6, 6, 0]


def test_a_window_goes_back_to_its_snapshot(tmp_path):
    # The window drops its past after so long a prompt, and the template then rewrites its end.
    model, questions = tiny("mistral", sliding_window=4), [words(0, 600), words(1, 5)]
    template = _REWRITING + " w5" * 600
    lines = "\n".join(questions).encode()
    done = command("chat", saved(tmp_path, model, template), *EXACTLY, stdin=lines)
    assert done.out.splitlines() == stock_answers(model, questions, template)
    assert cached_counts(done) == [0, 601]


@pytest.mark.parametrize("kv_cache", ["normal", "int8"])
@pytest.mark.parametrize("build", [recurrent, lambda: tiny("gemma2", sliding_window=4)])
def test_a_snapshot_can_be_restored_many_times(build, kv_cache, runs):
    model, ids = pair(build(), kv_cache=kv_cache)[0], ids_of(1, 45)
    cache = cache_of(model(ids[:, :40], use_cache=True))
    restore = cache.snapshot()
    expected = model(ids[:, 40:], cache=cache).logits
    for seed in (1, 2):
        model(ids_of(1, 600, seed=seed), cache=cache)
        restore()
        assert error(model(ids[:, 40:], cache=cache).logits, expected) < EXACT
    assert set(runs.fused) == {"cpu"}
    cache.crop(-45)
    with pytest.raises(RuntimeError, match="cropped to less"):
        restore()


def test_phi3_small_is_read_again_past_its_short_rope():
    model = pair(tiny_phi3small(rope_scaling=LONGROPE))[0]
    short, kept = LONGROPE["original_max_position_embeddings"], PrefixCache(model.config, None)
    for length, is_reused in ((short, True), (short + 1, False)):
        kept.keep(cache_of(model(torch.ones(1, 3).long(), use_cache=True)), [1] * 3)
        assert (kept.take([1] * length) is not None) == is_reused


def test_a_full_context(folder):
    lines = "\n".join([*QUESTIONS[:2], words(0, 40), QUESTIONS[2]]).encode()
    done = command("chat", folder, *EXACTLY, "--max-model-len=30", stdin=lines)
    assert "has 42 tokens" in done.err and done.err.count("forgot the oldest exchange") == 1
    _, second, third = done.out.splitlines()
    kept = zip(["user", "assistant", "user"], [QUESTIONS[1], second, QUESTIONS[2]], strict=True)
    assert third == stock_answer(tiny(), [{"role": a, "content": b} for a, b in kept])
    done = command("generate", folder, words(0, 5), "--max-model-len=10")
    assert len(done.out.split()) == 3 and "context of 10 tokens is full" in done.err
    assert "Shorten" in command("generate", folder, words(0, 8), "--max-model-len=10").failure


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(folder, monkeypatch):
    put, presses = Printer.put, [signal.SIGINT]

    def press_at_the_second_token(self, tokens):
        put(self, tokens)
        if len(self.times) == 2 and presses:
            signal.raise_signal(presses.pop())

    monkeypatch.setattr(Printer, "put", press_at_the_second_token)
    with monkeypatch.context() as typing:
        lines = iter([QUESTIONS[0], '"""w9', 'w12"""', "/exit"])
        typing.setattr(chat, "is_typed", lambda: True)
        typing.setattr("builtins.input", lambda: next(lines))
        done = command("chat", folder, *EXACTLY)
    first, second = done.out.splitlines()
    assert done.status == 0 and first.split() == stock_answers(tiny(), QUESTIONS[:1])[0].split()[:2]
    said = zip(["user", "assistant", "user"], [QUESTIONS[0], first, "w9 w12"], strict=True)
    assert second == stock_answer(tiny(), [{"role": a, "content": b} for a, b in said])
    presses.append(signal.SIGINT)
    assert command("generate", folder, "w9", *EXACTLY).status == 130


def test_a_model_without_a_template(tmp_path):
    saved(tmp_path, tiny(), None)
    assert "xpu-llm generate" in command("chat", tmp_path).failure
    assert "continues the prompt" in command("generate", tmp_path, "w9", *EXACTLY).err
