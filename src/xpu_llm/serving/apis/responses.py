"""OpenAI's responses."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from ...prompts import Message
from ..answer import Answers
from ..events import End, Event, Text, ToolCall
from ..model import Chat, Json, ServedModel, blaming
from .base import Body, Count, Reply, TopCount, sse
from .chat import token_logprobs
from .conversation import (
    TEXT_PARTS,
    Conversation,
    Effort,
    custom_input,
    for_a_template,
    full_name,
    schema_of,
)

# The fields of a request that its response repeats.
_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice"}
_ECHOED |= {"temperature", "top_p", "top_logprobs"}
_NO_STATE = "It stores no response, so send the whole conversation as `input`."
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
            parts = item.get("content") or item.get("summary") or ()
            reasoning = {"reasoning_content": "".join(part["text"] for part in parts)}
            continue
        if kind == "message":
            messages.append({"role": item["role"], "content": item.get("content", "")})
        elif kind in ("function_call", "custom_tool_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            given = item["arguments"] if kind == "function_call" else {"input": item["input"]}
            function = {"name": full_name(item), "arguments": given}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = {"tool_call_id": item["call_id"], "content": item["output"]}
            messages.append({"role": "tool"} | result)
        else:
            remedy = _NO_STATE if kind == "item_reference" else "Leave it out."
            raise ValueError(f"This server takes no item of the type {kind!r:.40}. {remedy}")
        if messages[-1]["role"] == "assistant":
            messages[-1] |= reasoning
        reasoning = {}
    return list(map(for_a_template, messages))


class _Reasoning(BaseModel):
    """The reasoning itself is given, so the rest, which is about summaries, is idle."""

    effort: Effort | None = None


class ResponseBody(Conversation):
    # `max_tool_calls` is for the tools that a server runs itself.
    idle = Body.idle | {"max_tool_calls", "access_programs", "storage_routing"}
    remedies: ClassVar = dict.fromkeys(["previous_response_id", "conversation"], _NO_STATE)

    input: Annotated[_Items, AfterValidator(_messages_of), BeforeValidator(_listed)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    reasoning: _Reasoning = _Reasoning()
    text: Json = Field(default_factory=dict)
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: TopCount = 0
    background: Literal[False] = False
    truncation: Literal["auto", "disabled"] = "disabled"
    """Either way, a prompt that is too long is refused."""

    def chat(self) -> Chat:
        messages = self.input[:]
        if text := self.instructions:
            first: Json = {"role": "system", "content": text}
            if messages and messages[0]["role"] == "system":
                first = messages.pop(0)
                first = first | {"content": f"{text}\n\n{first['content']}"}
            messages.insert(0, first)
        schema, verbosity = schema_of(self.text.get("format") or {}), self.text.get("verbosity")
        return self.chat_of(messages, verbosity, schema=schema, effort=self.reasoning.effort)

    def answers(self, model: ServedModel) -> Answers:
        scores = self.top_logprobs or "message.output_text.logprobs" in self.include
        job = self.job(
            model, self.max_output_tokens, logprobs=self.top_logprobs if scores else None
        )
        return Answers(model, [model.chat_prompt(self.chat())], job, ())

    def reply(self, name: str, answers: Answers) -> Reply:
        return ResponseReply(self, name)


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.prompt_tokens,
        "output_tokens": end.answer_tokens,
        "total_tokens": end.prompt_tokens + end.answer_tokens,
        "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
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
            "tools": body.tools,
            "store": False,
            **body.model_dump(include=_ECHOED),
        }
        self._numbers, self._origins = count(), body.origins()
        # Of the item whose text is growing.
        self._part: Json | None = None
        self._texts: list[str] = []

    def _event(self, kind: str, **fields: Any) -> str:
        return sse({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _item_event(self, kind: str, **fields: Any) -> str:
        place = {"output_index": len(self._output) - 1}
        within = {} if "item" in fields else {"item_id": self._output[-1]["id"]}
        return self._event(f"response.{kind}", **place, **within, **fields)

    def _text_event(self, part: Json, stage: str, logprobs: Any, **fields: Any) -> str:
        more: Json = {"logprobs": logprobs} if part["type"] == "output_text" else {}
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
            yield self._text_event(part, "done", part.get("logprobs"), text=part["text"])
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
                self._part |= {"annotations": [], "logprobs": []}
                yield self._open("msg", type="message", role="assistant", content=[])
            yield self._item_event("content_part.added", content_index=0, part=self._part)
        self._texts.append(event.text)
        logprobs = token_logprobs(list(event.scores))
        self._part.get("logprobs", []).extend(logprobs)
        yield self._text_event(self._part, "delta", logprobs, delta=event.text)

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        item = self._origins.get(call.name, {"name": call.name}) | {"call_id": call.id}
        prefix, kind, key, text = "fc", "function_call", "arguments", call.arguments
        if item.pop("type", None) == "custom":
            prefix, kind, key, text = "ctc", "custom_tool_call", "input", custom_input(text)
        yield from self._close_text()
        yield self._open(prefix, type=kind, **item, **{key: ""})
        yield self._item_event(f"{kind}_{key}.delta", delta=text)
        yield self._item_event(f"{kind}_{key}.done", name=item["name"], **{key: text})
        yield self._close("completed", **{key: text})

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

    def add(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Text):
            return self._add_text(event)
        return self._add_call(event) if isinstance(event, ToolCall) else self._end(event)

    def keep_alive(self) -> str:
        return self._event("response.in_progress", response=self._response)

    def fail(self, message: str) -> Iterator[str]:
        error = {"code": "server_error", "message": message}
        self._response |= {"status": "failed", "error": error}
        yield self._event("error", param=None, **error)
        yield self._event("response.failed", response=self._response)

    def whole(self, answers: list[list[Event]]) -> Json:
        for event in answers[0]:
            list(self.add(0, event))
        return self._response
