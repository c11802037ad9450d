"""From a path to the files of one checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import torch

from . import _safetensors
from ._contents import CheckpointError, Contents, read_json
from ._gguf import reading as gguf

_PART = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")
_INDEX = ".safetensors.index.json"


def existing(file: Path) -> Path:
    if not file.is_file():
        raise CheckpointError(f"{file}: there is no such file")
    return file


def _numbered(file: Path, number: int) -> Path:
    """The part with that number, if `file` is a part."""
    if not (part := _PART.fullmatch(file.name)):
        return file
    digits = len(part[2]) if part[2].startswith("0") else 1
    return file.with_name(f"{part[1]}-{number:0{digits}}-of-{part[3]}{part[4]}")


def part_names(file: Path) -> Iterator[Path]:
    """Of all parts, counted from 1."""
    part = _PART.fullmatch(file.name)
    return (_numbered(file, at + 1) for at in range(max(int(part[3]), 1) if part else 1))


def _parts(file: Path) -> list[Path]:
    extra = _numbered(file, 0)  # gpt-oss counts from 0, up to the same last number
    first = [extra] if _PART.fullmatch(file.name) and extra.is_file() else []
    return [*first, *map(existing, part_names(file))]


def _index_of(file: Path) -> Path | None:
    """The index beside a shard that lists it. Writers name their shards in many ways."""
    for index in sorted(file.parent.glob("[!.]*" + _INDEX)) if file.is_file() else ():
        weight_map = read_json(index).get("weight_map")
        if isinstance(weight_map, dict) and file.name in weight_map.values():
            return index
    return None


def _in_folder(folder: Path) -> Path:
    for name in ("model.safetensors", "model" + _INDEX):  # in transformers' order
        if (folder / name).is_file():
            return folder / name
    for suffix in (_INDEX, ".safetensors", ".gguf"):
        found = {
            _numbered(file, 1) for file in folder.iterdir() if file.name.lower().endswith(suffix)
        }
        found = {file for file in found if not file.name.startswith(".")}  # macOS adds "._" files
        if len(found) > 1:
            names = ", ".join(sorted(file.name for file in found))
            raise CheckpointError(f"{folder}: it has several checkpoints, so name one of {names}")
        if found:
            return found.pop()
    raise CheckpointError(f"{folder}: it has no GGUF or safetensors file, and pickles are not read")


def shards_named_in(index: Path | str, weight_map: Any) -> list[str]:
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index}: weight_map: it must name a file for each key")
    for key, name in weight_map.items():
        # By the name alone, because a hub's cache links every file to another folder.
        if (
            not isinstance(name, str)
            or PurePath(name).is_absolute()
            or ".." in PurePath(name).parts
        ):
            raise CheckpointError(f"{index}: {key}: {name!r} is no file inside the index's folder")
    return sorted(set(weight_map.values()))


def checkpoint_at(path: Path) -> Path:
    return _in_folder(path) if path.is_dir() else path


def is_gguf(file: Path) -> bool:
    with file.open("rb") as start:
        return start.read(4) == b"GGUF" or file.suffix.lower() == ".gguf"


def _read(path: Path) -> Contents:
    file = checkpoint_at(path)
    if file.suffix.lower() == ".safetensors" and file.name != "model.safetensors":
        file = _index_of(file) or file
    if file.name.lower().endswith(".index.json"):
        weight_map = read_json(existing(file)).get("weight_map")
        shards = [existing(file.parent / name) for name in shards_named_in(file, weight_map)]
        return _safetensors.read(shards, file.parent, weight_map)
    parts = _parts(file)
    return gguf.read(parts) if is_gguf(parts[0]) else _safetensors.read(parts, file.parent)


def read_files(files: list[str], config: dict[str, Any]) -> Contents:
    """Those that a host has found, with the config that it has read."""
    first = Path(files[0])
    if first.suffix in (".bin", ".pt", ".pth"):
        raise CheckpointError(f"{first}: pickles are not read; use its safetensors files")
    if first.suffix != ".safetensors":
        return read(first)
    shards = [existing(Path(file)) for file in map(str, files) if file.endswith(".safetensors")]
    with torch.device("cpu"):  # the model is being built on the meta device
        return _safetensors.read(shards, first.parent, config=config)


def read(path: str | os.PathLike[str]) -> Contents:
    try:
        with torch.device("cpu"):
            return _read(Path(path))
    except OSError as error:
        raise CheckpointError(f"{error.filename or path}: {error.strerror or error}") from None
