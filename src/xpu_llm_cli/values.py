"""The types of the commands' arguments."""

import math
import re
from collections.abc import Callable
from typing import Any

from typer import BadParameter


def _matching(pattern: str, wanted: str, kind: type = str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise BadParameter(f"{text!r} is not {wanted}.")
        return kind(text)

    return parse


def _integer(lowest: int, highest: float, wanted: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise BadParameter(f"{text!r} is not {wanted}.")
        return int(text)

    return parse


def low_bit(text: str) -> str | float:
    """A format's name, or a number of bits a weight."""
    return float(text) if re.fullmatch(r"\d+(\.\d+)?", text, re.ASCII) else text


dtype = _matching(r"float32|float16|bfloat16", "float32, float16 or bfloat16")
device = _matching(r"cpu|xpu(:\d+)?", "cpu, xpu or xpu:N")
host_name = _matching(r"[\w.-]+", "a host's name, without scheme or port")
temperature = _matching(r"\d+\.?\d*|\.\d+", "a number of 0 or more", float)
gigabytes = _matching(r"(?=.*[1-9])\d{1,6}(\.\d+)?", "a number of GB above 0, such as 12", float)
count = _integer(1, math.inf, "a whole number above 0")
port = _integer(0, 65535, "a port from 0 to 65535")
seed = _integer(0, 2**63 - 1, "a whole number from 0 to 2**63 - 1")
threads = _integer(1, 1024, "a whole number from 1 to 1,024")
