"""Takes the user's name and home folder out of a report."""

import getpass
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

# An error message may have either kind, and doubles backslashes.
_SEPARATOR = r"[\\/]+"
# Anybody's. Windows also has a short form of the name, such as JOHNSM~1.
_ANY_HOME = rf"(?:\b[a-z]:)?{_SEPARATOR}(?:home|users){_SEPARATOR}[^\\/\s'\"]+"
# A shorter name is too likely to be a piece of some other word.
_SHORTEST_INSIDE_WORDS = 4


def _homes() -> set[str]:
    with suppress(RuntimeError):
        return {str(home) for home in (Path.home(), Path.home().resolve()) if home.name}
    return set()


def _names(homes: set[str]) -> set[str]:
    names = {re.split(_SEPARATOR, home)[-1] for home in homes} | {os.getenv("SUDO_USER", "")}
    # A container's user may have none.
    with suppress(KeyError, OSError, ImportError):
        names.add(getpass.getuser())
    return names - {""}


def _name_pattern(name: str) -> str:
    is_short = len(name) < _SHORTEST_INSIDE_WORDS
    return rf"(?<![^\W_]){re.escape(name)}(?![^\W_])" if is_short else re.escape(name)


def anonymous(report: Any) -> Any:
    """Only values change: the keys are ours."""
    homes = _homes()
    folders = [
        _SEPARATOR.join(map(re.escape, re.split(_SEPARATOR, home))) + r"(?![\w-])"
        for home in sorted(homes, key=len, reverse=True)
    ]
    names = map(_name_pattern, sorted(_names(homes), key=len, reverse=True))
    private = re.compile(f"({'|'.join([*folders, _ANY_HOME])})|{'|'.join(names) or '(?!)'}", re.I)

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(cleaned, value))
        if isinstance(value, str):
            return private.sub(lambda found: "~" if found[1] else "***", value)
        return value

    return cleaned(report)
