// Eight neighbouring values: the unit in which packed formats are decoded, whatever the instruction
// set. It is the size of an IQ codebook entry, and of a whole number of bytes at any bit width.
#pragma once

#include "cpu/simd/formats.h"

namespace fusedops::cpu {
namespace {

using Codes [[gnu::vector_size(32)]] = int32_t;
using UnsignedCodes [[gnu::vector_size(32)]] = uint32_t;
using Octet [[gnu::vector_size(32)]] = float;

constexpr Codes kLane = {0, 1, 2, 3, 4, 5, 6, 7};

// The bytes of a word, lowest first.
template <class Byte = uint8_t>
inline Codes spread_bytes(uint64_t word) {
#ifdef __AVX2__
  const __m128i bytes = _mm_cvtsi64_si128(word);
  return Codes(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  using Eight [[gnu::vector_size(8)]] = Byte;
  return __builtin_convertvector(read<Eight>(&word), Codes);
#endif
}

template <class Byte = uint8_t>
inline Codes load_bytes(const void* address) {
  return spread_bytes<Byte>(read<uint64_t>(address));
}

inline Codes shifted(uint32_t word, Codes shifts) {
  return Codes((UnsignedCodes{} + word) >> UnsignedCodes(shifts));
}

inline Octet floats(Codes codes) { return __builtin_convertvector(codes, Octet); }

// Codes are from 0 to 15.
inline Octet look_up(const float* table, Codes codes) {
#ifdef __AVX2__
  return __builtin_shuffle(read<Octet>(table), read<Octet>(table + 8), codes);
#else
  Octet values;
  for (int lane = 0; lane < 8; ++lane) values[lane] = table[codes[lane]];
  return values;
#endif
}

// Negates the lanes whose bit is set.
inline Octet with_signs(Octet values, uint32_t signs) {
  return Octet(UnsignedCodes(values) ^ (UnsignedCodes(shifted(signs, kLane)) << 31));
}

inline float half_from(uint16_t bits) {
#ifdef __AVX2__
  return _cvtsh_ss(bits);
#else
  return decode_five_exponent_bits<16>(Words{} + bits)[0];
#endif
}

inline float half_at(const void* address) { return half_from(read<uint16_t>(address)); }

// `half_at` in fewer steps. The six bytes after the float16 must be readable.
inline float early_half(const void* address) {
#ifdef __AVX2__
  return _mm_cvtph_ps(_mm_loadl_epi64(static_cast<const __m128i*>(address)))[0];
#else
  return half_at(address);
#endif
}

}  // namespace
}  // namespace fusedops::cpu
