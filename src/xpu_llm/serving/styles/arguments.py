"""The ways to write a call's arguments. Each reads them, and gives the grammar that forces them.

`read` takes marked text and a place in it. It returns the arguments and where they end, or raises
`ValueError`.
"""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .lark import ANY, Lark, either, literal
from .markers import Markers
from .schemas import Schema

Read = tuple[dict[str, Any], int]
# Models write line breaks into strings as they are.
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_ANY_KEY = r"/[A-Za-z0-9_.\-]+/"
_KINDS: dict[type, tuple[str, ...]] = {
    str: (),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def _text_terminal(schema: Schema, lark: Lark, closer: str) -> str:
    """For a string that stands as it is."""
    if schema.values is not None:
        return either(map(literal, schema.values))
    node, bounds = schema.node, list[str]()
    if "minLength" in node or "maxLength" in node:
        longest = int(node["maxLength"]) if "maxLength" in node else ""
        bounds.append(f"/(?s:.{{{int(node.get('minLength', 0))},{longest}}})/")
    if pattern := node.get("pattern"):
        # A schema's pattern may match anywhere, and a terminal's matches the whole.
        core = re.sub(r"\\.|/", lambda m: m[0].rjust(2, "\\"), pattern.strip("^$"))
        before, after = ("" if end in "^$" else ANY for end in (pattern[0], pattern[-1]))
        bounds.append(f"({before} /{core}/ {after})")
    return lark.terminal(" & ".join([*bounds, lark.without(closer)])) if bounds else ANY


class JsonArguments:
    markers: tuple[str, ...] = ()

    def read(self, text: str, at: int, markers: Markers, schema: Schema) -> Read:
        return _DECODER.raw_decode(text, _SPACE.match(text, at).end())  # type: ignore[union-attr]

    def grammar(self, schema: Schema, lark: Lark) -> str:
        return lark.json(schema)


def _typed(raw: str, schema: Schema) -> Any:
    """Only the schema tells whether `12` is a number or a string."""
    choices = schema.choices()
    others = [each.node.get("type") for each in choices if not each.is_text]
    for parse in json.loads, ast.literal_eval:
        # Some templates write values as Python does, and their models have learnt that.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = json.loads(json.dumps(parse(raw.strip()), allow_nan=False)) if others else raw
            kinds = _KINDS[type(value)]
            if kinds and (len(others) == len(choices) or any(k in others for k in kinds)):
                return value
    return raw


@dataclass(frozen=True)
class Tags(JsonArguments):
    """A key and a value at a time. A string stands as it is, and any other value as JSON."""

    before_key: str
    before_value: str
    after_value: str
    pad: str = ""
    """On either side of a value. Any further space belongs to it, as to indented code."""
    before_json: str = ""
    """In place of `before_value`, where the style itself tells strings from other values."""

    @property
    def markers(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.before_key, self.before_value, self.after_value, self.before_json

    def read(self, text: str, at: int, markers: Markers, schema: Schema) -> Read:
        key, value, end, as_json = map(markers.pattern, self.markers)
        pad = f"(?:{re.escape(self.pad)})?"
        opener = re.compile(rf"\s*{key}([^\n]+?)(?:{value}|({as_json or '(?!)'})){pad}")
        closer = re.compile(pad + end)
        known = {k: each for choice in schema.choices() for k, each in choice.members.items()}
        arguments = {}
        while opened := opener.match(text, at):
            name, start = opened[1].strip(), opened.end()
            own, skipped = known.get(name, schema.at({})), start
            if opened[2] or not (self.before_json or any(each.is_text for each in own.choices())):
                # A string within JSON may hold the closing tag.
                with suppress(ValueError):
                    skipped = _DECODER.raw_decode(text, start)[1]
            if not (closed := closer.search(text, skipped)):
                break
            raw, at = markers.spelled(text[start : closed.start()]), closed.end()
            if self.before_json:
                arguments[name] = _DECODER.decode(raw) if opened[2] else raw
            else:
                arguments[name] = _typed(raw, own)
        return arguments, at

    def _value(self, schema: Schema, lark: Lark) -> str:
        pad, closer = literal(self.pad) if self.pad else "", self.after_value.strip()
        # A value of no stated type can be anything, and so can text.
        if schema.is_text or not schema.node.keys() - {"description", "title", "default"}:
            text = _text_terminal(schema, lark, closer)
            value = lark.until(closer, text, self.pad if text != ANY else "")
            return f"{lark.marker(self.before_value)} {pad} {value}"
        before = lark.marker(self.before_json or self.before_value)
        return f"{before} {pad} {lark.json(schema)} {pad} {lark.marker(closer)}"

    def grammar(self, schema: Schema, lark: Lark) -> str:
        def member(key: str, value: Schema) -> str:
            choices = either(self._value(each, lark) for each in value.choices())
            gap = lark.marker("\n")
            return f"({lark.marker(self.before_key)} {key} {choices} {gap})"

        def members(choice: Schema) -> str:
            listed = [
                member(literal(key), each) + "?" * (not choice.is_required(key))
                for key, each in choice.members.items()
            ]
            if more := choice.node.get("additionalProperties", not listed):
                listed.append(member(_ANY_KEY, choice.at(more)) + "*")
            return " ".join(listed) or '""'

        return either(map(members, schema.choices()))


class GemmaArguments(JsonArguments):
    """JSON with bare keys, and a token for a quote, between two of which nothing is escaped."""

    quote = '<|"|>'
    markers = (quote,)

    def read(self, text: str, at: int, markers: Markers, schema: Schema) -> Read:
        quote = markers.pattern(self.quote)
        pieces = re.compile(
            rf'{quote}(?P<text>.*?){quote}|"(?:\\.|[^"\\])*"'
            r'|(?<=[{,])\s*(?P<key>[^\s:,{}[\]"\ud800-\udfff<][^:,{}[\]\ud800-\udfff]*):|.',
            re.DOTALL,
        )
        as_json, depth = list[str](), 0
        for piece in pieces.finditer(text, at):
            if piece.lastgroup:
                as_json += json.dumps(piece[piece.lastgroup]), ":" * (piece.lastgroup == "key")
                continue
            as_json.append(piece[0])
            depth += (piece[0] == "{") - (piece[0] == "}")
            if not depth:
                return _DECODER.decode("".join(as_json)), piece.end()
        raise ValueError("The arguments do not end.")

    def grammar(self, schema: Schema, lark: Lark) -> str:
        key = json.dumps([schema.node, id(schema.root)])
        return lark.rule(key, lambda: either(self._value(each, lark) for each in schema.choices()))

    def _value(self, schema: Schema, lark: Lark) -> str:
        node, quote = schema.node, lark.marker(self.quote)
        kind = node.get("type", "object" if "properties" in node else None)
        if schema.is_text:
            return f"{quote} {lark.until(self.quote, _text_terminal(schema, lark, self.quote))}"
        if schema.values is not None:
            return either(
                self._value(schema.at({"const": each}), lark)
                if isinstance(each, str)
                else literal(json.dumps(each))
                for each in schema.values
            )
        if kind == "object":
            return f'"{{" {self._members(schema, lark)} "}}"'
        if kind == "array":
            item, least = self.grammar(schema.at(node.get("items")), lark), node.get("minItems", 0)
            most = int(node["maxItems"]) - 1 if "maxItems" in node else ""
            items = f'({item} ("," {item}){{{max(least - 1, 0)},{most}}})' + "?" * (not least)
            return '"[]"' if most == -1 else f'"[" {items} "]"'
        if kind is None:
            kinds = ["string", "number", "boolean", "null", "array", "object"]
            return self.grammar(schema.at({"type": kinds}), lark)
        return lark.json(schema)

    def _members(self, schema: Schema, lark: Lark) -> str:
        # The template sorts keys, so the model has learnt that order.
        listed = [
            (f"{literal(key + ':')} {self.grammar(each, lark)}", schema.is_required(key))
            for key, each in sorted(schema.members.items(), key=lambda each: each[0].lower())
        ]
        if not listed and (more := schema.node.get("additionalProperties", True)):
            member = f'{_ANY_KEY} ":" {self.grammar(schema.at(more), lark)}'
            return f'({member} ("," {member})*)?'
        # From the last member on: all that may follow another, and all that may come first.
        later = first = '""'
        for member, is_required in reversed(listed):
            start = f"{member} {later}" + ("" if is_required else f" | {first}")
            rest = f'("," {member}){"?" * (not is_required)} {later}'
            first, later = lark.rule(start, start.__str__), lark.rule(rest, rest.__str__)
        return first
