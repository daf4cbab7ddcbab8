"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import xpu_llm

PACKAGE = Path(xpu_llm.__file__).parent
# Each may import those in later rows.
ROWS = [
    ["__init__", "__main__"],
    ["cli"],
    ["serving", "doctor", "llm_patching"],
    ["transformers", "utils", "optimize", "explain"],
    ["loading"],
    ["importers"],
    ["checkpoints"],
    ["parallel"],
    ["patches", "models"],
    ["runtime"],
    ["compiler"],
    ["families"],
    ["settings", "prompts"],
    ["kv", "quant"],
    ["backends", "encoded_tensor"],
    ["half_precision"],
    ["errors", "internals", "mixins"],
]
ROW_OF = {name: index for index, row in enumerate(ROWS) for name in row}


def imported_parts(path):
    place = path.relative_to(PACKAGE).parts
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level == len(place):
            names = [node.module] if node.module else [each.name for each in node.names]
            yield from (name.partition(".")[0] for name in names if name != "__version__")


@pytest.mark.parametrize("part", ROW_OF)
def test_a_part_imports_only_those_below_it(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    imported = {name for path in files for name in imported_parts(path)} - {part}
    assert files and [name for name in imported if ROW_OF[name] <= ROW_OF[part]] == []


def test_every_part_has_a_row():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in parts} == ROW_OF.keys()
