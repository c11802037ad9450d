"""How the products get the scales and the codes of any format, a group of columns at a time.

Four neighbouring threads are a quad. Of each sixteen rows a quad has two, its upper and its lower
one. A span is the 16 or 32 columns that a quad decodes at once.
"""

import triton
import triton.language as tl

from .. import ptx
from ..decode.blocks import Block
from ..decode.terms import Codes, Place
from ..facts.arguments import PackedWeight
from . import indexed


@triton.jit
def group_in_turn(t: tl.tensor, TURN: tl.constexpr) -> tl.tensor:
    """A quad shares the work of finding scales: in each turn, those of two groups of two rows."""
    return 2 * TURN + t // 2


@triton.jit
def fetch_scales(
    weight: PackedWeight,
    matrix: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    lane: tl.tensor,
    FETCH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    if FORM.indexed:
        fetched = indexed.fetch_groups(weight, matrix, step, lane, FORM)
    else:
        t, last, fetched = lane % 4, (weight.columns.to(tl.uint32) - 1) // FORM.group, ()
        for turn in tl.static_range(FORM.groups // 2):
            unit = tl.minimum(step * FORM.groups + group_in_turn(t, turn), last)
            fetched += (t if FETCH is None else FETCH(weight, Place(matrix, row, unit), FORM),)
    return fetched


@triton.jit
def _decode_block(
    weight: PackedWeight,
    address: tl.tensor,
    e: tl.tensor,
    DECODE: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The levels, the scale and any offset. The compiler drops what the caller leaves unused."""
    start = e // FORM.block_elements * FORM.block_bytes
    return DECODE(Block(address, start, 1, weight.books, FIELDS, FORM), e % FORM.block_elements)


@triton.jit
def find_scales(
    weight: PackedWeight,
    at: Place,
    address: tl.tensor,
    step: tl.tensor,
    fetched: tl.tuple,
    constants: tl.tuple,
    SCALE: tl.constexpr,
    LEVELS: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Of a thread's `group_in_turn`. They are in `fetched`, or for GGUF in the row at `address`."""
    if FIELDS is None:
        found = SCALE(weight, at, fetched, constants, FORM)
    else:
        found = _decode_block(weight, address, at.unit * FORM.group, LEVELS, FIELDS, FORM)[1]
    # Past the row's end, what a skewed form copied may be NaN, and a batch's weights may overflow.
    if FORM.skewed or FORM.is_batch:
        exists = step * FORM.step + at.unit * FORM.group < weight.columns.to(tl.uint32)
        found = [tl.where(exists, value, 0) for value in found]
    return found


@triton.jit
def share_scales(found: tl.tuple, GROUP: tl.constexpr) -> tl.tuple:
    """A group's, for the upper and the lower row, from the two threads that found them."""
    return (
        [ptx.from_quad(value, GROUP % 2 * 2) for value in found],
        [ptx.from_quad(value, GROUP % 2 * 2 + 1) for value in found],
    )


@triton.jit
def levels_of(
    weight: PackedWeight,
    addresses: tl.tuple,
    rows: tl.tuple,
    scales: tl.tuple,
    constants: tl.tuple,
    e: tl.tensor,
    LEVELS: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The unscaled codes from element `e` on, of the upper and the lower row."""
    levels = ()
    for half in tl.static_range(2):
        if FIELDS is None:
            added = scales[half][len(scales[half]) - 1]
            levels += (
                LEVELS(weight, Codes(addresses[half], rows[half], constants, added), e, FORM),
            )
        else:
            levels += (_decode_block(weight, addresses[half], e, LEVELS, FIELDS, FORM)[0],)
    return levels
