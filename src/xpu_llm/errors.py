"""The package's exceptions and warnings."""

import warnings
from collections.abc import Collection


class SlowPathWarning(UserWarning):
    """The result is right, but it came from a slower path than the one asked for."""


class BackendUnavailableError(RuntimeError):
    """A backend cannot run here. The message says what to install or change."""


class CheckpointError(OSError):
    """A checkpoint is damaged, incomplete or too new. The message names the file."""


def warn_slow_path(message: str) -> None:
    warnings.warn(f"xpu_llm: {message}", SlowPathWarning, stacklevel=3)


def choose(what: str, value: object, valid: Collection[str]) -> str:
    """Return `value` as one of the `valid` names, in any letter case, or raise and list them."""
    if isinstance(value, str) and value.lower() in valid:
        return value.lower()
    raise ValueError(f"Unknown {what} {value!r}. Choose one of: {', '.join(valid)}.")
