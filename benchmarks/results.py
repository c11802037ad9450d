"""results.json: the figures that the docs show, from one machine for each of its keys."""

from __future__ import annotations

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("results.json")

# By group and contender: "us", "floor" for the share of the floor, or another named unit.
Figures = dict[str, dict[str, dict[str, float]]]


def read() -> dict[str, Any]:
    return json.loads(FILE.read_text())


def _machine(device: str) -> dict[str, str]:
    import torch

    if device.startswith("cuda"):
        name, more = torch.cuda.get_device_name(), f", Triton {version('triton')}"
    else:
        model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
        vectors = torch.backends.cpu.get_cpu_capability()
        name, more = f"{model[0]} with {vectors}, {torch.get_num_threads()} threads", ""
    return {"device": name, "versions": f"torch {version('torch').partition('+')[0]}{more}"}


def record(device: str, figures: Figures) -> None:
    """Figures of another machine, or of other versions, are dropped: a table must not mix them."""
    results, machine = read(), _machine(device)
    stored = results.get(device, {})
    kept = stored["figures"] if machine.items() <= stored.items() else {}
    for group, contenders in figures.items():
        kept.setdefault(group, {}).update(contenders)
    write({**results, device: {**machine, "figures": kept}})


def write(results: dict[str, Any]) -> None:
    text = json.dumps(results, indent=1, sort_keys=True)
    FILE.write_text(re.sub(r"\n {4,}|\n {3}(?=})", " ", text) + "\n")  # a line per group
