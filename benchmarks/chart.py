"""Draws the figures that `compare.py --json FILE` wrote.

python benchmarks/chart.py FILE docs/performance.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from compare import ROWS


def main(figures, picture):
    ratios = {
        f"{ROWS[name].title}, {model.split('-')[-2]}": result["ours"] / result["peer"]
        for model, results in json.loads(Path(figures).read_text()).items()
        for name, result in results.items()
        if name in ROWS and ROWS[name].peer is None and "peer" in result
    }
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "xpu_llm"}
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), ratios.values()), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("tokens/s, as a multiple of llama.cpp Q4_0")
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
