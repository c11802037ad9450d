"""The encoders whose scales lie in a tensor of their own.

Each stores its groups' scales, and returns what `codes_of` needs.
"""

import triton
import triton.language as tl

from ..conversions import count_of, decode, encode, from_bits
from .steps import bits_of, clamped, inverse, narrowed, nearest, over, size_of, widened


@triton.jit
def _rank(values: tl.tensor, BOUNDS: tl.constexpr) -> tl.tensor:
    """A binary search among 7 or 15 bounds, which selects the half that is left at each step."""
    COUNT: tl.constexpr = count_of(BOUNDS)
    rank, left = tl.zeros(values.shape, tl.int32), ()
    for at in tl.static_range(COUNT):
        left = left + (tl.full((1, 1), BOUNDS[at], tl.float32),)
    for step in tl.static_range(1, 5 if COUNT == 15 else 4):
        is_above, half = values > left[COUNT >> step], ()
        rank = tl.where(is_above, rank + (COUNT >> step) + 1, rank)
        for at in tl.static_range(COUNT >> step):
            half = half + (tl.where(is_above, left[(COUNT >> step) + 1 + at], left[at]),)
        left = half
    return rank


@triton.jit
def table(
    size: tl.tensor, is_finite: tl.tensor, scales: tl.tensor, is_inside: tl.tensor
) -> tl.tensor:
    tl.store(scales, tl.where(is_finite, bits_of(size), 0x7FFFFFFF).to(tl.uint32), is_inside)
    return inverse(tl.maximum(size, from_bits(tl.full(size.shape, 0x006CE3EE, tl.int32))))  # 1e-38


@triton.jit
def power_of_two(
    size: tl.tensor,
    is_finite: tl.tensor,
    scales: tl.tensor,
    is_inside: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:
    exponent = (bits_of(size) >> 23) - (2 if BITS == 4 else 8)
    tl.store(scales, tl.where(is_finite, tl.maximum(exponent, 0), 255).to(tl.uint8), is_inside)
    return from_bits((254 - tl.maximum(exponent, 1)) << 23)


@triton.jit
def two_levels(
    size: tl.tensor, is_finite: tl.tensor, scales: tl.tensor, is_inside: tl.tensor, outer: tl.tensor
) -> tl.tensor:
    # In software, as for sm_75: there is only one to a group.
    bits = encode(clamped(tl.div_rn(over(size, 6.0), outer), 2.0**-6, 448.0), "float8_e4m3fn", 75)
    tl.store(scales, tl.where(is_finite, bits, 0x7F).to(tl.uint8), is_inside)
    one = tl.full(size.shape, 1.0, tl.float32)
    return tl.div_rn(tl.div_rn(one, outer), decode(bits, "float8_e4m3fn", 75))


@triton.jit
def _rounded(
    values: tl.tensor, dtype: tl.tensor, WORD: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    return widened(narrowed(values, dtype, WORD, ARCH), dtype, ARCH)


@triton.jit
def affine(
    lowest: tl.tensor,
    highest: tl.tensor,
    is_finite: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    is_inside: tl.tensor,
    dtype: tl.tensor,
    symmetric: tl.tensor,
    BITS: tl.constexpr,
    IS_INTEGER: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Rounded to the input's dtype at each step, as in compressed-tensors."""
    WORD: tl.constexpr = scales.dtype.element_ty
    HALF: tl.constexpr = 2.0 ** (BITS - 1)
    low, high = tl.minimum(lowest, 0.0), tl.maximum(highest, 0.0)
    if symmetric != 0:
        scale = over(size_of(lowest, highest), HALF - 0.5 if IS_INTEGER else 448.0)
    else:
        scale = over(_rounded(tl.abs(high - low), dtype, WORD, ARCH), 2 * HALF - 1)
    scale = _rounded(scale, dtype, WORD, ARCH)
    scale = tl.where(scale == 0, 1.0, scale)
    NAN: tl.constexpr = 0x7FFFFFFF if tl.uint32 == WORD else 0x7FFF
    tl.store(
        scales, tl.where(is_finite, narrowed(scale, dtype, WORD, ARCH), NAN).to(WORD), is_inside
    )
    zero = tl.zeros(scale.shape, tl.int32)
    if symmetric == 0:
        steps = _rounded(tl.div_rn(low, scale), dtype, WORD, ARCH)
        zero = nearest(_rounded(-HALF - steps, dtype, WORD, ARCH), -HALF, HALF - 1)
        tl.store(zero_points, zero.to(tl.uint8), is_inside)
    return scale, zero


@triton.jit
def codes_of(
    values: tl.tensor,
    factor: tl.tensor,
    zero: tl.tensor,
    FAMILY: tl.constexpr,
    BITS: tl.constexpr,
    OFFSET: tl.constexpr,
    BOUNDS: tl.constexpr,
    RANKED: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """For the affine family, `factor` is the divisor."""
    if FAMILY == "affine":
        scaled = tl.div_rn(values, tl.broadcast_to(factor, values.shape))
    else:
        scaled = values * factor
    if OFFSET:
        HALF: tl.constexpr = 2 ** (BITS - 1)
        lowest, highest = (-HALF - zero).to(tl.float32), (HALF - 1 - zero).to(tl.float32)
        codes = nearest(scaled, lowest, highest) + zero + (8 if BITS == 4 else 0)
    elif BITS == 8:
        codes = encode(scaled, "float8_e4m3fn", ARCH)
    elif FAMILY == "table":
        codes = _rank(scaled, BOUNDS)
        if RANKED[0] != 0x76543210:
            low, high = tl.full((1, 1), RANKED[0], tl.uint32), tl.full((1, 1), RANKED[1], tl.uint32)
            codes = ((tl.where(codes < 8, low, high) >> ((codes & 7) * 4).to(tl.uint32)) & 15).to(
                tl.int32
            )
    else:
        codes = _rank(tl.abs(scaled), BOUNDS) | ((bits_of(values) >> 28) & 8)
    return codes
