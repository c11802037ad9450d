"""What single.py may do to x as it loads it: an RMS norm, or a gate. Both round as eager does."""

import triton
import triton.language as tl

from .. import ptx
from ..conversions import from_bits
from ..decode.pairs import floats_of
from ..facts.arguments import Gate, Norm

_LOADS_AT_ONCE = tl.constexpr(2)


@triton.jit
def other_operand(norm: Norm, gate: Gate, row: tl.tensor) -> tl.tensor:
    """The address of what x is multiplied by, or 0."""
    up = gate.up.to(tl.uint64)
    return tl.where(up != 0, up + (row * gate.up_stride).to(tl.uint64), norm.weight.to(tl.uint64))


@triton.jit
def load_step(
    x: tl.tensor,
    other: tl.tensor,
    step: tl.tensor,
    lane: tl.tensor,
    columns: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tuple:
    """A thread's four pairs of each, with zeros past the row's end."""
    xs, others = (), ()
    for first in tl.static_range(0, FORM.step, 32 * FORM.width):
        column = step * FORM.step + first + lane * FORM.width
        exists = column < columns
        xs += ptx.load_words(x + 2 * column, exists, FORM.width // 2)
        others += ptx.load_words(other + 2 * column, exists & (other != 0), FORM.width // 2)
    return xs, others


@triton.jit
def inverse_of_norm(
    norm: Norm,
    x: tl.tensor,
    room: tl.tensor,
    thread: tl.tensor,
    columns: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """`rsqrt(mean(x * x) + epsilon)`. `room` is a word of shared memory for each thread."""
    total = tl.zeros(thread.shape, tl.float32)
    if norm.weight.to(tl.uint64) != 0:
        done = ptx.constant(0)
        while done < columns:
            words = ()
            for at in tl.static_range(_LOADS_AT_ONCE):
                column = done + 8 * (at * thread.numel + thread)
                words += ptx.load_words(x + 2 * column, column < columns, 4)
            for at in tl.static_range(len(words)):
                low, high = floats_of(words[at], FORM.x)
                total += tl.fma(low, low, high * high)
            done += 8 * _LOADS_AT_ONCE * thread.numel
        ptx.store_shared(room + 4 * thread, total)
        lane = thread % 32
        first, total = ptx.after_stores(room + 4 * lane), tl.zeros(thread.shape, tl.float32)
        for warp in tl.static_range(FORM.warps):
            total += from_bits(ptx.load_shared(first + 128 * warp, 4))
        for bit in tl.static_range(5):
            total += ptx.from_lane(total, lane ^ 1 << bit)
        total = tl.rsqrt(total / columns.to(tl.float32) + norm.epsilon)
    return total


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, X: tl.constexpr) -> tl.tensor:
    return ptx.pair_fma(a, b, ptx.constant(0x80008000), X)


@triton.jit
def _normed(
    xs: tl.tuple, weights: tl.tuple, inverse: tl.tensor, added: tl.tensor, X: tl.constexpr
) -> tl.tuple:
    """With None for `added`, it rounds before the weight too."""
    pairs = ()
    for at in tl.static_range(len(xs)):
        low, high = [value * inverse for value in floats_of(xs[at], X)]
        if added is None:
            pairs += (_product(ptx.pair_of(low, high, X), weights[at], X),)
        else:
            factors = [factor + added for factor in floats_of(weights[at], X)]
            pairs += (ptx.pair_of(low * factors[0], high * factors[1], X),)
    return pairs


@triton.jit
def _gated(xs: tl.tuple, ups: tl.tuple, gate: Gate, X: tl.constexpr) -> tl.tuple:
    pairs = ()
    for at in tl.static_range(len(xs)):
        low, high = [
            x * ptx.reciprocal(1 + tl.exp2(x * tl.fma(x * gate.cubic, x, gate.linear)))
            for x in floats_of(xs[at], X)
        ]
        pairs += (_product(ptx.pair_of(low, high, X), ups[at], X),)
    return pairs


@triton.jit
def applied(
    xs: tl.tuple, others: tl.tuple, inverse: tl.tensor, norm: Norm, gate: Gate, X: tl.constexpr
) -> tl.tuple:
    """The pairs that enter the product, from those of `load_step`."""
    if gate.up.to(tl.uint64) != 0:
        xs = _gated(xs, others, gate, X)
    elif norm.rounds_first != 0:
        xs = _normed(xs, others, inverse, None, X)
    elif norm.weight.to(tl.uint64) != 0:
        xs = _normed(xs, others, inverse, norm.added, X)
    return xs
