"""The kernel behind cast_floordiv: it interprets the program of csrc/core/chain.h.

Interpreting lets one binary serve every chain of divisors and dtypes. A value lives in an unsigned
word of 32 or 64 bits, as the bits of its current dtype. Equal dtypes in an operation's header
mean a floor division, different ones a conversion.
"""

import triton
import triton.language as tl

from ..conversions import bits_type, code_of, decode, encode
from ..facts.arguments import Space
from ..indexing import load_vectors, locate, look_up, vector_pointers
from .arithmetic import floor_divide, floor_divide_by


@triton.constexpr_function
def _is_float(dtype: str) -> bool:
    return "float" in dtype


@triton.jit
def _floor_divide_float(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Below 2^20 Python's algorithm gives the true floor, which has a much shorter route."""
    estimate = a * (1 / b)
    if a.dtype == tl.float64 or tl.max(tl.where(tl.abs(estimate) < 2.0**20, 0, 1)):
        quotient = floor_divide(a, b)
    else:
        nearest = (estimate + 1.5 * 2.0**23) - 1.5 * 2.0**23
        overshoots = tl.fma(-nearest, b, a) * tl.where(b < 0, -1.0, 1.0) < 0
        quotient = tl.where(a == 0, estimate, tl.where(overshoots, nearest - 1, nearest))
    return quotient


@triton.jit
def _execute_if_named(
    word: tl.tensor,
    header: tl.tensor,
    operand: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    if header & 0xFFFF == code_of(SOURCE) + 256 * code_of(TARGET):
        bits = word.to(bits_type(SOURCE))
        value = decode(bits, SOURCE, ARCH)
        if SOURCE == TARGET:
            if _is_float(SOURCE):
                value = _floor_divide_float(value, decode(operand.to(bits.dtype), SOURCE, ARCH))
                result = value.to(bits.dtype, bitcast=True)
            else:
                result = floor_divide_by(value, header, operand.to(bits.dtype)).to(bits.dtype)
        elif TARGET == "int32":
            result = value.to(tl.int32).to(tl.uint32, bitcast=True)
        elif TARGET == "int64":
            result = value.to(tl.int64).to(tl.uint64, bitcast=True)
        elif TARGET == "float64":
            result = value.to(tl.float64).to(tl.uint64, bitcast=True)
        else:
            result = encode(value.to(tl.float32), TARGET, ARCH)
        word = result.to(word.dtype)
    return word


@triton.jit
def _run_program(
    word: tl.tensor,
    length: tl.tensor,
    program: tl.tuple,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    step = length * 0
    while step < length:
        header, operand = program[0]
        for index in tl.static_range(1, len(program)):  # arguments cannot be indexed at run time
            header = tl.where(step == index, program[index].header, header)
            operand = tl.where(step == index, program[index].operand, operand)
        for choice in tl.static_range(len(SOURCES)):
            word = _execute_if_named(
                word,
                header,
                operand,
                tl.constexpr(SOURCES[choice]),
                tl.constexpr(TARGETS[choice]),
                ARCH,
            )
        step += 1
    return word


@triton.jit
def chain(
    out: tl.tensor,
    x: tl.tensor,
    space: Space,
    length: tl.tensor,
    program: tl.tuple,
    GATHERS: tl.constexpr,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """For bytes, run the program on the 256 possible values and look each element up."""
    dims, begin, end = space
    wanted = begin + (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)) * LANES
    index = tl.minimum(wanted, end - LANES)
    out_at, x_at, _, _, _ = locate(index, dims)
    bits = load_vectors(x, x_at, dims[0].x, LANES, GATHERS)
    word = tl.arange(0, 256) if bits.dtype == tl.uint8 else bits
    word = word.to(program[0].operand.dtype)
    word = _run_program(word, length, program, SOURCES, TARGETS, ARCH)
    result = word.to(out.dtype.element_ty)
    if bits.dtype == tl.uint8:
        result = look_up(result, bits)
    targets = vector_pointers(out, out_at, LANES)
    tl.store(targets, result, mask=(wanted < end)[:, None])
