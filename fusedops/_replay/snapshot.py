"""Notices when anything has changed that a module's forward may have read.

A snapshot mirrors the module's attributes in plain containers, so that Python's own `==` does most
of a comparison. It keeps no module and no tensor alive.
"""

from __future__ import annotations

import enum
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusedops._parameter.tensor import PackedTensor

PLAIN = (int, float, str, bytes, type(None), torch.dtype, torch.device, enum.Enum, type)
_DEEPEST = 3  # objects within objects, counted from the nearest module


class _Matching:
    """Equals whatever passes its test."""

    __slots__ = ("test",)

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self.test = test

    def __eq__(self, other: object) -> bool:
        return self.test(other)


_ANYTHING = _Matching(lambda other: True)
_ANY_TENSOR = _Matching(lambda other: isinstance(other, Tensor))


def _memory_of(tensor: Tensor) -> Any:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _reference_to(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class Snapshot:
    """Of an object as it is now.

    Args:
        is_read: picks the tensors that must stay in their memory. Others only have to stay tensors.
        ignored: names of attributes.
    """

    def __init__(
        self, root: Any, is_read: Callable[[Tensor], bool], ignored: Collection[str] = ()
    ) -> None:
        self._is_read, self._ignored = is_read, ignored
        self._seen: set[int] = set()
        self._forwards: dict[type, Any] = {}
        self._mirror = self._mirrored(root, 0)
        del self._is_read, self._seen

    def matches(self, root: Any) -> bool:
        try:
            is_same = self._mirror == root
        except (RuntimeError, ValueError):  # a number was compared with the array in its place
            return False
        return is_same and all(kind.forward is then for kind, then in self._forwards.items())  # type: ignore[attr-defined]

    def _mirrored(self, value: Any, depth: int) -> Any:
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, dict):
            return (
                {key: self._mirrored(item, depth) for key, item in value.items()} if value else {}
            )
        if isinstance(value, set | frozenset):
            return set(value)
        if isinstance(value, list | tuple):
            items = [self._mirrored(item, depth) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, Tensor):
            if not (isinstance(value, PackedTensor) or self._is_read(value)):
                return _ANY_TENSOR
            memory = _memory_of(value)
            return _Matching(
                lambda other: isinstance(other, Tensor) and _memory_of(other) == memory
            )
        if isinstance(value, types.MethodType):  # each lookup makes a new one
            function, owner = value.__func__, _reference_to(value.__self__)
            return _Matching(
                lambda other: (
                    getattr(other, "__func__", 0) is function and other.__self__ is owner()
                )
            )
        return self._mirrored_object(value, 0 if isinstance(value, Module) else depth + 1)

    def _mirrored_object(self, value: Any, depth: int) -> _Matching:
        reference, kind = _reference_to(value), type(value)
        is_open = hasattr(value, "__dict__") and not isinstance(value, types.ModuleType)
        if not is_open or depth > _DEEPEST or id(value) in self._seen:
            return _Matching(lambda other: other is reference())
        self._seen.add(id(value))
        if isinstance(value, Module):
            self._forwards[kind] = kind.forward
        attributes = {
            name: _ANYTHING if name in self._ignored else self._mirrored(item, depth)
            for name, item in vars(value).items()
        }
        return _Matching(
            lambda other: other is reference() and type(other) is kind and attributes == vars(other)
        )
