"""What was found in a checkpoint, and what was wrong with it."""

from __future__ import annotations

import contextlib
import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._formats.weight import PackedWeight


class CheckpointError(ValueError):
    """A checkpoint cannot be read. The message names the file, the key and the cause."""


@dataclass
class Contents:
    kind: str  # "GGUF", or the config's `quant_method`
    files: dict[str, Path] = field(default_factory=dict)  # by key
    entries: dict[str, Tensor | PackedWeight] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    # How a dense model has the entries: `[in, out]`, or several of them joined along `out`.
    transposed: set[str] = field(default_factory=set)
    joined: dict[str, list[str]] = field(default_factory=dict)

    @contextlib.contextmanager
    def noting_problems(self, key: str) -> Iterator[None]:
        try:
            yield
        except (BadArgument, RuntimeError, ValueError, TypeError, OverflowError) as error:
            self.problems.append(f"{self.files[key]}: {key}: {error}")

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
