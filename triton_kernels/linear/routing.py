"""Sorts tokens into slots by their expert, so that a matrix is read once for all that share it."""

import triton
import triton.language as tl

from ..conversions import code_of


@triton.jit
def experts_at(
    ids: tl.tensor, dtype: tl.tensor, at: tl.tensor, count: tl.tensor, matrices: tl.tensor
) -> tl.tensor:
    """`matrices` stands for any id outside the stack, and one more for what lies past the end."""
    if dtype == code_of("int64"):
        given = tl.load(ids.to(tl.pointer_type(tl.int64)) + at, at < count)
    else:
        given = tl.load(ids.to(tl.pointer_type(tl.int32)) + at, at < count).to(tl.int64)
    known = tl.where((given >= 0) & (given < matrices), given.to(tl.int32), matrices)
    return tl.where(at < count, known, matrices + 1)


@triton.jit
def route(
    order: tl.tensor,
    experts: tl.tensor,
    ids: tl.tensor,
    dtype: tl.tensor,
    count: tl.tensor,
    matrices: tl.tensor,
    per_slot: tl.tensor,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program per expert fills that one's slots, of which the last may stay empty.

    With room for one partial slot per expert, where its slots start follows from a count alone.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, VECTORS)
    earlier, start = tl.zeros_like(lanes), count * 0
    while start < count:
        earlier += (experts_at(ids, dtype, start + lanes, count, matrices) < expert).to(tl.int32)
        start += VECTORS
    before = tl.sum(earlier)
    first = (before // per_slot + expert) * per_slot

    filled, start = first, count * 0
    while start < count:
        is_own = (experts_at(ids, dtype, start + lanes, count, matrices) == expert).to(tl.int32)
        tl.store(order + filled + tl.cumsum(is_own, 0) - 1, start + lanes, is_own != 0)
        filled += tl.sum(is_own)
        start += VECTORS

    end = ((before + filled - first) // per_slot + expert + 1) * per_slot
    while first < end:
        at = first + lanes
        tl.store(order + at, -1, (at >= filled) & (at < end))
        opens_slot = (at % per_slot == 0) & (at < end)
        tl.store(experts + at // per_slot, tl.where(at < filled, expert, -1), opens_slot)
        first += VECTORS
