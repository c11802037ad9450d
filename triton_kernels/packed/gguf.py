"""GGUF's block types. Each function gives octet `o` of block `b`, as in csrc/cpu/simd/gguf.h.

A block is (pointer, step between bytes). The pointer's element type says how it is aligned. The
eight bytes of an octet's codes stay in one 64-bit word for as long as possible.
"""

import triton
import triton.language as tl

from ..conversions import floats, from_bits
from ..formats import CODEBOOKS
from .operands import join_halves, lanes, load_bits, read, tiny_e2m1


@triton.constexpr_function
def _codebook(name: str) -> int:
    return CODEBOOKS[name]


@triton.jit
def _read_from_words(
    b: tl.tuple, offset: tl.tensor, shift: tl.tensor, AT_END: tl.constexpr
) -> tl.tensor:
    """Eight unaligned bytes, cut from the aligned words that hold them, in fewer loads than `read`.

    They come shifted by less than a byte. Nothing after the block is touched, so a field AT_END of
    it takes its last three bytes singly.
    """
    start = b[0].to(tl.pointer_type(tl.uint8)) + offset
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
def _halves(word: tl.tensor) -> tl.tensor:
    """For each lane, the half of the word that has its byte."""
    return tl.where(lanes() < 4, word.to(tl.uint32), (word >> 32).to(tl.uint32))


@triton.jit
def _bytes(word: tl.tensor) -> tl.tensor:
    return _halves(word) >> lanes() % 4 * 8 & 255


@triton.jit
def _values(word: tl.tensor, MINUS: tl.constexpr = 0) -> tl.tensor:
    """As `floats`, but an odd byte stays in place, under an exponent that is lower by 8."""
    place = lanes() % 2 * 8
    base = 0x4B000000 - (place << 23)
    pair = _halves(word) >> lanes() % 4 // 2 * 16
    return from_bits(pair & 255 << place | base) - (from_bits(base) + MINUS)


@triton.jit
def _signed_values(word: tl.tensor) -> tl.tensor:
    return _values(word ^ 0x8080808080808080, 128)


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _half_at(b: tl.tuple, offset: tl.constexpr) -> tl.tensor:
    return _half(read(b, offset, 2))


@triton.jit
def _two_halves(b: tl.tuple, offset: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    both = read(b, offset, 4)
    return _half(both), _half(both >> 16)


@triton.jit
def _nibble(b: tl.tuple, offset: tl.constexpr, index: tl.tensor) -> tl.tensor:
    return read(b, offset + index // 2) >> index % 2 * 4 & 15


@triton.jit
def _planes(
    b: tl.tuple,
    offset: tl.constexpr,
    o: tl.tensor,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    FROM_WORDS: tl.constexpr = False,
    AT_END: tl.constexpr = False,
) -> tl.tensor:
    """A run of RUN bytes holds its first values in the lowest field of each, the next above.

    FROM_WORDS is for the types whose speed is limited by their number of loads.
    """
    OCTETS: tl.constexpr = RUN // 8
    FIELDS: tl.constexpr = 8 // BITS
    start = offset + o // (OCTETS * FIELDS) * RUN + o % OCTETS * 8
    shift = o // OCTETS % FIELDS * BITS
    if FROM_WORDS and b[1].dtype != tl.int64:  # the general layout's bytes may have gaps
        word = _read_from_words(b, start, shift, AT_END)
    else:
        word = read(b, start, 8) >> shift
    return word & 0x0101010101010101 * ((1 << BITS) - 1)


@triton.jit
def _one_bit_per_byte(bits: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    low, high = (bits & 15) * 0x204081 & 0x01010101, (bits >> 4 & 15) * 0x204081 & 0x01010101
    return join_halves(low << PLACE, high << PLACE)


@triton.jit
def q4_0(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    return _half_at(b, 0) * _values(_planes(b, 2, o, 4, 16), 8)


@triton.jit
def q4_1(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    d, minimum = _two_halves(b, 0)
    return d * _values(_planes(b, 4, o, 4, 16)) + minimum


@triton.jit
def q5_0(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    codes = _planes(b, 6, o, 4, 16) | _one_bit_per_byte(read(b, 2 + o), 4)
    return _half_at(b, 0) * _values(codes, 16)


@triton.jit
def q5_1(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    d, minimum = _two_halves(b, 0)
    return d * _values(_planes(b, 8, o, 4, 16) | _one_bit_per_byte(read(b, 4 + o), 4)) + minimum


@triton.jit
def q8_0(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    return _half_at(b, 0) * _signed_values(read(b, 2 + 8 * o, 8))


@triton.jit
def q2_k(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    d, dmin = _two_halves(b, 80)
    both = read(b, o // 2)
    return d * floats(both & 15) * _values(_planes(b, 16, o, 2, 32)) - dmin * floats(both >> 4)


@triton.jit
def q3_k(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    s = o // 2
    low, high = read(b, 96 + s % 8) >> s // 8 * 4 & 15, read(b, 104 + s % 4) >> s // 4 * 2 & 3
    codes = _planes(b, 32, o, 2, 32, FROM_WORDS=True)
    codes |= _planes(b, 0, o, 1, 32, FROM_WORDS=True) << 2
    return _half_at(b, 108) * floats(low | high << 4, 32) * _values(codes, 4)


@triton.jit
def _scaled_k(b: tl.tuple, o: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Q4_K and Q5_K keep eight 6-bit scales and as many minima in twelve bytes."""
    d, dmin = _two_halves(b, 0)
    s = o // 4 % 4
    first, second, third = read(b, 4 + s), read(b, 8 + s), read(b, 12 + s)
    scale = tl.where(o < 16, first & 63, third & 15 | first >> 6 << 4)
    minimum = tl.where(o < 16, second & 63, third >> 4 | second >> 6 << 4)
    return d * floats(scale) * _values(codes) - dmin * floats(minimum)


@triton.jit
def q4_k(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    return _scaled_k(b, o, _planes(b, 16, o, 4, 32))


@triton.jit
def q5_k(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    return _scaled_k(b, o, _planes(b, 48, o, 4, 32) | _planes(b, 16, o, 1, 32) << 4)


@triton.jit
def q6_k(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    codes = _planes(b, 0, o, 4, 64, FROM_WORDS=True)
    codes |= _planes(b, 128, o, 2, 32, FROM_WORDS=True) << 4
    return _half_at(b, 208) * floats(read(b, 192 + o // 2) ^ 128, 128) * _values(codes, 32)


@triton.jit
def _iq4_levels(books: tl.tensor, codes: tl.tensor) -> tl.tensor:
    return from_bits(load_bits(books + _codebook("IQ4") + _bytes(codes << 2), 4))


@triton.jit
def iq4_nl(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    return _half_at(b, 0) * _iq4_levels(books, _planes(b, 2, o, 4, 16))


@triton.jit
def iq4_xs(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    head = read(b, 0, 4)
    scale = _nibble(b, 4, o // 4) | (head >> 16 + o // 4 * 2 & 3) << 4
    return _half(head) * floats(scale, 32) * _iq4_levels(books, _planes(b, 8, o, 4, 16))


@triton.jit
def _entry(books: tl.tensor, NAME: tl.constexpr, index: tl.tensor) -> tl.tensor:
    return load_bits(books + _codebook(NAME) + index * 8, 8)


@triton.jit
def _two_entries(
    books: tl.tensor, NAME: tl.constexpr, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    book = books + _codebook(NAME)
    return join_halves(load_bits(book + low * 4, 4), load_bits(book + high * 4, 4))


@triton.jit
def _with_signs(values: tl.tensor, signs: tl.tensor) -> tl.tensor:
    return from_bits(values.to(tl.uint32, bitcast=True) ^ (signs >> lanes() << 31))


@triton.jit
def _even_signs(bits: tl.tensor) -> tl.tensor:
    """Seven stored signs; the eighth makes their number even."""
    bits &= 127
    folded = bits ^ bits >> 4
    folded ^= folded >> 2
    return bits | (folded ^ folded >> 1) << 7


@triton.jit
def _half_up(b: tl.tuple, scale: tl.tensor) -> tl.tensor:
    return _half_at(b, 0) * (0.5 + floats(scale))


@triton.jit
def iq3_s(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    low, high = read(b, 2 + 2 * o, 2), read(b, 66 + o // 4) >> o % 4 * 2
    sizes = _two_entries(books, "IQ3_S", low & 255 | (high & 1) << 8, low >> 8 | (high & 2) << 7)
    scale = _half_at(b, 0) * floats(1 + 2 * _nibble(b, 106, o // 4))
    return _with_signs(scale * _values(sizes), read(b, 74 + o))


@triton.jit
def iq3_xxs(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    indices, word = read(b, 2 + 2 * o, 2), read(b, 66 + o // 4 * 4, 4)
    sizes = _values(_two_entries(books, "IQ3_XXS", indices & 255, indices >> 8))
    return _with_signs(_half_up(b, word >> 28) * 0.5 * sizes, _even_signs(word >> o % 4 * 7))


@triton.jit
def iq2_s(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    index = read(b, 2 + o) | (read(b, 66 + o // 4) >> o % 4 * 2 & 3) << 8
    scale = _half_up(b, _nibble(b, 74, o // 2)) * 0.25
    return _with_signs(scale * _values(_entry(books, "IQ2_S", index)), read(b, 34 + o))


@triton.jit
def iq2_xs(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    word, scale = read(b, 2 + 2 * o, 2), _half_up(b, _nibble(b, 66, o // 2)) * 0.25
    return _with_signs(scale * _values(_entry(books, "IQ2_XS", word & 511)), _even_signs(word >> 9))


@triton.jit
def iq2_xxs(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    word = read(b, 6 + o // 4 * 8, 4)
    sizes = _values(_entry(books, "IQ2_XXS", read(b, 2 + o // 4 * 8 + o % 4)))
    return _with_signs(_half_up(b, word >> 28) * 0.25 * sizes, _even_signs(word >> o % 4 * 7))


@triton.jit
def _ternary(books: tl.tensor, index: tl.tensor, lowered: tl.tensor) -> tl.tensor:
    return _signed_values(_entry(books, "IQ1_S", index)) + tl.where(lowered != 0, -0.125, 0.125)


@triton.jit
def iq1_s(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    word = read(b, 34 + o // 4 * 2, 2)
    index = read(b, 2 + o) | (word >> o % 4 * 3 & 7) << 8
    return _half_at(b, 0) * floats(2 * (word >> 12 & 7) + 1) * _ternary(books, index, word >> 15)


@triton.jit
def iq1_m(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    words, high = read(b, 48, 8), _nibble(b, 32, o)
    d = words >> 12 & 0xF | words >> 24 & 0xF0 | words >> 36 & 0xF00 | words >> 48 & 0xF000
    scale = (words >> o // 8 * 16 + o // 2 % 4 * 3).to(tl.uint32) & 7
    return (
        _half(d) * floats(2 * scale + 1) * _ternary(books, read(b, o) | (high & 7) << 8, high >> 3)
    )


@triton.jit
def tq1_0(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    """A byte is a fraction of 256 whose digits in base 3 are the values."""
    is_tail = o >= 30  # four bytes, each read twice
    offset = tl.where(o < 20, o % 4 * 8, tl.where(is_tail, 48, 32 + o % 2 * 8))
    digit = tl.where(o < 20, o // 4, tl.where(is_tail, 2 * o - 60, o // 2 - 10))
    power = tl.where(digit == 4, 81, tl.full((), 0x1B090301, tl.uint32) >> digit % 4 * 8 & 255)
    word = join_halves(read(b, offset, 4), read(b, tl.where(is_tail, offset, offset + 4), 4))
    moved = _bytes(word) * tl.where(lanes() < 4, power, tl.where(is_tail, 3 * power, power))
    return _half_at(b, 52) * floats((moved & 255) * 3 >> 8, 1)


@triton.jit
def tq2_0(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    return _half_at(b, 64) * _values(_planes(b, 0, o, 2, 32), 1)


@triton.jit
def _doubled_e2m1(codes: tl.tensor) -> tl.tensor:
    """Adding zero drops the sign of a zero, as GGUF does. The scales are halved to match."""
    tiny = tiny_e2m1(_halves(codes), lanes() % 4 * 8)
    return tl.fma(tiny, tl.full(tiny.shape, 2.0**127, tl.float32), tl.zeros_like(tiny))


@triton.jit
def mxfp4(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    byte = read(b, 0)
    scale = from_bits(tl.where(byte < 2, (byte + 1) << 21, (byte - 1) << 23))
    return scale * _doubled_e2m1(_planes(b, 1, o, 4, 16, FROM_WORDS=True, AT_END=True))


@triton.jit
def nvfp4(b: tl.tuple, o: tl.tensor, books: tl.tensor) -> tl.tensor:
    byte = read(b, o // 2)
    scale = tl.where(byte == 127, 0.0, from_bits((byte & 127) << 20) * 2.0**119)
    return scale * _doubled_e2m1(_planes(b, 4, o, 4, 8))
