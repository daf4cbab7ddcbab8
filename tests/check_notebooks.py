"""Executes the notebooks in examples/, each cell twice in a row, and checks what they show.

python3 scripts/run.py tests/check_notebooks.py [--keep FOLDER]
"""

import argparse
import re
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MOST_LINES = 12
# The Hub sends this to anyone who has not logged in.
HUB_NOTICE = "unauthenticated requests"


def shown(cells, kind):
    outputs = (output for cell in cells for output in cell.outputs)
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


def printed(cells, stream="stdout"):
    outputs = (output for cell in cells for output in cell.outputs)
    return "".join(output.text for output in outputs if output.get("name") == stream)


def check_quick_start(cells):
    (table,), text = shown(cells, "text/html"), printed(cells)
    explained = dict(re.findall(r">([^<]+)</th><td[^>]*>([^<]+)<", table))
    assert explained["fused"] == "yes" and explained["low_bit"] == "sym_int4", explained
    assert "Paris" in text and "The same answer: True" in text, text
    before, after = map(int, re.findall(r"(\d+) MB", text))
    assert after < before / 2, text


def check_choosing_a_format(cells):
    (table,), (plot,) = shown(cells, "text/markdown"), shown(cells, "image/png")
    assert plot
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    sizes, errors = ({row[0]: float(row[column]) for row in rows} for column in (1, 3))
    # The notebook's advice rests on this order.
    assert sizes["bf16"] > sizes["sym_int8"] > sizes["sym_int5"] > sizes["sym_int4"], table
    assert sizes["iq4_nl"] == sizes["sym_int4"], table
    in_order = [errors[name] for name in ("bf16", "sym_int8", "sym_int5", "iq4_nl", "sym_int4")]
    assert in_order == sorted(in_order) and 0 < in_order[-1] < 0.2, table


CHECKS = {"quick_start": check_quick_start, "choosing_a_format": check_choosing_a_format}


def check_source(notebook):
    for cell in notebook.cells:
        assert not cell.get("outputs") and not cell.get("execution_count"), "Clear the outputs."
        if cell.cell_type == "markdown":
            for link in re.findall(r"\]\((?!http)([^)#]+)", cell.source):
                assert (EXAMPLES / link).exists(), f"{link} is missing."


def check_is_quiet(cell):
    """Warnings go to stderr, and so do progress bars that are not widgets."""
    complaints = [line for line in printed([cell], "stderr").splitlines() if HUB_NOTICE not in line]
    assert not complaints, "\n".join([cell.source, *complaints])
    assert printed([cell]).count("\n") <= MOST_LINES, f"{cell.source}\n{printed([cell])}"


def execute_twice(notebook):
    """Returns the code cells as their first runs left them, and as their second runs did."""
    firsts, seconds = [], []
    with tempfile.TemporaryDirectory() as folder:
        # Jupyter joins the pieces of streamed text, too.
        resources = {"metadata": {"path": folder}}
        client = NotebookClient(notebook, resources=resources, coalesce_streams=True)
        with client.setup_kernel():
            for index, cell in enumerate(notebook.cells):
                if cell.cell_type == "code":
                    for runs in (firsts, seconds):
                        runs.append(nbformat.from_dict(client.execute_cell(cell, index)))
        assert not list(Path(folder).iterdir()), "The notebook left files behind."
    return firsts, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="a folder for the executed notebooks")
    keep = parser.parse_args().keep
    assert {path.stem for path in EXAMPLES.glob("*.ipynb")} == set(CHECKS)
    for name, check in CHECKS.items():
        notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
        check_source(notebook)
        runs = execute_twice(notebook)
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            nbformat.write(notebook, keep / f"{name}.ipynb")
        for cells in runs:
            for cell in cells:
                check_is_quiet(cell)
            check(cells)
        print(f"{name}: {len(runs[0])} cells ran twice", flush=True)


if __name__ == "__main__":
    main()
