"""Notices when anything has changed that a module's forward may have read.

A snapshot mirrors the module's attributes in plain containers, so that Python's own `==` does most
of a comparison. It keeps no module and no tensor alive.
"""

from __future__ import annotations

import enum
import operator
import sys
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
# Each module's tables for backward and for state dicts, which are most of its attributes.
_UNREAD_BY_FORWARD = [name for name in vars(Module()) if "backward" in name or "state_dict" in name]


class _Matching:
    """Equals whatever passes its test."""

    __slots__ = ("test",)

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self.test = test

    def __eq__(self, other: object) -> bool:
        return self.test(other)


_ANY_TENSOR = _Matching(lambda other: isinstance(other, Tensor))


def _reference_to(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


# A model has hundreds of these three, and each call of `generate` waits for their comparison.
class _SameMemory:
    def __init__(self, tensor: Tensor) -> None:
        self._memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tensor):
            return False
        return self._memory == (other.data_ptr(), other.dtype, other.shape, other.stride())


class _SamePacking:
    def __init__(self, weight: PackedTensor) -> None:
        self._serial = weight.packing.serial

    def __eq__(self, other: object) -> bool:
        if type(other) is not PackedTensor or not other.is_whole:
            return False
        return other.packing.serial == self._serial and other.packing.dense is None


class _SameObject:
    """Only `attributes` are compared. Of its others, only the number has to stay."""

    def __init__(self, value: Any, attributes: dict[str, Any]) -> None:
        self._reference, self._kind = _reference_to(value), type(value)
        self._count = len(vars(value))
        self._pick = operator.itemgetter(*attributes) if attributes else lambda _: ()
        self._expected = self._pick(attributes)

    def __eq__(self, other: object) -> bool:
        if other is not self._reference() or type(other) is not self._kind:
            return False
        now = other.__dict__
        return len(now) == self._count and self._expected == self._pick(now)


def _functions_in(owner: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(owner).items() if type(each) is types.FunctionType}


class _Code:
    """What a patch may replace under some classes: their methods, and their files' functions."""

    def __init__(self, kinds: Collection[type]) -> None:
        owners: set[Any] = {torch.nn.functional}
        self._inherited: list[tuple[Any, set[str]]] = []  # which a class may come to override
        for kind in kinds:
            last = next(at for at, base in enumerate(kind.__mro__) if "forward" in vars(base))
            bases = kind.__mro__[: last + 1]
            owners |= {*bases, sys.modules.get(bases[-1].__module__, kind)}
            names = {name for base in bases for name in _functions_in(base)}
            self._inherited.append((vars(kind), names - vars(kind).keys()))
        self._functions = [(vars(owner), _functions_in(owner)) for owner in owners]

    def is_unchanged(self) -> bool:
        is_same = all(then.items() <= now.items() for now, then in self._functions)
        return is_same and all(names.isdisjoint(now) for now, names in self._inherited)


class Snapshot:
    """Of an object as it is now.

    Args:
        is_read: picks the tensors that must stay in their memory. Others only have to stay tensors.
        ignored: names of attributes.
    """

    def __init__(
        self, root: Any, is_read: Callable[[Tensor], bool], ignored: Collection[str] = ()
    ) -> None:
        self._is_read, self._ignored = is_read, {*ignored, *_UNREAD_BY_FORWARD}
        self._seen: set[int] = set()
        self._forwards: dict[type, Any] = {}
        self._mirror = self._mirrored(root, 0)
        self._code = _Code(self._forwards)
        del self._is_read, self._seen

    def matches(self, root: Any) -> bool:
        try:
            is_same = self._mirror == root and self._code.is_unchanged()
        except (KeyError, RuntimeError, ValueError):  # a name is gone, or a number became an array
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
        if isinstance(value, PackedTensor):
            is_plainly_packed = value.is_whole and value.packing.dense is None
            return _SamePacking(value) if is_plainly_packed else _SameMemory(value)
        if isinstance(value, Tensor):
            return _SameMemory(value) if self._is_read(value) else _ANY_TENSOR
        if isinstance(value, types.MethodType):  # each lookup makes a new one
            function, owner = value.__func__, _reference_to(value.__self__)
            return _Matching(
                lambda other: (
                    getattr(other, "__func__", 0) is function and other.__self__ is owner()
                )
            )
        return self._mirrored_object(value, 0 if isinstance(value, Module) else depth + 1)

    def _mirrored_object(self, value: Any, depth: int) -> Any:
        reference, kind = _reference_to(value), type(value)
        is_open = hasattr(value, "__dict__") and not isinstance(value, types.ModuleType)
        if not is_open or depth > _DEEPEST or id(value) in self._seen:
            return _Matching(lambda other: other is reference())
        self._seen.add(id(value))
        if isinstance(value, Module):
            self._forwards[kind] = kind.forward
        attributes = {
            name: self._mirrored(item, depth)
            for name, item in vars(value).items()
            if name not in self._ignored
        }
        return _SameObject(value, attributes)
