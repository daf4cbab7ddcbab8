"""Finds out what a chat template can take, by trying it."""

import json
import re
from functools import cached_property
from typing import Any

Message = dict[str, Any]
"""As templates take it: a `role`, a string of `content`, and any other keys."""

IMAGE = "\ud800"
"""Where a `content` has an image. No text holds a lone surrogate."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

PROBE_NAME, PROBE_ARGUMENTS = "probe_1", {"key_1": "value 1"}
_QUESTION = {"role": "user", "content": "question_1"}
_PARAMETERS = {"key_1": {"type": "string", "description": "A key."}}
_FUNCTION = {
    "name": PROBE_NAME,
    "description": "A probe.",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["key_1"]},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def _in_parts(content: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({IMAGE})", content))
    parts = [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]
    return parts or [{"type": "text", "text": ""}]


class Habits:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, templates = tokenizer, tokenizer.chat_template
        self.source: str = "".join(templates.values()) if isinstance(templates, dict) else templates
        # Some for models with images pass over a string.
        self._wants_parts = False
        if _QUESTION["content"] not in self._tried([_QUESTION]):
            self._wants_parts = True
            self._wants_parts = _QUESTION["content"] in self._tried([_QUESTION])

    def mentions(self, word: str) -> bool:
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    def render(
        self, messages: list[Message], tools: Any, variables: Any, continues: bool = False
    ) -> str:
        messages = [
            each | {"content": _in_parts(each["content"])}
            if self._wants_parts or IMAGE in each["content"]
            else each
            for each in messages
        ]
        last = {"add_generation_prompt": not continues, "continue_final_message": continues}
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, **last, **variables
        )

    def _tried(self, messages: list[Message], tools: Any = None) -> str:
        """What the template makes of them, or nothing if it raises."""
        try:
            return self.render(messages, tools, {})
        except Exception:
            return ""

    def _called(self, as_text: bool, ids: tuple[str, ...] = ("probe0001",), **more: Any) -> str:
        """What follows the question, if it is answered with a call for each of `ids`."""
        arguments = json.dumps(PROBE_ARGUMENTS) if as_text else PROBE_ARGUMENTS
        function = {"name": PROBE_NAME, "arguments": arguments}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        answer = {"role": "assistant", "content": "", "tool_calls": calls} | more
        results = [{"role": "tool", "tool_call_id": each, "content": "result"} for each in ids]
        return self._tried([_QUESTION, answer, *results], _TOOLS).partition("question_1")[2]

    @cached_property
    def needs_text_arguments(self) -> bool:
        return "value 1" not in self._called(as_text=False)

    @cached_property
    def sample_call(self) -> str:
        """The text around a call to `PROBE_NAME` with `PROBE_ARGUMENTS`, if it writes calls."""
        text = self._called(self.needs_text_arguments)
        return text if "value 1" in text else ""

    @cached_property
    def has_tools(self) -> bool:
        return PROBE_NAME in self._tried([_QUESTION], _TOOLS)

    @cached_property
    def needs_whole_tools(self) -> bool:
        """With a description and parameters, which the APIs let a client leave out."""
        return not self._tried([_QUESTION], [{"type": "function", "function": {"name": "f"}}])

    @cached_property
    def has_parallel_calls(self) -> bool:
        ids = "probe0001", "probe0002"
        return self._called(self.needs_text_arguments, ids).count("value 1") > 1

    @cached_property
    def needs_short_ids(self) -> bool:
        """Mistral's have nine letters and digits."""
        ids = ("call_" + "0" * 24,)
        return bool(self.sample_call) and not self._called(self.needs_text_arguments, ids)

    @cached_property
    def takes_reasoning_and_text(self) -> bool:
        """Both in one message with calls."""
        return bool(self._called(self.needs_text_arguments, content="a", reasoning_content="b"))
