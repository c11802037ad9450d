"""From an element's number to its place in each operand.

`dims` holds one tuple per dimension, innermost first, as csrc/cuda/geometry.cpp writes it. All
indices fit 31 bits: the host splits larger problems.
"""

import triton
import triton.language as tl

# Fields of a dimension. A divisor takes three: itself, its multiplier and its shift.
SIZE = tl.constexpr(0)
BLOCK = tl.constexpr(3)
OUT = tl.constexpr(6)
INPUT = tl.constexpr(7)
SCALE = tl.constexpr(8)
ZERO = tl.constexpr(9)


@triton.jit
def divide(dividend: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Unsigned division by the constants of csrc/core/divider.h."""
    return (tl.umulhi(dividend, multiplier.to(dividend.dtype)) + dividend) >> shift


@triton.jit
def _divide_by_field(index: tl.tensor, dim: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    return divide(index.to(tl.uint32), dim[FIELD + 1], dim[FIELD + 2].to(tl.uint32)).to(tl.int32)


@triton.jit
def offset_of(index: tl.tensor, dims: tl.tuple, OPERAND: tl.constexpr) -> tl.tensor:
    """The element offset in one operand. The compiler shares the divisions between operands."""
    offset = index * 0
    for axis in tl.static_range(len(dims)):
        position = index
        if axis < len(dims) - 1:
            index = _divide_by_field(index, dims[axis], SIZE)
            position -= index * dims[axis][SIZE]
        if OPERAND >= SCALE:
            position = _divide_by_field(position, dims[axis], BLOCK)
        offset += position * dims[axis][OPERAND]
    return offset


@triton.jit
def left_in_block(index: tl.tensor, dims: tl.tuple) -> tl.tensor:
    """How many elements from `index` on share its innermost block."""
    position = index - _divide_by_field(index, dims[0], SIZE) * dims[0][SIZE]
    block_end = (_divide_by_field(position, dims[0], BLOCK) + 1) * dims[0][BLOCK]
    return tl.minimum(block_end, dims[0][SIZE]) - position


@triton.jit
def vector_pointers(base: tl.tensor, offsets: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Pointers with a new last axis of LANES neighbours. Each offset is a multiple of LANES."""
    # Rounding down changes nothing, but proves the alignment that vector accesses need.
    aligned = (offsets.to(tl.uint32) // LANES * LANES).to(tl.int32)
    return base + (tl.expand_dims(aligned, -1) + tl.arange(0, LANES))
