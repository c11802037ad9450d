"""Sorts tokens into bundles by their expert, so that all that share a matrix read it once."""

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
    per_bundle: tl.tensor,
    VECTORS: tl.constexpr,
) -> None:
    """A program per expert fills that one's bundles, of which the last may stay empty.

    With room for one partial bundle per expert, where its bundles start follows from a count alone.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, VECTORS)
    earlier, start = tl.zeros_like(lanes), count * 0
    while start < count:
        earlier += (experts_at(ids, dtype, start + lanes, count, matrices) < expert).to(tl.int32)
        start += VECTORS
    before = tl.sum(earlier)
    first = (before // per_bundle + expert) * per_bundle

    filled, start = first, count * 0
    while start < count:
        chooses_it = (experts_at(ids, dtype, start + lanes, count, matrices) == expert).to(tl.int32)
        tl.store(order + filled + tl.cumsum(chooses_it, 0) - 1, start + lanes, chooses_it != 0)
        filled += tl.sum(chooses_it)
        start += VECTORS

    end = ((before + filled - first) // per_bundle + expert + 1) * per_bundle
    while first < end:
        at = first + lanes
        tl.store(order + at, -1, (at >= filled) & (at < end))
        opens_bundle = (at % per_bundle == 0) & (at < end)
        tl.store(experts + at // per_bundle, tl.where(at < filled, expert, -1), opens_bundle)
        first += VECTORS
