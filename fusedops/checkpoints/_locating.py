"""From a path to the files of one checkpoint."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePath
from typing import Any

import torch

from . import _gguf, _safetensors
from ._contents import CheckpointError, Contents, read_json

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)")
_INDEX = ".safetensors.index.json"


def existing(file: Path) -> Path:
    if not file.is_file():
        raise CheckpointError(f"{file}: there is no such file")
    return file


def _first_part(file: Path) -> Path:
    part = _PART.fullmatch(file.name)
    return file.with_name(f"{part[1]}-00001-of-{part[2]}{part[3]}") if part else file


def _parts(file: Path) -> list[Path]:
    if not (part := _PART.fullmatch(file.name)):
        return [existing(file)]
    names = (f"{part[1]}-{at + 1:05}-of-{part[2]}{part[3]}" for at in range(max(int(part[2]), 1)))
    return [existing(file.with_name(name)) for name in names]


def _in_folder(folder: Path) -> Path:
    for name in ("model.safetensors", "model" + _INDEX):  # in transformers' order
        if (folder / name).is_file():
            return folder / name
    for suffix in (_INDEX, ".safetensors", ".gguf"):
        found = {_first_part(own) for own in folder.iterdir() if own.name.lower().endswith(suffix)}
        found = {own for own in found if not own.name.startswith(".")}  # macOS adds "._" files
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
    if file.name.lower().endswith(".index.json"):
        weight_map = read_json(existing(file)).get("weight_map")
        shards = [existing(file.parent / name) for name in shards_named_in(file, weight_map)]
        return _safetensors.read(shards, file.parent, weight_map)
    parts = _parts(file)
    return _gguf.read(parts) if is_gguf(parts[0]) else _safetensors.read(parts, file.parent)


def read(path: str | os.PathLike[str]) -> Contents:
    try:
        with torch.device("cpu"):
            return _read(Path(path))
    except OSError as error:
        raise CheckpointError(f"{error.filename or path}: {error.strerror or error}") from None
