"""A checkpoint as its model sees it, with an adapter's changes; and those changes as stored."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints._contents import Contents
from fusedops.checkpoints._rows import Rows
from fusedops.integrations import _whole_model

from .adapter import Adapter


def _place(entry: Any) -> tuple[Any, ...] | None:
    is_plain = type(entry) is Tensor
    return (entry.data_ptr(), entry.shape, entry.stride()) if is_plain else None


class Merged:
    """A `name` is the model's for a tensor. A "stored" name is the file's."""

    def __init__(self, contents: Contents, adapter: Path | None) -> None:
        self.contents = contents
        self.model, self.arranged = _whole_model.blank_for(contents)
        self.adapter = Adapter(adapter, self.model) if adapter else None
        self.changed: set[str] = self.adapter.names if self.adapter else set()
        self.values = functools.lru_cache(maxsize=2)(self._values)  # both stacks of a layer
        self.ties = dict(self.arranged.ties)
        for name, other in self.arranged.ties.items():
            if self.changed & {name, other} and not self.values(name).equal(self.values(other)):
                del self.ties[name]
        self.untied = self.arranged.ties.keys() - self.ties.keys()
        self.tensors = {
            name: tensor for name, tensor in self.arranged.tensors.items() if name not in self.ties
        }
        self._users: dict[str, list[str]] = {}  # by stored name
        for name, rows in self.tensors.items():
            if isinstance(rows, Rows) and name not in self.untied:
                for source in rows.used_sources():
                    self._users.setdefault(source.name, []).append(name)
        # Such as most norms, which the model takes as they are stored.
        places = {_place(tensor): name for name, tensor in self.tensors.items()}
        for stored, entry in contents.entries.items():
            if (place := _place(entry)) and place in places:
                self._users[stored] = [places[place]]

    def _values(self, name: str) -> Tensor:
        """Of a tensor that is changed, or tied to one."""
        tensor, adapter = self.arranged.tensors[name], self.adapter
        # A copy of one of two tied layers is that layer's alone, as in PEFT.
        if adapter and adapter.replaces(name):
            return adapter.merged(name, None)
        values = tensor.dense(torch.float32) if isinstance(tensor, Rows) else tensor
        values = values.to(torch.float32, copy=True)
        return adapter.merged(name, values) if adapter else values

    @property
    def vocabulary(self) -> int:
        return self.model.get_input_embeddings().weight.shape[0]

    def changed_as_stored(self) -> set[str]:
        """Raises if a change cannot be traced to what the file stores."""
        for name in self.changed.difference(self.ties, self.untied, *self._users.values()):
            raise self.contents.error(
                name, "the adapter changes it, which only a folder in another --format can hold"
            )
        return {stored for stored, names in self._users.items() if self.changed.intersection(names)}

    def stored_values(self, stored: str) -> Tensor:
        """In float32, with the rows and the columns in the file's order."""
        entry = self.contents.entries[stored]
        result = (
            entry.to(torch.float32, copy=True) if isinstance(entry, Tensor) else entry.dequantize()
        )
        for name in self.changed.intersection(self._users[stored]):
            rows = self.tensors[name]
            if not isinstance(rows, Rows) or self.values(name).shape != rows.shape:
                return self.values(name)  # as it is stored, or with added tokens
            rows.put_back(self.values(name), stored, result)
        return result

    def as_stored(self, importance: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {}
        for name, columns in importance.items():
            rows = self.tensors.get(name)
            for source in rows.used_sources() if isinstance(rows, Rows) else ():
                order = slice(None) if source.columns is None else source.columns.argsort()
                found[source.name] = columns[..., order]
        return found
