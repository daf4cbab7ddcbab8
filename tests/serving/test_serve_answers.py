"""From an answer's tokens to its text, reasoning and tool calls, in each API's form."""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from tokenizers import Tokenizer, decoders, models

from support import chat
from support.chat import CHATML, engine_of, http_of, letter_tokenizer, openai_of, scripted
from xpu_llm.serving import decoding
from xpu_llm.serving.stops import StopFilter

GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
ARGUMENTS = {"city": "  Oslo", "days": 2}
CALLS = {
    "qwen3": f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': ARGUMENTS})}\n</tool_call>",
    "qwen3_5_moe_text": "<tool_call>\n<function=f>\n<parameter=city>\n  Oslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|tool_call>call:f{city:<|"|>  Oslo<|"|>,days:2}<tool_call|>',
}
FUNCTION = {"name": "f", "parameters": {"properties": {"days": {"type": "integer"}}}}
CHAT = {
    "model": "tiny",
    "messages": [{"role": "user", "content": "hi"}],
    "tools": [{"type": "function", "function": FUNCTION}],
}
RESPONSE = {"model": "tiny", "input": "hi", "tools": [{"type": "function", **FUNCTION}]}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    tokenizer = letter_tokenizer(CHATML)
    tokenizer.add_tokens(GEMMA, special_tokens=True)
    with engine_of(scripted(tmp_path_factory.mktemp("model"), tokenizer=tokenizer)) as engine:
        yield engine


@pytest.fixture
def saying(engine, monkeypatch):
    @contextmanager
    def saying(text, model_type="qwen3"):
        """Gives a client, to whose every request the model answers `text`."""
        model = SimpleNamespace(config=SimpleNamespace(model_type=model_type))
        think = "{# <|channel>thought #}" if model_type == "gemma4" else ""
        template = CHATML.replace("think>", "t>") + think if think else CHATML
        monkeypatch.setattr(engine.tokenizer, "chat_template", template)
        with (
            chat.saying(engine, text),
            mock.patch.object(engine, "model", model),
            http_of(engine) as http,
        ):
            yield openai_of(http)

    return saying


def answers(client, **options):
    """The reasoning, text, calls and finish reason, which a stream must agree on."""
    with client.chat.completions.with_streaming_response.create(**CHAT, **options) as reply:
        (whole,) = ChatCompletion.model_validate(reply.json()).choices
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    with client.chat.completions.with_streaming_response.create(**CHAT, **options) as reply:
        *lines, last = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
    *chunks, usage = map(ChatCompletionChunk.model_validate_json, lines)
    assert last == "[DONE]" and usage.usage.completion_tokens and not usage.choices

    def summary(parts, reason):
        texts = (
            "".join(getattr(p, k, "") or "" for p in parts)
            for k in ("reasoning_content", "content")
        )
        calls = [call for part in parts for call in part.tool_calls or ()]
        assert [getattr(call, "index", i) for i, call in enumerate(calls)] == [*range(len(calls))]
        assert len({call.id for call in calls}) == len(calls)
        return *texts, [(c.function.name, json.loads(c.function.arguments)) for c in calls], reason

    streamed = summary([c.choices[0].delta for c in chunks], chunks[-1].choices[0].finish_reason)
    assert streamed == summary([whole.message], whole.finish_reason)
    return streamed


@pytest.mark.parametrize("model_type", CALLS)
def test_reasoning_and_tool_calls(saying, model_type):
    think = (
        "<|channel>thought\nh m\n<channel|>" if model_type == "gemma4" else "<think>\nh m</think>"
    )
    with saying(f"{think}\n\no k\n{CALLS[model_type]}\n{CALLS[model_type]}", model_type) as client:
        assert answers(client) == ("h m", "o k", [("f", ARGUMENTS)] * 2, "tool_calls")


def test_a_tokenizers_own_response_template_comes_first(saying, engine, monkeypatch):
    fields = {"thinking": {"open": "(", "close": ")"}, "content": {}}
    template = {"start_anchor": "assistant\n", "fields": fields}
    monkeypatch.setattr(engine.tokenizer, "response_template", template)
    with saying("(a)b") as client:
        assert answers(client) == ("a", "b", [], "stop")


BROKEN = ["{oops}", '{"arguments": {}}', "[1]", '{"name": "f", "parameters": {"a": 1}}']


@pytest.mark.parametrize("call", [*BROKEN, '{"name": "f", "arguments": "oops"}'])
@pytest.mark.parametrize("before", ["a", "a.\n", "a <"])
def test_a_broken_call_comes_as_text(saying, call, before):
    with saying(text := f"{before}<tool_call>{call}</tool_call> b") as client:
        assert answers(client) == ("", text, [], "stop")


def test_a_call_that_the_model_ends_too_soon_comes_as_text(saying):
    text = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\nha"
    with saying(f"<think>hm</think>{text}", "qwen3_5_text") as client:
        assert answers(client) == ("hm", text, [], "stop")


def test_special_tokens_stay_out_of_a_parsed_answer(saying):
    with saying("a<|im_start|>b") as client:
        assert answers(client) == ("", "ab", [], "stop")


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_moe_text"])
def test_a_call_that_is_cut_short_comes_as_text(saying, model_type):
    with saying(CALLS[model_type], model_type) as client:
        assert answers(client, max_tokens=65) == ("", CALLS[model_type][:65], [], "length")


def test_stop_strings_are_not_for_the_reasoning(saying):
    with saying("<think>a.b</think>c.d") as client:
        assert answers(client, stop=".") == ("a.b", "c", [], "stop")


def test_a_response_has_an_item_for_each_part(saying):
    with saying(f"<think>hm</think>ok{CALLS['qwen3']}") as client:
        with client.responses.with_streaming_response.create(**RESPONSE) as reply:
            whole = Response.model_validate(reply.json())
        with client.responses.with_streaming_response.create(**RESPONSE, stream=True) as reply:
            lines = [line.partition(": ")[2] for line in reply.iter_lines() if line]
        # This helper builds the response up from the events.
        with client.responses.stream(**RESPONSE) as stream:
            assert stream.get_final_response().output_text == "ok"
    events = list(map(TypeAdapter(ResponseStreamEvent).validate_json, lines[1::2]))
    assert [(each.sequence_number, each.type) for each in events] == list(enumerate(lines[::2]))
    done = [each for each in events if each.type == "response.output_item.done"]
    assert [each.output_index for each in done] == [0, 1, 2]
    for output in whole.output, events[-1].response.output, [each.item for each in done]:
        reasoning, message, call = output
        assert (reasoning.content[0].text, message.content[0].text) == ("hm", "ok")
        assert (call.name, json.loads(call.arguments)) == ("f", ARGUMENTS)


def test_the_form_of_completions_and_models(saying):
    with saying("<think>a") as client:
        create = client.completions.with_streaming_response.create
        with create(model="tiny", prompt="a") as reply:
            assert Completion.model_validate(reply.json()).choices[0].text == "<think>a"
        with create(model="tiny", prompt="a", stream=True) as reply:
            *_, end, last = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        assert (Completion.model_validate_json(end).choices[0].finish_reason, last) == (
            "stop",
            "[DONE]",
        )
        assert Model.model_validate(client.models.list().data[0].to_dict()).id == "tiny"


def test_text_is_held_back_only_while_it_may_start_a_stop_string():
    stops = StopFilter(["aab", "ca"])
    assert list(map(stops.feed, ["xa", "y", "aa", "a", "b"])) == ["x", "ay", "", "a", ""]
    assert stops.found == "aab"


@given(
    st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=7), max_size=3)
)
def test_stop_strings_are_found_across_pieces(pieces, strings):
    stops, text, shown = StopFilter(strings), "", ""
    for piece in pieces:
        text, shown = text + piece, shown + stops.feed(piece)
        starts = [text.index(each) for each in strings if each in text]
        assert bool(stops.found) == bool(starts)
        if starts:
            assert shown == text[: min(starts)]
            return
    assert shown + stops.flush() == text


@pytest.mark.parametrize(
    ("data", "text"),
    [("é字".encode(), "é字"), ("é字".encode()[:-1], "é��"), (b"\xc3\xa9\xffa", "é�a")],
)
def test_characters_that_take_several_tokens(data, text):
    assert "".join(detokenized(data)) == text


def test_invalid_bytes_do_not_pile_up():
    *pieces, last = detokenized(b"\xff" * 1000)
    assert "".join(pieces) + last == "�" * 1000 and len(last) < 100


def detokenized(data):
    names = ["a" if byte == ord("a") else f"<0x{byte:02X}>" for byte in range(256)]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.decoder = decoders.ByteFallback()
    vocabulary = decoding.Vocabulary(transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    decoder = decoding.Detokenizer(vocabulary, continues=False)
    events = [event for byte in data for event in decoder.feed(byte)] + decoder.finish()
    return [each.text for each in events]
