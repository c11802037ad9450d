"""The steps that encoders share. A tile has a row for each group."""

import triton
import triton.language as tl

from ..conversions import code_of, encode, from_bits

_ROUNDER = tl.constexpr(1.5 * 2.0**23)  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = tl.constexpr(0x4B400000)


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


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
def keys_of(values: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of each row's bits: the largest signed, the largest unsigned and the smallest unsigned.

    Integers compare three at a time, and lose no NaN.
    """
    unsigned = values.to(tl.uint32, bitcast=True)
    return (
        tl.max(bits_of(values), -1, keep_dims=True),
        tl.max(unsigned, -1, keep_dims=True),
        tl.min(unsigned, -1, keep_dims=True),
    )


@triton.jit
def joined_keys(a: tl.tuple, b: tl.tuple) -> tuple[tl.tensor, ...]:
    return tl.maximum(a[0], b[0]), tl.maximum(a[1], b[1]), tl.minimum(a[2], b[2])


@triton.jit
def size_of(keys: tl.tuple) -> tl.tensor:
    """The largest magnitude, or NaN."""
    return from_bits(tl.maximum(keys[0], bits_of(keys[1]) & 0x7FFFFFFF))


@triton.jit
def ends_of(keys: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The lowest and the highest value. Where all have one sign, the third key is an end."""
    top, bottom, nearest_zero = keys[0], bits_of(keys[1]), bits_of(keys[2])
    lowest = tl.where(bottom < 0, bottom, nearest_zero)
    return from_bits(lowest), from_bits(tl.where(top >= 0, top, nearest_zero))


@triton.jit
def ends_with_zero(keys: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    return from_bits(tl.minimum(bits_of(keys[1]), 0)), from_bits(tl.maximum(keys[0], 0))
