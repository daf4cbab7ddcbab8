"""OpenAI's chat completions."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from ..answer import Answers
from ..decoding import text_in
from ..events import Event, Score, ToolCall
from ..model import Json, ServedModel
from .base import Body, Count, Reply, TopCount
from .completions import Completing, CompletionReply, spelling
from .conversation import Conversation, Effort, custom_input, for_a_template, schema_of

_Message = Annotated[Json, AfterValidator(for_a_template)]


class ChatBody(Conversation, Completing):
    idle = Body.idle | {"prediction"}
    remedies: ClassVar = {"functions": "Use `tools`.", "function_call": "Use `tool_choice`."}

    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Effort | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    continue_final_message: bool = False

    def answers(self, model: ServedModel) -> Answers:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true.")
        chat = self.chat_of(self.messages, self.verbosity, effort=self.reasoning_effort)
        chat.schema, chat.continues = schema_of(self.response_format), self.continue_final_message
        length = self.max_completion_tokens or self.max_tokens
        top = self.top_logprobs if self.logprobs else None
        job = self.job(model, length, logit_bias=self.logit_bias, n=self.n, logprobs=top)
        return Answers(model, [model.chat_prompt(chat)], job, self.stop)

    def reply(self, name: str, answers: Answers) -> Reply:
        return ChatReply(self, name, answers)


def token_logprobs(scores: list[Score]) -> list[Json]:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": spelling(token), "bytes": list(token), "logprob": logprob}

    return [entry(*s[:2]) | {"top_logprobs": [entry(*each) for each in s.top]} for s in scores]


class ChatReply(CompletionReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, answers: Answers) -> None:
        super().__init__(body, model, answers)
        self._origins, self._call_counts = body.origins(), Counter[int]()

    def start(self) -> Iterator[str]:
        delta = {"delta": {"role": "assistant", "content": ""}}
        for index in range(self.count):
            yield self.chunk([{"index": index, **delta, "logprobs": None, "finish_reason": None}])

    def content(self, index: int, events: list[Event], is_chunk: bool) -> Json:
        calls = [self._call(index, e, is_chunk) for e in events if isinstance(e, ToolCall)]
        parts = {
            "content": text_in(events),
            "reasoning_content": text_in(events, is_reasoning=True),
            "tool_calls": calls,
        }
        given = {name: part for name, part in parts.items() if part}
        if is_chunk:
            return {"delta": given}
        return {"message": {"role": "assistant", "content": "", "refusal": None} | given}

    def logprobs(self, scores: list[Score]) -> Json:
        return {"content": token_logprobs(scores), "refusal": None}

    def _call(self, index: int, call: ToolCall, is_chunk: bool) -> Json:
        place = {"index": self._call_counts[index]} if is_chunk else {}
        self._call_counts[index] += 1
        kind = self._origins.get(call.name, {}).get("type", "function")
        given = {"arguments": call.arguments}
        if kind == "custom":
            given = {"input": custom_input(call.arguments)}
        return {**place, "id": call.id, "type": kind, kind: {"name": call.name, **given}}
