"""Codes as pairs of 16-bit floats of the dtype X, for tensor cores. They are exact, and unscaled.

A code that is put into the mantissa of a base, 128 in bfloat16 and 1024 in float16, adds to it.
"""

import triton
import triton.language as tl

from ..conversions import decode
from ..facts.formats import LEVELS
from ..ptx import constant, masked_or, pair_fma, pair_of, pick_bytes


@triton.constexpr_function
def twice(value: float, x: str) -> int:
    """The pair that holds this whole number twice."""
    mantissa, bias = (10, 15) if x == "float16" else (7, 127)
    size = int(abs(value))
    exponent = size.bit_length() - 1
    fields = (exponent + bias - 1 << mantissa) + (size << mantissa >> exponent) if size else 0
    return (fields | (value < 0) << 15) * 0x10001


@triton.constexpr_function
def base_of(x: str) -> int:
    return 1024 if x == "float16" else 128


@triton.jit
def _same_twice(VALUE: tl.constexpr, X: tl.constexpr) -> tl.tensor:
    return constant(twice(VALUE, X))


@triton.jit
def floats_of(pair: tl.tensor, X: tl.constexpr) -> tl.tuple:
    return (
        decode(pair.to(tl.uint16), X, 80).to(tl.float32),
        decode((pair >> 16).to(tl.uint16), X, 80).to(tl.float32),
    )


@triton.jit
def plus(pair: tl.tensor, other: tl.tensor, X: tl.constexpr) -> tl.tensor:
    return pair_fma(pair, _same_twice(1, X), other, X)


@triton.jit
def _times(pair: tl.tensor, FACTOR: tl.constexpr, X: tl.constexpr) -> tl.tensor:
    return pair_fma(pair, _same_twice(FACTOR, X), constant(0x80008000), X)


@triton.jit
def of_bytes(codes: tl.tensor, FILL: tl.constexpr = 0) -> tl.tuple:
    """Four or eight bytes, each in the low end of a half whose high end is that of FILL."""
    pairs, fill = (), constant(FILL)
    for half in tl.static_range(codes.dtype.primitive_bitwidth // 32):
        word = (codes >> 32 * half).to(tl.uint32)
        pairs += (
            pick_bytes(word, fill, constant(0x5150)),
            pick_bytes(word, fill, constant(0x5352)),
        )
    return pairs


@triton.jit
def of_nibbles(evens: tl.tensor, odds: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """The same for codes that take turns in the low nibbles of two words. Other bits are junk."""
    pairs = ()
    for byte in tl.static_range(BYTES):
        pairs += (pick_bytes(evens, odds, constant(0x4400 + 0x1111 * byte)),)
    return pairs


@triton.jit
def less_128(codes: tl.tensor, X: tl.constexpr) -> tl.tensor:
    """Of the low bytes of two halves."""
    if X == "float16":
        pair = plus(masked_or(codes, 0x00FF00FF, twice(1024, X)), _same_twice(-1152, X), X)
    else:  # the mantissa has seven bits. The eighth falls into the exponent, and doubles the base
        low = masked_or(codes, 0x007F007F, twice(128, X))
        high = masked_or(codes, 0x00800080, twice(128, X))
        pair = plus(low, plus(high, _same_twice(-384, X), X), X)
    return pair


@triton.jit
def less(codes: tl.tensor, MINUS: tl.constexpr, X: tl.constexpr) -> tl.tuple:
    """Of four or eight bytes. They are below 128, unless MINUS is 128."""
    if MINUS == 128:
        pairs = [less_128(pair, X) for pair in of_bytes(codes)]
    else:
        based = of_bytes(codes, twice(base_of(X), X))
        pairs = [plus(pair, _same_twice(-base_of(X) - MINUS, X), X) for pair in based]
    return pairs


@triton.jit
def with_signs(pairs: tl.tuple, signs: tl.tensor) -> tl.tuple:
    both, signed = (signs & 255) * 0x8001, ()
    for at in tl.static_range(len(pairs)):
        signed += (pairs[at] ^ both << 15 - 2 * at & 0x80008000,)
    return signed


@triton.jit
def e2m1(codes: tl.tensor, FACTOR: tl.constexpr, X: tl.constexpr) -> tl.tensor:
    """Of the low nibbles of two halves. Dropped into floats, their fields make tiny numbers."""
    clean = codes & 0x000F000F
    if X == "float16":
        pair = _times((clean << 9 | clean << 12) & 0x8E008E00, FACTOR * 2.0**14, X)
    else:
        pair = _times(clean * 0x1040 & 0x81C081C0, FACTOR * 2.0**126, X)
    return pair


@triton.jit
def e4m3(codes: tl.tensor, X: tl.constexpr) -> tl.tensor:
    """Of two halves below 256."""
    SHIFT: tl.constexpr = 7 if X == "float16" else 4
    fields = codes << SHIFT & 0x007F007F << SHIFT | codes << 8 & 0x80008000
    pair = _times(fields, 2.0**8 if X == "float16" else 2.0**120, X)
    # The code for NaN has become 480, the one value that this factor takes to infinity.
    probe = _times(pair, 140 if X == "float16" else 140 * 2.0**112, X)
    return pair_fma(probe, constant(0), pair, X)


@triton.jit
def table_of(levels: tl.tuple, X: tl.constexpr) -> tl.tuple:
    """Sixteen floats as four words of their low bytes, each beside that of their high bytes."""
    table = ()
    for at in tl.static_range(0, 16, 4):
        first = pair_of(levels[at], levels[at + 1], X)
        second = pair_of(levels[at + 2], levels[at + 3], X)
        low = pick_bytes(first, second, constant(0x6420))
        table += (low, pick_bytes(first, second, constant(0x7531)))
    return table


@triton.constexpr_function
def _table_word(name: str, index: int, x: str) -> int:
    halves = [twice(level, x) for level in LEVELS[name][index // 2 * 4 :][:4]]
    return int.from_bytes(bytes(half >> index % 2 * 8 & 255 for half in halves), "little")


@triton.jit
def known_table(NAME: tl.constexpr, X: tl.constexpr) -> tl.tuple:
    table = ()
    for index in tl.static_range(8):
        table += (constant(_table_word(NAME, index, X)),)
    return table


@triton.jit
def look_up(
    nibbles: tl.tensor, table: tl.tuple, FIRST: tl.constexpr, SECOND: tl.constexpr
) -> tl.tuple:
    """Eight nibbles as four pairs. FIRST and SECOND pick pairs from the bytes of four of them."""
    places, uppers = nibbles & 0x77777777, masked_or(nibbles >> 1, 0x44444444, 0x32103210)
    pairs = ()
    for half in tl.static_range(2):
        place, upper, planes = places >> 16 * half, uppers >> 16 * half, ()
        for byte in tl.static_range(2):
            below = pick_bytes(table[byte], table[2 + byte], place)
            planes += (
                pick_bytes(below, pick_bytes(table[4 + byte], table[6 + byte], place), upper),
            )
        pairs += (
            pick_bytes(planes[0], planes[1], constant(FIRST)),
            pick_bytes(planes[0], planes[1], constant(SECOND)),
        )
    return pairs
