"""When eager's `((x.to(a) - zero) * scale).to(b)`, which rounds at each step, equals our op."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...dtypes import FLOAT8, WIDE_FLOATS, compute_dtype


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


class Steps(NamedTuple):
    """The dtype after each of eager's steps."""

    x: torch.dtype
    difference: torch.dtype | None  # None without a zero point
    zero: Span | None  # the zero point's values, if known to be such integers
    scale: torch.dtype | None  # None for a number
    product: torch.dtype
    result: torch.dtype

    def round_as_we_do(self) -> bool:
        compute = compute_dtype(self.product)
        if self.product not in WIDE_FLOATS or self.result not in WIDE_FLOATS:
            return False
        if compute != compute_dtype(self.x, self.result):
            return False
        if self.result != self.product and self.product != torch.float32:
            return False  # eager rounds twice

        def reaches_product(dtype: torch.dtype) -> bool:
            return self.product == compute or holds(self.product, dtype)

        if self.scale and not (self.scale.is_floating_point and reaches_product(self.scale)):
            return False
        if self.difference is None:
            return reaches_product(self.x)
        if self.difference == compute:
            return True
        # In any other dtype, the subtraction must be one of small integers, and exact.
        if self.zero is None or self.x.is_floating_point:
            return False
        x = exact_integers(self.x)
        spans = (x, self.zero, Span(x.low - self.zero.high, x.high - self.zero.low))
        dtypes = (self.difference, self.product)
        return all(exact_integers(dtype).covers(span) for dtype in dtypes for span in spans)
