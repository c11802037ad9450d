"""Copies the chosen experts of a stack from the host's memory, to their places in a GPU's.

A product could read them where they are, but its small loads get less than a third of the bus.
"""

import triton
import triton.language as tl

from ..facts.codes import FETCHED_BYTES
from .routing import experts_at

_WORDS = tl.constexpr(FETCHED_BYTES // 4)


@triton.jit
def fetch(
    target: tl.tensor,
    source: tl.tensor,
    words: tl.tensor,
    ids: tl.tensor,
    dtype: tl.tensor,
    count: tl.tensor,
    matrices: tl.tensor,
    VECTORS: tl.constexpr,
) -> None:
    """A matrix has `words`, in whole vectors. A program takes a piece of one, if an id names it."""
    expert, piece = tl.program_id(0) % matrices, tl.program_id(0) // matrices
    lanes = tl.arange(0, VECTORS)
    is_named = lanes < 0
    for first in range(0, count, VECTORS):
        is_named |= experts_at(ids, dtype, first + lanes, count, matrices) == expert
    if tl.max(is_named.to(tl.int32)) != 0:
        words = words // 4 * 4
        start = expert.to(tl.int64) * words
        for done in range(0, _WORDS, 4 * VECTORS):
            at = piece * _WORDS + done + tl.arange(0, 4 * VECTORS)
            tl.store(target + start + at, tl.load(source + start + at, at < words), at < words)
