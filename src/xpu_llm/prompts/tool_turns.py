"""Puts tools, calls and their results in the form that a chat template takes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import groupby, takewhile
from typing import Any

from .habits import REASONING_KEYS, Habits, Message

CallWriter = Callable[[str, str], str]
"""From a tool's name, and arguments as JSON, to the text of a call."""

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write this with its name and arguments, and then wait for its result:
{example}"""


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_tools_as_text(messages: list[Message], tools: Any, write: CallWriter) -> list[Message]:
    listed = "\n".join(_as_json(each["function"]) for each in tools)
    text = _INSTRUCTIONS.format(tools=listed, example=write("NAME", '{"ARGUMENT": VALUE}'))
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _with_calls_as_text(messages: list[Message], write: CallWriter) -> Iterator[Message]:
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for message in map(dict, run):
            functions = [each["function"] for each in message.pop("tool_calls", ())]
            calls = [write(each["name"], _as_json(each["arguments"])) for each in functions]
            yield message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each is followed by its own result."""
    moved = set()
    for index, message in enumerate(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            yield from [] if index in moved else [message]
            continue
        following = range(index + 1, len(messages))
        results = list(takewhile(lambda i: messages[i]["role"] == "tool", following))
        by_id = {messages[i].get("tool_call_id"): i for i in results}
        # Without an id for each, their order is all that pairs them.
        is_named = len(by_id) == len(results) and None not in by_id
        for place, call in enumerate(calls):
            start = {"role": "assistant", "content": ""} if place else message
            yield start | {"tool_calls": [call]}
            own = by_id.get(call.get("id")) if is_named else next(iter(results[place:]), None)
            if own is not None:
                moved.add(own)
                yield messages[own]


def _short(name: Any) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", name := str(name)):
        return name
    return hashlib.sha256(name.encode()).hexdigest()[:9]


def _in_form(message: Message, habits: Habits) -> Message:
    message = deepcopy(message)
    if habits.needs_short_ids and message["role"] == "tool":
        message["tool_call_id"] = _short(message.get("tool_call_id"))
    for call in message.get("tool_calls", ()):
        if habits.needs_short_ids:
            call["id"] = _short(call.get("id"))
        if habits.needs_text_arguments:
            call["function"]["arguments"] = _as_json(call["function"]["arguments"])
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
    if reasoning and "tool_calls" in message and not habits.takes_reasoning_and_text:
        both = "\n\n".join(filter(None, [reasoning, message["content"]]))
        message |= dict.fromkeys(REASONING_KEYS, both) | {"content": ""}
    return message


def _whole(tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(tool["function"])
    function.setdefault("description", "")
    function["parameters"] = {"type": "object", "properties": {}} | function.get("parameters", {})
    return tool | {"function": function}


def fitted(
    messages: list[Message], tools: Any, habits: Habits, write: CallWriter | None
) -> tuple[list[Message], Any]:
    if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
        if habits.sample_call:
            turns = messages if habits.has_parallel_calls else _one_call_a_turn(messages)
            messages = [_in_form(each, habits) for each in turns]
        elif write:
            messages = list(_with_calls_as_text(messages, write))
    if tools and write and not habits.has_tools:
        return _with_tools_as_text(messages, tools, write), None
    return messages, list(map(_whole, tools)) if tools and habits.needs_whole_tools else tools
