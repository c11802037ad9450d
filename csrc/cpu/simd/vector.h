// The few operations that need an instruction set's own intrinsics. Arithmetic uses the compiler's
// vector types.
//
// This folder is compiled once per instruction set. Everything in it has internal linkage, or the
// linker could hand AVX-512 code to a processor without it.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace fusedops::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T>
using Vector [[gnu::vector_size(kLanes * sizeof(T))]] = T;
using Floats = Vector<float>;
using Words = Vector<int32_t>;
using Bits = Vector<uint32_t>;
using Shorts = Vector<uint16_t>;
using Pairs [[gnu::vector_size(sizeof(Words))]] = uint16_t;  // two for each lane

template <class T>
inline T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
inline void write(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

// A processor's own prefetcher stops at the end of each page. This hint cannot fault.
inline void prefetch_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + 2048));
}

template <class Block>
inline void prefetch_block(const Block* block) {
  for (size_t line = 0; line < sizeof(Block); line += 64) {
    prefetch_ahead(reinterpret_cast<const char*>(block) + line);
  }
}

inline bool is_amd() {
#ifdef __AVX2__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

inline Floats broadcast(float value) { return value - Floats{}; }  // adding would lose a -0.0

// Rounded once or twice, whichever is quicker. Only for results that need not be exact.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

template <int kBytes>
struct FloatsIn {
  [[gnu::vector_size(kBytes)]] float values;
};

// Both join 4, 8 or 16 floats by halves.
inline auto fold_to_four(auto v, auto join) {
  if constexpr (sizeof v > 16) {
    FloatsIn<sizeof v / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return fold_to_four(join(halves[0].values, halves[1].values), join);
  } else {
    return v;
  }
}

inline float fold(auto values, auto join) {
  auto v = fold_to_four(values, join);
  v = join(v, decltype(v){v[2], v[3], v[2], v[3]});
  return join(v, decltype(v){v[1], v[1], v[1], v[1]})[0];
}

inline float sum_of(auto v) {
  return fold(v, [](auto a, auto b) { return a + b; });
}

// A vector of 8- or 16-bit integers, extended to 32 bits.
template <class T>
inline Words load_widened(const void* address) {
  [[maybe_unused]] constexpr bool kSigned = std::is_signed_v<T>;
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 1) {
    const auto bytes = read<__m128i>(address);
    return Words(kSigned ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
  } else {
    const auto shorts = read<__m256i>(address);
    return Words(kSigned ? _mm512_cvtepi16_epi32(shorts) : _mm512_cvtepu16_epi32(shorts));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 1) {
    const auto bytes = _mm_loadl_epi64(static_cast<const __m128i*>(address));
    return Words(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  } else {
    const auto shorts = read<__m128i>(address);
    return Words(kSigned ? _mm256_cvtepi16_epi32(shorts) : _mm256_cvtepu16_epi32(shorts));
  }
#else
  return __builtin_convertvector(read<Vector<T> >(address), Words);
#endif
}

// Stores words that fit the unsigned 8- or 16-bit type T.
template <class T>
inline void store_narrowed(void* address, Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto shorts = _mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                       _mm256_extracti128_si256(__m256i(words), 1));
  if constexpr (sizeof(T) == 1) {
    _mm_storel_epi64(static_cast<__m128i*>(address), _mm_packus_epi16(shorts, shorts));
  } else {
    write(address, shorts);
  }
#else
  write(address, __builtin_convertvector(words, Vector<T>));
#endif
}

#if defined(__AVX512F__)
inline Floats from_half(Shorts bits) { return _mm512_cvtph_ps(__m256i(bits)); }
inline Shorts load_bytes_as_shorts(const void* address) {
  return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(address)));
}
inline void store_half(void* address, Floats values) {
  write(address, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

using Bytes [[gnu::vector_size(64)]] = uint8_t;
inline Bytes repeat_16_bytes(const void* address) {
  return Bytes(_mm512_broadcast_i32x4(read<__m128i>(address)));
}
inline Bytes shuffle_bytes(Bytes row, Bytes indices) {
  return Bytes(_mm512_shuffle_epi8(__m512i(row), __m512i(indices)));
}
#elif defined(__AVX2__)
inline Floats from_half(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
inline Shorts load_bytes_as_shorts(const void* address) {
  return Shorts(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(address))));
}
inline void store_half(void* address, Floats values) {
  write(address, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

using Bytes [[gnu::vector_size(32)]] = uint8_t;
inline Bytes repeat_16_bytes(const void* address) {
  return Bytes(_mm256_broadcastsi128_si256(read<__m128i>(address)));
}
inline Bytes shuffle_bytes(Bytes row, Bytes indices) {
  return Bytes(_mm256_shuffle_epi8(__m256i(row), __m256i(indices)));
}
#endif

}  // namespace
}  // namespace fusedops::cpu
