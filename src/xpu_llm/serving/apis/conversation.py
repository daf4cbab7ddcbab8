"""From the APIs' messages, tools and formats to those of a `Chat`."""

import base64
import binascii
import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ...prompts import IMAGE, Message
from ..model import Chat, Json, blaming
from ..styles.schemas import Schema
from .base import Body

TEXT_PARTS = ("text", "input_text", "output_text")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def image_of(url: str) -> bytes:
    if not (start := re.match(r"data:[^,]{0,200};base64,", url)):
        raise ValueError(
            "The server fetches no address and reads no file. Send the image itself, in base64, "
            "as in a URL that starts with data:image/png;base64,"
        )
    try:
        return base64.b64decode("".join(url[start.end() :].split()), validate=True)
    except binascii.Error as error:
        raise ValueError(f"An image is not valid base64: {error}") from None


@blaming("a part of a message")
def content_of(content: Any) -> Json:
    """A message's `content`, and its images."""
    if not isinstance(content, list | str):
        raise ValueError("The `content` of a message must be a string or a list of parts.")
    text, images = "", []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if (kind := part.get("type")) in ("image_url", "input_image"):
            url = part.get("image_url") or ""
            images.append(image_of(url if isinstance(url, str) else url["url"]))
            text += IMAGE
        elif kind in (*TEXT_PARTS, "refusal"):
            text += "\n" * (text[-1:] not in ("", IMAGE))
            text += part["refusal" if kind == "refusal" else "text"]
        else:
            raise ValueError(f"This server takes text and images, and no part of {kind!r:.40}.")
    return {"content": text} | ({IMAGE: images} if images else {})


def _with_parsed_arguments(call: Json) -> Json:
    if custom := call.get("custom"):
        function = {"name": custom["name"], "arguments": {"input": custom["input"]}}
        return {"id": call.get("id"), "type": "function", "function": function}
    function = call.get("function") or call
    name, arguments = function["name"], function["arguments"]
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
            json.dumps(arguments, ensure_ascii=False).encode()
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
    empty = message.get("refusal", "") if role == "assistant" else None
    message |= content_of(message.get("content", empty))
    if IMAGE in message and role in ("system", "developer"):
        raise ValueError("A system message takes only text. Put the image in a user's message.")
    return message


def _inner(given: Json) -> Json:
    """Chat completions put an object's fields under the name of its type, and responses do not."""
    inner = given.get(given["type"], {key: each for key, each in given.items() if key != "type"})
    return dict(inner.items())


def template_tool(function: Json) -> Json:
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise ValueError("A tool must have a `name`.")
    if not isinstance(function.get("parameters") or {}, dict):
        raise ValueError("The parameters of a tool must be a JSON schema.")
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


@blaming("a tool")
def _tools_of(tool: Json, space: str = "") -> list[tuple[Json, Json]]:
    """As templates take them, each with what tells a client which of its tools was called."""
    if (kind := tool.get("type")) not in ("function", "custom", "namespace"):
        raise ValueError(
            f'A tool must have the `type` "function" or "custom". This server runs no {kind!r:.40}.'
        )
    inner = _inner(tool)
    if kind == "namespace":
        return [each for member in inner["tools"] for each in _tools_of(member, inner["name"])]
    origin = {"type": kind, "name": inner.get("name")} | ({"namespace": space} if space else {})
    if kind == "custom":
        # Models know only functions. A grammar cannot reach into a string, so it is advice.
        grammar = _inner(inner.pop("format", None) or {"type": "text"}).get("definition")
        about = f"It follows this grammar:\n{grammar}" if grammar else "Any text."
        properties = {"input": {"type": "string", "description": about}}
        inner["parameters"] = {"type": "object", "properties": properties, "required": ["input"]}
    return [(template_tool(inner | ({"name": full_name(origin)} if space else {})), origin)]


def full_name(item: Json) -> str:
    return f"{item['namespace']}__{item['name']}" if item.get("namespace") else item["name"]


@blaming("the format")
def schema_of(given: Json) -> Schema | None:
    if (kind := given.get("type", "text")) == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ValueError(f"A format is text, json_object or json_schema, and not {kind!r:.40}.")
    inner = _inner(given)
    if not isinstance(schema := inner.get("schema", {"type": "object"}), dict):
        raise ValueError("The `schema` of a format must be an object.")
    return Schema.of(schema, inner.get("strict") is not False)


def custom_input(arguments: str) -> str:
    """What a call to a custom tool holds."""
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments


class Conversation(Body):
    """What chat completions and responses have in common."""

    tools: list[Annotated[Json, AfterValidator(lambda t: _tools_of(t) and t)]] = Field(
        [], fail_fast=True
    )
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)

    def _tools(self) -> list[tuple[Json, Json]]:
        return [each for tool in self.tools for each in _tools_of(tool)]

    def origins(self) -> dict[str, Json]:
        return {tool["function"]["name"]: origin for tool, origin in self._tools()}

    @blaming("`tool_choice`")
    def _choice(self) -> tuple[Any, list[str] | None]:
        given = self.tool_choice
        mode, names = given, None
        if isinstance(given, dict) and given["type"] == "allowed_tools":
            inner = _inner(given)
            mode, names = inner["mode"], [full_name(_inner(each)) for each in inner["tools"]]
        elif isinstance(given, dict):
            mode, names = "required", [full_name(_inner(given))]
        if mode not in ("auto", "none", "required"):
            raise ValueError('`tool_choice` must be "auto", "none", "required" or name a tool.')
        return mode, names

    def chat_of(self, messages: list[Message], verbosity: Any, **more: Any) -> Chat:
        (mode, names), tools = self._choice(), [tool for tool, _ in self._tools()]
        # A named tool is called once.
        is_named = names is not None and self.tool_choice["type"] != "allowed_tools"
        variables = ({"verbosity": verbosity} if verbosity else {}) | self.chat_template_kwargs
        is_parallel = self.parallel_tool_calls and not is_named
        return Chat(messages, tools, mode, names, is_parallel, variables=variables, **more)
