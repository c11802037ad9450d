"""From an element's number to its place in each operand.

All indices fit 31 bits: the host splits larger problems.
"""

import triton
import triton.language as tl

from .facts.arguments import Divisor


@triton.jit
def divide(dividend: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Unsigned division by the constants of csrc/core/divider.h."""
    return (tl.umulhi(dividend, multiplier.to(dividend.dtype)) + dividend) >> shift


@triton.jit
def quotient(index: tl.tensor, divisor: Divisor) -> tl.tensor:
    return divide(index.to(tl.uint32), divisor.multiplier, divisor.shift.to(tl.uint32)).to(
        index.dtype
    )


@triton.jit
def locate(index: tl.tensor, dims: tl.tuple) -> tuple[tl.tensor, ...]:
    """The offsets in out, x, scale and zero, and how many elements are left in the innermost block.

    Division is slow even by multiplying, so the dimensions that only pad `dims` are branched over.
    The compiler drops whatever the caller does not use.
    """
    out, x, scale, zero, left = index * 0, index * 0, index * 0, index * 0, index * 0
    for axis in tl.static_range(len(dims)):
        dim = dims[axis]
        if axis == 0 or dim.size.value > 1:
            position = index
            if axis + 1 < len(dims) and dims[(axis + 1) % len(dims)].size.value > 1:
                index = quotient(index, dim.size)
                position -= index * dim.size.value
            block = quotient(position, dim.block)
            out += position * dim.out
            x += position * dim.x
            scale += block * dim.scale
            zero += block * dim.zero
            if axis == 0:
                left = tl.minimum((block + 1) * dim.block.value, dim.size.value) - position
    return out, x, scale, zero, left


@triton.jit
def vector_pointers(base: tl.tensor, offsets: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Pointers with a new last axis of LANES neighbours. Each offset is a multiple of LANES."""
    # Rounding down changes nothing, but proves the alignment that vector accesses need.
    unsigned = offsets.to(tl.uint64 if offsets.dtype == tl.int64 else tl.uint32)
    aligned = (unsigned // LANES * LANES).to(offsets.dtype)
    return base + (tl.expand_dims(aligned, -1) + tl.arange(0, LANES))


@triton.jit
def _gather(first: tl.tensor, step: tl.tensor, mask: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Joining loads of one axis keeps a vector in one thread."""
    if LANES == 1:
        bits = tl.load(first, mask)
    else:
        even = _gather(first, 2 * step, mask, LANES // 2)
        bits = tl.join(even, _gather(first + step, 2 * step, mask, LANES // 2))
    return bits


@triton.jit
def load_vectors(
    base: tl.tensor,
    offsets: tl.tensor,
    step: tl.tensor,
    LANES: tl.constexpr,
    GATHERS: tl.constexpr,
    mask: tl.tensor = None,
) -> tl.tensor:
    """With GATHERS, at any alignment and with lanes `step` apart, one element at a time."""
    if GATHERS:
        bits = _gather(base + offsets, step.to(tl.int64), mask, LANES).reshape(offsets.numel, LANES)
    else:
        bits = tl.load(
            vector_pointers(base, offsets, LANES), None if mask is None else mask[:, None]
        )
    return bits


@triton.jit
def load_pairs(pointers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd lanes of vectors."""
    return tl.split(tl.reshape(tl.load(pointers), (pointers.shape[0], pointers.shape[1] // 2, 2)))


@triton.jit
def store_pairs(pointers: tl.tensor, even: tl.tensor, odd: tl.tensor, mask: tl.tensor) -> None:
    zeros = tl.zeros((pointers.shape[0], pointers.shape[1] // 2), tl.int1)
    pairs = tl.join(tl.broadcast(even, zeros)[0], tl.broadcast(odd, zeros)[0])
    tl.store(pointers, tl.reshape(pairs, pointers.shape), mask)


@triton.jit
def for_each_row(values: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(values[None, :], (ROWS, values.shape[0])).reshape(ROWS * values.shape[0])


@triton.jit
def split_axis(
    index: tl.tensor, size: tl.tensor, multiplier: tl.tensor, shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The position along an axis of `size`, and the index over the axes outside it."""
    outer = divide(index.to(multiplier.dtype), multiplier, shift).to(index.dtype)
    return index - outer * size, outer


@triton.jit
def interleave(program: tl.tensor, programs: tl.tensor, ways: tl.tensor) -> tl.tensor:
    """The tile of a program, such that neighbours work `programs / ways` tiles apart."""
    if ways > 1:
        program = program % ways * (programs // ways) + program // ways
    return program


@triton.jit
def look_up(table: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """For each byte, one of 256 values."""
    flat = tl.reshape(entries, (entries.numel,)).to(tl.int32)
    return tl.reshape(tl.gather(tl.broadcast_to(table, (256,)), flat, 0), entries.shape)
