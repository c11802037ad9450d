"""Arithmetic that Triton's own operators get wrong for us: they approximate, truncate or trap."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..indexing import divide
from .quantizing import divided, divisor_of


@triton.jit
def true_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def square_root(a: tl.tensor) -> tl.tensor:
    return tl.sqrt(a) if a.dtype == tl.float64 else tl.sqrt_rn(a)


@triton.jit
def quantizing_divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Preparing a divisor pays if it serves several elements."""
    if scale.numel < x.numel and x.dtype == tl.float32:
        quotient = divided(x, divisor_of(scale), MAY_OVERFLOW=True)
    else:
        quotient = true_divide(x, scale)
    return quotient


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    LAST: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((count & LAST) == count, a << (count & LAST), 0)


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    LAST: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((count & LAST) == count, count, LAST)


@triton.jit
def floor_divide_by(a: tl.tensor, header: tl.tensor, multiplier: tl.tensor) -> tl.tensor:
    """An integer over the FloorDivisor of csrc/core/divider.h.

    Negative quotients are divided as their complement, which turns truncation into floor.
    """
    word = a.to(multiplier.dtype, bitcast=True)
    if header >> 24:
        below_zero = a > 0
        word = 0 - word
    else:
        below_zero = a < 0
    flip = 0 - below_zero.to(word.dtype)
    quotient = divide(word ^ flip, multiplier, (header >> 16 & 0xFF).to(word.dtype)) ^ flip
    return quotient.to(a.dtype, bitcast=True)


@triton.jit
def _truncated_remainder(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """With whether flooring gives a quotient that is one less. An integer over zero leaves zero."""
    a, b = tl.broadcast(a, b)
    if a.dtype.is_floating():
        rest = libdevice.fmod(a, b)  # Triton's own % is inexact on a GPU
    else:
        rest = a % tl.where((b == 0) | (b == -1), 1, b)
    return rest, (rest != 0) & ((rest < 0) != (b < 0))


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest, opposes = _truncated_remainder(a, b)
    return tl.where(opposes, rest + b, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's algorithm. An integer over zero is zero."""
    rest, opposes = _truncated_remainder(a, b)
    if a.dtype.is_floating():
        # Over zero, the remainder is NaN and the plain quotient is the answer.
        quotient = true_divide(tl.where(b == 0, a, a - rest), b)
        quotient = tl.where(opposes, quotient - 1, quotient)
        floored = tl.floor(quotient)
        floored = tl.where(quotient - floored > 0.5, floored + 1, floored)
        result = tl.where(quotient == 0, a * 0 * tl.where(b < 0, -1.0, 1.0), floored)
    else:
        traps = (b == 0) | (b == -1)
        result = tl.where(traps, (0 - a) & b, a // tl.where(traps, 1, b) - opposes.to(a.dtype))
    return result
