"""OpenAI's responses."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ...prompts import Message
from ..events import End, Event, Text, ToolCall
from ..texts import Engine, Job
from .base import Count, Json, Reply, sse
from .messages import TEXT_PARTS, Conversation, blaming, for_a_template

# The fields of a request that its response repeats.
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice"}
_Items = Annotated[list[Json], Field(min_length=1, fail_fast=True)]


def _listed(given: Any) -> Any:
    return [{"role": "user", "content": given}] if given and isinstance(given, str) else given


@blaming("an item")
def _messages_of(items: list[Json]) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own, and make one message."""
    if all(each.get("type") in TEXT_PARTS for each in items):
        items = [{"role": "user", "content": items}]
    messages: list[Json] = []
    reasoning: Json = {}
    for item in items:
        kind = "message" if "role" in item else item.get("type")
        if kind == "reasoning":
            text = "".join(part["text"] for part in item.get("content") or ())
            reasoning = {"reasoning_content": text}
            continue
        if kind == "message":
            messages.append({"role": item["role"], "content": item.get("content", "")})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = {"tool_call_id": item["call_id"], "content": item["output"]}
            messages.append({"role": "tool"} | result)
        else:
            raise ValueError(f"This server takes only text, and no item of the type {kind!r:.40}.")
        if messages[-1]["role"] == "assistant":
            messages[-1] |= reasoning
        reasoning = {}
    return list(map(for_a_template, messages))


class ResponseBody(Conversation):
    input: Annotated[_Items, AfterValidator(_messages_of), BeforeValidator(_listed)]
    instructions: str | None = None
    max_output_tokens: Count | None = None

    def job(self, engine: Engine) -> Job:
        messages = self.input[:]
        if text := self.instructions:
            if messages and messages[0]["role"] == "system":
                text += f"\n\n{messages.pop(0)['content']}"
            messages.insert(0, {"role": "system", "content": text})
        ids = self.encode(engine, messages, {})
        return Job(ids, self.max_output_tokens, self.sampling, tools=self.tools, is_chat=True)

    def reply(self, model: str) -> Reply:
        return ResponseReply(self, model)


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.prompt_tokens,
        "output_tokens": end.answer_tokens,
        "total_tokens": end.prompt_tokens + end.answer_tokens,
        # Clients require these, which are not counted.
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }


class ResponseReply:
    """A stream tells how the response is built: each item is added, grows, and is done."""

    def __init__(self, body: ResponseBody, model: str) -> None:
        self._output: list[Json] = []
        self._response = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "tools": [{"type": "function"} | each["function"] for each in body.tools],
            **body.model_dump(include=_ECHOED),
        }
        self._numbers = count()
        # Of the item whose text is growing.
        self._part: Json | None = None
        self._texts: list[str] = []

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return f"event: {kind}\n{sse(data)}"

    def _item_event(self, kind: str, **fields: Any) -> str:
        place = {"output_index": len(self._output) - 1}
        within = {} if "item" in fields else {"item_id": self._output[-1]["id"]}
        return self._event(f"response.{kind}", **place, **within, **fields)

    def _text_event(self, part: Json, stage: str, **fields: Any) -> str:
        more: Json = {"logprobs": []} if part["type"] == "output_text" else {}
        return self._item_event(f"{part['type']}.{stage}", content_index=0, **fields, **more)

    def _open(self, prefix: str, **item: Any) -> str:
        name = f"{prefix}_{secrets.token_hex(12)}"
        self._output.append({"id": name, "status": "in_progress", **item})
        return self._item_event("output_item.added", item=self._output[-1])

    def _close(self, status: str, **fields: Any) -> str:
        self._output[-1].update(status=status, **fields)
        return self._item_event("output_item.done", item=self._output[-1])

    def _close_text(self, status: str = "completed") -> Iterator[str]:
        if part := self._part:
            part["text"], self._part, self._texts = "".join(self._texts), None, []
            yield self._text_event(part, "done", text=part["text"])
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._close(status, content=[part])

    def _add_text(self, event: Text) -> Iterator[str]:
        kind = "reasoning_text" if event.is_reasoning else "output_text"
        if self._part is None or self._part["type"] != kind:
            yield from self._close_text()
            self._part = {"type": kind, "text": ""}
            if event.is_reasoning:
                yield self._open("rs", type="reasoning", summary=[], content=[])
            else:
                self._part["annotations"] = []
                yield self._open("msg", type="message", role="assistant", content=[])
            yield self._item_event("content_part.added", content_index=0, part=self._part)
        self._texts.append(event.text)
        yield self._text_event(self._part, "delta", delta=event.text)

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        name, arguments = call.name, call.arguments
        yield from self._close_text()
        yield self._open("fc", type="function_call", call_id=call.id, name=name, arguments="")
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._close("completed", arguments=arguments)

    def _end(self, end: End) -> Iterator[str]:
        status = "incomplete" if end.reason == "length" else "completed"
        if all(each["type"] == "reasoning" for each in self._output):
            yield from self._close_text(status)
            yield from self._add_text(Text(""))
        yield from self._close_text(status)
        details = {"reason": "max_output_tokens"} if end.reason == "length" else None
        self._response |= {"status": status, "incomplete_details": details, "usage": _usage(end)}
        yield self._event(f"response.{status}", response=self._response)

    def start(self) -> Iterator[str]:
        for kind in "response.created", "response.in_progress":
            yield self._event(kind, response=self._response)

    def add(self, event: Event) -> Iterator[str]:
        if isinstance(event, Text):
            return self._add_text(event)
        return self._add_call(event) if isinstance(event, ToolCall) else self._end(event)

    def fail(self, message: str) -> Iterator[str]:
        error = {"code": "server_error", "message": message}
        self._response |= {"status": "failed", "error": error}
        yield self._event("error", param=None, **error)
        yield self._event("response.failed", response=self._response)

    def whole(self, events: list[Event]) -> Json:
        for event in events:
            list(self.add(event))
        return self._response
