"""Our numerics in Inductor's scalar operations.

Inductor keeps 16-bit values in float32 and lets Triton contract a multiplication with an addition.
Both change bits, so every rounding is spelled out here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.virtualized import ops

from fusedops._core.affine import LARGEST_ZERO
from fusedops._core.dtypes import FLOAT8, compute_dtype

Value = Any


@dataclass(frozen=True)
class Arithmetic:
    on_gpu: bool

    def binary(self, name: str, a: Value, b: Value, dtype: torch.dtype) -> Value:
        """A correctly rounded mul, sub or div that no compiler merges with another."""
        if not self.on_gpu:
            return getattr(ops, "truediv" if name == "div" else name)(a, b)
        kind, register = ("f64", "d") if dtype == torch.float64 else ("f32", "r")
        return ops.inline_asm_elementwise(
            a,
            b,
            asm=f"{name}.rn.{kind} $0, $1, $2;",
            constraints=f"={register},{register},{register}",
            dtype=dtype,
        )

    def widen(self, value: Value, source: torch.dtype, compute: torch.dtype) -> Value:
        if source.is_floating_point and source.itemsize < 4:
            value, source = ops.to_dtype(value, torch.float32, src_dtype=source), torch.float32
        return value if source == compute else ops.to_dtype(value, compute, src_dtype=source)

    def round(self, value: Value, dtype: torch.dtype) -> Value:
        """A float32 value rounded to `dtype`, in the form that Inductor holds that dtype in."""
        if dtype.itemsize > 2:
            return value
        if dtype in FLOAT8:
            value = _clamp(value, torch.finfo(dtype).min, torch.finfo(dtype).max)
            return ops.to_dtype(value, dtype, src_dtype=torch.float32)
        if self.on_gpu:
            return ops.to_dtype(ops.to_dtype(value, dtype, use_compute_types=False), dtype)
        return ops.to_dtype(_round_in_float32(value, dtype), dtype)

    def cast(self, value: Value, source: torch.dtype, target: torch.dtype) -> Value:
        if source == target:
            return value
        if target.is_floating_point:
            return self.round(self.widen(value, source, compute_dtype(target)), target)
        if source.is_floating_point:
            real = compute_dtype(source)
            value = self.widen(value, source, real)
            source = torch.int64 if target == torch.int64 else torch.int32
            value = ops.to_dtype(value, source, src_dtype=real)
        if target.itemsize < 4 and not self.on_gpu:  # vector casts saturate where they should wrap
            value = ops.to_dtype(value, torch.int32, src_dtype=source)
            source, lowest = torch.int32, ops.constant(torch.iinfo(target).min, torch.int32)
            mask = ops.constant(256**target.itemsize - 1, torch.int32)
            above_lowest = ops.bitwise_xor(ops.bitwise_and(value, mask), ops.neg(lowest))
            value = ops.add(above_lowest, lowest)
        return ops.to_dtype(value, target, src_dtype=source)

    def quantize(
        self,
        x: Value,
        scale: Value,
        zero: Value | None,
        dtype: torch.dtype,
        limits: tuple[int, int],
    ) -> Value:
        def nan_to_zero(value: Value) -> Value:
            return ops.where(ops.eq(value, value), value, _float32(0.0))

        value = self.binary("div", x, scale, torch.float32)
        if zero is not None:
            zero = _clamp(nan_to_zero(zero), -LARGEST_ZERO, LARGEST_ZERO)
        if not dtype.is_floating_point:
            value = ops.round(nan_to_zero(value))
            value = value if zero is None else ops.add(value, ops.round(zero))
        elif zero is not None:  # adding 0.0 would lose the sign of a zero
            value = ops.where(ops.eq(zero, _float32(0.0)), value, ops.add(value, zero))
        value = _clamp(value, *limits)
        if not dtype.is_floating_point:
            return ops.to_dtype(ops.to_dtype(value, torch.int32), dtype, src_dtype=torch.int32)
        return ops.to_dtype(value, dtype, src_dtype=torch.float32)

    def scale_for(self, largest: Value, highest: int) -> Value:
        scale = self.binary("div", largest, _float32(float(highest)), torch.float32)
        return ops.where(ops.eq(scale, _float32(0.0)), _float32(1.0), scale)

    def floor_divide(self, value: Value, divisor: int, dtype: torch.dtype) -> Value:
        """`divisor` is already wrapped to an integer dtype."""
        if dtype.is_floating_point:
            real = compute_dtype(dtype)
            quotient = self._floor_divide_real(self.widen(value, dtype, real), divisor, real)
            return self.round(quotient, dtype)
        if divisor == 1:
            return value
        wide = torch.int64 if dtype == torch.int64 else torch.int32
        value = ops.to_dtype(value, wide, src_dtype=dtype)
        return self.cast(_floor_divide_integer(value, divisor, dtype, wide), wide, dtype)

    def _floor_divide_real(self, a: Value, divisor: int, real: torch.dtype) -> Value:
        """Python's algorithm. Inductor's own is floor(a / b)."""
        rounded = divisor if real == torch.float64 else _nearest_float32(divisor)
        b, zero, half, one = (ops.constant(float(c), real) for c in (rounded, 0, 0.5, 1))
        # On a GPU, fmod flushes subnormals.
        remainder = ops.where(ops.lt(ops.abs(a), ops.abs(b)), a, ops.fmod(a, b))
        quotient = self.binary("div", self.binary("sub", a, remainder, real), b, real)
        opposes = ops.lt(remainder, zero) if divisor > 0 else ops.gt(remainder, zero)
        quotient = ops.where(opposes, ops.sub(quotient, one), quotient)
        floored = ops.floor(quotient)
        floored = ops.where(
            ops.gt(ops.sub(quotient, floored), half), ops.add(floored, one), floored
        )
        signed_zero = self.binary("mul", self.binary("mul", a, zero, real), b, real)
        return ops.where(ops.eq(quotient, zero), signed_zero, floored)


def _float32(number: float) -> Value:
    return ops.constant(number, torch.float32)


def _clamp(value: Value, lowest: float, highest: float) -> Value:
    return ops.minimum(ops.maximum(value, _float32(float(lowest))), _float32(float(highest)))


def _nearest_float32(integer: int) -> int:
    """Rounded once, to even. Going through a Python float would round twice."""
    dropped = max(abs(integer).bit_length() - 24, 0)
    kept, rest = divmod(integer, 1 << dropped)
    rounds_up = 2 * rest + kept % 2 > (1 << dropped)
    return (kept + rounds_up) << dropped


def _round_in_float32(value: Value, dtype: torch.dtype) -> Value:
    """Rounding by arithmetic, because the C++ back end removes a cast to 16 bits and back."""
    limits = torch.finfo(dtype)
    size = ops.abs(value)
    # Veltkamp's split keeps the leading bits, ties to even. Large values are scaled out of its way.
    shrink = (
        ops.where(ops.gt(size, _float32(2.0**64)), _float32(2.0**-32), _float32(1.0))
        if dtype == torch.bfloat16
        else None
    )
    scaled = size if shrink is None else ops.mul(size, shrink)
    spread = ops.mul(scaled, _float32(limits.eps * 2**23 + 1))
    normal = ops.sub(spread, ops.sub(spread, scaled))
    normal = normal if shrink is None else ops.truediv(normal, shrink)
    # Adding a number whose last place is one subnormal step makes the adder do the rounding.
    magic = _float32(limits.tiny * limits.eps * 2**23)
    rounded = ops.where(
        ops.lt(size, _float32(limits.tiny)), ops.sub(ops.add(size, magic), magic), normal
    )
    top_step = limits.eps * 2.0 ** math.floor(math.log2(limits.max))
    rounded = ops.where(
        ops.ge(size, _float32(limits.max + top_step / 2)), _float32(math.inf), rounded
    )
    return ops.copysign(rounded, value)


def _floor_divide_integer(
    value: Value, divisor: int, dtype: torch.dtype, wide: torch.dtype
) -> Value:
    def constant(number: int) -> Value:
        return ops.constant(number, wide)

    if divisor == -1:  # the most negative number over -1 traps on some processors
        return ops.sub(constant(0), value)
    if divisor > 0 and divisor.bit_count() == 1:
        return ops.bitwise_right_shift(value, constant(divisor.bit_length() - 1))
    if dtype.itemsize == 1:
        # For so few values a rounded-up reciprocal is exact, once they are made non-negative.
        size = abs(divisor)
        offset = -(-256 // size)
        shifted = (ops.add if divisor > 0 else ops.sub)(constant(offset * size), value)
        product = ops.mul(shifted, constant(-(-(2**20) // size)))
        return ops.sub(ops.bitwise_right_shift(product, constant(20)), constant(offset))
    return ops.floordiv(value, constant(divisor))
