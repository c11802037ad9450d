"""The steps that encoders share. A tile has a row for each group."""

import triton
import triton.language as tl

from ..conversions import code_of, decode, encode, from_bits

_ROUNDER = tl.constexpr(1.5 * 2.0**23)  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = tl.constexpr(0x4B400000)
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def widened(bits: tl.tensor, dtype: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if bits.dtype == tl.uint32:
        values = from_bits(bits)
    elif dtype == code_of("float16"):
        values = decode(bits, "float16", ARCH).to(tl.float32)
    else:
        values = decode(bits, "bfloat16", ARCH)
    return values


@triton.jit
def narrowed(
    values: tl.tensor, dtype: tl.tensor, BITS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    if tl.uint32 == BITS:
        bits = values.to(tl.uint32, bitcast=True)
    elif dtype == code_of("float16"):
        bits = encode(values, "float16", ARCH)
    else:
        bits = encode(values, "bfloat16", ARCH)
    return bits


@triton.jit
def over(values: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    return tl.div_rn(values, tl.full(values.shape, DIVISOR, tl.float32))


@triton.jit
def inverse(values: tl.tensor) -> tl.tensor:
    return tl.where(values == 0, 0.0, tl.div_rn(tl.full(values.shape, 1.0, tl.float32), values))


@triton.jit
def clamped(values: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """NaN becomes `lowest`."""
    return tl.minimum(tl.where(values > lowest, values, lowest), highest)


@triton.jit
def nearest(values: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return bits_of(clamped(values, lowest, highest) + _ROUNDER) - _ROUNDER_BITS


@triton.jit
def in_order(bits: tl.tensor) -> tl.tensor:
    """Integers that compare as the floats do, with NaN at the ends. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def keys_of(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    keys = in_order(bits_of(values))
    return tl.min(keys, -1, keep_dims=True), tl.max(keys, -1, keep_dims=True)


@triton.jit
def range_of(low: tl.tensor, high: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The lowest and highest value; or zeros and False if a size is not below the limit."""
    is_finite = (high < LIMIT) & (-1 - low < LIMIT)
    lowest = from_bits(tl.where(is_finite, in_order(low), 0))
    return lowest, from_bits(tl.where(is_finite, in_order(high), 0)), is_finite


@triton.jit
def ends_of(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of finite values."""
    low, high = keys_of(values)
    return from_bits(in_order(low)), from_bits(in_order(high))


@triton.jit
def size_of(lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(lowest), tl.abs(highest))
