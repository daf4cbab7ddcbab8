"""How each family of models writes a call to a tool."""

# ruff: noqa: RUF001

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..events import ToolCall
from .arguments import GemmaArguments, JsonArguments, Tags
from .lark import Lark, either, literal
from .markers import Markers
from .schemas import Schema

Tools = Mapping[str, Schema]
"""The schema of each one's arguments, by its name."""

_NAME = r"[^\s<>\"{}[\]\ud800-\udfff]+?"
# What a marker's "{id}" stands for. Some models name their calls, which the server does itself.
_ID = "[A-Za-z0-9]{1,9}"
_NO_SCHEMA = Schema.of({}, is_strict=False)


def checked_call(name: Any, arguments: Any) -> ToolCall:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("A call has a name and an object of arguments.")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Raises for half of a surrogate pair, which no client could send back.
    (name + text).encode()
    return ToolCall(name, text)


@dataclass(frozen=True)
class Calls:
    """`opening`, then calls with `between` them, then `ending`. A line break is any space."""

    before_name: str
    after_name: str
    closing: str = ""
    arguments: JsonArguments = field(default_factory=JsonArguments)
    opening: str = ""
    between: str = "\n"
    ending: str = ""
    key: str = ""
    """If it has one, a call is a JSON object, which has a `name` and its arguments under this."""
    is_bare: bool = False
    """No marker has to come first, so only a whole answer that names a given tool is a call."""
    last: str = ""
    """With this the model hands over to the tool, though its config may not say so."""

    @property
    def markers(self) -> list[str]:
        own = self.opening, self.before_name, self.after_name, self.closing, self.ending, self.last
        return [*own, *self.arguments.markers]

    @property
    def trigger(self) -> str:
        """The first thing that tells calls from text."""
        return (self.opening or self.before_name).partition("\n")[0]

    def read(
        self, text: str, markers: Markers, tools: Tools, is_first: bool
    ) -> tuple[ToolCall, int]:
        """The call that marked `text` starts with, and where it ends. Raises `ValueError`."""

        def after(pattern: str, at: int) -> re.Match[str]:
            if found := re.compile(rf"\s*{pattern}").match(text, at):
                return found
            raise ValueError("A marker is missing.")

        lead = markers.pattern(self.opening if is_first else self.between)
        lead += f"(?:{markers.pattern(self.before_name)})" + "?" * self.is_bare
        if self.key:
            start = after(lead, 0).end()
            whole, end = self.arguments.read(text, start, markers, _NO_SCHEMA)
            if not isinstance(whole, dict):
                raise ValueError("A call is an object.")
            name, others = whole.get("name"), whole.keys() - {"name", "id", "type"}
            key = self.key if self.key in whole or not self.is_bare else "arguments"
            # Arguments under another key must not pass for none.
            arguments = whole.get(key) if others else {}
        else:
            rest = markers.pattern(self.after_name).replace(re.escape("{id}"), _ID)
            head = after(rf"{lead}({_NAME})(?![\w.-])\s*{rest}", 0)
            name, schema = head[1], tools.get(head[1], _NO_SCHEMA)
            arguments, end = self.arguments.read(text, head.end(), markers, schema)
        call = checked_call(*markers.spelled([name, arguments]))
        if self.is_bare and call.name not in tools:
            raise ValueError("It is only JSON.")
        return call, after(markers.pattern(self.closing), end).end()

    def _grammar(self, name: str, schema: Schema, lark: Lark) -> str:
        arguments = self.arguments.grammar(schema, lark)
        if self.key:
            # The calls of a list have ids in Mistral's templates.
            named = f'/, "id": "{_ID}"/?' if self.opening else ""
            return f'{literal(self._start_of(name))} " "? {arguments} {named} "}}"'
        after = f" /{_ID}/ ".join(map(lark.marker, self.after_name.split("{id}")))
        return f"{literal(name)} {after} {arguments}"

    def _start_of(self, name: str) -> str:
        return f'{{"name": {literal(name)}, "{self.key}":'

    def grammar(self, tools: Tools, lark: Lark, is_parallel: bool, skipped: str = "") -> str:
        """For one call or more, less the start of them that is `skipped`."""
        named = either(self._grammar(name, schema, lark) for name, schema in tools.items())
        call = lark.rule(named, lambda: f"{named} {lark.marker(self.closing)}")
        first = lark.marker((self.opening + self.before_name).removeprefix(skipped))
        if self.is_bare:
            return f"({first})? {call}"
        more = f"({lark.marker(self.between + self.before_name)} {call})*" * is_parallel
        return f"{first} {call} {more} {lark.marker(self.ending)}"

    @property
    def can_write(self) -> bool:
        return type(self.arguments) is JsonArguments and "{id}" not in self.after_name

    def write(self, name: str, values: str) -> str:
        """For a chat template that has no calls of its own. `values` are JSON."""
        call = f"{self._start_of(name)} {values}}}" if self.key else name + self.after_name + values
        return self.opening + self.before_name + call + self.closing + self.ending


def _listed(opening: str, ending: str = "") -> Calls:
    return Calls("\n", "", opening=f"{opening}\n[", between=",", ending=f"\n]{ending}", key=_KEY)


_KEY = "arguments"
_FUNCTION = Tags("<parameter=", ">", "</parameter>", pad="\n")
_DEEPSEEK = Calls(
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    ending="<｜tool▁calls▁end｜>",
)


def _dsml(section: str) -> Calls:
    parameter = "｜DSML｜parameter"
    return Calls(
        '<｜DSML｜invoke name="',
        '">\n',
        "\n</｜DSML｜invoke>",
        Tags(
            f'<{parameter} name="', '" string="true">', f"</{parameter}>", "", '" string="false">'
        ),
        opening=f"<｜DSML｜{section}>\n",
        ending=f"\n</｜DSML｜{section}>",
    )


STYLES = {
    "Hermes": Calls("<tool_call>\n", "", "\n</tool_call>", key=_KEY),
    "Qwen XML": Calls("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", _FUNCTION),
    "Llama 3": Calls(
        "<|python_tag|>", "", between=";", key="parameters", is_bare=True, last="<|eom_id|>"
    ),
    "Mistral": Calls("[TOOL_CALLS]", "[ARGS]"),
    "Mistral with ids": Calls("[TOOL_CALLS]", "[CALL_ID]{id}[ARGS]"),
    "Mistral list": _listed("[TOOL_CALLS]"),
    "Gemma": Calls(
        "<|tool_call>call:", "", "<tool_call|>", GemmaArguments(), last="<|tool_response>"
    ),
    "GLM": Calls(
        "<tool_call>",
        "\n",
        "</tool_call>",
        Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
        last="<|observation|>",
    ),
    "DeepSeek V3.1": _DEEPSEEK,
    "DeepSeek R1": replace(
        _DEEPSEEK,
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        closing="\n```<｜tool▁call▁end｜>",
    ),
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "MiniMax M2": Calls(
        '<invoke name="',
        '">\n',
        "</invoke>",
        Tags('<parameter name="', '">', "</parameter>"),
        opening="<minimax:tool_call>\n",
        ending="\n</minimax:tool_call>",
    ),
    "Nemotron Nano 2": _listed("<TOOLCALL>", "</TOOLCALL>"),
    "Seed": Calls(
        "<seed:tool_call>\n<function=",
        ">\n",
        "</function>\n</seed:tool_call>",
        replace(_FUNCTION, pad=""),
    ),
}
