"""What was found in a checkpoint, and what was wrong with it."""

from __future__ import annotations

import contextlib
import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._formats.weight import PackedWeight
from fusedops._runtime.native import library

from ._mapping import MappedFile

_PIECE = 2**22  # bytes


class CheckpointError(ValueError):
    """A checkpoint cannot be read. The message names the file, the key and the cause."""


@dataclass
class Contents:
    kind: str  # "GGUF", or the config's `quant_method`
    path: Path  # of its first file
    maps: list[MappedFile]
    files: dict[str, Path] = field(default_factory=dict)  # by key
    entries: dict[str, Tensor | PackedWeight] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)  # config.json
    metadata: dict[str, Any] = field(default_factory=dict)  # of a GGUF file
    # How a dense model has the entries: `[in, out]`, or several of them joined along `out`.
    transposed: set[str] = field(default_factory=set)
    joined: dict[str, list[str]] = field(default_factory=dict)
    # For each of its rows, and each of its columns, the stored one. None if they are in order.
    orders: dict[str, tuple[Tensor | None, Tensor | None]] = field(default_factory=dict)

    def error(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.files.get(key, self.path)}: {key}: {cause}")

    def release_pages(self) -> None:
        for file in self.maps:
            file.release()

    def is_mapped(self, tensor: Tensor) -> bool:
        return any(file.holds(tensor) for file in self.maps)

    def off_the_files(self, tensor: Tensor) -> Tensor:
        """A copy that is made in pieces, so that it and the file's pages are not both in memory."""
        if not tensor.is_contiguous():
            return tensor.clone(memory_format=torch.contiguous_format)
        copy = torch.empty_like(tensor)
        library.fusedops_prefer_huge_pages(copy.data_ptr(), copy.nbytes)  # quicker to read
        pieces = (both.view(-1).view(torch.uint8).split(_PIECE) for both in (tensor, copy))
        for source, target in zip(*pieces, strict=True):
            target.copy_(source)
            self.release_pages()
        return copy

    @contextlib.contextmanager
    def noting_problems(self, key: str) -> Iterator[None]:
        try:
            yield
        except (BadArgument, RuntimeError, ValueError, TypeError, OverflowError) as error:
            self.problems.append(str(self.error(key, str(error))))

    def whole(self) -> Contents:
        if self.problems:
            others = len(self.problems) - 1
            more = f" (and {others} more: see `fusedops inspect`)" if others else ""
            raise CheckpointError(self.problems[0] + more)
        return self


def needed(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{error}: pip install 'fusedops[checkpoints]'") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path}: it must hold a JSON object")
    return value
