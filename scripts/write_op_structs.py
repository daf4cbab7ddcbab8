"""Write csrc/op_structs.h from the schemas in src/xpu_llm/backends/ops.py."""

from pathlib import Path

from xpu_llm.backends import structs

HEADER = Path(__file__).resolve().parents[1] / "csrc/op_structs.h"
TEXT = f"""\
// Written by scripts/write_op_structs.py from src/xpu_llm/backends/ops.py, which says what each op
// computes. A field that is None there is all zeros here. ops.h includes this in its namespace.
// clang-format off
#pragma once

constexpr int64_t kSchemaHash = {structs.SCHEMA_HASH};

{structs.DECLARATIONS}
"""

if __name__ == "__main__":
    HEADER.write_text(TEXT, encoding="utf-8", newline="\n")
