"""`fusedops inspect`: what a checkpoint holds."""

from __future__ import annotations

from collections import defaultdict

from torch import Tensor

from fusedops._core.dtypes import name_of
from fusedops._formats.weight import PackedWeight, checked_of
from fusedops.checkpoints._locating import read

from .sources import local_path

_MOST_PROBLEMS = 20


def _format_of(value: Tensor | PackedWeight) -> str:
    if isinstance(value, Tensor):
        return f"dense {name_of(value.dtype)}"
    w = checked_of(value)
    if hasattr(w, "group_size"):
        return f"{value.format}, " + (f"groups of {w.group}" if w.group < w.K else "per row")
    return value.format


def printable(text: str) -> str:
    """A file's names must not reach the terminal as control codes."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def show(path: str, lists_layers: bool) -> int:
    contents = read(local_path(path))
    groups: dict[str, list[Tensor | PackedWeight]] = defaultdict(list)
    values = [*{id(value): value for value in contents.entries.values()}.values()]
    for value in values:
        groups[_format_of(value)].append(value)
    rows = sorted(groups.items(), key=lambda row: -sum(value.nbytes for value in row[1]))
    width = max(len(name) for name in ("format", *groups))

    kind = (
        contents.kind
        if any(isinstance(value, PackedWeight) for value in values) or contents.problems
        else "not quantized"
    )
    files = len(set(contents.files.values()))
    print(f"{printable(path)}: {kind}, {files} file{'s' * (files != 1)}")
    named = contents.config.get("model_type") or contents.config.get("_class_name")
    if architecture := contents.metadata.get("general.architecture") or named:
        print(f"architecture: {printable(str(architecture))}")
    print()
    print(f"{'format':<{width}}  tensors         weights  bits per weight          MB")
    for name, group in [*rows, ("total", values)]:
        count, size = (
            sum(weight.shape.numel() for weight in group),
            sum(weight.nbytes for weight in group),
        )
        bits = 8 * size / max(count, 1)
        print(f"{name:<{width}}  {len(group):7}  {count:14,}  {bits:15.2f}  {size / 1e6:10,.1f}")
    if lists_layers:
        longest = max(map(len, ("", *map(printable, contents.entries))))
        print()
        for name, value in contents.entries.items():
            print(f"{printable(name):<{longest}}  {_format_of(value):<{width}}  {[*value.shape]}")
    if contents.problems:
        print(f"\nNot readable ({len(contents.problems)}):")
        print(*map(printable, contents.problems[:_MOST_PROBLEMS]), sep="\n")
    return int(bool(contents.problems))
