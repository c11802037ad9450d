"""What the GGUF decoders are written with: reading a block's fields, and saying what they mean.

A decoder is asked for the elements from `e` on. It finds their codes as a word with one byte each,
and hands them to `scaled` or `looked_up`. The form says how many it is asked for. Those two give
floats; but for a product, the codes as pairs, and apart from them the scale and any offset.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import ptx
from ..conversions import from_bits
from ..facts.formats import BOOK_OFFSETS
from . import pairs
from .operands import join_halves, lanes, load_bits, read_bytes, tiny_e2m1


class Block(NamedTuple):
    """Triton turns constants into tensors when it assigns a tuple, so make one only to pass it."""

    address: Any  # a pointer whose type says how it is aligned; for a product, in shared memory
    start: Any  # of the block, from there
    step: Any  # between its bytes
    books: Any  # the address of the codebooks
    at: Any  # where each of its fields starts, by the names in facts/formats.py
    form: Any


@triton.constexpr_function
def _book_offset(name: str) -> int:
    return BOOK_OFFSETS[name]


@triton.constexpr_function
def in_every_byte(value: int, width: int) -> int:
    return int.from_bytes(bytes([value] * width), "little")


@triton.jit
def _read_staged(b: Block, offset: tl.tensor, shift: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Shifted by less than a byte. The compiler knows the offset's low bits, but not the row's."""
    offset += b.start
    if b.form.alignment >= BYTES:
        word = ptx.load_shared(b.address + offset, BYTES) >> shift
    elif b.form.alignment == 4:
        word = join_halves(
            _read_staged(b, offset - b.start, shift, 4),
            _read_staged(b, offset - b.start + 4, shift, 4),
        )
    else:
        near = b.address + offset % 4
        aligned, bits = near // 4 * 4 + (offset - offset % 4), near * 8 + shift
        second = ptx.load_shared(aligned + 4, 4)
        word = ptx.funnel(ptx.load_shared(aligned, 4), second, bits)
        if BYTES == 8:
            word = join_halves(word, ptx.funnel(second, ptx.load_shared(aligned + 8, 4), bits))
    return word


@triton.jit
def read(b: Block, offset: tl.tensor, BYTES: tl.constexpr = 1) -> tl.tensor:
    if b.form.for_product:
        word = _read_staged(b, offset, 0, BYTES)
    else:
        word = read_bytes(b.address, b.step, offset, BYTES)
    return word


@triton.jit
def half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def half_at(b: Block, offset: tl.constexpr) -> tl.tensor:
    return half(read(b, offset, 2))


@triton.jit
def nibble(b: Block, offset: tl.constexpr, index: tl.tensor) -> tl.tensor:
    return read(b, offset + index // 2) >> index % 2 * 4 & 15


@triton.jit
def _read_from_words(
    b: Block, offset: tl.tensor, shift: tl.tensor, AT_END: tl.constexpr
) -> tl.tensor:
    """Eight unaligned bytes, cut from the aligned words that hold them, in fewer loads than `read`.

    They come shifted by less than a byte. Nothing after the block may be touched, so a field AT_END
    of it takes its last three bytes singly.
    """
    start = b.address.to(tl.pointer_type(tl.uint8)) + offset
    UNIT: tl.constexpr = 4 if AT_END else 8
    skipped = start.to(tl.uint64).to(tl.uint32) % UNIT
    aligned = (start.to(tl.uint64) & 2**64 - UNIT).to(tl.pointer_type(tl.uint8))
    first, second = load_bits(aligned, UNIT), load_bits(aligned + UNIT, UNIT)
    if AT_END:
        last = read(b, offset + 5) << 8 | read(b, offset + 6, 2) << 16
        word = (join_halves(first, second) >> skipped * 8 | last.to(tl.uint64) << 32) >> shift
    else:
        middle, bits = first >> 32 | second << 32, (skipped * 8 + shift) % 32
        low, high = tl.where(skipped < 4, first, middle), tl.where(skipped < 4, middle, second)
        word = join_halves((low >> bits).to(tl.uint32), (high >> bits).to(tl.uint32))
    return word


@triton.jit
def planes(
    b: Block,
    offset: tl.constexpr,
    e: tl.tensor,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    FROM_WORDS: tl.constexpr = False,
    AT_END: tl.constexpr = False,
) -> tl.tensor:
    """A run of RUN bytes holds its first RUN codes in the lowest BITS of each, and the next above.

    FROM_WORDS is for the types whose speed is limited by their number of loads.
    """
    FIELDS: tl.constexpr = 8 // BITS
    # With a thread's place in its span apart, the rest becomes a constant in a product's load.
    place = e % min(RUN, 4 * b.form.width) if b.form.for_product else 0
    start = offset + e // (RUN * FIELDS) * RUN + (e ^ place) % RUN
    shift = e // RUN % FIELDS * BITS
    if b.form.for_product:
        address = b.address + place
        word = _read_staged(
            Block(address, b.start, b.step, b.books, b.at, b.form), start, shift, b.form.width
        )
    elif FROM_WORDS and b.form.aligned:
        word = _read_from_words(b, start, shift, AT_END)
    else:
        word = read(b, start, b.form.width) >> shift
    return word & in_every_byte((1 << BITS) - 1, b.form.width)


@triton.jit
def by_fours(b: Block, e: tl.tensor, FIND: tl.constexpr) -> tl.tensor:
    """For codes that `FIND(b, e)` gives four at a time."""
    word = FIND(b, e)
    if b.form.width == 8:
        word = join_halves(word, FIND(b, e + 4))
    return word


@triton.jit
def spread_four_bits(bits: tl.tensor) -> tl.tensor:
    """To the lowest bit of each byte. The product has each bit in four places, 7 apart."""
    return (bits & 15) * 0x204081 & 0x01010101


@triton.jit
def single_bits(b: Block, offset: tl.constexpr, e: tl.tensor) -> tl.tensor:
    """Codes of one bit, lowest first."""
    byte = read(b, offset + e // 8) >> e % 8
    word = spread_four_bits(byte)
    if b.form.width == 8:
        word = join_halves(word, spread_four_bits(byte >> 4))
    return word


@triton.jit
def entry(
    b: Block, BOOK: tl.constexpr, index: tl.tensor, e: tl.tensor, SIZE: tl.constexpr = 8
) -> tl.tensor:
    """From a codebook whose entries are SIZE codes."""
    address = b.books + _book_offset(BOOK) + index * SIZE + e % SIZE
    return load_bits(address, min(SIZE, b.form.width))


@triton.jit
def _halves(word: tl.tensor) -> tl.tensor:
    """For each lane, the half of the word that has its byte."""
    return tl.where(lanes() < 4, word.to(tl.uint32), (word >> 32).to(tl.uint32))


@triton.jit
def _as_floats(word: tl.tensor, MINUS: tl.constexpr) -> tl.tensor:
    """Each byte goes into the mantissa of 2^23. An odd one stays in place, in that of 2^15."""
    place = lanes() % 2 * 8
    base = 0x4B000000 - (place << 23)
    pair = _halves(word) >> lanes() % 4 // 2 * 16
    return from_bits(pair & 255 << place | base) - (from_bits(base) + MINUS)


@triton.jit
def scaled(
    b: Block,
    codes: tl.tensor,
    scale: tl.tensor,
    MINUS: tl.constexpr = 0,
    offset: tl.tensor = None,
    signs: tl.tensor = None,
) -> tl.tensor:
    """`scale * (code - MINUS) + offset`, negated where its bit of `signs` is set.

    Codes are below 128, unless MINUS is 128.
    """
    if b.form.for_product:
        levels = pairs.less(codes, MINUS, b.form.x)
        levels = levels if signs is None else pairs.with_signs(levels, signs)
        values = levels, (scale,) if offset is None else (scale, offset)
    else:
        values = scale * _as_floats(codes, MINUS)
        if offset is not None:
            values += offset
        if signs is not None:
            values = from_bits(values.to(tl.uint32, bitcast=True) ^ (signs >> lanes() << 31))
    return values


@triton.jit
def _level_floats(b: Block, codes: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    if LEVELS == "DOUBLED_E2M1":  # quicker worked out. Adding 0 drops a zero's sign, as GGUF does
        tiny = tiny_e2m1(_halves(codes), lanes() % 4 * 8)
        levels = tl.fma(tiny, tl.full(tiny.shape, 2.0**127, tl.float32), tl.zeros_like(tiny))
    else:
        offsets = _halves(codes << 2) >> lanes() % 4 * 8 & 255
        levels = from_bits(load_bits(b.books + _book_offset(LEVELS) + offsets, 4))
    return levels


@triton.jit
def _level_pairs(codes: tl.tensor, LEVELS: tl.constexpr, X: tl.constexpr) -> tl.tuple:
    if LEVELS == "DOUBLED_E2M1":
        levels = [pairs.e2m1(pair, 2, X) for pair in pairs.of_bytes(codes)]
    else:  # as nibbles, elements 0 to 3 take turns with 4 to 7
        nibbles = codes.to(tl.uint32) | (codes >> 32).to(tl.uint32) << 4
        found = pairs.look_up(nibbles, pairs.known_table(LEVELS, X), 0x6240, 0x7351)
        levels = found[0], found[2], found[1], found[3]
    return levels


@triton.jit
def looked_up(b: Block, codes: tl.tensor, scale: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """`scale * LEVELS[code]`."""
    if b.form.for_product:
        values = _level_pairs(codes, LEVELS, b.form.x), (scale,)
    else:
        values = scale * _level_floats(b, codes, LEVELS)
    return values
