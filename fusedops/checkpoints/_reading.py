"""What the readers of safetensors layers work with."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._formats.weight import PackedWeight, constructor_of, options_of

from ._contents import CheckpointError, Contents

LARGEST_SIZE = 2**33
_MOST_RULES = 64  # different per-layer settings. Each layer is tried with all of them


class Options:
    """A JSON object from a config. Each getter checks its value; null counts as absent."""

    def __init__(self, file: Path, values: Any) -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{file}: {str(values)[:80]!r} must be a JSON object")
        self.file = file
        self.values = {key.lower(): value for key, value in values.items() if value is not None}
        self._rules: dict[str, list[Options]] = {}

    def refusal(self, key: str, cause: str) -> CheckpointError:
        value = json.dumps(self.values.get(key))[:80]
        return CheckpointError(f"{self.file}: {key}: it is {value}, but {cause}")

    def text(self, key: str, default: str, choices: Iterable[str] = ()) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str):
            raise self.refusal(key, "must be text")
        if (choices := [*choices]) and value.lower() not in choices:
            raise self.refusal(key, f"fusedops reads only {', '.join(choices)}")
        return value.lower()

    def number(self, key: str, default: int | None = None) -> int:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not abs(value) <= LARGEST_SIZE or value % 1:
            raise self.refusal(key, "must be an integer")
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        if (value := self.values.get(key, default)) not in (True, False):
            raise self.refusal(key, "must be true or false")
        return bool(value)

    def block(self, key: str) -> list[int] | None:
        value = self.values.get(key)
        if isinstance(value, str) and all(map(str.isdecimal, value.split("x"))):
            value = [*map(int, value.split("x"))]
        is_block = isinstance(value, list) and [*map(type, value)] == [int, int]
        if value is not None and not (is_block and 0 < min(value) <= max(value) <= LARGEST_SIZE):
            raise self.refusal(key, "must be two positive integers")
        return value

    def inner(self, key: str) -> Options:
        return Options(self.file, self.values.get(key) or {})

    def each_of(self, key: str, fields: tuple[str, ...]) -> list[Options]:
        """The rules under `key` that differ in these fields."""
        if key not in self._rules:
            group = self.values.get(key) or {}
            if not isinstance(group, dict):
                raise self.refusal(key, "must be a JSON object")
            rules = (Options(self.file, rule or {}) for rule in group.values())
            distinct = {repr([*map(rule.values.get, fields)]): rule for rule in rules}
            if len(distinct) > _MOST_RULES:
                raise self.refusal(key, f"may have at most {_MOST_RULES} different settings")
            self._rules[key] = [*distinct.values()]
        return self._rules[key]

    def must_lack(self, key: str, meaning: str) -> None:
        if self.values.get(key):
            raise self.refusal(key, f"fusedops does not read {meaning}")


class Unclaimed(NamedTuple):
    """A reader takes a layer's tensors from here, and adds its weight to the contents."""

    tensors: dict[str, Tensor]
    contents: Contents
    options: Options

    def take(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise ValueError(f"{key} is missing")
        return self.tensors.pop(key)

    def take_any(self, key: str) -> Tensor | None:
        return self.tensors.pop(key, None)

    def add(self, name: str, weight: PackedWeight, key: str) -> None:
        """`key` is that of one of its tensors."""
        if name in self.tensors:
            raise ValueError(f"the file also has {name}")
        self.contents.entries[name], self.contents.files[name] = weight, self.contents.files[key]


class Method(NamedTuple):
    # By how a layer's telling key ends. A reader gets the rest of that key.
    readers: Mapping[str, Callable[[str, Unclaimed], None]]
    # Refuses settings that no reader could honour.
    checked: Callable[[Options], Options] = lambda options: options


def read_json_tensor(tensor: Tensor) -> Any:
    if tensor.dtype != torch.uint8 or tensor.dim() != 1 or len(tensor) > 65536:
        raise ValueError(
            f"it is {tensor.dtype} {list(tensor.shape)}, but must be a short JSON text"
        )
    return json.loads(bytes(tensor.tolist()))


def the_one_that_fits(
    candidates: Iterable[Any], make: Callable[[Any], PackedWeight]
) -> PackedWeight:
    """A config gives layers their settings by regular expressions, which could run for ever.

    A layer's shapes tell the settings apart as well.
    """
    fits, errors = {}, []
    for candidate in candidates:
        try:
            weight = make(candidate)
        except (RuntimeError, ValueError) as error:
            errors.append(error)
        else:
            sizes = [min(size, max(weight.shape)) for size in options_of(weight)]
            fits[(constructor_of(weight), *sizes, *weight.shape, *weight.tensors)] = weight
    if len(fits) > 1:
        raise ValueError("its shapes fit more than one of the config's settings")
    if not fits:  # a ValueError is ours, and comes once the shapes fit
        telling = min(errors, key=lambda error: isinstance(error, RuntimeError), default=None)
        raise ValueError(f"it contradicts the config: {telling or 'no weights are listed'}")
    return fits.popitem()[1]


def groups_in(g_idx: Tensor | None, group_size: int) -> Tensor | None:
    """None if the columns are in order, which the fused kernels prefer."""
    if g_idx is None or g_idx.numel() == 0:
        return None
    in_order = torch.arange(g_idx.shape[-1]) // (group_size if group_size > 0 else LARGEST_SIZE)
    return None if bool((g_idx == in_order).all()) else g_idx


def check_g_idx(g_idx: Tensor | None, columns: int, groups: int) -> None:
    if g_idx is not None and g_idx.numel():
        if g_idx.shape[-1:] != (columns,):
            raise ValueError(f"g_idx has shape {list(g_idx.shape)}, but needs [{columns}]")
        if g_idx.min() < 0 or g_idx.max() >= groups:
            raise ValueError(f"g_idx has values outside its {groups} groups")
