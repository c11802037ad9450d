"""Draw the README's chart from the JSON that `pytest benchmarks --benchmark-json=FILE` writes."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

GROUPS = {
    "first_axis dense": "dequantize int8",
    "chain_3_7 dense": "cast and floor-divide",
    "packed Q4_K": "GGUF Q4_K",
    "packed nf4": "NF4",
    "packed nvfp4_comfy": "NVFP4",
    "packed gptq4": "GPTQ, 4 bits",
    "quantize dynamic_row_int8": "quantize per token",
}
NAMES = {"compile": "torch.compile", "comfy_kitchen": "comfy-kitchen", "vllm_gguf": "vLLM"}
COLOURS = {"fusedops": "#1f6feb", "torch.compile": "#8b949e"}


def read_times(file: Path) -> tuple[str, dict[str, dict[str, float]]]:
    """The device, and the microseconds of each contender in each charted group."""
    device, times = "", {label: {} for label in GROUPS.values()}
    for result in json.loads(file.read_text())["benchmarks"]:
        label, info = GROUPS.get(result["group"].partition(" ")[2]), result["extra_info"]
        if label and info["contender"] not in ("floor", "fusedops_out"):
            device = info["device"]
            name = NAMES.get(info["contender"], info["contender"])
            times[label][name] = result["stats"]["median"] * 1e6
    if missing := [label for label, own in times.items() if "fusedops" not in own]:
        raise SystemExit(f"{file} has no result of fusedops for {', '.join(missing)}")
    return device, times


def draw(device: str, times: dict[str, dict[str, float]], output: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fusedops", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for row, own in enumerate(times.values()):
        others = sorted((name for name in own if name not in COLOURS), key=own.__getitem__)
        shown = [name for name in COLOURS if name in own] + others[:1]
        for place, name in enumerate(shown):
            height = row + (place - (len(shown) - 1) / 2) * 0.28
            bar = axes.barh(height, own[name], 0.26, color=COLOURS.get(name, "#d0d7de"))
            axes.bar_label(bar, [f"{own[name]:.0f}  {name}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.margins(x=0.17, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("microseconds; shorter is better")
    axes.set_title(f"{device}: beside torch.compile and the fastest other peer", fontsize=10)
    figure.savefig(output, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/speed.svg")
    options = parser.parse_args()
    draw(*read_times(options.results), options.output)


if __name__ == "__main__":
    main()
