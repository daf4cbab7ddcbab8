"""Draws the figures that `peers.py --json FILE` wrote.

python benchmarks/chart.py FILE docs/performance.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(figures, picture):
    lines = json.loads(Path(figures).read_text())
    ratios = {
        f"{line['work']}: {line['format']}": line["ratio"]
        for line in lines
        if line["format"] != "sym_int4" or "mixture" in line["work"]
        if any("llama.cpp" in peer for peer in line["peers"])
    }
    ratios = dict(sorted(ratios.items(), key=lambda pair: pair[0].startswith("Prefill")))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "xpu_llm"}
    figure, axes = plt.subplots(figsize=(7, 0.8 + 0.22 * len(ratios)), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), ratios.values()), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("tokens/s, to the faster of llama.cpp and ik_llama.cpp")
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
