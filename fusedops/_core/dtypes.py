"""The dtypes that the ops accept, and the one rule for rounding to them."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch

from fusedops._triton_kernels.facts import dtypes as _names


def named(names: tuple[str, ...]) -> tuple[torch.dtype, ...]:
    return tuple([getattr(torch, name) for name in names])


FLOAT8, WIDE_FLOATS, REAL = named(_names.FLOAT8), named(_names.WIDE_FLOATS), named(_names.REAL)
FLOATS, IDS = named(_names.FLOATS), named(_names.IDS)
SCALES, ZERO_POINTS = named(_names.SCALES), named(_names.ZERO_POINTS)
QUANTIZED, RESULTS, CHAIN = named(_names.QUANTIZED), named(_names.RESULTS), named(_names.CHAIN)
TARGETS, SYMMETRIC_TARGETS = named(_names.TARGETS), named(_names.SYMMETRIC_TARGETS)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


class Span(NamedTuple):
    """The integers from low to high."""

    low: int
    high: int

    def covers(self, other: Span) -> bool:
        return self.low <= other.low and other.high <= self.high


def exact_integers(dtype: torch.dtype) -> Span:
    if dtype == torch.bool:
        return Span(0, 1)
    if dtype.is_floating_point:
        limit = int(2 / torch.finfo(dtype).eps)
        return Span(-limit, limit)
    return Span(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast to `wide` keeps every value of `narrow`."""
    if wide == narrow:
        return True
    if wide.is_complex or narrow.is_complex:
        return False
    if narrow.is_floating_point:
        return (
            narrow in FLOAT8 + WIDE_FLOATS
            and wide in WIDE_FLOATS
            and wide.itemsize > narrow.itemsize
        )
    return exact_integers(wide).covers(exact_integers(narrow))


def rounded_number(number: float, compute: torch.dtype) -> float:
    """As float32 or float64 holds it. Past its range it is infinite, where torch would raise."""
    return float(number) if compute == torch.float64 else ctypes.c_float(number).value


def may_round_twice(source: torch.dtype, target: torch.dtype) -> bool:
    """Torch 2.13 casts float64 to a small float through float32, and torch 2.16 directly."""
    return source == torch.float64 and target.is_floating_point and target.itemsize < 4


def round_once(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round float32 or float64 values to nearest even. FP8 saturates."""
    if may_round_twice(values.dtype, dtype):  # harmless, if the first rounding is to odd
        rounded = values.float()
        nearest, exact = rounded.detach(), values.detach()
        truncated = nearest.view(torch.int32) - (nearest.abs().double() > exact.abs()).int()
        odd = (truncated | (nearest.double() != exact).int()).view(torch.float32)
        values = rounded - (nearest - odd).nan_to_num(0.0, 0.0, 0.0)  # keeps the gradient
    if dtype in FLOAT8:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)
