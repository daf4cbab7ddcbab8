"""From OpenAI's messages and tools to a prompt."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from jinja2 import TemplateError
from pydantic import AfterValidator, Field

from ...prompts import Message
from ..texts import Engine
from .base import Body, Json

TEXT_PARTS = ("text", "input_text", "output_text")


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """For code that reads a client's JSON, which may have any shape."""
    try:
        yield
    except TemplateError as error:
        raise ValueError(f"The model's chat template refuses these messages: {error}") from error
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"Cannot read {what}: {error!r:.200}") from error


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in TEXT_PARTS and type(part.get("text")) is str
        for part in content
    ):
        return " ".join(part["text"] for part in content)
    raise ValueError(
        "The `content` of a message must be a string or a list of text parts. This server takes "
        "only text."
    )


def _with_parsed_arguments(call: Json) -> Json:
    function = call.get("function") or call
    name, arguments = function["name"], function["arguments"]
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError as error:
            raise ValueError(f"The `arguments` of a tool call are not JSON: {error}") from error
    return call | {"function": function | {"name": name, "arguments": arguments}}


def for_a_template(given: Json) -> Message:
    """It keeps every key, since each template reads its own."""
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(role := message.get("role"), str):
        raise ValueError('A message needs a `role`, such as "user".')
    for name in "function_call", "audio":
        if message.get(name):
            raise ValueError(f"This server does not support a message's `{name}`.")
    if calls := message.pop("tool_calls", None):
        with blaming("a tool call"):
            message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    content = message.get("content", "" if role == "assistant" else None)
    return message | {"content": text_of(content)}


def _nested(tool: Json) -> Json:
    """As templates take it. The Responses API has no `function` around the fields."""
    function = tool.get("function", {key: each for key, each in tool.items() if key != "type"})
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str)
    if not is_named or tool.get("type") != "function":
        raise ValueError('A tool must have the `type` "function", and a `name`.')
    return tool if "function" in tool else {"type": "function", "function": function}


class Conversation(Body):
    tools: list[Annotated[Json, AfterValidator(_nested)]] = Field([], fail_fast=True)
    tool_choice: Literal["auto"] = "auto"
    parallel_tool_calls: Literal[True] = True

    def encode(self, engine: Engine, messages: list[Message], variables: Json) -> list[int]:
        if engine.chat_encoder is None:
            raise ValueError("This model has no chat template. Use /v1/completions.")
        options = inspect.signature(engine.tokenizer.apply_chat_template).parameters
        if taken := options.keys() & variables.keys():
            raise ValueError(
                f"`chat_template_kwargs` is for the template's variables, not for `{min(taken)}`."
            )
        with blaming("a message, a tool or a tool call"):
            return engine.chat_encoder.encode(messages, self.tools or None, variables)
