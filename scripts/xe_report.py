"""Count the hot loops in the code that Intel's driver makes of the shipped SPIR-V.

    python scripts/xe_report.py [--keep DIR]

It prints the tables of docs/development/gpu-kernels.md. Their ceilings are estimates from those
counts.
"""

import argparse
import math
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import xe_driver
from xe_assembly import innermost_loops
from xpu_llm.quant.formats import FORMATS


@dataclass(frozen=True)
class Card:
    name: str
    target: str
    engines: int
    lanes: int
    """The 32-bit lanes of a vector engine, and the sub-group size of its matrix instruction."""
    hertz: float
    bytes_per_second: float


A770 = Card("A770", "dg2", 512, 8, 2.1e9, 560e9)
B580 = Card("B580", "bmg", 160, 16, 2.67e9, 456e9)
CARDS = A770, B580


@dataclass(frozen=True)
class Hot:
    kernel: str
    """`{lanes}` stands for the card's."""
    product: str = "dp4a"
    """How the opcode of its multiplications starts."""
    loops: tuple[str, ...] = ("weights",)
    """A name for each loop that loads and multiplies, in the order of the code."""

    format: str | None = None
    """Of a GEMM's weights. Its other loads are of the input, which stays in the cache."""

    def name_on(self, card):
        return self.kernel.format(lanes=card.lanes)


def _attention(kernel, product="mad"):
    return Hot(kernel, product, ("keys", "values"))


_FORMATS = ("sym_int4", "sym_int8", "q4_k", "q6_k", "nf4", "iq4_nl")
HOT_KERNELS = (
    *(Hot(f"gemv_{format}_1") for format in _FORMATS),
    *(Hot(f"gemv_{format}_1") for format in ("mxfp4", "q2_k", "q3_k")),
    Hot("gemv_sym_int4_8"),
    _attention("attention_fp16_1"),
    _attention("attention_fp16_4"),
    _attention("attention_e4m3_4"),
    _attention("attention_int8_4"),
    *(
        Hot(f"xmx{{lanes}}_gemm_{format}", "dpas", format=format)
        for format in (*_FORMATS, "fp8_e4m3", "bf16")
    ),
    *(
        _attention(f"xmx{{lanes}}_attention_{cache}_128", "dpas")
        for cache in ("fp16", "e4m3", "int8")
    ),
)
LEAST_HEADROOM = {f"gemv_{format}_1": 2 for format in _FORMATS}
# A loop with fewer multiplications than this only prepares data, unless they are matrix products.
_LEAST_PRODUCTS = 7
_GEMM_WEIGHTS_A_LANE = 4 * 32


def hot_loops(hot, card, assembly):
    least = 1 if hot.product == "dpas" else _LEAST_PRODUCTS
    loops = [
        loop
        for loop in innermost_loops(assembly)
        if sum(each.opcode.startswith(hot.product) for each in loop) >= least
        and any(each.loaded_bytes for each in loop)
    ]
    if len(loops) != len(hot.loops):
        sys.exit(f"{hot.name_on(card)} has {len(loops)} hot loops on the {card.name}. Name each.")
    return dict(zip(hot.loops, loops, strict=True))


def cycles(loop, card):
    return sum(each.cycles(card.lanes) for each in loop)


def headroom(hot, loop, card):
    """How many times over the card's arithmetic could keep up with its memory."""
    loaded = sum(each.loaded_bytes for each in loop)
    if hot.format is not None:
        format, side = FORMATS[hot.format], 4096
        size = math.prod(format.stored_shape(side, side)) * format.stored_dtype.itemsize / side**2
        loaded = size * _GEMM_WEIGHTS_A_LANE * card.lanes
    return card.engines * card.hertz / cycles(loop, card) * loaded / card.bytes_per_second


def share_of_xmx_peak(loop, card):
    return cycles([each for each in loop if each.is_dpas], card) / cycles(loop, card)


def _loads(hot, loop, card):
    sizes = Counter(each.loaded_bytes for each in loop if each.loaded_bytes)
    return " + ".join(f"{count} x {size}" for size, count in sorted(sizes.items(), reverse=True))


def _ceiling(hot, loop, card):
    share = share_of_xmx_peak(loop, card)
    return f"{headroom(hot, loop, card):.1f}x" + (f", {share:.0%} of XMX" if share else "")


# Each is printed for each card.
COLUMNS = {
    "instructions": lambda hot, loop, card: str(len(loop)),
    "loads, bytes": _loads,
    "estimate": _ceiling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="a folder to write the assembly to")
    keep = parser.parse_args().keep

    print(xe_driver.install(), end="\n\n")
    loops = {}
    for card in CARDS:
        code = xe_driver.assemblies(card.target, [hot.name_on(card) for hot in HOT_KERNELS])
        for name, assembly in code.items() if keep else ():
            keep.mkdir(parents=True, exist_ok=True)
            (keep / f"{name}.{card.target}.asm").write_text(assembly)
        for hot in HOT_KERNELS:
            loops[hot, card] = hot_loops(hot, card, code[hot.name_on(card)])

    titles = [f"{card.name}: {title}" for card in CARDS for title in COLUMNS]
    print(f"| Kernel | Loop over | {' | '.join(titles)} |\n|---|---|{'--:|' * len(titles)}")
    faults = []
    for hot in HOT_KERNELS:
        for what in hot.loops:
            own = {card: loops[hot, card][what] for card in CARDS}
            cells = (cell(hot, own[card], card) for card in CARDS for cell in COLUMNS.values())
            print(f"| `{hot.kernel.format(lanes='*')}` | {what} | {' | '.join(cells)} |")
            if min(headroom(hot, own[card], card) for card in CARDS) < LEAST_HEADROOM.get(
                hot.kernel, 0
            ):
                faults.append(f"{hot.kernel} has too little arithmetic to spare")
    if faults:
        sys.exit(f"Failed: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()
