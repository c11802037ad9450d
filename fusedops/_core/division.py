"""Floor division in plain PyTorch, with the same bits on every device."""

from __future__ import annotations

import torch
from torch import Tensor


def wrap(number: int, dtype: torch.dtype) -> int:
    """As in eager, a scalar takes the dtype of an integer tensor."""
    if dtype.is_floating_point:
        return number
    lowest = torch.iinfo(dtype).min
    return (number - lowest) % 256**dtype.itemsize + lowest


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    """In stages, because eager on a CPU gives NaN where `a / b` overflows."""
    step = 2.0**700 if a.dtype == torch.float64 else 2.0**100
    return a.fmod(b * step * step).fmod(b * step).fmod(b)


def _opposes(remainder: Tensor, b: Tensor) -> Tensor:
    return (remainder != 0) & ((remainder < 0) != (b < 0))


def _safe_divisor(b: Tensor) -> Tensor:
    """Zero traps, and so does -1 under the most negative number."""
    return torch.where((b == 0) | (b == -1), 1, b)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """An integer over zero is zero."""
    if not a.is_floating_point():
        return torch.where((b == 0) | (b == -1), -a & b, a // _safe_divisor(b))
    # Python's algorithm is spelled out, because eager on a GPU may multiply by a reciprocal.
    rest = _fmod(a, b)
    quotient = (a - rest) / b
    quotient = torch.where(_opposes(rest, b), quotient - 1, quotient)
    floored = quotient.floor()
    floored = torch.where(quotient - floored > 0.5, floored + 1, floored)
    return torch.where(b == 0, a / b, torch.where(quotient == 0, a / b * 0, floored))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return a % _safe_divisor(b)
    rest = _fmod(a, b)
    return torch.where(_opposes(rest, b), rest + b, rest)
