"""How a model marks its reasoning and its tool calls: which style it has, and the grammar of it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...prompts.habits import PROBE_ARGUMENTS, PROBE_NAME, Habits
from ..decoding import Detokenizer, Part
from .calls import STYLES, Calls, Tools, checked_call
from .lark import ANY, SPACE, Lark, either
from .markers import Markers
from .reading import HarmonyReader, Reader
from .response_templates import REASONING_FIELDS
from .schemas import Schema

_THINK, _GEMMA_THINK = ("<think>", "</think>"), ("<|channel>thought", "<channel|>")
_THINKS = [_THINK, _GEMMA_THINK, ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")]
_HARMONY_THINK = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
_HARMONY_ANSWER = "<|channel|>final<|message|>"
_HARMONY = Calls(
    "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", last="<|call|>"
)
# For a template that does not tell, by the start of a model's type. The first that fits counts.
_BY_TYPE = {
    "qwen3_5": ("Qwen XML", _THINK),
    "qwen3": ("Hermes", _THINK),
    "qwen2": ("Hermes", _THINK),
    "gemma4": ("Gemma", _GEMMA_THINK),
}


@dataclass(frozen=True)
class Form:
    """What an answer may be, after any reasoning."""

    tools: Tools
    must_call: bool = False
    is_parallel: bool = True
    schema: Schema | None = None
    """For its text."""


def _reads(calls: Calls, tokenizer: Any, sample: str) -> bool:
    """Whether the call in `sample` is of this style."""
    markers, tools = Markers(tokenizer, calls.markers), {PROBE_NAME: Schema.of({}, False)}
    text, expected = markers.marked(sample), checked_call(PROBE_NAME, PROBE_ARGUMENTS)
    start = r"(?<=\n)\{" if calls.is_bare else re.escape(markers.marked(calls.trigger))
    for found in re.finditer(start, text) if calls.key in sample else ():
        with suppress(ValueError):
            if calls.read(text[found.start() :], markers, tools, is_first=True)[0] == expected:
                return True
    return False


def _think_of(tokenizer: Any, source: str) -> tuple[str, str] | None:
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for field in filter(None, map(fields.get, REASONING_FIELDS)):
        if all(isinstance(field.get(key), str) for key in ("open", "close")):
            return field["open"].strip(), field["close"].strip()
    added = tokenizer.get_added_vocab()
    written = (each for each in _THINKS if each[0] in source or each[1] in source)
    return next(written, None) or next((each for each in _THINKS if each[1] in added), None)


class Style:
    def __init__(self, tokenizer: Any, habits: Habits, model_type: str) -> None:
        sample, typed = (
            habits.sample_call,
            (v for k, v in _BY_TYPE.items() if model_type.startswith(k)),
        )
        name, think = next(typed, (None, None))
        self.think = _think_of(tokenizer, habits.source) or think
        self.is_harmony = "<|channel|>" in habits.source and "<|message|>" in habits.source
        found = next((each for each in STYLES if _reads(STYLES[each], tokenizer, sample)), None)
        self.name = "gpt-oss" if self.is_harmony else found or name
        """None if it has no style that is known. It is then asked for Hermes'."""
        if self.is_harmony:
            self.calls, self.think = _HARMONY, _HARMONY_THINK
        else:
            self.calls = STYLES[self.name or "Hermes"]
        more = HarmonyReader.markers if self.is_harmony else ()
        self._markers = Markers(tokenizer, [*self.calls.markers, *(self.think or ()), *more])

    def start_after(self, tail: str) -> Part:
        """Where an answer begins, given the end of a prompt that asks for a new one."""
        return "reasoning" if self.think and tail.rstrip().endswith(self.think[0]) else "markup"

    def reader(self, plain: Detokenizer, tools: Tools | None, start: Part) -> Reader:
        kind = HarmonyReader if self.is_harmony else Reader
        return kind(plain, self._markers, self.think, self.calls, tools, start)

    def _answer(self, form: Form, lark: Lark) -> list[str]:
        """The alternatives for what follows the reasoning."""
        calls, is_parallel = self.calls, form.is_parallel and not self.is_harmony
        called = [calls.grammar(form.tools, lark, is_parallel)] if form.tools else []
        if form.must_call:
            return called
        prefix = lark.marker(_HARMONY_ANSWER) if self.is_harmony else ""
        if form.schema or self.is_harmony:
            return [*called, f"{prefix} {lark.json(form.schema) if form.schema else ANY}"]

        def free(text: str) -> str:
            return lark.not_after(self.think[0], text) if self.think else text

        if calls.is_bare:
            return [*called, free(r"/\s*[^{\s](?s:.*)/")]
        rest = calls.grammar(form.tools, lark, is_parallel, skipped=calls.trigger)
        return [free(lark.without(calls.trigger)), f"{lark.until(calls.trigger, free(ANY))} {rest}"]

    def _may_reason(self, tail: str) -> bool:
        return self.is_harmony or not (self.think and tail.rstrip().endswith(self.think[1]))

    def grammar(self, form: Form, start: Part, tail: str) -> str:
        """`tail` is the prompt's end, where a template may have closed the reasoning already."""
        lark, space, reasoning = Lark(self._markers), "" if self.is_harmony else SPACE, ""
        if self.think and start == "reasoning":
            reasoning = lark.until(self.think[1])
        elif self.think and start == "markup" and self._may_reason(tail):
            reasoning = f"({space} {lark.marker(self.think[0])} {lark.until(self.think[1])})?"
        return lark.grammar(f"{reasoning} {space} {either(self._answer(form, lark))}")
