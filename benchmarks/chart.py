"""Draws the README's chart from results.json."""

from __future__ import annotations

import matplotlib.pyplot as plt
import results
from tables import NAMES, ROOT

FORMATS = {
    "packed4": "int4",
    "gptq4": "GPTQ",
    "awq": "AWQ",
    "Q4_K": "GGUF Q4_K",
    "nf4": "NF4",
    "mxfp4": "MXFP4",
    "int8": "int8",
    "fp8": "FP8",
}
COLOURS = {"fusedops": "#1f6feb", "humming": "#8b949e", "bitsandbytes": "#8b949e"}


def main() -> None:
    stored = results.read()["cuda"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusedops", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 3.4), layout="constrained")
    for row, format in enumerate(FORMATS):
        group = stored["figures"][f"layer {format}, 1 tokens"]
        shown = [name for name in COLOURS if name in group]
        for place, name in enumerate(shown):
            height, time = row + (place - (len(shown) - 1) / 2) * 0.4, group[name]["us"]
            bar = axes.barh(height, time, 0.38, color=COLOURS[name])
            axes.bar_label(bar, [f"{time:.0f}  {NAMES.get(name, name)}"], padding=3, fontsize=8)
    dense = stored["figures"]["layer packed4, 1 tokens"]["dense"]["us"]
    axes.axvline(dense, color="#8b949e", linestyle="--")
    axes.annotate(f"{dense:.0f}  dense bfloat16  ", (dense, 0), ha="right", fontsize=8)
    axes.set_yticks(range(len(FORMATS)), list(FORMATS.values()))
    axes.invert_yaxis()
    axes.margins(y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("microseconds; shorter is better")
    axes.set_title(f"One token through three of Llama-3-8B's matrices, {stored['device']}", size=10)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
