"""The small kernels around batch.py: one lays out its x, and one adds up the parts of its sums."""

import triton
import triton.language as tl

from .. import ptx
from ..conversions import encode
from ..decode.operands import address_of, load_if, store_bits
from ..facts import codes
from ..facts.arguments import Dense, Divisor, Tokens
from ..indexing import quotient
from .bundles import bias_of, token_at

_STEP = tl.constexpr(codes.LINEAR_STEP)
_MOST_PARTS = tl.constexpr(codes.MOST_BATCH_PARTS)


@triton.jit
def arrange(
    arranged: tl.tensor,
    tokens: Tokens,
    columns: tl.tensor,
    steps: Divisor,
    width: tl.tensor,
) -> None:
    """Writes pairs as [bundles, octets, tokens, 4]. A program takes one step of eight tokens.

    A tensor core takes one pair of each octet from each thread of a quad, but a thread decodes
    `width` neighbours. So x is permuted to match. Places without a token stay unwritten: nothing
    comes of their sums.
    """
    ptx.await_inputs()
    eight = quotient(tl.program_id(0), steps).to(tl.uint32)
    step = tl.program_id(0).to(tl.uint32) - eight * steps.value
    bundle, first = eight * 8 // tokens.per_bundle, eight * 8 % tokens.per_bundle
    at = tl.arange(0, 4 * _STEP).to(tl.uint32)
    octet, place, t = at // 32, first + at // 4 % 8, at % 4
    in_span = octet & width // 2 - 1
    column = step * _STEP + 8 * (octet - in_span) + t * width + 2 * in_span
    token = token_at(tokens, bundle, place)
    row = tokens.x + quotient(tl.maximum(token, 0), tokens.per_row) * tokens.x_stride
    pair = load_if((token >= 0) & (column < columns), row + 2 * column, 4)
    arranged += (bundle.to(tl.int64) * steps.value + step) * tokens.per_bundle * (_STEP // 2)
    tl.store(arranged + ((octet * tokens.per_bundle + place) * 4 + t), pair, token >= 0)


@triton.jit
def total(
    out: Dense,
    bias: Dense,
    sums: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    rows: Divisor,
    X: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ptx.await_inputs()
    at = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)).to(tl.uint32)
    token = quotient(at, rows).to(tl.uint32)
    row, is_inside = at - token * rows.value, at < count
    added = tl.zeros((VECTORS,), tl.float32)
    for part in tl.static_range(_MOST_PARTS):
        added += tl.load(sums + (part * count + at), is_inside & (part < parts), 0.0)
    added += bias_of(bias, is_inside, 0, row, X)
    store_bits(address_of(out, 0, token, row), encode(added, X, ARCH), is_inside)
