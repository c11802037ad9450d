"""The formats of decoders.py for a product, which takes codes and scales apart.

Their codes are in shared memory. Each family has up to four functions, for four moments:

| Suffix | When | Gives |
|---|---|---|
| `_constants` | once | what all of a matrix shares |
| `_fetch` | a step ahead | the bits of a group's scale, untouched so that nothing waits for them |
| `_scale` | once per group | from those, the scale; then any bias, or pair for `_levels` to add |
| `_levels` | per thread | the codes from element `e` on, as pairs; for a batch, floats will do |
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import ptx
from ..conversions import code_of, count_of, decode, floats, from_bits, width_of
from ..facts import dtypes
from ..facts.arguments import Matrices, PackedWeight
from ..indexing import quotient
from . import pairs
from .decoders import place_in_word, swizzled_place
from .operands import has_flag, is_given, join_halves, load_bits, load_if, load_scalar, row_of

_FLOATS = tl.constexpr(dtypes.FLOATS)
_ANY_SCALES = tl.constexpr(tuple(dict.fromkeys(dtypes.FLOATS + dtypes.COMMON_SCALES)))


class Place(NamedTuple):
    matrix: Any
    row: Any
    unit: Any  # the column, divided by the form's group


class Codes(NamedTuple):
    """A thread's view of one row, for one step."""

    address: Any  # in shared memory
    row: Any
    constants: Any
    added: Any  # what `_scale` gave after the scale


@triton.jit
def no_constants(
    weight: PackedWeight, matrix: tl.tensor, lane: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    return (matrix,)


@triton.jit
def _address(part: Matrices, matrix: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return row_of(part, matrix, row) + column * part.column_stride.to(tl.uint32)


@triton.jit
def _group(weight: PackedWeight, at: Place) -> tl.tensor:
    return tl.minimum(quotient(at.unit, weight.group), weight.groups - 1)


@triton.jit
def _fetch_float(part: Matrices, address: tl.tensor, DTYPES: tl.constexpr) -> tl.tuple:
    """A load for each dtype that the part may have. float16 and bfloat16 lead, and share one."""
    is_half = (part.dtype == code_of("float16")) | (part.dtype == code_of("bfloat16"))
    bits = (load_if(is_half, address, 2),)
    for at in tl.static_range(2, count_of(DTYPES)):
        bits += (load_if(part.dtype == code_of(DTYPES[at]), address, width_of(DTYPES[at])),)
    return bits


@triton.jit
def _float(part: Matrices, bits: tl.tuple, DTYPES: tl.constexpr) -> tl.tensor:
    value = decode(bits[0], "float16", 80).to(tl.float32)
    for at in tl.static_range(1, count_of(DTYPES)):
        other = decode(bits[at - 1], tl.constexpr(DTYPES[at]), 80).to(tl.float32)
        value = tl.where(part.dtype == code_of(DTYPES[at]), other, value)
    return value


@triton.jit
def word_of(row: tl.tensor, index: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return ptx.load_shared(row + index * FORM.word_step, 4)


@triton.jit
def _word(codes: Codes, index: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return word_of(codes.address, index, FORM)


@triton.jit
def _nibbles_less_zero(pair: tl.tensor, codes: Codes, X: tl.constexpr) -> tl.tensor:
    based = ptx.masked_or(pair, 0x000F000F, pairs.twice(pairs.base_of(X), X))
    return pairs.plus(based, codes.added, X)


@triton.jit
def _bits(weight: PackedWeight, FORM: tl.constexpr) -> tl.tensor:
    return ptx.constant(FORM.bits) if FORM.bits else weight.bits


@triton.jit
def _first_bit_of_zero(weight: PackedWeight, row: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    place = row // 8 * 8 + place_in_word(row % 8) if FORM.packs_rows else row
    return place * _bits(weight, FORM)


@triton.jit
def stream_fetch(weight: PackedWeight, at: Place, FORM: tl.constexpr) -> tl.tuple:
    group, bit = _group(weight, at), _first_bit_of_zero(weight, at.row, FORM)
    has_zeros = is_given(weight.zeros)
    zeros = (load_if(has_zeros, _address(weight.zeros, at.matrix, bit // 32, group), 4),)
    if not FORM.bits:  # the field may end in the next word
        last = (bit + weight.bits - 1) // 32
        zeros += (load_if(has_zeros, _address(weight.zeros, at.matrix, last, group), 4),)
    address = _address(weight.scales, at.matrix, at.row, group)
    return _fetch_float(weight.scales, address, _FLOATS), zeros


@triton.jit
def stream_scale(
    weight: PackedWeight, at: Place, fetched: tl.tuple, constants: tl.tuple, FORM: tl.constexpr
) -> tl.tuple:
    scales, zeros = fetched
    bits = _bits(weight, FORM)
    field = ptx.funnel(zeros[0], zeros[len(zeros) - 1], _first_bit_of_zero(weight, at.row, FORM))
    plus_one = has_flag(weight, "ZERO_PLUS_ONE").to(tl.uint32)
    zero = field + tl.where(is_given(weight.zeros), plus_one, 1 << bits - 1) & (1 << bits) - 1
    if FORM.bits == 4:
        added = zero * 0x10001 + ptx.constant(pairs.twice(-pairs.base_of(FORM.x), FORM.x))
    else:
        added = pairs.less_128(zero * 0x10001, FORM.x) ^ ptx.constant(0x80008000)
    return _float(weight.scales, scales, _FLOATS), added


@triton.jit
def stream_levels(weight: PackedWeight, codes: Codes, e: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    if FORM.bits == 4:
        word = _word(codes, e // 8, FORM)
        levels = [
            _nibbles_less_zero(pair, codes, FORM.x) for pair in pairs.of_nibbles(word, word >> 4, 4)
        ]
    elif FORM.bits == 8:
        word = join_halves(_word(codes, e // 4, FORM), _word(codes, e // 4 + 1, FORM))
        levels = [pairs.plus(pair, codes.added, FORM.x) for pair in pairs.less(word, 128, FORM.x)]
    else:
        bits, levels = weight.bits, ()
        for quartet in tl.static_range(2):
            # 32 codes fill whole words, so a thread's shifts recur and need few registers.
            bit = (e % 32 + 4 * quartet) * bits
            at = e // 32 * bits + bit // 32
            four = ptx.funnel(_word(codes, at, FORM), _word(codes, at + 1, FORM), bit)
            for half in tl.static_range(2):
                two = four >> 2 * half * bits
                fields = ptx.pick_bytes(two, two >> bits, ptx.constant(0x4400))
                centred = pairs.less_128(fields & ((1 << bits) - 1) * 0x10001, FORM.x)
                levels += (pairs.plus(centred, codes.added, FORM.x),)
    return levels


@triton.jit
def mlx_fetch(weight: PackedWeight, at: Place, FORM: tl.constexpr) -> tl.tuple:
    group = _group(weight, at)
    return (
        _fetch_float(weight.scales, _address(weight.scales, at.matrix, at.row, group), _FLOATS),
        _fetch_float(weight.zeros, _address(weight.zeros, at.matrix, at.row, group), _FLOATS),
    )


@triton.jit
def mlx_scale(
    weight: PackedWeight, at: Place, fetched: tl.tuple, constants: tl.tuple, FORM: tl.constexpr
) -> tl.tuple:
    return _float(weight.scales, fetched[0], _FLOATS), _float(weight.zeros, fetched[1], _FLOATS)


@triton.jit
def mlx_levels(weight: PackedWeight, codes: Codes, e: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """A stream whose zero point is 0."""
    added = ptx.constant(pairs.twice(-pairs.base_of(FORM.x) if FORM.bits == 4 else 128, FORM.x))
    return stream_levels(weight, Codes(codes.address, codes.row, codes.constants, added), e, FORM)


awq_fetch, awq_scale = stream_fetch, stream_scale


@triton.jit
def awq_levels(weight: PackedWeight, codes: Codes, e: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Half a word holds a column of four rows, and one thread has them all."""
    columns = ptx.load_transposed(codes.address + e // 32 * 32 * FORM.pitch)
    shift = codes.row % 8 // 2 * 4
    return [_nibbles_less_zero(both >> shift, codes, FORM.x) for both in columns]


@triton.jit
def _table_as_pairs(weight: PackedWeight, X: tl.constexpr) -> tl.tuple:
    """With the factor that was taken out of it so that it fits X."""
    levels, largest = (), tl.full((), 2.0**-100, tl.float32)
    for at in tl.static_range(16):
        address = weight.table.address + at * weight.table.column_stride
        levels += (tl.load(address.to(tl.pointer_type(tl.float32))),)
        largest = tl.maximum(largest, tl.abs(levels[at]))
    factor = tl.full((), 1, tl.float32)
    if X == "float16":
        exponent = tl.minimum(largest.to(tl.int32, bitcast=True) & 0x7F800000, 0x7E800000)
        factor, inverse = from_bits(exponent), from_bits(0x7F000000 - exponent)
        levels = [level * inverse for level in levels]
    # Known to be the same in all threads, it would be moved to their own registers for each use.
    return [ptx.from_quad(word, 0) for word in pairs.table_of(levels, X)], factor


@triton.jit
def bnb4_constants(
    weight: PackedWeight, matrix: tl.tensor, lane: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The table, a factor for its entries, and the nested offset."""
    if FORM.is_batch:  # it rounds each weight, so not the table too. A thread holds one entry
        address = weight.table.address + lane % 16 * weight.table.column_stride
        table, factor = from_bits(load_bits(address, 4)), tl.full((), 1, tl.float32)
    else:
        table, factor = _table_as_pairs(weight, FORM.x)
    return table, factor, load_scalar(weight.zeros, 0, weight, 80)


@triton.jit
def bnb4_fetch(weight: PackedWeight, at: Place, FORM: tl.constexpr) -> tl.tuple:
    """Blocks run over the flattened weight, whose codes say how much of it comes before a row."""
    before = at.matrix * weight.codes.stack_stride + at.row * weight.codes.row_stride
    unit = (before.to(tl.uint64) // (FORM.group // 2)).to(tl.uint32) + at.unit
    block = quotient(unit, weight.group)
    address = _address(weight.scales, 0, 0, block)
    if FORM.nested:
        fetched = (
            load_bits(address, 1),
            load_bits(_address(weight.outer_scales, 0, 0, block // 256), 4),
        )
    else:
        fetched = _fetch_float(weight.scales, address, _FLOATS)
    return fetched


@triton.jit
def bnb4_scale(
    weight: PackedWeight, at: Place, fetched: tl.tuple, constants: tl.tuple, FORM: tl.constexpr
) -> tl.tuple:
    _, factor, offset = constants
    if FORM.nested:
        inner = load_bits(_address(weight.scale_table, 0, 0, fetched[0].to(tl.uint32)), 4)
        scale = from_bits(inner) * from_bits(fetched[1]) + offset
    else:
        scale = _float(weight.scales, fetched, _FLOATS)
    return (scale * factor,)


@triton.jit
def bnb4_levels(weight: PackedWeight, codes: Codes, e: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    word, table = _word(codes, e // 8, FORM), codes.constants[0]
    if FORM.is_batch:  # a lane has five bits, so each entry is held twice
        levels = ()
        for at in tl.static_range(8):
            levels += (ptx.from_lane(table, word >> 4 * (at ^ 1)),)
    else:
        levels = pairs.look_up(word, table, 0x4051, 0x6273)
    return levels


@triton.jit
def mxfp4_fetch(weight: PackedWeight, at: Place, FORM: tl.constexpr) -> tl.tuple:
    return (load_bits(_address(weight.scales, at.matrix, at.row, at.unit), 1),)


@triton.jit
def mxfp4_scale(
    weight: PackedWeight, at: Place, fetched: tl.tuple, constants: tl.tuple, FORM: tl.constexpr
) -> tl.tuple:
    return (decode(fetched[0], "float8_e8m0fnu", 80),)


@triton.jit
def mxfp4_levels(weight: PackedWeight, codes: Codes, e: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    word = _word(codes, e // 8, FORM)
    return [pairs.e2m1(pair, 1, FORM.x) for pair in pairs.of_nibbles(word, word >> 4, 4)]


@triton.jit
def nvfp4_constants(
    weight: PackedWeight, matrix: tl.tensor, lane: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    outer = load_scalar(weight.outer_scales, matrix, weight, 80)
    return (tl.where(has_flag(weight, "DIVIDE"), tl.div_rn(1.0, outer), outer),)


@triton.jit
def nvfp4_fetch(weight: PackedWeight, at: Place, FORM: tl.constexpr) -> tl.tuple:
    swizzled = swizzled_place(weight, at.row, at.unit)
    place = tl.where(has_flag(weight, "SWIZZLED"), swizzled, at.unit)
    return (load_bits(_address(weight.scales, at.matrix, at.row, place), 1),)


@triton.jit
def nvfp4_scale(
    weight: PackedWeight, at: Place, fetched: tl.tuple, constants: tl.tuple, FORM: tl.constexpr
) -> tl.tuple:
    return (decode(fetched[0], "float8_e4m3fn", 80) * constants[0],)


@triton.jit
def nvfp4_levels(weight: PackedWeight, codes: Codes, e: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    word = ptx.load_shared(codes.address + e // 2, 2)
    first = has_flag(weight, "HIGH_FIRST").to(tl.uint32) * 4
    nibbles = pairs.of_nibbles(word >> first, word >> 4 - first, 2)
    return [pairs.e2m1(pair, 1, FORM.x) for pair in nibbles]


@triton.jit
def affine_fetch(weight: PackedWeight, at: Place, FORM: tl.constexpr) -> tl.tuple:
    row, group = quotient(at.row, weight.row_group), _group(weight, at)
    scales = _fetch_float(
        weight.scales, _address(weight.scales, at.matrix, row, group), _ANY_SCALES
    )
    return scales, load_if(is_given(weight.zeros), _address(weight.zeros, at.matrix, row, group), 1)


@triton.jit
def _to_unsigned(weight: PackedWeight) -> tl.tensor:
    """What to flip in codes and zero points, which have one dtype."""
    return tl.where(weight.codes.dtype == code_of("int8"), ptx.constant(0x80808080), 0)


@triton.jit
def affine_scale(
    weight: PackedWeight, at: Place, fetched: tl.tuple, constants: tl.tuple, FORM: tl.constexpr
) -> tl.tuple:
    scale = (_float(weight.scales, fetched[0], _ANY_SCALES),)
    if not FORM.fp8:
        zero = -floats(fetched[1].to(tl.uint32) ^ _to_unsigned(weight) & 255, 128)
        scale += (ptx.pair_of(zero, zero, FORM.x),)
    return scale


@triton.jit
def affine_levels(weight: PackedWeight, codes: Codes, e: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    word = ptx.load_shared(codes.address + e, 8)
    if FORM.fp8:
        levels = [pairs.e4m3(pair, FORM.x) for pair in pairs.of_bytes(word)]
    else:
        flipped = word ^ _to_unsigned(weight).to(tl.uint64) * 0x100000001
        levels = [
            pairs.plus(pair, codes.added, FORM.x) for pair in pairs.less(flipped, 128, FORM.x)
        ]
    return levels
