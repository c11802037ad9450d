"""GGUF's block types, a function each. blocks.py says what they are given and what they return."""

import triton
import triton.language as tl

from ..conversions import floats, from_bits
from .blocks import (
    Block,
    by_fours,
    entry,
    half,
    half_at,
    in_every_byte,
    looked_up,
    nibble,
    planes,
    read,
    scaled,
    single_bits,
)


@triton.jit
def _d_and_m(b: Block) -> tuple[tl.tensor, tl.tensor]:
    both = read(b, b.at.d, 4)
    return half(both), half(both >> 16)


@triton.jit
def q4_0(b: Block, e: tl.tensor) -> tl.tensor:
    return scaled(b, planes(b, b.at.codes, e, 4, 16), half_at(b, b.at.d), 8)


@triton.jit
def q4_1(b: Block, e: tl.tensor) -> tl.tensor:
    d, m = _d_and_m(b)
    return scaled(b, planes(b, b.at.codes, e, 4, 16), d, offset=m)


@triton.jit
def _five_bits(b: Block, e: tl.tensor) -> tl.tensor:
    return planes(b, b.at.low, e, 4, 16) | single_bits(b, b.at.high, e) << 4


@triton.jit
def q5_0(b: Block, e: tl.tensor) -> tl.tensor:
    return scaled(b, _five_bits(b, e), half_at(b, b.at.d), 16)


@triton.jit
def q5_1(b: Block, e: tl.tensor) -> tl.tensor:
    d, m = _d_and_m(b)
    return scaled(b, _five_bits(b, e), d, offset=m)


@triton.jit
def q8_0(b: Block, e: tl.tensor) -> tl.tensor:
    codes = read(b, b.at.codes + e, b.form.width) ^ in_every_byte(128, b.form.width)
    return scaled(b, codes, half_at(b, b.at.d), 128)


@triton.jit
def q2_k(b: Block, e: tl.tensor) -> tl.tensor:
    d, m = _d_and_m(b)
    both = read(b, b.at.scales + e // 16)
    offset = m * -1.0 * floats(both >> 4)  # Triton's minus sign would lose that of a zero
    return scaled(b, planes(b, b.at.codes, e, 2, 32), d * floats(both & 15), offset=offset)


@triton.jit
def q3_k(b: Block, e: tl.tensor) -> tl.tensor:
    group = e // 16
    low = read(b, b.at.low_scales + group % 8) >> group // 8 * 4 & 15
    high = read(b, b.at.high_scales + group % 4) >> group // 4 * 2 & 3
    codes = planes(b, b.at.low, e, 2, 32, FROM_WORDS=True)
    codes |= planes(b, b.at.high, e, 1, 32, FROM_WORDS=True) << 2
    return scaled(b, codes, half_at(b, b.at.d) * floats(low | high << 4, 32), 4)


@triton.jit
def _with_six_bit_scales(b: Block, e: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Twelve bytes hold eight scales and eight minima. The last four of each are split up."""
    d, m = _d_and_m(b)
    at = b.at.scales + e // 32 % 4
    first, second, third = read(b, at), read(b, at + 4), read(b, at + 8)
    scale = tl.where(e < 128, first & 63, third & 15 | first >> 6 << 4)
    minimum = tl.where(e < 128, second & 63, third >> 4 | second >> 6 << 4)
    return scaled(b, codes, d * floats(scale), offset=m * -1.0 * floats(minimum))


@triton.jit
def q4_k(b: Block, e: tl.tensor) -> tl.tensor:
    return _with_six_bit_scales(b, e, planes(b, b.at.codes, e, 4, 32))


@triton.jit
def q5_k(b: Block, e: tl.tensor) -> tl.tensor:
    codes = planes(b, b.at.low, e, 4, 32) | planes(b, b.at.high, e, 1, 32) << 4
    return _with_six_bit_scales(b, e, codes)


@triton.jit
def q6_k(b: Block, e: tl.tensor) -> tl.tensor:
    codes = planes(b, b.at.low, e, 4, 64, FROM_WORDS=True)
    codes |= planes(b, b.at.high, e, 2, 32, FROM_WORDS=True) << 4
    scale = half_at(b, b.at.d) * floats(read(b, b.at.scales + e // 16) ^ 128, 128)
    return scaled(b, codes, scale, 32)


@triton.jit
def iq4_nl(b: Block, e: tl.tensor) -> tl.tensor:
    return looked_up(b, planes(b, b.at.codes, e, 4, 16), half_at(b, b.at.d), "IQ4")


@triton.jit
def iq4_xs(b: Block, e: tl.tensor) -> tl.tensor:
    d_and_high = read(b, b.at.d, 4)
    scale = nibble(b, b.at.low_scales, e // 32) | (d_and_high >> 16 + e // 32 * 2 & 3) << 4
    return looked_up(
        b, planes(b, b.at.codes, e, 4, 16), half(d_and_high) * floats(scale, 32), "IQ4"
    )


@triton.jit
def _even_signs(bits: tl.tensor, e: tl.tensor) -> tl.tensor:
    """Seven stored signs; the eighth makes their number even."""
    bits &= 127
    folded = bits ^ bits >> 4
    folded ^= folded >> 2
    return (bits | (folded ^ folded >> 1) << 7) >> e % 8


@triton.jit
def _stored_signs(b: Block, e: tl.tensor) -> tl.tensor:
    return read(b, b.at.signs + e // 8) >> e % 8


@triton.jit
def _half_up(b: Block, scale: tl.tensor) -> tl.tensor:
    return half_at(b, b.at.d) * (0.5 + floats(scale))


@triton.jit
def _iq3_s_sizes(b: Block, e: tl.tensor) -> tl.tensor:
    low = read(b, b.at.low + e // 8 * 2, 2) >> e // 4 % 2 * 8 & 255
    return entry(b, "IQ3_S", low | (read(b, b.at.high + e // 32) >> e // 4 % 8 & 1) << 8, e, 4)


@triton.jit
def iq3_s(b: Block, e: tl.tensor) -> tl.tensor:
    scale = half_at(b, b.at.d) * floats(1 + 2 * nibble(b, b.at.scales, e // 32))
    return scaled(b, by_fours(b, e, _iq3_s_sizes), scale, signs=_stored_signs(b, e))


@triton.jit
def _iq3_xxs_sizes(b: Block, e: tl.tensor) -> tl.tensor:
    index = read(b, b.at.indices + e // 8 * 2, 2) >> e // 4 % 2 * 8 & 255
    return entry(b, "IQ3_XXS", index, e, 4)


@triton.jit
def iq3_xxs(b: Block, e: tl.tensor) -> tl.tensor:
    """A word per 32 elements has four times seven signs, and a scale."""
    word = read(b, b.at.words + e // 32 * 4, 4)
    signs = _even_signs(word >> e // 8 % 4 * 7, e)
    return scaled(b, by_fours(b, e, _iq3_xxs_sizes), _half_up(b, word >> 28) * 0.5, signs=signs)


@triton.jit
def iq2_s(b: Block, e: tl.tensor) -> tl.tensor:
    index = read(b, b.at.low + e // 8) | (read(b, b.at.high + e // 32) >> e // 8 % 4 * 2 & 3) << 8
    scale = _half_up(b, nibble(b, b.at.scales, e // 16)) * 0.25
    return scaled(b, entry(b, "IQ2_S", index, e), scale, signs=_stored_signs(b, e))


@triton.jit
def iq2_xs(b: Block, e: tl.tensor) -> tl.tensor:
    word = read(b, b.at.words + e // 8 * 2, 2)
    scale = _half_up(b, nibble(b, b.at.scales, e // 16)) * 0.25
    return scaled(b, entry(b, "IQ2_XS", word & 511, e), scale, signs=_even_signs(word >> 9, e))


@triton.jit
def iq2_xxs(b: Block, e: tl.tensor) -> tl.tensor:
    """32 elements have four indices, then a word as in IQ3_XXS."""
    group = b.at.groups + e // 32 * 8
    sizes, word = entry(b, "IQ2_XXS", read(b, group + e // 8 % 4), e), read(b, group + 4, 4)
    signs = _even_signs(word >> e // 8 % 4 * 7, e)
    return scaled(b, sizes, _half_up(b, word >> 28) * 0.25, signs=signs)


@triton.jit
def _ternary(
    b: Block, e: tl.tensor, index: tl.tensor, lowered: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """-1, 0 or 1, raised or lowered by an eighth. The codes count eighths from -9."""
    ONES: tl.constexpr = in_every_byte(1, b.form.width)
    levels = ((entry(b, "IQ1_S", index, e) & 3 * ONES) + ONES) & 3 * ONES
    codes = levels * 8 + tl.where(lowered != 0, 0, tl.full((), 2 * ONES, levels.dtype))
    return scaled(b, codes, scale * 0.125, 9)


@triton.jit
def iq1_s(b: Block, e: tl.tensor) -> tl.tensor:
    word = read(b, b.at.words + e // 32 * 2, 2)
    index = read(b, b.at.low + e // 8) | (word >> e // 8 % 4 * 3 & 7) << 8
    return _ternary(b, e, index, word >> 15, half_at(b, b.at.d) * floats(2 * (word >> 12 & 7) + 1))


@triton.jit
def iq1_m(b: Block, e: tl.tensor) -> tl.tensor:
    """Each 16 bits of `scales` hold four of them, and a nibble of the block's float16 scale."""
    words, high = read(b, b.at.scales, 8), nibble(b, b.at.high, e // 8)
    d = words >> 12 & 0xF | words >> 24 & 0xF0 | words >> 36 & 0xF00 | words >> 48 & 0xF000
    scale = (words >> e // 64 * 16 + e // 16 % 4 * 3).to(tl.uint32) & 7
    index = read(b, b.at.low + e // 8) | (high & 7) << 8
    return _ternary(b, e, index, high >> 3, half(d) * floats(2 * scale + 1))


@triton.jit
def _leading_digits(fractions: tl.tensor, power: tl.tensor) -> tl.tensor:
    """Of two bytes 16 bits apart. Multiplying by a power of 3 drops the earlier ones."""
    return ((fractions & 0x00FF00FF) * power & 0x00FF00FF) * 3 >> 8 & 0x00030003


@triton.jit
def _tq1_0_digits(b: Block, e: tl.tensor) -> tl.tensor:
    """A byte is a fraction of 256 whose digits in base 3 are the codes."""
    later = tl.where(e < 240, b.at.second + e % 16, b.at.last)
    word = read(b, tl.where(e < 160, b.at.first + e % 32, later), 4)
    digit = tl.where(e < 160, e // 32, tl.where(e < 240, e // 16 - 10, e // 4 - 60))
    power = tl.where(digit == 4, 81, tl.full((), 0x1B090301, tl.uint32) >> digit % 4 * 8 & 255)
    return _leading_digits(word, power) | _leading_digits(word >> 8, power) << 8


@triton.jit
def tq1_0(b: Block, e: tl.tensor) -> tl.tensor:
    return scaled(b, by_fours(b, e, _tq1_0_digits), half_at(b, b.at.d), 1)


@triton.jit
def tq2_0(b: Block, e: tl.tensor) -> tl.tensor:
    return scaled(b, planes(b, b.at.codes, e, 2, 32), half_at(b, b.at.d), 1)


@triton.jit
def mxfp4(b: Block, e: tl.tensor) -> tl.tensor:
    """The scale is halved, as the levels are doubled. The two smallest are subnormal."""
    byte = read(b, b.at.exponent)
    scale = from_bits(tl.where(byte < 2, (byte + 1) << 21, (byte - 1) << 23))
    codes = planes(b, b.at.codes, e, 4, 16, FROM_WORDS=True, AT_END=True)
    return looked_up(b, codes, scale, "DOUBLED_E2M1")


@triton.jit
def nvfp4(b: Block, e: tl.tensor) -> tl.tensor:
    """The scale is an unsigned e4m3, halved, whose NaN counts as zero."""
    byte = read(b, b.at.scales + e // 16)
    scale = tl.where(byte == 127, 0.0, from_bits((byte & 127) << 20) * 2.0**119)
    return looked_up(b, planes(b, b.at.codes, e, 4, 8), scale, "DOUBLED_E2M1")


@triton.jit
def q1_0(b: Block, e: tl.tensor) -> tl.tensor:
    return scaled(b, single_bits(b, b.at.signs, e) << 1, half_at(b, b.at.d), 1)


@triton.jit
def _q2_0_codes(b: Block, e: tl.tensor) -> tl.tensor:
    byte = read(b, b.at.codes + e // 4)
    halves = byte | byte << 12
    return (halves | halves << 6) & 0x03030303


@triton.jit
def q2_0(b: Block, e: tl.tensor) -> tl.tensor:
    return scaled(b, by_fours(b, e, _q2_0_codes), half_at(b, b.at.d), 1)
