"""accelerate offloads a state dict, and then asks it for parameters by their names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedops._parameter.packing import Packing
from fusedops._parameter.tensor import PackedTensor

from ._settings import keys_of


class _Offloaded(Mapping[str, Tensor]):
    """Puts packed parameters together from their tensors, which may be stored as bytes."""

    def __init__(self, stored: Mapping[str, Tensor], packings: dict[str, Packing]) -> None:
        self._stored, self._keys = stored, keys_of(packings)
        self._blanks = {
            name: packing.mapped(lambda tensor: torch.empty_like(tensor, device="meta"))
            for name, packing in packings.items()
        }

    def __getitem__(self, key: str) -> Tensor:
        for name, keys in self._keys.items():
            if key in keys:
                blank = self._blanks[name].tensors[keys[key]]
                return self._stored[key].reshape(-1).view(blank.dtype).view(blank.shape)
        if key in self._keys:
            with contextlib.suppress(KeyError):  # a hook that made its own map has the parameter
                tensors = {inner: self[outer] for outer, inner in self._keys[key].items()}
                return PackedTensor.on(Packing(self._blanks[key].layout, tensors))
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def serve_packed(hook: Any, packings: dict[str, Packing]) -> None:
    for each in getattr(hook, "hooks", [hook]):
        stored = getattr(each, "weights_map", None)
        if packings and stored is not None and not isinstance(stored, _Offloaded):
            each.weights_map = _Offloaded(stored, packings)
