"""When eager's `((x.to(a) - zero) * scale).to(b)`, which rounds at each step, equals our op."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fusedops._core.dtypes import (
    CHAIN,
    WIDE_FLOATS,
    Span,
    compute_dtype,
    exact_integers,
    holds,
    may_round_twice,
)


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
            return False  # eager may round twice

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

    def can_be_fused(self, operands: list[torch.dtype]) -> bool:
        """Whether `fuse` has these steps. Its casts to FP8 saturate, and eager's may not."""
        if may_round_twice(self.product, self.result):
            return False
        computed = (self.difference, self.product, self.result)
        return self.result in WIDE_FLOATS and all(
            dtype in CHAIN for dtype in (*operands, *computed)
        )
