"""What a request may hold. A field is honoured, or makes no difference, or is refused."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_MOST_STOPS = 16


@dataclass(frozen=True)
class Rule:
    wanted: str
    accepts: Callable[[Any], bool]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def _of_type(kind: type, wanted: str) -> Rule:
    return Rule(wanted, lambda value: isinstance(value, kind))


def _number(low: float, high: float) -> Rule:
    wanted = f"a number from {low} to {high}"
    return Rule(wanted, lambda value: type(value) in (int, float) and low <= value <= high)


def _count(low: int) -> Rule:
    wanted = f"a whole number of at least {low}"
    return Rule(wanted, lambda value: type(value) is int and value >= low)


def _only(*values: Any) -> Rule:
    """For a feature that the server lacks, the values that do not ask for it."""
    wanted = " or ".join([*map(json.dumps, values), "left out"]) + ", as this server has no other"
    return Rule(wanted, lambda value: any(type(value) is type(v) and value == v for v in values))


def _is_stop(value: Any) -> bool:
    stops = [value] if isinstance(value, str) else value
    return _is_list_of(stops, str) and all(stops) and len(stops) <= _MOST_STOPS


def _is_bias(value: Any) -> bool:
    amount = _number(-100, 100)
    return isinstance(value, dict) and all(
        token.isdecimal() and amount.accepts(each) for token, each in value.items()
    )


def _is_tool(tool: Any) -> bool:
    function = tool.get("function", tool)
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str)
    return is_named and tool.get("type") == "function"


_TEXT, _FLAG = _of_type(str, "a string"), _of_type(bool, "true or false")
_OBJECT = _of_type(dict, "an object")
_COMMON = {
    "model": _TEXT,
    "stream": _FLAG,
    "stream_options": _OBJECT,
    "temperature": _number(0, 2),
    "top_p": _number(0, 1),
    "top_k": _count(-1),
    "repetition_penalty": _number(0.01, 100),
    "seed": Rule("a whole number", lambda value: type(value) is int),
    # These only label a request.
    "user": _TEXT,
    "metadata": _OBJECT,
    "prompt_cache_key": _TEXT,
    "safety_identifier": _TEXT,
    "service_tier": _only("auto", "default"),
    "store": _only(False),
}
_COMPLETING = {
    "max_tokens": _count(1),
    "stop": Rule(f"a string or a list of up to {_MOST_STOPS}, none of them empty", _is_stop),
    "frequency_penalty": _number(-2, 2),
    "presence_penalty": _number(-2, 2),
    "logit_bias": Rule("an object of token ids and numbers from -100 to 100", _is_bias),
    "n": _only(1),
    "logprobs": _only(False),
}
_TOOLS = {
    "tools": Rule(
        "a list of functions with names",
        lambda value: _is_list_of(value, dict) and all(map(_is_tool, value)),
    ),
    "tool_choice": _only("auto"),
    "parallel_tool_calls": _only(True),
}
CHAT = {
    "messages": Rule("a list of objects", lambda value: _is_list_of(value, dict)),
    "max_completion_tokens": _count(1),
    "chat_template_kwargs": _OBJECT,
    "response_format": _only({"type": "text"}),
} | (_COMMON | _COMPLETING | _TOOLS)
COMPLETION = {"prompt": _TEXT, "best_of": _only(1), "echo": _only(False)} | _COMMON | _COMPLETING
RESPONSE = {
    "input": Rule(
        "a string or a list of objects",
        lambda value: isinstance(value, str) or _is_list_of(value, dict),
    ),
    "instructions": _TEXT,
    "max_output_tokens": _count(1),
} | (_COMMON | _TOOLS)


def check_fields(body: dict[str, Any], rules: dict[str, Rule]) -> None:
    """The first of the `rules` is for the one field that is required. A null is as good as none."""
    try:
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("The request holds half of a surrogate pair, or a NaN.") from None
    if not body.get(required := next(iter(rules))):
        raise ValueError(f"`{required}` is missing or empty. It must be {rules[required].wanted}.")
    for name, value in body.items():
        if value is not None and name not in rules:
            raise ValueError(f"This server does not support `{name}`. Leave it out.")
        if value is not None and not rules[name].accepts(value):
            raise ValueError(
                f"`{name}` is {json.dumps(value):.60}, and must be {rules[name].wanted}."
            )


def check_messages(messages: list[dict[str, Any]]) -> None:
    """Transformers would drop a picture without a word."""
    for index, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise ValueError(f'Message {index} needs a `role`, such as "user".')
        for name in "function_call", "audio":
            if message.get(name):
                raise ValueError(f"This server does not support the `{name}` of message {index}.")
        content = message.get("content")
        if content is None and message["role"] == "assistant":
            continue
        is_text = isinstance(content, str) or (
            _is_list_of(content, dict)
            and all(
                part.get("type") in ("text", "input_text", "output_text")
                and isinstance(part.get("text"), str)
                for part in content or ()
            )
        )
        if not is_text:
            raise ValueError(
                f"The `content` of message {index} must be a string or a list of text parts. This "
                "server takes only text."
            )
