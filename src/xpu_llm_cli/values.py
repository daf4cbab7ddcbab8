"""The types of the commands' arguments."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any


def _matching(pattern: str, wanted: str, kind: type = str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ArgumentTypeError(f"{text!r} is not {wanted}")
        return kind(text)

    return parse


def _integer(lowest: int, highest: float, wanted: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise ArgumentTypeError(f"{text!r} is not {wanted}")
        return int(text)

    return parse


device = _matching(r"cpu|xpu(:\d+)?", "cpu, xpu or xpu:N")
host_name = _matching(r"[\w.-]+", "a host's name, without scheme or port")
temperature = _matching(r"\d+\.?\d*|\.\d+", "a number of 0 or more", float)
gigabytes = _matching(r"(?=.*[1-9])\d{1,6}(\.\d+)?", "a number of GB above 0, such as 12", float)
count = _integer(1, math.inf, "a whole number above 0")
port = _integer(0, 65535, "a port from 0 to 65535")
seed = _integer(0, 2**63 - 1, "a whole number from 0 to 2**63 - 1")
