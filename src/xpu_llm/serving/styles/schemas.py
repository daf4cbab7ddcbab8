"""Looks into a JSON schema, for the styles whose arguments are not JSON."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

_DEFINITIONS = ("$defs", "definitions")
_LONGEST_CHAIN = 16
_MOST_CHOICES = 1024


def check_references(value: Any) -> None:
    """The server reads no file and no address that a request names."""
    if isinstance(value, dict):
        if isinstance(target := value.get("$ref"), str) and not target.startswith("#"):
            raise ValueError(f"A `$ref` must point into its own schema, not to {target!r:.80}.")
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        check_references(each)


@dataclass(frozen=True)
class Schema:
    """A `node` of the schema `root`. Unless it is strict, keywords that no grammar has pass."""

    node: dict[str, Any]
    root: dict[str, Any]
    is_strict: bool

    @classmethod
    def of(cls, root: dict[str, Any], is_strict: bool) -> "Schema":
        return cls(root, root, is_strict)

    def at(self, node: Any) -> "Schema":
        return replace(self, node=node if isinstance(node, dict) else {})

    def standalone(self) -> dict[str, Any]:
        check_references(self.root)
        return {key: self.root[key] for key in _DEFINITIONS if key in self.root} | self.node

    def choices(self) -> list["Schema"]:
        """Its alternatives, each without a reference, a union or a list of types."""
        if len(found := list(islice(self._choices(()), _MOST_CHOICES + 1))) > _MOST_CHOICES:
            raise ValueError(f"A schema has more than {_MOST_CHOICES} alternatives for one value.")
        return found

    def _choices(self, seen: tuple[str, ...]) -> Iterator["Schema"]:
        node = self.node
        key = next((k for k in ("$ref", "anyOf", "oneOf", "allOf") if k in node), "type")
        value, rest = node.get(key), {k: each for k, each in node.items() if k != key}
        if key == "$ref" and value not in seen and len(seen) < _LONGEST_CHAIN:
            yield from self.at(self._target(str(value)) | rest)._choices((*seen, str(value)))
        elif isinstance(value, list) and value and (key != "allOf" or len(value) == 1):
            for each in value:
                part = {"type": each} if key == "type" else self.at(each).node
                yield from self.at(rest | part)._choices(seen)
        else:
            yield self

    def _target(self, reference: str) -> dict[str, Any]:
        node = self.root
        for key in reference.split("/")[1:]:
            node = self.at(node.get(key.replace("~1", "/").replace("~0", "~"))).node
        return node

    @property
    def values(self) -> list[Any] | None:
        """All that it allows, if it lists them."""
        return [self.node["const"]] if "const" in self.node else self.node.get("enum")

    @property
    def is_text(self) -> bool:
        if isinstance(values := self.values, list):
            return all(isinstance(each, str) for each in values)
        return self.node.get("type") == "string"

    @property
    def members(self) -> dict[str, "Schema"]:
        listed = self.at(self.node.get("properties")).node
        return {key: self.at(each) for key, each in listed.items()}

    def is_required(self, key: str) -> bool:
        return key in (self.node.get("required") or ())
