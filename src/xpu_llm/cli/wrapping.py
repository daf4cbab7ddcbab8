"""Breaks lines between words, for text that comes a few letters at a time."""

import shutil
from unicodedata import combining, east_asian_width

_TAB = 8
_ERASE_TO_THE_RIGHT = "\033[K"


def _width(text: str) -> int:
    return sum(1 + (east_asian_width(each) in ("W", "F")) for each in text if not combining(each))


class Wrapper:
    """Every letter shows at once. A word that reaches the edge is erased, and moves down."""

    def __init__(self) -> None:
        self._column = 0
        self._word = ""

    def _one(self, letter: str, columns: int) -> str:
        width = _TAB - self._column % _TAB if letter == "\t" else _width(letter)
        word, self._word = self._word, "" if letter.isspace() else self._word + letter
        if letter != "\n" and self._column + width <= columns:
            self._column += width
            return letter
        erased = ""
        if letter.isspace() or 2 * _width(word) > columns:
            self._word = letter.strip()
        else:
            erased = "\b" * _width(word) + _ERASE_TO_THE_RIGHT
        self._column = _width(self._word)
        return f"{erased}\n{self._word}"

    def __call__(self, text: str) -> str:
        # Terminals differ in where the cursor is after their last column.
        columns = shutil.get_terminal_size().columns - 1
        return "".join(self._one(letter, columns) for letter in text)
