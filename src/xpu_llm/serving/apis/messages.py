"""Anthropic's messages."""

import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from ...prompts import Message
from ..answer import Answers
from ..events import End, Event, Text, ToolCall
from ..model import Chat, Json, ServedModel, blaming
from .base import Body, Count, Reply, Stops, sse
from .conversation import for_a_template, schema_of, template_tool
from .errors import anthropic_error

_MODES: dict[str, Any] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_EFFORTS = (None, "low", "medium", "high", "xhigh", "max")
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parts(blocks: list[Json]) -> Iterator[Json]:
    """As chat completions have them."""
    for block in blocks:
        kind, source = block["type"], block.get("source", {})
        if kind == "image":
            url = f"data:;base64,{source['data']}" if source["type"] == "base64" else ""
            yield {"type": "image_url", "image_url": url}
        elif kind == "search_result" or (
            kind == "document" and source["type"] in ("text", "content")
        ):
            about = (block.get(key) for key in ("title", "context", "source"))
            yield from ({"type": "text", "text": each} for each in about if isinstance(each, str))
            inner = block if kind == "search_result" else source
            yield from _parts(_blocks(inner.get("data", inner.get("content"))))
        else:
            yield block


def _turns(given: Json) -> Iterator[Json]:
    """Each tool's result is a message of its own, before the rest."""
    message, rest = {"role": given["role"]}, []
    for block in (blocks := _blocks(given["content"])):
        if (kind := block["type"]) == "tool_result":
            parts = list(_parts(_blocks(block.get("content") or "")))
            parts = _blocks("Error:") * bool(block.get("is_error")) + parts
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts}
        elif kind == "tool_use":
            function = {"name": block["name"], "arguments": block["input"]}
            call = {"id": block["id"], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif kind == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + block["thinking"]
        # Only Anthropic can read that.
        elif kind != "redacted_thinking":
            rest.append(block)
    if not blocks or any(each["type"] != "tool_result" for each in blocks):
        yield message | {"content": list(_parts(rest))}


@blaming("a message")
def _messages_of(given: list[Json]) -> list[Message]:
    """By the spec, neighbours of one role are one turn."""
    turns: list[Json] = []
    for each in given:
        if turns and turns[-1]["role"] == each["role"]:
            turns[-1]["content"] += _blocks(each["content"])
        else:
            turns.append({"role": each["role"], "content": [*_blocks(each["content"])]})
    return [for_a_template(message) for each in turns for message in _turns(each)]


def _tool_of(tool: Json) -> Json:
    if (kind := tool.get("type") or "custom") != "custom":
        raise ValueError(f"This server has no tool {kind!r:.40}. Give it an `input_schema`.")
    function = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    if examples := tool.get("input_examples"):
        function["description"] = f"{tool.get('description', '')}\nExamples: {json.dumps(examples)}"
    return template_tool(function | {"parameters": tool.get("input_schema")})


class MessageBody(Body):
    # With `context_management` a server may drop old turns. This one keeps them.
    idle = Body.idle | {
        *("cache_control", "context_management", "diagnostics", "inference_geo", "speed"),
        *("user_profile_id", "workspace_id"),
    }

    messages: Annotated[
        list[Json], Field(min_length=1, fail_fast=True), AfterValidator(_messages_of)
    ]
    max_tokens: Count | None = None
    system: Any = ""
    stop_sequences: Stops = Field(default_factory=list)
    tools: list[Annotated[Json, AfterValidator(_tool_of)]] = Field([], fail_fast=True)
    tool_choice: Json = Field({"type": "auto"})
    thinking: Json = Field(default_factory=dict)
    output_config: Json = Field(default_factory=dict)
    output_format: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    @blaming("`tool_choice`, `thinking` or `output_config`")
    def chat(self) -> Chat:
        choice, config, messages = self.tool_choice, self.output_config, self.messages
        if self.system:
            messages = [for_a_template({"role": "system", "content": self.system}), *messages]
        if (effort := config.get("effort")) not in _EFFORTS:
            raise ValueError(f"`output_config.effort` must be one of {_EFFORTS[1:]}.")
        last, is_named = messages[-1], choice["type"] == "tool"
        is_open = last["role"] == "assistant" and "tool_calls" not in last
        return Chat(
            messages[:-1] if is_open and not last["content"] and messages[:-1] else messages,
            self.tools,
            _MODES[choice["type"]],
            [choice["name"]] if is_named else None,
            not (is_named or choice.get("disable_parallel_tool_use")),
            schema_of(config.get("format") or self.output_format),
            effort,
            self.thinking["type"] != "disabled" if self.thinking else None,
            self.chat_template_kwargs,
            continues=is_open and bool(last["content"]),
        )

    def answers(self, model: ServedModel) -> Answers:
        prompt = model.chat_prompt(self.chat())
        # By the spec, an answer that may outgrow the context starts all the same.
        fits = len(prompt.ids) + (self.max_tokens or 0) <= model.engine.longest
        job = self.job(model, self.max_tokens if fits else None)
        return Answers(model, [prompt], job, self.stop_sequences)

    def reply(self, name: str, answers: Answers) -> Reply:
        return MessageReply(self, name, answers)


class MessageReply:
    """A stream tells how the message is built: each block starts, grows, and stops."""

    def __init__(self, body: MessageBody, model: str, answers: Answers) -> None:
        self._blocks: list[Json] = []
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": answers.prompt_tokens, "output_tokens": 0},
        }
        self._is_bounded, self._is_open = answers.job.max_tokens is not None, False

    def _event(self, kind: str, **fields: Any) -> str:
        place = {"index": len(self._blocks) - 1} if kind.startswith("content_block") else {}
        return sse({"type": kind, **place, **fields}, kind)

    def _delta(self, kind: str, **fields: Any) -> str:
        return self._event("content_block_delta", delta={"type": f"{kind}_delta", **fields})

    def _open(self, **block: Any) -> Iterator[str]:
        yield from self._close()
        self._blocks.append(block)
        self._is_open = True
        yield self._event("content_block_start", content_block=block)

    def _close(self) -> Iterator[str]:
        if self._is_open:
            self._is_open, block = False, self._blocks[-1]
            if block["type"] == "thinking":
                # Nothing checks it, but clients drop reasoning that has none from their history.
                block["signature"] = secrets.token_hex(12)
                yield self._delta("signature", signature=block["signature"])
            yield self._event("content_block_stop")

    def _add_text(self, event: Text) -> Iterator[str]:
        kind = "thinking" if event.is_reasoning else "text"
        if not self._is_open or self._blocks[-1]["type"] != kind:
            more = {"signature": ""} if event.is_reasoning else {}
            yield from self._open(type=kind, **{kind: ""}, **more)
        self._blocks[-1][kind] += event.text
        yield self._delta(kind, **{kind: event.text})

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        yield from self._open(type="tool_use", id=call.id, name=call.name, input={})
        self._blocks[-1]["input"] = json.loads(call.arguments)
        yield self._delta("input_json", partial_json=call.arguments)
        yield from self._close()

    def _end(self, end: End) -> Iterator[str]:
        yield from self._close()
        reason = "stop_sequence" if end.stop and end.reason == "stop" else _REASONS[end.reason]
        if end.reason == "length" and not self._is_bounded:
            reason = "model_context_window_exceeded"
        delta = {"stop_reason": reason, "stop_sequence": end.stop}
        usage = {
            "input_tokens": end.prompt_tokens - end.cached_tokens,
            "cache_read_input_tokens": end.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": end.answer_tokens,
            "output_tokens_details": {"thinking_tokens": end.reasoning_tokens},
        }
        self._message |= {**delta, "usage": usage}
        yield self._event("message_delta", delta=delta, usage=usage)
        yield self._event("message_stop")

    def start(self) -> Iterator[str]:
        yield self._event("message_start", message=self._message)

    def add(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Text):
            return self._add_text(event)
        return self._add_call(event) if isinstance(event, ToolCall) else self._end(event)

    def keep_alive(self) -> str:
        return self._event("ping")

    def fail(self, message: str) -> Iterator[str]:
        yield sse(anthropic_error(500, message), "error")

    def whole(self, answers: list[list[Event]]) -> Json:
        for event in answers[0]:
            list(self.add(0, event))
        return self._message
