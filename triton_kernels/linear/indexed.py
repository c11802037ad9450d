"""Products with 4-bit codes whose `g_idx` gives each column's group, as act-order makes it.

No sum has one scale, so each weight is scaled and rounded as in a dense copy. It finds its group's
entry in shared memory: a float32 scale, with the zero point in its last four bits. That moves a
scale by 2^-19 at most.
"""

import triton
import triton.language as tl

from .. import ptx
from ..conversions import from_bits
from ..decode.operands import row_of
from ..decode.terms import Place, stream_fetch, stream_scale, word_of
from ..facts.arguments import PackedWeight
from ..facts.codes import INDEXED_GROUPS_PER_WARP

_GROUPS_PER_WARP = tl.constexpr(INDEXED_GROUPS_PER_WARP)
_GROUP_BYTES = tl.constexpr(32)  # of four quads. So the four threads of one rarely share a bank
_TWO_TO_23 = tl.constexpr(0x4B000000)


@triton.jit
def fill_entries(
    start: tl.tensor,
    weight: PackedWeight,
    matrix: tl.tensor,
    row: tl.tensor,
    thread: tl.tensor,
    parts: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """The `parts` warps of a tile pool their room. Gives where a quad's own entries start."""
    warp, g, t = thread // 32, thread % 32 // 4, thread % 4
    part = warp & parts - 1
    halves = 2 * (warp - part) + g // 4 * parts
    entries = start + halves * (_GROUPS_PER_WARP * _GROUP_BYTES) + g % 4 * 8
    done = parts * 0
    while done < weight.groups:
        first, fetched = (done + 8 * part + t // 2).to(tl.uint32), ()
        for turn in tl.static_range(4):  # loads first, so that their waits overlap
            fetched += (stream_fetch(weight, Place(matrix, row, first + 2 * turn), FORM),)
        for turn in tl.static_range(4):
            place = Place(matrix, row, first + 2 * turn)
            scale, added = stream_scale(weight, place, fetched[turn], None, FORM)
            entry = scale.to(tl.uint32, bitcast=True) >> 4 << 4 | added & 15
            ptx.store_shared(entries + place.unit * _GROUP_BYTES + t % 2 * 4, from_bits(entry))
        done += 8 * parts
    return ptx.after_stores(entries)


@triton.jit
def fetch_groups(
    weight: PackedWeight, matrix: tl.tensor, step: tl.tensor, lane: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """A warp shares the work on a step's `g_idx`: each thread takes eight columns."""
    column = step * FORM.step + 8 * lane
    address, exists = row_of(weight.table, matrix, 0) + 4 * column, column < weight.columns
    return ptx.load_words(address, exists, 4) + ptx.load_words(address + 16, exists, 4)


@triton.jit
def _offset(group: tl.tensor, weight: PackedWeight) -> tl.tensor:
    known = tl.minimum(tl.maximum(group.to(tl.int32, bitcast=True), 0), weight.groups - 1)
    return known.to(tl.uint32) * _GROUP_BYTES


@triton.jit
def offsets_of(groups: tl.tuple, weight: PackedWeight) -> tl.tuple:
    """Of their entries, two to a word."""
    pairs = ()
    for at in tl.static_range(0, 8, 2):
        pairs += (_offset(groups[at], weight) + (_offset(groups[at + 1], weight) << 16),)
    return pairs


@triton.jit
def _weight(word: tl.tensor, AT: tl.constexpr, entry: tl.tensor) -> tl.tensor:
    code, zero = ptx.masked_or(word >> 4 * AT, 15, _TWO_TO_23), ptx.masked_or(entry, 15, _TWO_TO_23)
    return (from_bits(code) - from_bits(zero)) * from_bits(entry)


@triton.jit
def add_span(
    sums: tl.tuple,
    addresses: tl.tuple,
    entries: tl.tensor,
    offsets: tl.tuple,
    x: tl.tuple,
    t: tl.tensor,
    SPAN: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """`addresses` are those of the upper and the lower row."""
    words, pairs = [word_of(address, 4 * SPAN + t, FORM) for address in addresses], ()
    for at in tl.static_range(4):
        both = ptx.from_lane(offsets[at], 4 * SPAN + t)
        first = ptx.load_shared(entries + (both & 0xFFFF), 8)
        second = ptx.load_shared(entries + (both >> 16), 8)
        for half in tl.static_range(2):
            low = _weight(words[half], 2 * at, (first >> 32 * half).to(tl.uint32))
            high = _weight(words[half], 2 * at + 1, (second >> 32 * half).to(tl.uint32))
            pairs += (ptx.pair_of(low, high, FORM.x),)
    zero = tl.zeros(t.shape, tl.float32)
    dots = ptx.mma(pairs[:4], x[:2], (zero, zero, zero, zero), FORM.x)
    dots = ptx.mma(pairs[4:], x[2:], dots, FORM.x)
    # A tensor core cuts off its sums, and in a long one that would show.
    return sums[0] + dots[0], sums[1] + dots[1], sums[2] + dots[2], sums[3] + dots[3]
