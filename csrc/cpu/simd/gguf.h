// GGUF's block types. Each function gives octet `o`, elements 8 * o to 8 * o + 7, of block `b`.
// One that takes `auto o` can also give two at once.
#pragma once

#include "core/facts.h"
#include "cpu/simd/octets.h"

namespace fusedops::cpu {
namespace {

using Field = const uint8_t*;
using Books = const Codebooks&;

// A run of `kRun` bytes holds its first `kRun` codes in the lowest bits of each, and the next
// above.
template <int kBits, int kRun>
inline auto planes(Field bytes, auto o) {
  constexpr int kOctets = kRun / 8, kFields = 8 / kBits;
  const int at = o / (kOctets * kFields) * kRun + o % kOctets * 8;
  return bytes_for(o, bytes + at) >> (o / kOctets % kFields * kBits) & ((1 << kBits) - 1);
}

inline int nibble(Field bytes, int index) { return bytes[index / 2] >> (index % 2 * 4) & 15; }
inline auto fifth_bits(Field bits, auto o) { return (bits_for(o, bits + o) & 1) << 4; }

inline auto q4_0(const Q4_0& b, auto o, Books) {
  return half_at(b.d) * floats(planes<4, 16>(b.codes, o) - 8);
}

inline auto q4_1(const Q4_1& b, auto o, Books) {
  return half_at(b.d) * floats(planes<4, 16>(b.codes, o)) + half_at(b.m);
}

inline auto q5_0(const Q5_0& b, auto o, Books) {
  return half_at(b.d) * floats((planes<4, 16>(b.low, o) | fifth_bits(b.high, o)) - 16);
}

inline auto q5_1(const Q5_1& b, auto o, Books) {
  return half_at(b.d) * floats(planes<4, 16>(b.low, o) | fifth_bits(b.high, o)) + half_at(b.m);
}

inline auto q8_0(const Q8_0& b, auto o, Books) {
  return half_at(b.d) * floats(bytes_for<int8_t>(o, b.codes + 8 * o));
}

inline auto q2_k(const Q2_K& b, auto o, Books) {
  const int both = b.scales[o / 2];
  return half_at(b.d) * (both & 15) * floats(planes<2, 32>(b.codes, o)) -
         half_at(b.m) * (both >> 4);
}

inline float scale_of(const Q3_K& b, int o) {
  const int group = o / 2, low = b.low_scales[group % 8] >> (group / 8 * 4) & 15;
  const int high = b.high_scales[group % 4] >> (group / 4 * 2) & 3;
  return half_at(b.d) * ((low | high << 4) - 32);
}

inline auto q3_k(const Q3_K& b, auto o, Books) {
  return scale_of(b, o) * floats((planes<2, 32>(b.low, o) | planes<1, 32>(b.high, o) << 2) - 4);
}

// Twelve bytes hold eight scales and eight minima of six bits. The last four of each are split up.
inline auto with_six_bit_scales(const auto& b, int o, auto codes) {
  const uint32_t first = read<uint32_t>(b.scales), second = read<uint32_t>(b.scales + 4),
                 third = read<uint32_t>(b.scales + 8);
  const auto eight = [](uint32_t word, uint32_t nibbles) {
    const uint64_t upper = (nibbles & 0x0F0F0F0F) | (word >> 2 & 0x30303030);
    return floats(spread_bytes((word & 0x3F3F3F3F) | upper << 32));
  };
  const Octet scales = half_at(b.d) * eight(first, third),
              minima = half_at(b.m) * eight(second, third >> 4);
  return scales[o / 4] * floats(codes) - minima[o / 4];
}

inline auto q4_k(const Q4_K& b, auto o, Books) {
  return with_six_bit_scales(b, o, planes<4, 32>(b.codes, o));
}

inline auto q5_k(const Q5_K& b, auto o, Books) {
  return with_six_bit_scales(b, o, planes<4, 32>(b.low, o) | planes<1, 32>(b.high, o) << 4);
}

inline float scale_of(const Q6_K& b, int o) { return half_at(b.d) * int8_t(b.scales[o / 2]); }

inline auto q6_k(const Q6_K& b, auto o, Books) {
  return scale_of(b, o) * floats((planes<4, 64>(b.low, o) | planes<2, 32>(b.high, o) << 4) - 32);
}

inline auto iq4_nl(const IQ4_NL& b, auto o, Books books) {
  return half_at(b.d) * look_up(books.iq4, planes<4, 16>(b.codes, o));
}

inline float scale_of(const IQ4_XS& b, int o) {
  const int high = read<uint16_t>(b.high_scales) >> (o / 4 * 2) & 3;
  return half_at(b.d) * ((nibble(b.low_scales, o / 4) | high << 4) - 32);
}

inline auto iq4_xs(const IQ4_XS& b, auto o, Books books) {
  return scale_of(b, o) * look_up(books.iq4, planes<4, 16>(b.codes, o));
}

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

inline auto tq2_0(const TQ2_0& b, auto o, Books) {
  return half_at(b.d) * floats(planes<2, 32>(b.codes, o) - 1);
}

// The scale is halved, as the levels are doubled. The two smallest are subnormal.
inline float scale_of(const MXFP4& b, int) {
  const uint32_t byte = b.exponent[0], bits = byte < 2 ? 0x200000 << byte : (byte - 1) << 23;
  return __builtin_bit_cast(float, bits);
}

inline auto mxfp4(const MXFP4& b, auto o, Books books) {
  return scale_of(b, o) * look_up(books.doubled_e2m1, planes<4, 16>(b.codes, o));
}

// The scale is an unsigned e4m3, halved, whose NaN counts as zero.
inline Octet nvfp4(const NVFP4& b, int o, Books books) {
  const int byte = b.scales[o / 2], fields = byte & 127;
  const float scale =
      fields < 8 ? fields * 0x1p-10f : __builtin_bit_cast(float, (fields + (119 << 3)) << 20);
  return (byte == 127 ? 0 : scale) * look_up(books.doubled_e2m1, planes<4, 8>(b.codes, o));
}

inline Octet q1_0(const Q1_0& b, int o, Books) {
  return half_at(b.d) * floats((shifted(b.signs[o] << 1, kLane) & 2) - 1);
}

inline Octet q2_0(const Q2_0& b, int o, Books) {
  return half_at(b.d) * floats((shifted(read<uint16_t>(b.codes + 2 * o), 2 * kLane) & 3) - 1);
}

}  // namespace
}  // namespace fusedops::cpu
