"""A mixture's router: each expert's logit, their softmax if it is asked for, and the largest.

A program is one warp, and works out one logit of one token. The last of a token's chooses.
"""

import triton
import triton.language as tl

from . import ptx
from .conversions import decode, encode
from .facts.codes import MOST_EXPERTS

_MOST_EXPERTS = tl.constexpr(MOST_EXPERTS)
_COLUMNS_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _floats(bits: tl.tensor, X: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    return decode(bits, X, ARCH).to(tl.float32)


@triton.jit
def _choose(
    scores: tl.tensor,
    ids: tl.tensor,
    logits: tl.tensor,
    experts: tl.tensor,
    chosen: tl.tensor,
    takes_softmax: tl.tensor,
    X: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Largest first. Of equal logits the first is chosen, and a NaN before all, as in `topk`."""
    at = tl.arange(0, _MOST_EXPERTS)
    bits = tl.load(logits + at, at < experts, 0, cache_modifier=".cg")
    values = tl.where(at < experts, _floats(bits, X, ARCH), float("-inf"))
    top = tl.max(values)
    total = tl.sum(tl.exp(values - top))

    # One number orders both the logit and its place, so a round needs one reduction.
    size = bits.to(tl.int32) & 0x7FFF
    order = tl.where(values != values, 0x7FFF, tl.where(values < 0, -size, size))
    keys = tl.where(at < experts, order * 2**16 + (2**16 - 1 - at), -(2**31))
    places = tl.arange(0, 32)
    picked, place = places * 0, chosen * 0
    while place < chosen:
        best = tl.max(keys)
        keys, picked = (
            tl.where(keys == best, -(2**31), keys),
            tl.where(places == place, best, picked),
        )
        place += 1

    order, is_chosen = picked >> 16, places < chosen
    bits = tl.where(order < 0, 0x8000 - order, order).to(tl.uint16)
    tl.store(ids + places, (2**16 - 1 - (picked & 0xFFFF)).to(tl.int64), is_chosen)
    if takes_softmax != 0:
        shares = tl.exp(_floats(bits, X, ARCH) - top) / total
        tl.store(scores.to(tl.pointer_type(tl.float32)) + places, shares, is_chosen)
    else:
        tl.store(scores.to(tl.pointer_type(tl.uint16)) + places, bits, is_chosen)


@triton.jit
def choose_experts(
    scores: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    arrivals: tl.tensor,
    experts: tl.tensor,
    columns: tl.tensor,
    chosen: tl.tensor,
    takes_softmax: tl.tensor,
    X: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Tensors are contiguous. `arrivals` has a zero for each token, and keeps it."""
    token, expert = tl.program_id(0) // experts, tl.program_id(0) % experts
    columns = columns // 8 * 8  # which tells Triton that rows are aligned
    x, row = tokens + token.to(tl.int64) * columns, weight + expert.to(tl.int64) * columns
    for first in range(0, columns, 64 * VECTORS):
        line = first + 64 * tl.arange(0, VECTORS)
        ptx.prefetch(row + line, line < columns)
    ptx.await_inputs()

    sums = tl.zeros([_COLUMNS_AT_ONCE], tl.float32)
    for first in range(0, columns, 2 * _COLUMNS_AT_ONCE):
        loaded = ()
        for half in tl.static_range(2):
            at = first + half * _COLUMNS_AT_ONCE + tl.arange(0, _COLUMNS_AT_ONCE)
            loaded += (tl.load(x + at, at < columns, 0), tl.load(row + at, at < columns, 0))
        for at in tl.static_range(0, 4, 2):
            sums = tl.fma(_floats(loaded[at], X, ARCH), _floats(loaded[at + 1], X, ARCH), sums)
    added = _floats(tl.load(bias + expert, bias.to(tl.int64) != 0, 0), X, ARCH)
    logits += token * experts
    tl.store(logits + expert, encode(tl.sum(sums) + added, X, ARCH))
    tl.debug_barrier()
    if tl.atomic_add(arrivals + token, 1) == experts - 1:
        tl.store(arrivals + token, 0)
        scores += token * chosen * tl.where(takes_softmax != 0, 4, 2)
        _choose(scores, ids + token * chosen, logits, experts, chosen, takes_softmax, X, ARCH)
