"""Writes the docs' tables from results.json. Each stands under a line `<!-- table: NAME -->`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import results
from table_contents import TABLES, Column

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NAMES = {
    "comfy_kitchen": "comfy-kitchen",
    "humming": "Humming",
    "vllm_gguf": "vLLM",
    "torch int4": "torch's int4",
}
_BEHIND = 1.02  # about the spread between runs on a GPU


def _cell(stored: dict[str, Any], column: Column, row: str) -> str:
    group = stored[column.device]["figures"].get(column.group.format(row), {})
    names = column.contender.split("|")
    found = [
        (group[peer][column.figure], peer) for peer in names if column.figure in group.get(peer, {})
    ]
    if not found:
        return ""
    value, name = min(found)
    if column.figure == "floor":
        return f"{value:.0%}"
    if column.figure != "us":
        return f"{value:g}"
    value /= 1000 if column.device.startswith("cpu") else 1
    text = f"{value:.1f}" if value < 10 else f"{value:.0f}"
    return f"{text} {NAMES.get(name, name)}" if len(names) > 1 else text


def _behind_compile(stored: dict[str, Any]) -> list[list[str]]:
    lines = [["Case", "fusedops", "`torch.compile`"]]
    for name, group in stored["cuda"]["figures"].items():
        if name.startswith("shapes ") and group.keys() >= {"fusedops", "compile"}:
            ours, theirs = group["fusedops"]["us"], group["compile"]["us"]
            if ours > _BEHIND * theirs:
                lines.append([f"`{name.removeprefix('shapes ')}`", f"{ours:.3g}", f"{theirs:.3g}"])
    return lines


def _lines(stored: dict[str, Any], name: str) -> list[list[str]]:
    if name == "machines":
        machines = {machine["device"]: machine["versions"] for machine in stored.values()}
        return [["Device", "Versions"], *map(list, machines.items())]
    if name == "H100 behind":
        return _behind_compile(stored)
    subject, rows, columns = TABLES[name]
    labelled = {row: row for row in rows.split()} if isinstance(rows, str) else rows
    return [
        [subject, *columns],
        *(
            [label, *(_cell(stored, column, row) for column in columns.values())]
            for label, row in labelled.items()
        ),
    ]


def with_tables(page: str) -> str:
    stored = results.read()

    def table(match: re.Match[str]) -> str:
        head, *body = (f"| {' | '.join(cells)} |\n" for cells in _lines(stored, match[1]))
        rule = "|---" * (head.count("|") - 1) + "|\n"
        return "".join([f"<!-- table: {match[1]} -->\n", head, rule, *body])

    return re.sub(r"<!-- table: (.*) -->\n(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
