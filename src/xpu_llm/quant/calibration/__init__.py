"""Measures a low-bit stand-in for the model on some text, for the quantizer to fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..inputs import Inputs
from .journal import Journal


@dataclass(frozen=True)
class Statistics:
    """By the names of weights."""

    journal: Journal | None = None
    steps: Mapping[str, str] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)
    """What a budget of bits has given them."""

    def inputs(self, *names: str) -> Inputs | None:
        """Of the first that has any."""
        step = next((self.steps[name] for name in names if name in self.steps), None)
        return None if step is None or self.journal is None else Inputs(**self.journal.read(step))
