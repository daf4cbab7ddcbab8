"""Each API by its spec, through the `openai` and `anthropic` packages."""

import base64
import json
import logging

import anthropic
import numpy as np
import openai
import pydantic
import pytest
import torch
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families

from support import tiny
from support.chat import anthropic_of, engine_of, http_of, openai_of, saying
from support.styles import EOS, byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEMPLATE = (
    "{{ tools | map(attribute='function.name') | join(',') if tools }}{{ reasoning_effort }}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}, "hot": {"type": "boolean"}},
    "required": ["unit", "hot"],
    "additionalProperties": False,
}
VALUES = {"unit": "C", "hot": True}
CALL = f'<tool_call>{{"name": "get", "arguments": {json.dumps(VALUES)}}}</tool_call>'
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in ("get", "put")]
HI = [{"role": "user", "content": "hi"}]
CHAT = {"model": "tiny", "messages": HI}
CHAT_TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
MESSAGE = CHAT | {"max_tokens": 400}
MESSAGE_TOOLS = [{"name": each["name"], "input_schema": SCHEMA} for each in FUNCTIONS]
# A random model would not end its reasoning.
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}


class Weather(pydantic.BaseModel):
    hot: bool


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer(TEMPLATE)
    tiny(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder / "tokenizer")
    with engine_of(folder, cache_tokens=1024) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with http_of(engine) as http:
        yield http


@pytest.fixture
def client(http):
    return openai_of(http)


@pytest.fixture
def claude(http):
    return anthropic_of(http)


def checked(kind, reply):
    """The clients take any JSON. Their types do not."""
    return pydantic.TypeAdapter(kind).validate_python(reply.to_dict(mode="json"))


def logprobs_of(engine, ids):
    return engine.model(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_a_list_of_prompts_with_several_answers_each(engine, client):
    options = {"model": "tiny", "max_tokens": 4, "logit_bias": {engine.endings[0]: -100}}
    alone = [client.completions.create(prompt=each, **options).choices[0].text for each in "ab"]
    ids = [engine.tokenizer.encode(each) for each in "ab"]
    for prompts in ["a", "b"], ids:
        reply = client.completions.create(prompt=prompts, n=2, **options)
        assert [(c.index, c.text) for c in reply.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 16)
    assert client.completions.create(prompt=ids[0], **options).choices[0].text == alone[0]


def test_several_answers_differ_and_a_stream_keeps_them_apart(client):
    options = CHAT | {
        "n": 3,
        "max_tokens": 8,
        "temperature": 2,
        "seed": 1,
        "extra_body": NO_THOUGHT,
    }
    whole = [each.message.content for each in client.chat.completions.create(**options).choices]
    with client.chat.completions.stream(**options) as stream:
        choices = [
            each for event in stream if event.type == "chunk" for each in event.chunk.choices
        ]
    streamed = ["".join(c.delta.content or "" for c in choices if c.index == i) for i in range(3)]
    assert streamed == whole and len(set(whole)) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_as_the_model_does(engine, client, stream):
    ids = engine.tokenizer.encode("a é b")
    options = {"echo": True, "logprobs": 2, "max_tokens": 1, "stream": stream}
    reply = client.completions.create(model="tiny", prompt="a é b", **options)
    choices = [each.choices[0] for each in (reply if stream else [reply])]
    tokens, values, top, offsets = (
        [each for choice in choices for each in getattr(choice.logprobs, key)]
        for key in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    expected = logprobs_of(engine, ids)
    chosen = [*expected[range(len(ids) - 1), ids[1:]].tolist(), expected[-1].max().item()]
    assert values[0] is top[0] is None and values[1:] == pytest.approx(chosen, abs=1e-4)
    assert [max(each.values()) for each in top[1:]] == pytest.approx(expected.amax(-1), abs=1e-4)
    assert tokens[:4] == ["a", " ", r"bytes:\xc3", r"bytes:\xa9"] and offsets == [
        0,
        1,
        2,
        2,
        3,
        4,
        5,
    ]
    assert "".join(each.text for each in choices).startswith("a é b")


def test_a_text_is_scored_without_an_answer_or_with_one_that_ends_at_once(engine, client):
    options = {"model": "tiny", "prompt": "ab", "echo": True, "logprobs": 0}
    (choice,) = client.completions.create(**options, max_tokens=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("ab", ["a", "b"])
    with saying(engine, ""):
        (choice,) = client.completions.create(**options, max_tokens=1).choices
    assert (choice.text, choice.logprobs.tokens) == ("ab", ["a", "b", EOS])


def test_a_chats_logprobs_are_those_of_its_content(engine, client):
    with saying(engine, "<think>hm</think>\né!") as prompts:
        reply = client.chat.completions.create(**CHAT, logprobs=True, top_logprobs=3)
        response = client.responses.create(model="tiny", input="hi", top_logprobs=3)
    ids = engine.tokenizer.encode(f"{prompts[0]}<think>hm</think>\né!")
    expected = logprobs_of(engine, ids)[range(-4, -1), ids[-3:]]
    for scores in (
        checked(ChatCompletion, reply).choices[0].logprobs.content,
        checked(Response, response).output[1].content[0].logprobs,
    ):
        assert bytes(byte for each in scores for byte in each.bytes) == "é!".encode()
        assert [each.logprob for each in scores] == pytest.approx(expected, abs=1e-4)
        assert [len(each.top_logprobs) for each in scores] == [3] * 3
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2


def test_min_p(client):
    def text(**options):
        return client.completions.create(model="tiny", prompt="a", max_tokens=8, **options).choices

    assert text(temperature=2, extra_body={"min_p": 1}) == text() != text(temperature=2, seed=1)


def test_each_api_counts_cached_tokens(client, claude):
    messages = [{"role": "user", "content": "cached " * 20}]
    first, second = (
        client.chat.completions.create(model="tiny", messages=messages, max_tokens=1).usage
        for _ in range(2)
    )
    cached = second.prompt_tokens_details.cached_tokens
    assert first.prompt_tokens_details.cached_tokens == 0 and cached >= 128
    usage = client.responses.create(model="tiny", input=messages, max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens == cached
    usage = claude.messages.create(model="tiny", messages=messages, max_tokens=1).usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (
        cached,
        first.prompt_tokens - cached,
    )
    counts = [
        claude.messages.count_tokens(model="tiny", messages=messages),
        client.responses.input_tokens.count(model="tiny", input=messages),
    ]
    assert [each.input_tokens for each in counts] == [first.prompt_tokens] * 2


def test_a_random_model_keeps_to_a_schema_in_each_api(client, claude):
    options = {"model": "tiny", "extra_body": NO_THOUGHT}
    parsed = [
        client.chat.completions.parse(messages=HI, response_format=Weather, **options)
        .choices[0]
        .message.parsed,
        client.responses.parse(input="hi", text_format=Weather, **options).output_parsed,
        claude.messages.parse(
            messages=HI, max_tokens=400, output_format=Weather, **options
        ).parsed_output,
    ]
    assert [type(each) for each in parsed] == [Weather] * 3
    given = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    text = client.completions.create(model="tiny", prompt="a", extra_body=given).choices[0].text
    assert json.loads(text).keys() == VALUES.keys()
    given = {"type": "json_object"}
    reply = client.chat.completions.create(
        messages=HI, response_format=given, max_tokens=9, **options
    )
    assert reply.choices[0].message.content.startswith("{")


def test_a_schema_that_cannot_be_enforced_is_refused(client):
    schema = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        client.chat.completions.create(
            **CHAT, response_format={"type": "json_schema", "json_schema": schema}
        )


PUT = {"type": "function", "function": {"name": "put"}}


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"get", "put"}),
        (PUT, {"put"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [PUT]}}, {"put"}),
    ],
)
def test_a_random_model_makes_a_forced_call(client, choice, names):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "extra_body": NO_THOUGHT}
    (answer,) = client.chat.completions.create(**CHAT, tools=CHAT_TOOLS, **options).choices
    (call,) = answer.message.tool_calls
    assert call.function.name in names and answer.finish_reason == "tool_calls"
    assert json.loads(call.function.arguments).keys() == VALUES.keys()


def test_forced_calls_in_the_other_apis(client, claude):
    options = {"model": "tiny", "extra_body": NO_THOUGHT}
    tools = [{"type": "function", **each} for each in FUNCTIONS]
    choice = {"type": "function", "name": "put"}
    reply = client.responses.create(input="hi", tools=tools, tool_choice=choice, **options)
    assert [each.name for each in checked(Response, reply).output] == ["put"]
    for choice in (
        {"type": "tool", "name": "put"},
        {"type": "any", "disable_parallel_tool_use": True},
    ):
        reply = claude.messages.create(**MESSAGE | options, tools=MESSAGE_TOOLS, tool_choice=choice)
        (block,) = reply.content
        assert block.input.keys() == VALUES.keys() and block.name == choice.get("name", block.name)


def test_a_choice_of_no_tool_or_of_one_call(engine, client):
    def answer(**options):
        return client.chat.completions.create(**CHAT, tools=CHAT_TOOLS, **options).choices[0]

    with saying(engine, CALL * 2) as prompts:
        assert len(answer().message.tool_calls) == 2
        assert len(answer(parallel_tool_calls=False).message.tool_calls) == 1
        assert answer(tool_choice="none").message.tool_calls is None
    assert ["get,put" in each for each in prompts] == [True, True, False]
    with pytest.raises(openai.BadRequestError, match="'other', which is not in `tools`"):
        answer(tool_choice={"type": "function", "function": {"name": "other"}})


def test_custom_tools_and_namespaces(engine, client):
    custom = {"type": "custom", "name": "patch"}
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [custom]}]
    call = '<tool_call>{"name": "files__patch", "arguments": {"input": "a"}}</tool_call>'
    with saying(engine, call) as prompts:
        *events, last = client.responses.create(model="tiny", input="hi", tools=tools, stream=True)
        (item,) = checked(ResponseStreamEvent, last).response.output
        result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "done"}
        client.responses.create(model="tiny", input=[*HI, item, result], tools=tools)
        tools = [{"type": "custom", "custom": {"name": "files__patch"}}]
        reply = checked(ChatCompletion, client.chat.completions.create(**CHAT, tools=tools))
    assert (item.type, item.namespace, item.name, item.input) == (
        "custom_tool_call",
        "files",
        "patch",
        "a",
    )
    assert all(checked(ResponseStreamEvent, each) for each in events)
    assert f"{call}<|turn|>tool\ndone" in prompts[1]
    assert reply.choices[0].message.tool_calls[0].custom.input == "a"


def test_the_effort_of_reasoning_reaches_the_template(engine, client, claude):
    with saying(engine, "") as prompts:
        client.chat.completions.create(**CHAT, reasoning_effort="xhigh")
        client.responses.create(
            model="tiny", input="hi", reasoning={"effort": "high", "summary": "auto"}
        )
        claude.messages.create(**MESSAGE, output_config={"effort": "high"})
        client.chat.completions.create(**CHAT, reasoning_effort="none")
        claude.messages.create(**MESSAGE, thinking={"type": "disabled"})
    assert all(each.startswith("high") and each.endswith("\n") for each in prompts[:3])
    assert all(each.endswith("<think></think>") for each in prompts[3:])


def test_fields_that_cannot_change_the_answer_are_accepted(engine, client, claude):
    shared = {"user": "a", "metadata": {"a": "b"}, "store": True, "service_tier": "flex"}
    shared |= {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "model": "tiny"}
    prediction = {"type": "content", "content": "a"}
    block = {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}
    with saying(engine, "ok") as prompts:
        client.chat.completions.create(
            messages=HI, prediction=prediction, modalities=["text"], **shared
        )
        client.responses.create(
            input="hi", include=["reasoning.encrypted_content"], truncation="auto", **shared
        )
        messages, edits = [{"role": "user", "content": [block]}], {"edits": []}
        claude.beta.messages.create(
            **MESSAGE | {"messages": messages}, metadata={"user_id": "a"}, context_management=edits
        )
    assert prompts == ["<|turn|>user\nhi<|turn|>assistant\n"] * 3
    with pytest.raises(openai.BadRequestError, match="whole conversation"):
        client.responses.create(model="tiny", input="hi", previous_response_id="a")


def test_an_agents_round_in_anthropics_messages(engine, claude):
    options = MESSAGE | {"tools": MESSAGE_TOOLS, "system": [{"type": "text", "text": "s"}]}
    with saying(engine, said := f"<think>hm</think>ok{CALL}") as prompts:
        whole = checked(Message, claude.messages.create(**options))
        assert all(
            checked(RawMessageStreamEvent, e)
            for e in claude.messages.create(**options, stream=True)
        )
        with claude.messages.stream(**options) as stream:
            streamed = stream.get_final_message()
        result = {
            "type": "tool_result",
            "tool_use_id": whole.content[2].id,
            "content": "no",
            "is_error": True,
        }
        turns = [{"role": "assistant", "content": whole.content}]
        turns += [{"role": "user", "content": [result, {"type": "text", "text": "So?"}]}]
        claude.messages.create(**options | {"messages": HI + turns})
    for message in whole, streamed:
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.name, call.input) == ("hm", "ok", "get", VALUES)
        assert thinking.signature and message.stop_reason == "tool_use"
        assert message.usage.output_tokens == len(engine.tokenizer.encode(said + EOS))
    assert prompts[-1].split("<|turn|>") == [
        *("get,put", "system\ns", "user\nhi", f"assistant\n{said}"),
        *("tool\nError:\nno", "user\nSo?", "assistant\n"),
    ]


def test_why_a_message_ends(engine, claude):
    def ending(**options):
        reply = claude.messages.create(**MESSAGE | options)
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    with saying(engine, "abc"):
        assert ending() == ending(max_tokens=9000) == ("abc", "end_turn", None)
        assert ending(max_tokens=2) == ("ab", "max_tokens", None)
        assert ending(stop_sequences=["x", "bc"]) == ("a", "stop_sequence", "bc")
        long = [{"role": "user", "content": "a" * (engine.longest - 19)}]
        assert ending(messages=long) == ("ab", "model_context_window_exceeded", None)


def test_an_assistants_last_message_is_continued(engine, client, claude):
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    with saying(engine, " so") as prompts:
        assert claude.messages.create(**MESSAGE | {"messages": messages}).content[0].text == " so"
        extra = {"continue_final_message": True}
        reply = client.chat.completions.create(model="tiny", messages=messages, extra_body=extra)
    assert reply.choices[0].message.content == " so"
    assert prompts == ["<|turn|>user\nhi<|turn|>assistant\nIt is"] * 2


def test_embeddings(engine, client):
    def vectors(given, **options):
        reply = client.embeddings.create(model="tiny", input=given, **options)
        return np.array([each.embedding for each in reply.data])

    reply = client.embeddings.create(model="tiny", input=["ab", "c"], encoding_format="float")
    assert checked(CreateEmbeddingResponse, reply).usage.prompt_tokens == 3
    both, ids = np.array([each.embedding for each in reply.data]), engine.tokenizer.encode("ab")
    assert np.linalg.norm(both, axis=1) == pytest.approx(1) and not np.allclose(*both)
    for given in "ab", ids, [ids]:
        assert vectors(given) == pytest.approx(both[:1], abs=1e-5)
    short = both[0, :4] / np.linalg.norm(both[0, :4])
    assert vectors("ab", dimensions=4)[0] == pytest.approx(short, abs=1e-5)


def test_no_address_or_file_that_a_request_names_is_read(client, claude, tmp_path):
    def refusal(url):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        with pytest.raises(openai.BadRequestError) as raised:
            client.chat.completions.create(
                model="tiny", messages=[{"role": "user", "content": content}]
            )
        return raised.value.message

    (file := tmp_path / "a.png").touch()
    assert all("fetches no address" in refusal(each) for each in (file.as_uri(), str(file)))
    assert "not valid base64" in refusal("data:image/png;base64,?")
    assert "only text" in refusal(f"data:image/png;base64,{base64.b64encode(b'a').decode()}")
    content = [{"type": "image", "source": {"type": "url", "url": file.as_uri()}}]
    with pytest.raises(anthropic.BadRequestError, match="fetches no address"):
        claude.messages.create(**MESSAGE | {"messages": [{"role": "user", "content": content}]})


def test_models_in_both_forms(engine, client, claude):
    assert client.models.retrieve("tiny").id == "tiny"
    (card,) = claude.models.list()
    assert checked(ModelInfo, card).max_input_tokens == engine.longest
    with pytest.raises(openai.NotFoundError, match="no model 'a/b'"):
        client.models.retrieve("a/b")


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"metadata": nested(64)}, "more than 64 levels"),
        ({"n": 129}, "128"),
        ({"stop": ["a"] * 17}, "16"),
        ({"prompt": ["a"] * 2049}, "2048"),
        ({"prompt": ["a"] * 17, "n": 128}, "2048"),
        ({"prompt": [-1]}, "token ids"),
        ({"prompt": [10**6]}, "token"),
        ({"max_tokens": 0}, "echo"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "a"}, "suffix"),
    ],
)
def test_limits(http, change, why):
    body = {"prompt": "a", "max_tokens": 1, "metadata": nested(63)}
    assert http.post("/v1/completions", json=body).status_code == 200
    reply = http.post("/v1/completions", json=body | change)
    assert reply.status_code == 400 and why in reply.json()["error"]["message"]


def test_a_prompt_that_is_too_long_is_refused_in_words_that_agents_know(client, claude):
    long = {"messages": [{"role": "user", "content": "a" * 2000}]}
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**CHAT | long)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**MESSAGE | long)


def test_errors_in_anthropics_form(http):
    kind, version = {"Content-Type": "application/json"}, {"anthropic-version": "2023-06-01"}
    replies = {
        "invalid_request_error": http.post("/v1/messages", content="{", headers=kind),
        "not_found_error": http.get("/v1/v1/messages", headers=version),
        "request_too_large": http.post("/v1/messages", content=" " * (17 << 20), headers=kind),
    }
    for name, reply in replies.items():
        assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", name)


ODD = [None, 1, "a", {}, [1], [{"type": "a"}]]


def changed(value):
    """Copies of JSON data, in each of which one value is of another kind."""
    yield from ODD
    if isinstance(value, dict):
        yield from (value | {key: new} for key, each in value.items() for new in changed(each))
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from ([*value[:index], new, *value[index + 1 :]] for new in changed(each))


TEXT = [{"type": "text", "text": "a"}]
USE = {"type": "tool_use", "id": "1", "name": "put", "input": {}}
SMALL = {"properties": {"a": {"type": "string"}}}
BODIES = {
    "chat/completions": {
        "messages": [
            {
                "role": "assistant",
                "content": TEXT,
                "tool_calls": [{"function": {"name": "a", "arguments": "{}"}}],
            }
        ],
        "tools": [{"type": "function", "function": {"name": "put", "parameters": SMALL}}],
        "tool_choice": PUT,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SMALL}},
    },
    "responses": {
        "input": [{"type": "function_call", "call_id": "1", "name": "a", "arguments": "{}"}],
        "tools": [{"type": "custom", "name": "a", "format": {"type": "text"}}],
        "text": {"format": {"type": "json_object"}},
    },
    "messages": {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, USE]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}],
            },
        ],
        "tools": [{"name": "put", "input_schema": SMALL}],
        "tool_choice": {"type": "tool", "name": "put"},
        "thinking": {"type": "adaptive"},
    },
}


@pytest.mark.parametrize("path", BODIES)
def test_no_shape_of_a_body_is_the_servers_fault(engine, http, monkeypatch, path):
    def refuse(jobs):
        raise ValueError("It has reached the engine.")

    monkeypatch.setattr(engine, "prepare", refuse)
    assert "reached" in http.post(f"/v1/{path}", json=BODIES[path]).text
    for body in changed(BODIES[path]):
        assert http.post(f"/v1/{path}", json=body).status_code in (400, 415), body


def test_api_keys_and_origins(engine):
    page = {"Origin": "http://page.example", "Access-Control-Request-Method": "POST"}
    page["Access-Control-Request-Headers"] = "authorization"
    with http_of(engine, keys=["a", "b"], origins=[page["Origin"]]) as http:
        assert (
            openai_of(http, "a").models.list().data and anthropic_of(http, "b").models.list().data
        )
        with pytest.raises(openai.AuthenticationError, match="--api-key"):
            openai_of(http, "c").chat.completions.create(**CHAT)
        with pytest.raises(anthropic.AuthenticationError, match="--api-key"):
            anthropic_of(http, "ab").messages.create(**MESSAGE)
        assert [http.get(each).status_code for each in ("/health", "/metrics")] == [200, 401]
        reply = http.options("/v1/messages", headers=page)
        assert reply.headers["Access-Control-Allow-Origin"] == page["Origin"]
        reply = http.options("/v1/messages", headers=page | {"Origin": "http://other.example"})
        assert reply.status_code == 403 and "--allowed-origin" in reply.text
    with http_of(engine) as http:
        assert http.options("/v1/messages", headers=page).status_code == 403


def test_metrics_and_the_log(engine, caplog, monkeypatch):
    def metrics():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    caplog.set_level(logging.INFO, "uvicorn.requests")
    monkeypatch.setattr(logging.getLogger("uvicorn.requests"), "handlers", [caplog.handler])
    with http_of(engine) as http, saying(engine, "ab"):
        before = metrics()
        openai_of(http).completions.create(model="tiny", prompt="abcd")
        http.get("/a%0Ab")
        after = metrics()
    gains = {key: value - before.get(key, 0) for key, value in after.items()}
    assert gains["xpu_llm_requests_total", "/v1/completions", "200"] == 1
    assert gains["xpu_llm_requests_total", "other", "404"] == 1
    names = "prompt_tokens_total", "answer_tokens_total", "first_token_seconds_count", "pages_used"
    assert [gains[(f"xpu_llm_{name}",)] for name in names] == [4, 3, 1, 0]
    answered, refused = dict.fromkeys(caplog.messages)
    assert "prompt 4 tokens (0 cached), answer 3 tokens" in answered and "tokens/s" in answered
    assert refused.startswith("GET /a b 404")
