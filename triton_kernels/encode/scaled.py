"""The encoders whose scales lie in a tensor of their own.

Each stores its groups' scales, and returns what `codes_of` needs.
"""

from collections import Counter

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..conversions import count_of, decode, encode, from_bits, widened
from ..elementwise.quantizing import divided, divisor_of
from .steps import bits_of, clamped, ends_with_zero, inverse, narrowed, nearest, over, size_of

_PARTS = tl.constexpr(15)  # of a unit, in the coarse grid on which a search among bounds starts


@triton.constexpr_function
def _cell_of(bound: float) -> int:
    return round(bound * _PARTS.value) + _PARTS.value + 1


@triton.constexpr_function
def _most_in_a_cell(bounds: tuple[float, ...]) -> int:
    return max(Counter(map(_cell_of, bounds)).values())


@triton.jit
def _rank(values: tl.tensor, BOUNDS: tl.constexpr) -> tl.tensor:
    """How many bounds a value from -1 to 1 exceeds. A table counts those of the lower cells."""
    at = tl.arange(0, 32)
    bounds, below = tl.full((32,), 2.0, tl.float32), tl.zeros((32,), tl.int32)
    for number in tl.static_range(count_of(BOUNDS)):
        bounds = tl.where(at == number, BOUNDS[number], bounds)
        below = tl.where(at > _cell_of(BOUNDS[number]), number + 1, below)
    flat = tl.reshape(values, (values.numel,))
    parts, rounder = tl.full(flat.shape, _PARTS, tl.float32), 2.0**23 + _PARTS + 1
    rank = tl.gather(below, bits_of(tl.fma(flat, parts, tl.zeros_like(flat) + rounder)) & 31, 0)
    for _ in tl.static_range(_most_in_a_cell(BOUNDS)):
        rank += (flat > tl.gather(bounds, rank, 0)).to(tl.int32)
    return tl.reshape(rank, values.shape)


@triton.jit
def _nearest_e2m1(values: tl.tensor) -> tl.tensor:
    """Adding a number whose last place is one step makes the adder round, and count the steps."""
    size = tl.minimum(tl.abs(values), 6.0)
    power = from_bits(bits_of(tl.maximum(size, 1.0)) & 0x7F800000)
    bits = bits_of(tl.fma(power, tl.full(size.shape, 2.0**22, tl.float32), size))
    return (bits + (bits >> 22) - 2 * (127 + 22)) & 7  # two more codes for each power of two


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
    keys: tl.tuple,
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
    low, high = ends_with_zero(keys)
    if symmetric != 0:
        scale = over(size_of(keys), HALF - 0.5 if IS_INTEGER else 448.0)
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
        scaled = divided(values, divisor_of(factor))
    else:
        scaled = values * factor
    if OFFSET:
        HALF: tl.constexpr = 2 ** (BITS - 1)
        codes = tl.minimum(libdevice.float2int_rn(scaled) + (zero + HALF), 2 * HALF - 1)
        codes = tl.maximum(codes, 0) ^ (HALF if BITS == 8 else 0)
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
        codes = _nearest_e2m1(scaled) | ((bits_of(values) >> 28) & 8)
    return codes
