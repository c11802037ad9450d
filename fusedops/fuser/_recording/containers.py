"""The tuples, lists and dicts in which a fused function takes and returns its tensors."""

from __future__ import annotations

import gc
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from .._errors import at_users_line
from .stand_ins import StandIn


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(change, item) for item in value])
    if kind is dict:
        if any(type(key) is StandIn for key in value):
            raise at_users_line("a tensor cannot be the key of a dict")
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*[map_leaves(change, item) for item in value])
    return change(value)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf), value)
    return leaves


def refuse_hidden_results(holder: Any) -> None:
    """No result can be put in place inside another kind of object."""
    waiting, seen = [holder], set()
    while waiting:
        value = waiting.pop()
        if type(value) is StandIn:
            raise at_users_line(
                f"a result is inside a {type(holder).__name__}; return it in a tuple, list or dict"
            )
        if id(value) not in seen and not isinstance(value, Tensor | type | ModuleType):
            seen.add(id(value))
            if isinstance(value, FunctionType):  # its globals would lead everywhere
                waiting += [value.__closure__, value.__defaults__]
            else:
                waiting += gc.get_referents(value)
