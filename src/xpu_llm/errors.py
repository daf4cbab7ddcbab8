"""The package's exceptions and warnings."""

import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches


class SlowPathWarning(UserWarning):
    """The result is right, but it came from a slower path than the one asked for."""


class BackendUnavailableError(RuntimeError):
    """A backend cannot run here. The message says what to install or change."""


class CheckpointError(OSError):
    """A checkpoint is damaged, incomplete or too new. The message names the file."""


def warn_slow_path(message: str) -> None:
    warnings.warn(f"xpu_llm: {message}", SlowPathWarning, stacklevel=3)


def check_switch(name: str, value: object) -> None:
    """Any text or list would count as true, "false" included."""
    if value not in (True, False, None):
        raise TypeError(f"{name} takes True or False, not {value!r}.")


def check_spelling(given: Iterable[str], known: Collection[str]) -> None:
    """For options that go on to code which may ignore those it does not know."""
    for name in given:
        if name not in known and (near := get_close_matches(name, known, 1, cutoff=0.85)):
            raise TypeError(f"There is no option {name!r}. Did you mean {near[0]!r}?")


def choose(what: str, value: object, valid: Collection[str]) -> str:
    """Return `value` as one of the `valid` names, in any letter case, or raise and list them."""
    if isinstance(value, str) and value.lower() in valid:
        return value.lower()
    raise ValueError(f"Unknown {what} {value!r}. Choose one of: {', '.join(valid)}.")
