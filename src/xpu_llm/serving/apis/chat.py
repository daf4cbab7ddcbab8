"""OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..events import End, Event, ToolCall
from ..texts import Engine, Job
from .base import Count, Json, Reply
from .completions import Completing, CompletionReply, text_in
from .messages import Conversation, for_a_template

_Message = Annotated[Json, AfterValidator(for_a_template)]


class ChatBody(Conversation, Completing):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    response_format: dict[Literal["type"], Literal["text"]] = Field({}, fail_fast=True)

    def job(self, engine: Engine) -> Job:
        ids = self.encode(engine, self.messages, self.chat_template_kwargs)
        length = self.max_completion_tokens or self.max_tokens
        return Job(ids, length, self.sampling, self.logit_bias, self.stop, self.tools, is_chat=True)

    def reply(self, model: str) -> Reply:
        return ChatReply(self, model)


class ChatReply(CompletionReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _call_count = 0

    def start(self) -> Iterator[str]:
        yield self._chunk(self._choices({"delta": {"role": "assistant", "content": ""}}, None))

    def content(self, events: list[Event], is_chunk: bool) -> Json:
        parts = {
            "content": text_in(events),
            "reasoning_content": text_in(events, is_reasoning=True),
            "tool_calls": [self._call(e, is_chunk) for e in events if isinstance(e, ToolCall)],
        }
        given = {name: part for name, part in parts.items() if part}
        if is_chunk:
            return {"delta": given}
        return {"message": {"role": "assistant", "content": "", "refusal": None} | given}

    def _call(self, call: ToolCall, is_chunk: bool) -> Json:
        place = {"index": self._call_count} if is_chunk else {}
        self._call_count += 1
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": call.id, "type": "function", "function": function}

    def finish_reason(self, end: End) -> str:
        return "tool_calls" if self._call_count and end.reason == "stop" else end.reason
