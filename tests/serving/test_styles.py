"""Each style of reasoning and tool calls: found, read, and enforced. There is no model here.

The samples are as the families' chat templates write them. check_chat_templates.py has those.
"""

# ruff: noqa: RUF001

import json
import random
import re
from functools import cache

import pytest

from support.styles import (
    ARGUMENTS,
    QUESTION,
    TOOLS,
    allows,
    byte_tokenizer,
    drawn,
    model_of,
    read,
)
from xpu_llm.serving.model import Chat
from xpu_llm.serving.styles.calls import STYLES
from xpu_llm.serving.styles.schemas import Schema

THINK = "<think>\n{}\n</think>\n\n"


def tags(form, json_form=None):
    return lambda values: "".join(
        form % (key, each)
        if isinstance(each, str)
        else (json_form or form) % (key, json.dumps(each))
        for key, each in values.items()
    )


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in value.items()) + "}"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value, separators=",:")


def dsml(section):
    form = '<｜DSML｜parameter name="%s" string="true">%s</｜DSML｜parameter>\n'
    call = '<｜DSML｜invoke name="%s">\n%s</｜DSML｜invoke>\n'
    around = f"<｜DSML｜{section}>\n%s</｜DSML｜{section}>"
    return call, tags(form, form.replace("true", "false")), "", around


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


OBJECT = '{"name": "%s", "arguments": %s}'
DEEPSEEK = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
# A call, its arguments, what is between two, and what is around all.
SAMPLES = {
    "Hermes": (f"<tool_call>\n{OBJECT}\n</tool_call>", as_json, "\n", "%s"),
    "Qwen XML": (
        "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>",
        tags("<parameter=%s>\n%s\n</parameter>\n"),
        "\n",
        "%s",
    ),
    "Llama 3": ('{"name": "%s", "parameters": %s}', as_json, "; ", "%s"),
    "Mistral": ("[TOOL_CALLS]%s[ARGS]%s", as_json, "", "%s"),
    "Mistral with ids": ("[TOOL_CALLS]%s[CALL_ID]abcDEF123[ARGS]%s", as_json, "", "%s"),
    "Mistral list": (OBJECT, as_json, ", ", "[TOOL_CALLS][%s]"),
    "Gemma": ("<|tool_call>call:%s%s<tool_call|>", gemma, "", "%s"),
    "GLM": (
        "<tool_call>%s\n%s</tool_call>",
        tags("<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>\n"),
        "\n",
        "%s",
    ),
    "DeepSeek V3.1": (
        "<｜tool▁call▁begin｜>%s<｜tool▁sep｜>%s<｜tool▁call▁end｜>",
        as_json,
        "",
        DEEPSEEK,
    ),
    "DeepSeek R1": (
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>%s\n```json\n%s\n```<｜tool▁call▁end｜>",
        as_json,
        "\n",
        DEEPSEEK,
    ),
    "DeepSeek V3.2": dsml("function_calls"),
    "DeepSeek V4": dsml("tool_calls"),
    "MiniMax M2": (
        '<invoke name="%s">\n%s</invoke>\n',
        tags('<parameter name="%s">%s</parameter>\n'),
        "",
        "<minimax:tool_call>\n%s</minimax:tool_call>",
    ),
    "Nemotron Nano 2": (OBJECT, as_json, ", ", "<TOOLCALL>[%s]</TOOLCALL>"),
    "Seed": (
        "<seed:tool_call>\n<function=%s>\n%s</function>\n</seed:tool_call>",
        tags("<parameter=%s>%s</parameter>\n"),
        "\n",
        "%s",
    ),
    "gpt-oss": (
        "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>%s",
        as_json,
        "<|end|><|start|>assistant",
        "%s",
    ),
}
SINGLE = ("Llama 3", "gpt-oss")
CALLS = [("get", ARGUMENTS), ("get_time", {})]
every_style = pytest.mark.parametrize("style", SAMPLES)
with_and_without_tokens = pytest.mark.parametrize("has_tokens", [True, False])


def written(style, *calls):
    call, arguments, between, around = SAMPLES[style]
    return around % between.join(call % (name, arguments(values)) for name, values in calls)


def thought(style, text="Hm."):
    if style == "gpt-oss":
        return f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant"
    return THINK.format(text)


def said(style, text):
    return f"<|channel|>final<|message|>{text}" if style == "gpt-oss" else text


@cache
def styled(style, has_tokens=True, opening=""):
    """Its template writes one call, whatever the call is."""
    sample = written(style, ("probe_1", {"key_1": "value 1"}))
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}\n{{ '' }}{% if m.tool_calls %}\n\n"
        f"{{% raw %}}{sample}{{% endraw %}}{{% endif %}}{{% endfor %}}{{# {thought(style)} #}}"
    )
    ends = "<|call|><|python_tag|><|eom_id|><|tool_response><|observation|>"
    model = model_of(byte_tokenizer(template + opening, ends, has_tokens))
    assert model._style.name == style
    return model


def asked(model, tools=TOOLS, **options):
    return model, model.chat_prompt(Chat([QUESTION], tools, **options))


def test_every_style_has_a_sample():
    assert SAMPLES.keys() == {*STYLES, "gpt-oss"}


@every_style
@with_and_without_tokens
def test_calls_are_read(style, has_tokens):
    chat = asked(styled(style, has_tokens))
    assert read(*chat, thought(style) + written(style, *CALLS)) == ("Hm.", "", CALLS)
    assert read(*chat, thought(style) + said(style, "a < b [c]")) == ("Hm.", "a < b [c]", [])
    if style not in SINGLE:
        assert read(*chat, f"So:\n{written(style, CALLS[0])}\n") == ("", "So:", CALLS[:1])


@every_style
def test_a_call_that_is_cut_short_anywhere_is_no_call(style):
    model, prompt = asked(styled(style))
    tokens = model.engine.tokenizer.encode(written(style, ("get", {"city": "Oslo", "days": 2})))
    for end in range(len(tokens)):
        _, text, calls = read(model, prompt, tokens[:end], is_cut=True)
        assert calls in ([], [("get", {"city": "Oslo", "days": 2})])
        assert calls or ("Oslo" in text) == ("Oslo" in model.engine.tokenizer.decode(tokens[:end]))


@every_style
@with_and_without_tokens
def test_a_forced_call_leaves_the_reasoning_free(style, has_tokens):
    chat = asked(styled(style, has_tokens), tool_choice="required")
    free = thought(style, 'Any {"text": <at> all\n')
    assert allows(*chat, free + written(style, CALLS[0])) and allows(
        *chat, written(style, CALLS[1])
    )
    assert allows(*chat, written(style, *CALLS)) == (style not in SINGLE)
    wrong = [{}, {"city": "a", "days": 10}, {"city": "a", "code": "x"}, {"city": "a", "zip": "1"}]
    wrong += [{"city": "a", "more": {"unit": "K"}}]
    # Where no token ends a string, the rest of a wrong call could be more of the city.
    if not has_tokens and SAMPLES[style][1] is not as_json:
        wrong = wrong[:1]
    for text in [said(style, "No."), written(style, ("put", {}))]:
        assert not allows(*chat, free + text)
    assert not any(allows(*chat, written(style, ("get", each))) for each in wrong)


@every_style
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(style):
    chat = asked(styled(style), tool_choice="required", allowed_tools=["get"], is_parallel=False)
    for seed in range(4):
        _, text, ((name, values),) = read(*chat, drawn(*chat, random.Random(seed)))
        assert (text, name, type(values["city"])) == ("", "get", str)
        assert values.get("days", 0) <= 9 and re.fullmatch(r"\d+", values.get("code", "1"))


@every_style
@with_and_without_tokens
def test_a_choice_of_tools_leaves_the_text_free(style, has_tokens):
    chat = asked(styled(style, has_tokens), allowed_tools=["get_time"])
    assert allows(*chat, thought(style) + said(style, "a < b"))
    assert allows(*chat, thought(style) + written(style, CALLS[1]))
    assert not allows(*chat, thought(style) + written(style, CALLS[0]))


@pytest.mark.parametrize("style", ["Hermes", "Llama 3", "gpt-oss"])
def test_a_schema_for_the_text(style):
    schema = Schema.of({"properties": {"a": {"type": "integer"}}, "type": "object"}, True)
    chat, text = asked(styled(style), schema=schema), '{\n  "a": 1\n}'
    assert allows(*chat, thought(style) + said(style, text))
    assert allows(*chat, written(style, CALLS[1]))
    for wrong in '{"a": "b"}', "No.", "{" + " " * 99 + "}":
        assert not allows(*chat, thought(style) + said(style, wrong))
    assert read(*chat, thought(style) + said(style, text)) == ("Hm.", text, [])


def test_a_prompt_that_opens_the_reasoning():
    model = styled("Hermes", opening="<think>")
    answer = "Hm.</think>" + written("Hermes", CALLS[1])
    chat = asked(model, tool_choice="required")
    assert allows(*chat, answer) and read(*chat, answer) == ("Hm.", "", CALLS[1:])
    chat = asked(model, effort="none")
    assert model.engine.tokenizer.decode(chat[1].ids).endswith("<think></think>\n\n")
    assert read(*chat, "a") == ("", "a", [])


def test_a_prompt_that_closes_the_reasoning():
    for style, may_reason in ("Hermes", False), ("gpt-oss", True):
        chat = asked(styled(style, opening=thought(style)), tool_choice="required")
        assert allows(*chat, thought(style) + written(style, CALLS[1])) == may_reason


def test_a_marker_that_is_only_spelled_is_text():
    model, prompt = asked(styled("Hermes"))
    encode, text = model.engine.tokenizer.encode, written("Hermes", CALLS[1])
    assert read(model, prompt, [i for letter in text for i in encode(letter)]) == ("", text, [])


@with_and_without_tokens
def test_a_closing_marker_within_a_string(has_tokens):
    model, prompt = asked(styled("Hermes", has_tokens))
    encode, call = model.engine.tokenizer.encode, ("get", {"city": "</tool_call>"})
    before, inner, after = written("Hermes", call).partition("</tool_call>")
    tokens = encode(before) + [i for letter in inner for i in encode(letter)] + encode(after)
    assert read(model, prompt, tokens) == ("", "", [call])


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [None]}", {"a": [None]}),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"$ref": "#/$defs/Loop"}, "12", 12),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, raw, value):
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    function = {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}}
    chat = asked(styled("Qwen XML"), [{"type": "function", "function": function}])
    assert read(*chat, written("Qwen XML", ("f", {"a": raw})))[2] == [("f", {"a": value})]


def test_llamas_json_is_a_call_only_if_it_names_a_tool():
    chat, call = asked(styled("Llama 3")), written("Llama 3", CALLS[1])
    for text in '{"name": "Ann", "parameters": {}}', '{"a": 1}', f"Like {call}":
        assert read(*chat, text) == ("", text, [])
    assert read(*chat, f"<|python_tag|>{call}<|eom_id|>more") == ("", "", CALLS[1:])


def test_gpt_oss_has_a_preamble_and_a_recipient_in_either_place():
    preamble = "<|channel|>commentary<|message|>I look.<|end|><|start|>assistant"
    call = " to=functions.get_time<|channel|>commentary json<|message|>{}<|call|>more"
    answer = thought("gpt-oss") + preamble + call
    assert read(*asked(styled("gpt-oss")), answer) == ("Hm.", "I look.", CALLS[1:])


def test_no_call_is_read_where_none_may_come():
    model, prompt = asked(styled("Hermes"), tool_choice="none")
    assert "get_time" not in model.engine.tokenizer.decode(prompt.ids)
    assert read(model, prompt, text := written("Hermes", CALLS[1])) == ("", text, [])


def test_the_first_line_keeps_its_indent():
    assert read(*asked(styled("Hermes")), THINK.format("a") + "    b\n") == ("a", "    b", [])


def test_a_schema_whose_alternatives_multiply_is_refused():
    root = {"$defs": {"a": {"anyOf": [{"$ref": f"#/$defs/{i}"} for i in range(9)]}}}
    root["$defs"] |= dict.fromkeys("012345678", root["$defs"]["a"])
    with pytest.raises(ValueError, match="alternatives"):
        Schema.of(root | {"$ref": "#/$defs/a"}, True).choices()


def test_a_schema_cannot_point_outside_itself():
    with pytest.raises(ValueError, match="must point into its own schema"):
        asked(styled("Hermes"), schema=Schema.of({"items": {"$ref": "other.json"}}, True))
