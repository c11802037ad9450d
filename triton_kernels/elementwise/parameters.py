"""Loading scales and zero points.

Their dtypes are looked at when the kernel runs: they are little traffic, and would otherwise
multiply the number of variants.
"""

import triton
import triton.language as tl

from ..conversions import bits_type, code_of, decode_as, unsigned_type
from ..facts import dtypes
from ..facts.arguments import Parameter, Target
from .quantizing import divisor_of, offset_of


@triton.constexpr_function
def _codes_of_width(names: tuple[str, ...], width: int) -> int:
    """A set of dtype codes, as bits."""
    return sum(1 << dtypes.CODES[dtype] for dtype in names if dtypes.WIDTHS[dtype] == width)


@triton.jit
def _fetch(
    parameter: Parameter, offsets: tl.tensor, DTYPES: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tensor:
    address, code, _ = parameter
    bits = (offsets * 0).to(tl.uint64)
    for log_width in tl.static_range(4):
        if _codes_of_width(DTYPES, 1 << log_width):  # noqa: SIM102 (decided when compiling)
            if _codes_of_width(DTYPES, 1 << log_width) >> code & 1:
                pointers = address.to(tl.pointer_type(unsigned_type(1 << log_width))) + offsets
                bits = tl.load(pointers, eviction_policy=EVICTION).to(tl.uint64)
    return bits


@triton.jit
def _decode_parameter(
    parameter: Parameter, bits: tl.tensor, DTYPES: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    _, code, constant = parameter
    values = tl.broadcast_to(constant, bits.shape)
    for choice in tl.static_range(len(DTYPES)):
        if code == code_of(DTYPES[choice]):
            narrowed = bits.to(bits_type(DTYPES[choice]))
            values = decode_as(narrowed, tl.constexpr(DTYPES[choice]), constant.dtype, ARCH)
    return values


@triton.jit
def load_parameters(
    scale: Parameter,
    zero: Parameter,
    scale_at: tl.tensor,
    zero_at: tl.tensor,
    target: Target,
    QUANTIZES: tl.constexpr,
    SCALES: tl.constexpr,
    ZEROS: tl.constexpr,
    ARCH: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Both loads are issued before either value is used, so that their latencies overlap."""
    scale_bits = _fetch(scale, scale_at, SCALES, EVICTION)
    zero_bits = _fetch(zero, zero_at, ZEROS, EVICTION)
    scales = _decode_parameter(scale, scale_bits, SCALES, ARCH)
    zeros = _decode_parameter(zero, zero_bits, ZEROS, ARCH)
    return divisor_of(scales) + (offset_of(zeros, target),) if QUANTIZES else (scales, zeros)
