"""Writes tensors as safetensors files, with one file's in memory at a time."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checkpoints._contents import needed


class Item(NamedTuple):
    name: str
    nbytes: int
    make: Callable[[], Tensor]  # contiguous, and in memory that no other tensor has


def items_of(tensors: dict[str, Tensor]) -> Iterator[Item]:
    layout = torch.contiguous_format
    for name, tensor in tensors.items():
        yield Item(
            name,
            tensor.nbytes,
            functools.partial(tensor.to, "cpu", copy=True, memory_format=layout),
        )


def write_shards(items: Iterable[Item], folder: Path, most_bytes: int, stem: str = "model") -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = filled = 0

    def save() -> None:
        try:
            needed("safetensors.torch").save_file(
                held, folder / f".{len(shards)}", {"format": "pt"}
            )
        except needed("safetensors").SafetensorError as error:
            raise OSError(f"{stem}.safetensors could not be written: {error}") from None
        shards.append([*held])
        held.clear()

    for name, size, make in items:
        if held and filled + size > most_bytes:
            save()
            filled = 0
        held[name], filled, total = make(), filled + size, total + size
    save()

    places: dict[str, str] = {}
    for at, names in enumerate(shards):
        number = f"-{at + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / f".{at}").rename(folder / f"{stem}{number}.safetensors")
        places |= dict.fromkeys(names, file.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
