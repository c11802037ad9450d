"""Top-k and top-p without a sort. Both drop the lowest scores, up to some total weight.

A score weighs 1 for top-k, and its probability for top-p. Weights are integers, so sums are exact.
Each launch is one round. For top-p, the first finds the largest score. Each of the next finds four
more bits of the lowest score that stays, and the last writes the result. A row is shared by several
programs, which leave their findings for the next round to add up.
"""

import triton
import triton.language as tl

from . import ptx
from .facts import codes

_PROGRAMS = tl.constexpr(codes.TRUNCATION_PROGRAMS)
_LAST_ROUND = tl.constexpr(codes.TRUNCATION_ROUNDS - 1)
_WORDS = tl.constexpr(codes.TRUNCATION_WORDS)
_HEAVIEST = tl.constexpr(float(codes.TRUNCATION_HEAVIEST))


@triton.jit
def _keys(scores: tl.tensor) -> tl.tensor:
    """Numbers from 0 to 2^32 in the same order, with NaN last."""
    size = (scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.int64)
    return tl.where(scores < 0, -size, size) + 2**31


@triton.jit
def _weights(scores: tl.tensor, top: tl.tensor, count: tl.tensor) -> tl.tensor:
    likelihood = tl.where(scores < top, tl.exp(scores - top), 1)
    return tl.where(count > 0, 1, (likelihood * _HEAVIEST).to(tl.int64))


@triton.jit
def truncate(
    result: tl.tensor,
    scores: tl.tensor,
    row_stride: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    dropped_share: tl.tensor,
    round: tl.tensor,
    tops: tl.tensor,
    findings: tl.tensor,
    VECTORS: tl.constexpr,
) -> None:
    """It keeps `count` scores and their ties, or else drops a share of the weight.

    For each round and program, `findings` has the weight of each next digit, then the digits so
    far, and the weight that may yet be dropped.
    """
    ptx.await_inputs()
    row, program = (tl.program_id(0) // _PROGRAMS).to(tl.int64), tl.program_id(0) % _PROGRAMS
    portion = tl.cdiv(length, _PROGRAMS)
    start, end = program * portion, tl.minimum(program * portion + portion, length)
    scores, tops, lanes = scores + row * row_stride, tops + row * _PROGRAMS, tl.arange(0, VECTORS)
    if round == 0:
        largest = tl.full([VECTORS], float("-inf"), tl.float32)
        for first in range(start, end, VECTORS):
            values = tl.load(scores + first + lanes, first + lanes < end, float("-inf"))
            largest = tl.maximum(largest, values)
        tl.store(tops + program, tl.max(largest))
        return

    programs, digits = tl.arange(0, _PROGRAMS), tl.arange(0, 16)
    top = tl.max(tl.load(tops + programs, count == 0, 0))
    findings += (row * _LAST_ROUND + round - 1) * (_PROGRAMS * _WORDS)
    known, allowed, ties = row * 0, row * 0, row * 0
    if round > 1:
        earlier = findings - _PROGRAMS * _WORDS
        parts = tl.load(earlier + programs[:, None] * _WORDS + digits)
        known, allowed, sums = tl.load(earlier + 16), tl.load(earlier + 17), tl.sum(parts, 0)
        if round == 2:
            total = tl.sum(sums)
            share = (total.to(tl.float64) * dropped_share).to(tl.int64)
            allowed = tl.where(
                count > 0, tl.maximum(total - count, 0), tl.minimum(share, total - 1)
            )
        is_dropped = tl.cumsum(sums, 0) <= allowed
        digit = tl.sum(is_dropped.to(tl.int32))
        known, allowed = known * 16 + digit, allowed - tl.sum(tl.where(is_dropped, sums, 0))
        if round == _LAST_ROUND:
            ties = tl.sum(tl.where((programs[:, None] < program) & (digits == digit), parts, 0))

    if round < _LAST_ROUND:
        sums = tl.zeros([16], tl.int64)
        for first in range(start, end, VECTORS):
            values = tl.load(scores + first + lanes, first + lanes < end, 0)
            digit_of = (_keys(values) >> 4 * (_LAST_ROUND - 1 - round)) - 16 * known
            weights = tl.where(first + lanes < end, _weights(values, top, count), 0)
            sums += tl.sum(tl.where(digit_of == digits[:, None], weights, 0), 1)
        tl.store(findings + program * _WORDS + digits, sums)
        tl.store(findings + program * _WORDS + 16, known)
        tl.store(findings + program * _WORDS + 17, allowed)
    else:
        for first in range(start, end, VECTORS):
            exists = first + lanes < end
            values = tl.load(scores + first + lanes, exists, 0)
            keys = _keys(values)
            tied = tl.where(exists & (keys == known), _weights(values, top, count), 0)
            is_spent = (keys == known) & (count == 0) & (ties + tl.cumsum(tied, 0) <= allowed)
            is_kept = ~((keys < known) | is_spent) | (values != values)
            kept = tl.where(is_kept, values, float("-inf"))
            tl.store(result + row * length + first + lanes, kept, exists)
            ties += tl.sum(tied)
