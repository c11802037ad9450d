"""Draws the README's chart from results.json."""

from __future__ import annotations

import matplotlib.pyplot as plt
import results
from tables import ROOT

MODELS = {
    "Llama-3-8B": "8B 1x8",
    "after 4096 tokens": "8B 1x4096",
    "Qwen3-30B-A3B": "30B 1x8",
    "Qwen3-1.7B": "1.7B 1x8",
}
# By contender, its label and its colour.
BARS = {
    "fusedops": ("fusedops", "#1f6feb"),
    "llama.cpp": ("llama.cpp", "#8b949e"),
    "stock": ("stock transformers, dequantized", "#c9d1d9"),
}


def main() -> None:
    stored = results.read()["cuda models"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusedops", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 3.2), layout="constrained")
    for row, model in enumerate(MODELS.values()):
        group = stored["figures"][f"model {model}"]
        shown = [name for name in BARS if name in group]
        for place, name in enumerate(shown):
            speed, (label, colour) = group[name]["tokens a second"], BARS[name]
            bar = axes.barh(row + (place - (len(shown) - 1) / 2) * 0.28, speed, 0.26, color=colour)
            axes.bar_label(bar, [f"{speed:.0f}  {label}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(MODELS)), [*MODELS])
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Tokens a second from GGUF Q4_K, {stored['device']}", size=10)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
