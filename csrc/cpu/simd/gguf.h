// GGUF's block types. A function gives either the `Groups` of block `b`, or else its octet `o`:
// elements 8 * o to 8 * o + 7.
#pragma once

#include "core/facts.h"
#include "cpu/simd/groups.h"

namespace fusedops::cpu {
namespace {

using Books = const Codebooks&;

constexpr Levels kCentred([](int nibble) { return nibble - 8; });
constexpr Levels kIq4([](int nibble) { return Codebooks{}.iq4[nibble]; });
constexpr Levels kDoubledE2m1([](int nibble) { return Codebooks{}.doubled_e2m1[nibble]; });

inline auto q4_0(const Q4_0& b) { return Groups{Nibbles<16>{b.codes, kCentred}, early_half(b.d)}; }

inline auto q4_1(const Q4_1& b) {
  return Groups{Nibbles<16>{b.codes}, early_half(b.d), early_half(b.m)};
}

inline auto q5_0(const Q5_0& b) {
  const auto codes = [&](int) { return nibbles_of(b.low) | where_clear(b.high, -16); };
  return Groups{codes, early_half(b.d)};
}

inline auto q5_1(const Q5_1& b) {
  const auto codes = [&](int) { return nibbles_of(b.low) | (where_clear(b.high, 16) ^ 16); };
  return Groups{codes, early_half(b.d), early_half(b.m)};
}

inline auto q8_0(const Q8_0& b) { return Groups{Field(b.codes), early_half(b.d)}; }

inline TwoOctets times(float scale, Codes first, Codes second) {
  return {scale * floats(first), scale * floats(second)};
}

// 32 bytes hold four runs of codes, each in two of their bits.
inline ByteCodes two_bits(Field bytes, int run, uint8_t mask = 0x03) {
  return moved(bytes + run / 4 * 32, run % 4 * 2, mask);
}

inline auto q2_k(const Q2_K& b) {
  const Codes first = load_bytes(b.scales), second = load_bytes(b.scales + 8);
  return Groups{[&](int run) { return two_bits(b.codes, run); },
                times(half_at(b.d), first & 15, second & 15),
                times(-half_at(b.m), first >> 4, second >> 4)};
}

inline auto q3_k(const Q3_K& b) {
  const auto codes = [&](int run) { return (two_bits(b.low, run) | moved(b.high, run, 0x04)) - 4; };
  const Codes low = load_bytes(b.low_scales);
  const Codes high = shifted(read<uint32_t>(b.high_scales), kLane % 4 * 8 + kLane / 4 * 2);
  return Groups{codes, times(half_at(b.d), ((low & 15) | (high & 3) << 4) - 32,
                             (low >> 4 | (high & 0x30)) - 32)};
}

// Twelve bytes hold eight scales and eight minima of six bits. The last four of each are split up.
inline auto with_six_bit_scales(const auto& b, auto codes) {
  const uint32_t first = read<uint32_t>(b.scales), second = read<uint32_t>(b.scales + 4),
                 third = read<uint32_t>(b.scales + 8);
  const auto eight = [](uint32_t word, uint32_t nibbles) {
    const uint64_t upper = (nibbles & 0x0F0F0F0F) | (word >> 2 & 0x30303030);
    return floats(spread_bytes((word & 0x3F3F3F3F) | upper << 32));
  };
  return Groups{codes, early_half(b.d) * eight(first, third),
                -early_half(b.m) * eight(second, third >> 4)};
}

inline auto q4_k(const Q4_K& b) { return with_six_bit_scales(b, Nibbles<32>{b.codes}); }

inline auto q5_k(const Q5_K& b) {
  return with_six_bit_scales(
      b, [&](int run) { return Nibbles<32>{b.low}(run) | moved(b.high, run, 0x10); });
}

inline auto q6_k(const Q6_K& b) {
  const auto codes = [&](int run) {
    const ByteCodes low = moved(b.low + run / 4 * 64 + run % 2 * 32, run / 2 % 2 * 4, 0x0F);
    return (low | two_bits(b.high, run, 0x30)) - 32;
  };
  return Groups{
      codes, times(half_at(b.d), load_bytes<int8_t>(b.scales), load_bytes<int8_t>(b.scales + 8))};
}

inline auto iq4_nl(const IQ4_NL& b) { return Groups{Nibbles<16>{b.codes, kIq4}, early_half(b.d)}; }

inline auto iq4_xs(const IQ4_XS& b) {
  const Codes low = shifted(read<uint32_t>(b.low_scales), 4 * kLane) & 15;
  const Codes high = shifted(read<uint16_t>(b.high_scales), 2 * kLane) & 3;
  return Groups{Nibbles<16>{b.codes, kIq4}, early_half(b.d) * floats((low | high << 4) - 32)};
}

inline int nibble(Field bytes, int index) { return bytes[index / 2] >> (index % 2 * 4) & 15; }

// Seven stored signs; the eighth makes their number even.
inline uint32_t even_signs(uint32_t bits) {
  return (bits & 127) | __builtin_parity(bits & 127) << 7;
}

inline Octet entry(const int8_t* values) { return floats(load_bytes<int8_t>(values)); }

inline Octet two_entries(const int8_t* first, const int8_t* second) {
  return floats(spread_bytes(read<uint32_t>(first) | uint64_t{read<uint32_t>(second)} << 32));
}

inline float half_up(Field d, int scale) { return half_at(d) * (0.5f + scale); }

inline Octet iq3_s(const IQ3_S& b, int o, Books books) {
  const int high = b.high[o / 4] >> (o % 4 * 2);
  const Octet sizes = two_entries(books.iq3_s[b.low[2 * o] | (high & 1) << 8],
                                  books.iq3_s[b.low[2 * o + 1] | (high & 2) << 7]);
  return with_signs(half_at(b.d) * (1 + 2 * nibble(b.scales, o / 4)) * sizes, b.signs[o]);
}

// A word per 32 elements has four times seven signs, and a scale.
inline Octet iq3_xxs(const IQ3_XXS& b, int o, Books books) {
  const uint32_t word = read<uint32_t>(b.words + o / 4 * 4);
  const Octet sizes =
      two_entries(books.iq3_xxs[b.indices[2 * o]], books.iq3_xxs[b.indices[2 * o + 1]]);
  return with_signs(half_up(b.d, word >> 28) * 0.5f * sizes, even_signs(word >> (o % 4 * 7)));
}

inline Octet iq2_s(const IQ2_S& b, int o, Books books) {
  const int index = b.low[o] | (b.high[o / 4] >> (o % 4 * 2) & 3) << 8;
  return with_signs(half_up(b.d, nibble(b.scales, o / 2)) * 0.25f * entry(books.iq2_s[index]),
                    b.signs[o]);
}

inline Octet iq2_xs(const IQ2_XS& b, int o, Books books) {
  const int word = read<uint16_t>(b.words + 2 * o);
  return with_signs(half_up(b.d, nibble(b.scales, o / 2)) * 0.25f * entry(books.iq2_xs[word & 511]),
                    even_signs(word >> 9));
}

// 32 elements have four indices, then a word as in IQ3_XXS.
inline Octet iq2_xxs(const IQ2_XXS& b, int o, Books books) {
  const Field group = b.groups + o / 4 * 8;
  const uint32_t word = read<uint32_t>(group + 4);
  return with_signs(half_up(b.d, word >> 28) * 0.25f * entry(books.iq2_xxs[group[o % 4]]),
                    even_signs(word >> (o % 4 * 7)));
}

inline Octet ternary(Books books, int index, bool lowered) {
  return entry(books.iq1_s[index]) + (0.125f - 0.25f * lowered);
}

inline Octet iq1_s(const IQ1_S& b, int o, Books books) {
  const int word = read<uint16_t>(b.words + o / 4 * 2);
  return half_at(b.d) * (2 * (word >> 12 & 7) + 1) *
         ternary(books, b.low[o] | (word >> (o % 4 * 3) & 7) << 8, word >> 15);
}

// Each 16 bits of `scales` hold four of them, and a nibble of the block's float16 scale.
inline Octet iq1_m(const IQ1_M& b, int o, Books books) {
  const uint64_t words = read<uint64_t>(b.scales);
  const uint16_t d =
      (words >> 12 & 0xF) | (words >> 24 & 0xF0) | (words >> 36 & 0xF00) | (words >> 48 & 0xF000);
  const int scale = words >> (o / 8 * 16 + o / 2 % 4 * 3) & 7, high = nibble(b.high, o);
  return half_from(d) * (2 * scale + 1) * ternary(books, b.low[o] | (high & 7) << 8, high >> 3);
}

// A byte is a fraction of 256 whose digits in base 3 are the values.
inline Octet tq1_0(const TQ1_0& b, int o, Books) {
  static constexpr int kPowers[] = {1, 3, 9, 27, 81};
  const Codes moved = o < 20   ? load_bytes(b.first + o % 4 * 8) * kPowers[o / 4]
                      : o < 30 ? load_bytes(b.second + o % 2 * 8) * kPowers[(o - 20) / 2]
                               : spread_bytes(read<uint32_t>(b.last) * 0x100000001u) *
                                     Codes{1, 1, 1, 1, 3, 3, 3, 3} * (o == 30 ? 1 : 9);
  return half_at(b.d) * floats(((moved & 255) * 3 >> 8) - 1);
}

inline auto tq2_0(const TQ2_0& b) {
  return Groups{[&](int run) { return two_bits(b.codes, run) - 1; }, half_at(b.d)};
}

// The scale is halved, as the levels are doubled. The two smallest are subnormal.
inline auto mxfp4(const MXFP4& b) {
  const uint32_t byte = b.exponent[0], bits = byte < 2 ? 0x200000 << byte : (byte - 1) << 23;
  return Groups{Nibbles<16>{b.codes, kDoubledE2m1}, __builtin_bit_cast(float, bits)};
}

// The scale is an unsigned e4m3, halved, whose NaN counts as zero.
inline Octet nvfp4(const NVFP4& b, int o, Books books) {
  const int byte = b.scales[o / 2], fields = byte & 127;
  const float scale =
      fields < 8 ? fields * 0x1p-10f : __builtin_bit_cast(float, (fields + (119 << 3)) << 20);
  const Codes codes = load_bytes(b.codes + o / 2 * 8) >> (o % 2 * 4) & 15;
  return (byte == 127 ? 0 : scale) * look_up(books.doubled_e2m1, codes);
}

inline Octet q1_0(const Q1_0& b, int o, Books) {
  return half_at(b.d) * floats((shifted(b.signs[o] << 1, kLane) & 2) - 1);
}

inline Octet q2_0(const Q2_0& b, int o, Books) {
  return half_at(b.d) * floats((shifted(read<uint16_t>(b.codes + 2 * o), 2 * kLane) & 3) - 1);
}

}  // namespace
}  // namespace fusedops::cpu
