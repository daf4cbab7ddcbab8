"""Keeps an answer within a grammar, through llguidance."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Constraint:
    """It covers the whole answer. An ending token is allowed only where the grammar may end."""

    kind: Literal["json_schema", "regex", "lark"]
    source: str | dict[str, Any]
    """In Lark, `<[7]>` is the token with the id 7, and `%json {...}` is a schema."""
