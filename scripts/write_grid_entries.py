"""Write csrc/grid_entries.h from the grids that the gguf package has."""

import textwrap
from pathlib import Path

import torch

from xpu_llm.quant.formats import FORMATS
from xpu_llm.quant.grids import GridFormat, grid_of

HEADER = Path(__file__).resolve().parents[1] / "csrc/grid_entries.h"
_TOP = """\
// Written by scripts/write_grid_entries.py. An entry has a digit for each of its kWidth weights,
// the first one lowest, and a digit picks a magnitude.
#pragma once

#include <cstdint>

// clang-format off
namespace xpu_llm {
"""


def _struct(name: str) -> str:
    grid = grid_of(name, torch.device("cpu")).int()
    (magnitudes, digits), width = grid.unique(return_inverse=True), grid.shape[1]
    entries = (digits << torch.arange(0, 16, 16 // width)).sum(1).tolist()
    lines = textwrap.wrap(" ".join(f"{each}," for each in entries), 96)
    return "\n".join(
        [
            f"\nstruct {name.title().replace('_', '')}Entries {{",
            f"  static constexpr int kWidth = {width};",
            f"  static constexpr uint8_t kMagnitudes[] = {{{str(magnitudes.tolist())[1:-1]}}};",
            "  static constexpr uint16_t kDigits[] = {",
            *(f"    {line}" for line in lines),
            "  };\n};\n",
        ]
    )


def text() -> str:
    names = [name for name, format in FORMATS.items() if isinstance(format, GridFormat)]
    return _TOP + "".join(map(_struct, names)) + "\n}  // namespace xpu_llm\n// clang-format on\n"


if __name__ == "__main__":
    HEADER.write_text(text(), newline="\n")
