// 32 neighbouring codes, a byte each. Putting codes together in bytes takes a fraction of the steps
// that it takes in words.
#pragma once

#include "cpu/simd/octets.h"

namespace fusedops::cpu {
namespace {

using Field = const uint8_t*;
using ByteCodes [[gnu::vector_size(32)]] = uint8_t;
using SixteenBytes [[gnu::vector_size(16)]] = uint8_t;

// Bits `from` and up of each byte, moved to the bits of `mask`.
inline ByteCodes moved(ByteCodes bytes, int from, uint8_t mask) {
  const int down = from - __builtin_ctz(mask);
  return ByteCodes(down < 0 ? UnsignedCodes(bytes) << -down : UnsignedCodes(bytes) >> down) & mask;
}

inline ByteCodes moved(Field bytes, int from, uint8_t mask) {
  return moved(read<ByteCodes>(bytes), from, mask);
}

inline ByteCodes both_halves(const void* sixteen) {
#ifdef __AVX2__
  return ByteCodes(_mm256_broadcastsi128_si256(read<__m128i>(sixteen)));
#else
  const SixteenBytes halves[] = {read<SixteenBytes>(sixteen), read<SixteenBytes>(sixteen)};
  return read<ByteCodes>(halves);
#endif
}

// Each half of `places` picks from the same half of the table.
inline ByteCodes pick(ByteCodes table, ByteCodes places) {
#ifdef __AVX2__
  return ByteCodes(_mm256_shuffle_epi8(__m256i(table), __m256i(places)));
#else
  SixteenBytes tables[2], halves[2];
  write(tables, table), write(halves, places);
  for (int at = 0; at < 2; ++at) halves[at] = __builtin_shuffle(tables[at], halves[at]);
  return read<ByteCodes>(halves);
#endif
}

// The low nibbles of 16 bytes, then their high ones.
inline ByteCodes nibbles_of(Field bytes) {
  const UnsignedCodes twice = UnsignedCodes(both_halves(bytes));
#if defined(__AVX2__) && !defined(__AVX512F__)  // some of these are slow to shift lanes unequally
  const __m128i high = _mm_srli_epi16(_mm256_castsi256_si128(__m256i(twice)), 4);
  return ByteCodes(_mm256_inserti128_si256(__m256i(twice), high, 1)) & 15;
#else
  return ByteCodes(twice >> UnsignedCodes{0, 0, 0, 0, 4, 4, 4, 4}) & 15;
#endif
}

// `value` for each clear bit of four bytes, and otherwise 0.
inline ByteCodes where_clear(Field bits, uint8_t value) {
#ifdef __AVX512F__
  return ByteCodes(_mm256_mask_set1_epi8(_mm256_set1_epi8(value), read<uint32_t>(bits), 0));
#else
  using Longs [[gnu::vector_size(32)]] = uint64_t;
  const ByteCodes bytes =
      pick(ByteCodes(Codes{} + read<int32_t>(bits)), ByteCodes(kLane / 2 * 0x01010101));
  const ByteCodes chosen = bytes & ByteCodes(Longs{} + 0x8040201008040201);
#ifdef __AVX2__
  return ByteCodes(chosen == 0) & value;
#else  // comparing would take a step for each byte
  return (moved(chosen + 0x7F, 7, 1) - 1) & value;  // any bit carries into the top one
#endif
#endif
}

}  // namespace
}  // namespace fusedops::cpu
