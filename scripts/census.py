"""Compare every causal-LM type of the installed Transformers with stock, as a tiny random model.

python scripts/census.py                   # and rewrite docs/development/families.md
python scripts/census.py --check           # fail on a fault, or on a stale table
python scripts/census.py mixtral gemma2    # only these; the table is left alone
python scripts/census.py --hide-families   # as if Transformers had just added each type
"""

import argparse
import sys
import warnings
from pathlib import Path

import transformers

from census_checks import TIERS, compare
from census_models import model_types, tiny_model
from xpu_llm.families.registry import FAMILIES

__all__ = ["compare", "tiny_model"]

PAGE = Path(__file__).resolve().parents[1] / "docs" / "development" / "families.md"
START, END = "<!-- census:start -->", "<!-- census:end -->"


def table(results):
    rows = ["| Tier | Types | `model_type` |", "|---|--:|---|"]
    for tier in TIERS:
        if names := [f"`{name}`" for name in sorted(results) if results[name].tier == tier]:
            rows.append(f"| {tier} | {len(names)} | {', '.join(names)} |")
    return "\n".join(rows)


def with_table(page, results):
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not start or not end:
        sys.exit(f"{PAGE} has lost its markers. Put {START} and {END} where the table belongs.")
    return f"{before}{START}\n{table(results)}\n{END}{after}"


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", help="model types; all of them by default")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if stale")
    parser.add_argument("--traceback", action="store_true", help="stop at the first error")
    parser.add_argument("--hide-families", action="store_true", help="leave each to recognition")
    options = parser.parse_args(arguments)
    if unknown := sorted(set(options.types) - set(model_types())):
        parser.error(f"not a causal-LM type of this Transformers: {', '.join(unknown)}")

    if options.hide_families:
        FAMILIES.clear()
    results = {}
    for name in options.types or model_types():
        result = results[name] = compare(name, raising=options.traceback)
        print(f"{name:<28}{result.tier}  {result.stock_error}".rstrip(), flush=True)
        for fault in result.faults:
            print(f"  FAULT in {name}, {fault}", flush=True)
    failed = [name for name, result in results.items() if result.faults]
    print(f"{len(results)} types, {len(failed)} with faults", *failed)

    if not options.types and not options.hide_families:
        old = PAGE.read_text(encoding="utf-8")
        new = with_table(old, results)
        if not options.check:
            PAGE.write_text(new, encoding="utf-8")
        elif new != old:
            print(f"The table in {PAGE} is stale. Run scripts/census.py.")
            return 1
    return int(bool(failed))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    sys.exit(main())
