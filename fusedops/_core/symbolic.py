"""Questions about sizes that also have an answer where a compiler knows no value for them.

That is so for a size which depends on data, such as that of `x[mask]`. The real call checks again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_TYPICAL_SIZE = 1024


def _shapes() -> Any:
    """Loaded by then: only a compiler makes symbolic numbers. Importing it takes a second."""
    return torch.fx.experimental.symbolic_shapes


def surely(condition: Any) -> bool:
    if type(condition) is bool and not torch.compiler.is_dynamo_compiling():  # it says so of any
        return condition
    return _shapes().guard_or_false(condition)


def agree(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two shapes are equal. Sizes that only may be are required to be."""
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(surely(a != b) for a, b in pairs):
        return False
    for a, b in pairs:
        if not surely(a == b):
            torch._check(a == b)
    return True


def broadcast(size: Any, other: Any) -> Any:
    """The size that two broadcast to, or None."""
    if surely(size == 1):
        return other
    return size if surely(other == 1) or agree([size], [other]) else None


def comparable(number: Any) -> Any:
    """For ordering strides: a size that depends on data counts as large."""
    if type(number) is int or number.node.has_hint():
        return number
    expression = number.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _TYPICAL_SIZE)))


def varies(number: Any) -> bool:
    """Whether a compiler is tracing a Python number that may differ in the next call."""
    return (
        torch.compiler.is_compiling()
        and isinstance(number, (int, float, torch.SymInt, torch.SymFloat))
        and not torch.fx.experimental.symbolic_shapes.has_static_value(number)
    )


def on_host(number: Any) -> Tensor:
    """A number as a 0-dim CPU tensor."""
    if varies(number):  # a compiler would fix the value in any other way of making one
        return torch.ones((), dtype=torch.float64, device="cpu") * number
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def as_tensor(value: Any) -> Any:
    """A number travels as a 0-dim CPU tensor. None, a tensor and its stand-in stay as they are."""
    if not isinstance(value, (int, float)) and (
        value is None or hasattr(value, "__torch_function__") or getattr(value, "ndim", False)
    ):
        return value
    return on_host(
        value if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else float(value)
    )
