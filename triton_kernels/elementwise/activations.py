"""The functions inside SiLU and GELU. libdevice's take more time than reading memory leaves."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..conversions import count_of
from ..facts.series import NORMAL_TAIL
from ..ptx import reciprocal

_NORMAL_TAIL = tl.constexpr(NORMAL_TAIL)


@triton.jit
def _quotient(a: tl.tensor, b: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """`a / b` for a finite `a`, from an inverse that is nearly right. A zero keeps its sign."""
    estimate = a * inverse
    return tl.fma(tl.fma(estimate, b, a * -1.0), inverse * -1.0, estimate)


@triton.jit
def over_one_plus_exp(a: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    a, divisor = tl.broadcast(a, libdevice.exp(exponent) + 1.0)
    if a.dtype == tl.float64:
        result = a / divisor
    else:
        inverse = reciprocal(divisor)
        quotient = _quotient(a, divisor, inverse)
        result = tl.where(quotient == quotient, quotient, a * inverse)  # for an infinite operand
    return result


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        result = libdevice.normcdf(x)
    else:
        a = tl.minimum(tl.abs(x), 15.0, tl.PropagateNan.ALL)
        inverse = reciprocal(a + 3.0)
        place = _quotient(a - 3.0, a + 3.0, inverse)
        series = tl.full(x.shape, _NORMAL_TAIL[0], tl.float32)
        for at in tl.static_range(1, count_of(_NORMAL_TAIL)):
            series = tl.fma(series, place, tl.full(x.shape, _NORMAL_TAIL[at], tl.float32))
        ratio, half = _quotient(series, a + 3.0, inverse), a * -0.5
        lost = tl.fma(half, a, half * a * -1.0)  # in rounding the exponent
        tail = libdevice.exp(half * a) * tl.fma(ratio, lost, ratio)
        result = tl.where(x > 0, 1.0 - tail, tail)
    return result
