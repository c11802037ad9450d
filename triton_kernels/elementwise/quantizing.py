"""`clamp(round(x / scale) + zero)`, for the static and the dynamic kernels."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..conversions import code_of, encode, widened
from ..facts.arguments import Target

_ROUNDER = tl.constexpr(1.5 * 2.0**23)  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = tl.constexpr(0x4B400000)
_INFINITY = tl.constexpr(float("inf"))
_LARGEST_ZERO = tl.constexpr(2.0**20)


@triton.jit
def _is_float8(target: Target) -> tl.tensor:
    return target.dtype >= code_of("float8_e4m3fn")


@triton.jit
def divisor_of(scales: tl.tensor) -> tuple[tl.tensor, ...]:
    """What `divided` needs: a factor for both operands that brings the scale within 2^50 of 1.

    For a scale of zero or infinity, the factor alone is the reciprocal.
    """
    size = tl.abs(scales)
    factor = tl.where(size < 2.0**-50, 2.0**100, tl.where(size > 2.0**50, 2.0**-100, 1.0))
    moved = tl.where((size == 0) | (size == _INFINITY), 1.0, size * factor)
    factor = tl.where(size == 0, _INFINITY, tl.where(size == _INFINITY, 0.0, factor))
    minus_factor = tl.where(scales.to(tl.int32, bitcast=True) < 0, factor, factor * -1.0)
    return minus_factor, moved, tl.div_rn(-1.0, moved)


@triton.jit
def offset_of(zeros: tl.tensor, target: Target) -> tl.tensor:
    """Minus the zero point: subtracting 0.0 keeps the sign of a zero, and adding it would not."""
    bounded = tl.minimum(tl.maximum(zeros, -_LARGEST_ZERO), _LARGEST_ZERO)
    bounded = tl.where(zeros == zeros, bounded, 0.0)
    return 0.0 - tl.where(_is_float8(target), bounded, (bounded + _ROUNDER) - _ROUNDER)


@triton.jit
def divided(x: tl.tensor, divisor: tl.tuple, MAY_OVERFLOW: tl.constexpr = False) -> tl.tensor:
    """Correctly rounded up to 2^24, in a third of the instructions of a division.

    One correction of x times the rounded reciprocal is enough (Brisebarre, Muller and Raina, 2004).
    """
    minus_factor, size, minus_reciprocal = divisor[0], divisor[1], divisor[2]
    minus_x = x * minus_factor
    if MAY_OVERFLOW:  # correcting an infinite estimate would give NaN
        minus_x = tl.clamp(minus_x, -(2.0**74), 2.0**74, tl.PropagateNan.ALL)
    estimate = minus_x * minus_reciprocal
    excess = tl.fma(estimate, tl.broadcast_to(size, x.shape), minus_x)
    return tl.fma(excess, tl.broadcast_to(minus_reciprocal, x.shape), estimate)


@triton.jit
def _to_integer(
    quotient: tl.tensor, offset: tl.tensor, target: Target, BITS: tl.constexpr
) -> tl.tensor:
    """The conversion saturates and turns NaN into 0, on a unit that is otherwise idle."""
    shifted_zero = tl.full((1, 1), _ROUNDER, tl.float32) - offset
    zero = shifted_zero.to(tl.int32, bitcast=True) - _ROUNDER_BITS
    lowest, highest = target.lowest.to(tl.int32) - zero, target.highest.to(tl.int32) - zero
    nearest = libdevice.float2int_rn(quotient)
    return (tl.minimum(tl.maximum(nearest, lowest), highest) + zero).to(BITS)


@triton.jit
def store_quantized(
    pointers: tl.tensor,
    mask: tl.tensor,
    bits: tl.tensor,
    divisor: tl.tuple,
    offset: tl.tensor,
    target: Target,
    ARCH: tl.constexpr,
    MAY_OVERFLOW: tl.constexpr = True,
) -> None:
    """The store is repeated in each branch: ptxas 12.8 corrupts FP8 pairs that outlive theirs."""
    BITS: tl.constexpr = pointers.dtype.element_ty
    quotient = divided(widened(bits, target.source, ARCH), divisor, MAY_OVERFLOW)
    if tl.uint16 == BITS:
        tl.store(pointers, _to_integer(quotient, offset, target, BITS), mask)
    elif _is_float8(target):
        value = tl.maximum(quotient - offset, target.lowest, tl.PropagateNan.ALL)
        value = tl.minimum(value, target.highest, tl.PropagateNan.ALL)
        if target.dtype == code_of("float8_e4m3fn"):
            tl.store(pointers, encode(value, "float8_e4m3fn", ARCH), mask)
        else:
            tl.store(pointers, encode(value, "float8_e5m2", ARCH), mask)
    else:
        tl.store(pointers, _to_integer(quotient, offset, target, BITS), mask)
