// GGUF's block types. Each function gives octet `o` of block `b`, as in
// triton_kernels/packed/gguf.py.
#pragma once

#include "core/codebooks.h"
#include "cpu/kernels.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/octets.h"

namespace fusedops::cpu {
namespace {

using Block = const uint8_t* __restrict;
using Books = const Codebooks&;

// Fields of `kBits` bits. A run of `kRun` bytes holds its first values in the lowest field of each
// byte, and the next in the field above.
template <int kBits, int kRun>
inline Codes planes(Block bytes, int o) {
  constexpr int kOctets = kRun / 8, kFields = 8 / kBits;
  const int at = o / (kOctets * kFields) * kRun + o % kOctets * 8;
  return load_bytes(bytes + at) >> (o / kOctets % kFields * kBits) & ((1 << kBits) - 1);
}

inline int nibble(Block bytes, int index) { return bytes[index / 2] >> (index % 2 * 4) & 15; }
inline Codes fifth_bits(uint8_t byte) { return shifted(byte << 4, kLane) & 16; }

inline Octet q4_0(Block b, int o, Books) {
  return half_at(b) * floats(planes<4, 16>(b + 2, o) - 8);
}

inline Octet q4_1(Block b, int o, Books) {
  return half_at(b) * floats(planes<4, 16>(b + 4, o)) + half_at(b + 2);
}

inline Octet q5_0(Block b, int o, Books) {
  return half_at(b) * floats((planes<4, 16>(b + 6, o) | fifth_bits(b[2 + o])) - 16);
}

inline Octet q5_1(Block b, int o, Books) {
  return half_at(b) * floats(planes<4, 16>(b + 8, o) | fifth_bits(b[4 + o])) + half_at(b + 2);
}

inline Octet q8_0(Block b, int o, Books) {
  return half_at(b) * floats(load_bytes<int8_t>(b + 2 + 8 * o));
}

inline Octet q2_k(Block b, int o, Books) {
  const int both = b[o / 2];
  return half_at(b + 80) * (both & 15) * floats(planes<2, 32>(b + 16, o)) -
         half_at(b + 82) * (both >> 4);
}

inline Octet q3_k(Block b, int o, Books) {
  const int s = o / 2;
  const int scale = (b[96 + s % 8] >> (s / 8 * 4) & 15) | (b[104 + s % 4] >> (s / 4 * 2) & 3) << 4;
  return half_at(b + 108) * (scale - 32) *
         floats((planes<2, 32>(b + 32, o) | planes<1, 32>(b, o) << 2) - 4);
}

// Q4_K and Q5_K keep eight 6-bit scales and as many minima in twelve bytes.
inline Octet scaled_k(Block b, int o, Codes codes) {
  const uint32_t first = read<uint32_t>(b + 4), second = read<uint32_t>(b + 8),
                 third = read<uint32_t>(b + 12);
  const auto eight = [](uint32_t word, uint32_t nibbles) {
    const uint64_t upper = (nibbles & 0x0F0F0F0F) | (word >> 2 & 0x30303030);
    return floats(spread_bytes((word & 0x3F3F3F3F) | upper << 32));
  };
  const Octet scales = half_at(b) * eight(first, third),
              minima = half_at(b + 2) * eight(second, third >> 4);
  return scales[o / 4] * floats(codes) - minima[o / 4];
}

inline Octet q4_k(Block b, int o, Books) { return scaled_k(b, o, planes<4, 32>(b + 16, o)); }

inline Octet q5_k(Block b, int o, Books) {
  return scaled_k(b, o, planes<4, 32>(b + 48, o) | planes<1, 32>(b + 16, o) << 4);
}

inline Octet q6_k(Block b, int o, Books) {
  return half_at(b + 208) * int8_t(b[192 + o / 2]) *
         floats((planes<4, 64>(b, o) | planes<2, 32>(b + 128, o) << 4) - 32);
}

inline Octet iq4_nl(Block b, int o, Books books) {
  return half_at(b) * look_up(books.iq4, planes<4, 16>(b + 2, o));
}

inline Octet iq4_xs(Block b, int o, Books books) {
  const int scale = nibble(b + 4, o / 4) | (read<uint16_t>(b + 2) >> (o / 4 * 2) & 3) << 4;
  return half_at(b) * (scale - 32) * look_up(books.iq4, planes<4, 16>(b + 8, o));
}

// Seven stored signs; the eighth makes their number even.
inline uint32_t even_signs(uint32_t bits) {
  return (bits & 127) | __builtin_parity(bits & 127) << 7;
}

inline Octet entry(const int8_t* values) { return floats(load_bytes<int8_t>(values)); }

inline Octet two_entries(const int8_t* first, const int8_t* second) {
  return floats(spread_bytes(read<uint32_t>(first) | uint64_t{read<uint32_t>(second)} << 32));
}

inline float half_up(Block b, int scale) { return half_at(b) * (0.5f + scale); }

inline Octet iq3_s(Block b, int o, Books books) {
  const int high = b[66 + o / 4] >> (o % 4 * 2);
  const Octet sizes = two_entries(books.iq3_s[b[2 + 2 * o] | (high & 1) << 8],
                                  books.iq3_s[b[3 + 2 * o] | (high & 2) << 7]);
  return with_signs(half_at(b) * (1 + 2 * nibble(b + 106, o / 4)) * sizes, b[74 + o]);
}

inline Octet iq3_xxs(Block b, int o, Books books) {
  const uint32_t word = read<uint32_t>(b + 66 + o / 4 * 4);
  const Octet sizes = two_entries(books.iq3_xxs[b[2 + 2 * o]], books.iq3_xxs[b[3 + 2 * o]]);
  return with_signs(half_up(b, word >> 28) * 0.5f * sizes, even_signs(word >> (o % 4 * 7)));
}

inline Octet iq2_s(Block b, int o, Books books) {
  const int index = b[2 + o] | (b[66 + o / 4] >> (o % 4 * 2) & 3) << 8;
  return with_signs(half_up(b, nibble(b + 74, o / 2)) * 0.25f * entry(books.iq2_s[index]),
                    b[34 + o]);
}

inline Octet iq2_xs(Block b, int o, Books books) {
  const int word = read<uint16_t>(b + 2 + 2 * o);
  return with_signs(half_up(b, nibble(b + 66, o / 2)) * 0.25f * entry(books.iq2_xs[word & 511]),
                    even_signs(word >> 9));
}

inline Octet iq2_xxs(Block b, int o, Books books) {
  const uint32_t word = read<uint32_t>(b + 6 + o / 4 * 8);
  return with_signs(half_up(b, word >> 28) * 0.25f * entry(books.iq2_xxs[b[2 + o / 4 * 8 + o % 4]]),
                    even_signs(word >> (o % 4 * 7)));
}

inline Octet ternary(Books books, int index, bool lowered) {
  return entry(books.iq1_s[index]) + (0.125f - 0.25f * lowered);
}

inline Octet iq1_s(Block b, int o, Books books) {
  const int word = read<uint16_t>(b + 34 + o / 4 * 2);
  return half_at(b) * (2 * (word >> 12 & 7) + 1) *
         ternary(books, b[2 + o] | (word >> (o % 4 * 3) & 7) << 8, word >> 15);
}

inline Octet iq1_m(Block b, int o, Books books) {
  const uint64_t words = read<uint64_t>(b + 48);
  const uint16_t d =
      (words >> 12 & 0xF) | (words >> 24 & 0xF0) | (words >> 36 & 0xF00) | (words >> 48 & 0xF000);
  const int scale = words >> (o / 8 * 16 + o / 2 % 4 * 3) & 7, high = nibble(b + 32, o);
  return half_from(d) * (2 * scale + 1) * ternary(books, b[o] | (high & 7) << 8, high >> 3);
}

// A byte is a fraction of 256 whose digits in base 3 are the values.
inline Octet tq1_0(Block b, int o, Books) {
  static constexpr int kPowers[] = {1, 3, 9, 27, 81};
  const Codes moved = o < 20   ? load_bytes(b + o % 4 * 8) * kPowers[o / 4]
                      : o < 30 ? load_bytes(b + 32 + o % 2 * 8) * kPowers[(o - 20) / 2]
                               : spread_bytes(read<uint32_t>(b + 48) * 0x100000001u) *
                                     Codes{1, 1, 1, 1, 3, 3, 3, 3} * (o == 30 ? 1 : 9);
  return half_at(b + 52) * floats(((moved & 255) * 3 >> 8) - 1);
}

inline Octet tq2_0(Block b, int o, Books) {
  return half_at(b + 64) * floats(planes<2, 32>(b, o) - 1);
}

// Twice E2M1, without a negative zero. The scales are halved to match.
constexpr float kDoubledE2m1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

inline Octet mxfp4(Block b, int o, Books) {
  const uint32_t bits = b[0] < 2 ? 0x200000 << b[0] : (b[0] - 1) << 23;
  return __builtin_bit_cast(float, bits) * look_up(kDoubledE2m1, planes<4, 16>(b + 1, o));
}

inline Octet nvfp4(Block b, int o, Books) {
  const int byte = b[o / 2], fields = byte & 127;
  const float scale =
      fields < 8 ? fields * 0x1p-10f : __builtin_bit_cast(float, (fields + (119 << 3)) << 20);
  return (byte == 127 ? 0 : scale) * look_up(kDoubledE2m1, planes<4, 8>(b + 4, o));
}

// Unrolling turns the index arithmetic into constants, and shares each scale among its octets. For
// that the compiler must know that stores leave the block alone, which only parameters tell it.
template <int kElements, int kBytes, Octet (*kDecode)(Block, int, Books)>
[[gnu::flatten, gnu::noinline]] void decode_apart(Block block, char* __restrict out, int64_t count,
                                                  Books books) {
  for (; count > 0; count -= kElements, block += kBytes, out += 4 * kElements) {
#ifdef __AVX2__
#pragma GCC unroll 32
#endif
    for (int o = 0; o < kElements / 8; ++o) {
      using Unaligned [[gnu::vector_size(32), gnu::aligned(1)]] = float;
      if (o % 2 == 0) prefetch_ahead(out + 32 * o);
      *reinterpret_cast<Unaligned*>(out + 32 * o) = kDecode(block, o, books);
    }
  }
}

template <int kElements, int kBytes, Octet (*kDecode)(Block, int, Books)>
void decode_blocks(const void* source, void* target, int64_t count) {
  decode_apart<kElements, kBytes, kDecode>(static_cast<const uint8_t*>(source),
                                           static_cast<char*>(target), count, codebooks());
}

template <int kElements, int kBytes, Octet (*kDecode)(Block, int, Books)>
constexpr GgufType blocks(const char* name) {
  return {name, kElements, kBytes, Unsupported, decode_blocks<kElements, kBytes, kDecode>};
}

template <DType kDType>
constexpr GgufType plain(const char* name) {
  return {name, 1, width_of(kDType), kDType, convert<kDType, Float32>};
}

constexpr GgufType kGgufTypes[] = {
    blocks<32, 18, q4_0>("Q4_0"),
    blocks<32, 20, q4_1>("Q4_1"),
    blocks<32, 22, q5_0>("Q5_0"),
    blocks<32, 24, q5_1>("Q5_1"),
    blocks<32, 34, q8_0>("Q8_0"),
    blocks<256, 84, q2_k>("Q2_K"),
    blocks<256, 110, q3_k>("Q3_K"),
    blocks<256, 144, q4_k>("Q4_K"),
    blocks<256, 176, q5_k>("Q5_K"),
    blocks<256, 210, q6_k>("Q6_K"),
    blocks<32, 18, iq4_nl>("IQ4_NL"),
    blocks<256, 136, iq4_xs>("IQ4_XS"),
    blocks<256, 110, iq3_s>("IQ3_S"),
    blocks<256, 98, iq3_xxs>("IQ3_XXS"),
    blocks<256, 82, iq2_s>("IQ2_S"),
    blocks<256, 74, iq2_xs>("IQ2_XS"),
    blocks<256, 66, iq2_xxs>("IQ2_XXS"),
    blocks<256, 50, iq1_s>("IQ1_S"),
    blocks<256, 56, iq1_m>("IQ1_M"),
    blocks<256, 54, tq1_0>("TQ1_0"),
    blocks<256, 66, tq2_0>("TQ2_0"),
    blocks<32, 17, mxfp4>("MXFP4"),
    blocks<64, 36, nvfp4>("NVFP4"),
    plain<Float32>("F32"),
    plain<Float16>("F16"),
    plain<BFloat16>("BF16"),
};

}  // namespace
}  // namespace fusedops::cpu
