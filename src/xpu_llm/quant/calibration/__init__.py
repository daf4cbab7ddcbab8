"""Measures a low-bit stand-in for the model on some text, for the quantizer to fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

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
        return None if step is None else self._read(step)

    @cached_property
    def _read(self) -> Callable[[str], Inputs]:
        """Checkpoints have o_proj between k_proj and q_proj, which share one factorization."""
        journal = self.journal
        assert journal is not None
        return lru_cache(2)(lambda step: Inputs(**journal.read(step)))
