// One token times codes that take several steps to put together or to look up. With AVX2, those
// steps cost more than the sum, so here they work on 32 bytes at a time and not on 8 words.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/gguf.h"

namespace fusedops::cpu {
namespace {

#if defined(__AVX2__) && !defined(__AVX512F__)
#define FUSEDOPS_BYTE_DOTS

using ByteCodes [[gnu::vector_size(32)]] = int8_t;

// Bits `from` and up of each byte, moved to the bits of `mask`.
inline ByteCodes moved(ByteCodes bytes, int from, int8_t mask) {
  const int down = from - __builtin_ctz(mask);
  return ByteCodes(down < 0 ? Bits(bytes) << -down : Bits(bytes) >> down) & mask;
}

inline ByteCodes both_halves(const void* sixteen) {
  return ByteCodes(_mm256_broadcastsi128_si256(read<__m128i>(sixteen)));
}

// The low nibbles of 16 bytes, then their high ones.
inline ByteCodes nibbles_of(Field bytes) {
  return ByteCodes(Bits(both_halves(bytes)) >> Bits{0, 0, 0, 0, 4, 4, 4, 4}) & 15;
}

inline ByteCodes pick(ByteCodes table, ByteCodes places) {
  return ByteCodes(_mm256_shuffle_epi8(__m256i(table), __m256i(places)));
}

// Of 16 levels that are whole numbers, in both halves.
inline ByteCodes as_bytes(const float* levels) {
  const __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(read<Floats>(levels)),
                                            _mm256_cvtps_epi32(read<Floats>(levels + 8)));
  const Words words = Words(_mm256_packs_epi16(shorts, shorts));
  return ByteCodes(__builtin_shuffle(words, Words{0, 4, 1, 5, 0, 4, 1, 5}));
}

// Looks up any 16 floats, each of their four bytes apart.
class Levels {
 public:
  Levels(const float* levels, bool high_first) : low_mask_(high_first ? 0x0F000F00 : 0x000F000F) {
    const ByteCodes by_byte = ByteCodes(0x0C080400 + Words{0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101);
    const Words first = Words(pick(read<ByteCodes>(levels), by_byte));
    const Words second = Words(pick(read<ByteCodes>(levels + 8), by_byte));
#pragma GCC unroll 4
    for (int at = 0; at < 4; ++at) {
      planes_[at] = ByteCodes(__builtin_shuffle(first, second, kLane % 4 * 4 + at));
    }
  }

  // The lanes of the sum over 32 nibbles, of which neighbours share a byte.
  Octet dot(const char* nibbles, const float* x) const {
    // Each byte twice, in the order that the interleaving below undoes.
    const ByteCodes order = ByteCodes(0x01010000 + Words{0, 4, 8, 12, 2, 6, 10, 14} * 0x01010101);
    const Bits twice = Bits(pick(both_halves(nibbles), order));
    const ByteCodes codes =
        ByteCodes((twice & low_mask_) | (twice >> 4 & (low_mask_ ^ 0x0F0F0F0F)));
    const auto plane = [&](int at) { return __m256i(pick(planes_[at], codes)); };
    const auto sixteen = [](__m256i low, __m256i high, const float* x) {
      return Octet(_mm256_unpacklo_epi16(low, high)) * read<Octet>(x) +
             Octet(_mm256_unpackhi_epi16(low, high)) * read<Octet>(x + 8);
    };
    const __m256i a = plane(0), b = plane(1), c = plane(2), d = plane(3);
    return sixteen(_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d), x) +
           sixteen(_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d), x + 16);
  }

 private:
  ByteCodes planes_[4];
  uint32_t low_mask_;  // where a byte's low nibble goes
};

// The count and the runs are multiples of 32.
inline float dot_levels(const char* nibbles, const float* x, int64_t count,
                        const Parameters& parameters, const Levels& levels) {
  const float* scale = static_cast<const float*>(parameters.scales);
  Octet total{};
  for (int64_t left = parameters.first_run; count > 0; count -= 32, nibbles += 16, x += 32) {
    prefetch_ahead(nibbles);
    total += levels.dot(nibbles, x) * *scale;
    if ((left -= 32) == 0) left = parameters.run, ++scale;
  }
  return sum_of(total);
}

// `signed_codes` gives elements 32 * run to 32 * run + 31, and `scale_of` the scale of octet `o`.

inline ByteCodes signed_codes(const Q5_0& b, int, Books) {
  const ByteCodes high =
      pick(ByteCodes(Words{} + read<int>(b.high)), ByteCodes(kLane / 2 * 0x01010101));
  const ByteCodes is_clear = (high & ByteCodes(_mm256_set1_epi64x(0x8040201008040201))) == 0;
  return nibbles_of(b.low) | (is_clear & -16);
}
inline float scale_of(const Q5_0& b, int) { return half_at(b.d); }

inline ByteCodes signed_codes(const Q3_K& b, int run, Books) {
  const ByteCodes low = read<ByteCodes>(b.low + run / 4 * 32);
  return (moved(low, run % 4 * 2, 0x03) | moved(read<ByteCodes>(b.high), run, 0x04)) - 4;
}

inline ByteCodes signed_codes(const Q5_K& b, int run, Books) {
  const ByteCodes low = read<ByteCodes>(b.low + run / 2 * 32);
  return moved(low, run % 2 * 4, 0x0F) | moved(read<ByteCodes>(b.high), run, 0x10);
}

inline ByteCodes signed_codes(const Q6_K& b, int run, Books) {
  const ByteCodes low = read<ByteCodes>(b.low + run / 4 * 64 + run % 2 * 32);
  const ByteCodes high = read<ByteCodes>(b.high + run / 4 * 32);
  return (moved(low, run / 2 % 2 * 4, 0x0F) | moved(high, run % 4 * 2, 0x30)) - 32;
}

inline ByteCodes signed_codes(const IQ4_NL& b, int, Books books) {
  return pick(as_bytes(books.iq4), nibbles_of(b.codes));
}
inline float scale_of(const IQ4_NL& b, int) { return half_at(b.d); }

inline ByteCodes signed_codes(const IQ4_XS& b, int run, Books books) {
  return pick(as_bytes(books.iq4), nibbles_of(b.codes + 16 * run));
}

inline ByteCodes signed_codes(const MXFP4& b, int, Books books) {
  return pick(as_bytes(books.doubled_e2m1), nibbles_of(b.codes));
}

template <class Block>
concept HasByteDot = requires(const Block& b, Books books) { signed_codes(b, 0, books); };

template <HasByteDot Block>
[[gnu::flatten]] float dot_bytes(const Block* block, const float* x, int64_t count) {
  constexpr int kOctetsPerScale =
      std::is_same_v<Block, Q3_K> || std::is_same_v<Block, Q6_K> ? 2 : 4;
  constexpr bool kHasMinima = std::is_same_v<Block, Q5_K>;
  const Codebooks& books = codebooks();
  Octet sums[2] = {};
  for (; count > 0; count -= Block::kElements, ++block, x += Block::kElements) {
    for (size_t line = 0; line < sizeof(Block); line += 64) {
      prefetch_ahead(reinterpret_cast<const char*>(block) + line);
    }
    alignas(ByteCodes) int8_t codes[Block::kElements];
#pragma GCC unroll 8
    for (int run = 0; run < Block::kElements / 32; ++run) {
      write(codes + 32 * run, signed_codes(*block, run, books));
    }
    asm("" : "+m"(codes));  // widening from memory takes one instruction, from a register three
#pragma GCC unroll 16
    for (int o = 0; o < Block::kElements / 8; o += kOctetsPerScale) {
      const auto term = [&](int at) {
        const Codes own = load_bytes<int8_t>(codes + 8 * at);
        const Octet values = read<Octet>(x + 8 * at);
        if constexpr (kHasMinima) return with_six_bit_scales(*block, at, own) * values;
        return floats(own) * values;
      };
      Octet part = term(o);
#pragma GCC unroll 4
      for (int at = 1; at < kOctetsPerScale; ++at) part += term(o + at);
      if constexpr (!kHasMinima) part *= scale_of(*block, o);
      sums[o / kOctetsPerScale % 2] += part;
    }
  }
  return sum_of(sums[0] + sums[1]);
}
#endif

}  // namespace
}  // namespace fusedops::cpu
