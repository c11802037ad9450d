// One token of 16-bit floats times GGUF blocks, in integers, of which an instruction multiplies
// twice as many, and which need no conversion.
//
// Each group of x counts in steps that are a power of two, 15 bits below its largest value. That
// keeps most values exactly. The others lose what lies below the step, which matters only if the
// large ones meet weights of zero. So the loop also estimates its error, for the caller to judge.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/gguf.h"

namespace fusedops::cpu {
namespace {

#ifdef __AVX2__
using Sixteen [[gnu::vector_size(32)]] = int16_t;
constexpr int kChunks = sizeof(Pairs) / 32;  // of 32 bytes in a vector

// A prepared token, in `4 * length` bytes. The floats are one for each group.
template <class Byte>
struct Counted {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Byte>, const T, T>;

  Counted(Byte* memory, int64_t length)
      : counts(reinterpret_cast<Like<int16_t>*>(memory)),
        steps(reinterpret_cast<Like<float>*>(memory + 2 * length)),
        sums(steps + length / 16) {}

  Like<int16_t>* counts;
  Like<float>*steps, *sums;
};

template <class Block, auto kDecode>
struct BlockTraits {
  using Decoded = decltype(kDecode(std::declval<const Block&>()));
  static constexpr int kGroup = Block::kElements / Decoded::kCount == 16 ? 16 : 32;
  static constexpr int kGroups = Block::kElements / kGroup;
  // Such nibbles are masked where they are. Those in a byte's upper half stay 16 times too large.
  static constexpr bool kInPlace = std::is_same_v<decltype(Decoded::codes), Nibbles<32>>;
  // Codes without a sign are quicker to widen. Q6_K's get back what its decoder takes off.
  static constexpr uint8_t kCentre = std::is_same_v<Block, Q6_K> ? 32 : 0;
  static constexpr bool kIsSigned = !Decoded::kHasOffsets && kCentre == 0;
  // The variance assumes evenly spread codes. IQ4's nibbles stand for levels of eight bits.
  static constexpr bool kHasLevels = std::is_same_v<Block, IQ4_NL> || std::is_same_v<Block, IQ4_XS>;
  static constexpr int kBits = kHasLevels ? 8 : 8 * sizeof(Block) / Block::kElements;
  static constexpr float kCodeVariance = (1 << 2 * kBits) / 12.f;
  // Q5_0's fifth bits are the upper bytes of its codes, if those may be 16 times too large.
  static constexpr bool kSignIsApart = std::is_same_v<Block, Q5_0> && kChunks == 1;
};

inline Sixteen narrowed(Codes low, Codes high) {
  return Sixteen(_mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(low), __m256i(high)), 0xD8));
}

// Puts the counts of a run of 32 in the order in which the loops below come to its codes.
template <bool kInPlace>
inline void write_run(const Codes (&counts)[4], int64_t run, int16_t* target) {
  if constexpr (kInPlace) {
    target += 16 * (run / (2 * kChunks) * 4 * kChunks + run % 2 * 2 * kChunks + run / 2 % kChunks);
    const Sixteen first = narrowed(counts[0], counts[1]), second = narrowed(counts[2], counts[3]);
    const Sixteen even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    write(target, __builtin_shuffle(first, second, even));
    write(target + 16 * kChunks, __builtin_shuffle(first, second, even + 1));
  } else {
    write(target + 32 * run, narrowed(counts[0], counts[kChunks == 1 ? 2 : 1]));
    write(target + 32 * run + 16, narrowed(counts[kChunks == 1 ? 1 : 2], counts[3]));
  }
}

// False if x is not finite, or so large or small that the squares of its errors would not be.
template <int kGroup, bool kInPlace, bool kSignIsApart>
bool count_in_steps(const float* x, int64_t length, std::byte* memory) {
  constexpr int kOctets = kGroup / 8;
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  const Counted token(memory, length);
  for (int64_t run = 0; run < length / 32; ++run) {
    Codes counts[4];
    for (int first = 0; first < 4; first += kOctets, x += kGroup) {
      Codes sizes{};  // the bits of floats, which unlike those put NaN above all else
      for (int at = 0; at < kOctets; ++at)
        sizes = larger(sizes, read<Codes>(x + 8 * at) & INT32_MAX);
      const bool is_empty = _mm256_testz_si256(__m256i(sizes), __m256i(sizes));
      const int exponent = is_empty ? 0 : int(fold(floats(sizes >> 23), larger)) - 127;
      if (exponent < -30 || exponent > 40) return false;
      Codes total{};
      for (int at = 0; at < kOctets; ++at) {
        const Octet scaled = read<Octet>(x + 8 * at) * power_of_two(14 - exponent);
        total += counts[first + at] = Codes(_mm256_cvtps_epi32(scaled));
      }
      const float step = is_empty ? 0 : power_of_two(exponent - 14);
      const int64_t group = (4 * run + first) / kOctets;
      token.steps[group] = kSignIsApart || (kInPlace && run % 2) ? step / 16 : step;
      token.sums[group] = sum_of(floats(total)) * step;
    }
    write_run<kInPlace>(counts, run, token.counts);
  }
  return true;
}

inline Words dot_pairs(Pairs codes, const int16_t* counts) {
#ifdef __AVX512F__
  return Words(_mm512_madd_epi16(__m512i(codes), read<__m512i>(counts)));
#else
  return Words(_mm256_madd_epi16(__m256i(codes), read<__m256i>(counts)));
#endif
}

// The sum over the first 16 codes is in the first half of the lanes.
#ifdef __AVX512F__
template <class Traits>
inline Words dot_run(const auto&, ByteCodes codes, const int16_t* counts) {
  return dot_pairs(Pairs(_mm512_cvtepi8_epi16(__m256i(codes))), counts);
}
#else
inline Words dot_run(ByteCodes low, ByteCodes high, const int16_t* counts) {
  return dot_pairs(Pairs(_mm256_unpacklo_epi8(__m256i(low), __m256i(high))), counts) +
         dot_pairs(Pairs(_mm256_unpackhi_epi8(__m256i(low), __m256i(high))), counts + 16);
}

template <class Traits>
inline Words dot_run(const auto& block, ByteCodes codes, const int16_t* counts) {
  if constexpr (Traits::kSignIsApart) {
    const __m128i bytes = read<__m128i>(block.low);
    const ByteCodes raised = ByteCodes(_mm256_set_m128i(bytes, _mm_slli_epi16(bytes, 4))) & 0xF0;
    return dot_run(raised, where_clear(block.high, 0xFF), counts);
  } else {
    const __m256i signs = _mm256_cmpgt_epi8(__m256i{}, __m256i(codes));
    return dot_run(codes, Traits::kIsSigned ? ByteCodes(signs) : ByteCodes{}, counts);
  }
}
#endif

// One scale in the first half of the lanes, and the one that is kApart after it in the second.
template <int kApart>
inline Floats halves(const float* scales) {
  if constexpr (kApart == 0) return broadcast(*scales);
#ifdef __AVX512F__
  return _mm512_mask_mov_ps(broadcast(scales[0]), 0xFF00, broadcast(scales[kApart]));
#else
  return _mm256_blend_ps(broadcast(scales[0]), broadcast(scales[kApart]), 0xF0);
#endif
}

// A block's scales or offsets, times as many of the token's floats as it has groups.
template <int kGroups>
inline auto times_each(const auto& factors, const float* floats) {
  if constexpr (kGroups == 16) {
    return TwoOctets{factors.first * read<Octet>(floats), factors.second * read<Octet>(floats + 8)};
  } else {
    return factors * read<std::conditional_t<kGroups == 8, Octet, float>>(floats);
  }
}

inline Octet added_up(TwoOctets terms) { return terms.first + terms.second; }
inline auto added_up(auto terms) { return terms; }
inline Octet squared(TwoOctets terms) {
  return terms.first * terms.first + terms.second * terms.second;
}
inline auto squared(auto terms) { return terms * terms; }

inline float total_of(float term) { return term; }
inline float total_of(Octet terms) { return sum_of(terms); }

// Returns the sum of the squared errors that are to be expected.
template <class Block, auto kDecode>
[[gnu::flatten]] float dot_in_integers(const BlockRows& rows, const std::byte* memory,
                                       float* dots) {
  using Traits = BlockTraits<Block, kDecode>;
  constexpr int kGroups = Traits::kGroups;
  using PerGroup = std::conditional_t<kGroups == 1, float, Octet>;
  PerGroup scale_errors{}, offset_errors{};
  for (int64_t row = 0; row < rows.count; ++row) {
    const Block* block = reinterpret_cast<const Block*>(rows.data + row * rows.stride);
    const Block* const end = block + rows.length / Block::kElements;
    Floats sums[2] = {};
    PerGroup offsets{};
    for (Counted token(memory, rows.length); block < end; ++block) {
      prefetch_block(block);
      const auto groups = kDecode(*block);
      if constexpr (groups.kHasOffsets) {
        offsets += added_up(times_each<kGroups>(groups.offsets, token.sums));
        offset_errors += squared(times_each<kGroups>(groups.offsets, token.steps));
      } else if constexpr (Traits::kCentre != 0) {
        offsets += added_up(times_each<kGroups>(groups.scales, token.sums));
      }
      float scales[kGroups];
      const auto stepped = times_each<kGroups>(groups.scales, token.steps);
      set_out(scales, stepped);
      scale_errors += squared(stepped);
      const auto add = [&](int which, Words dot, Floats scale) {
        sums[which] += __builtin_convertvector(dot, Floats) * scale;
      };
      if constexpr (Traits::kInPlace) {
#pragma GCC unroll 4
        for (int run = 0; run < 8; run += 2 * kChunks) {
          const Pairs even = read<Pairs>(groups.codes.bytes + 16 * run), odd = even >> 8;
          for (int high = 0; high < 2; ++high) {
            const uint16_t mask = 15 << 4 * high;
            const int16_t* counts = token.counts + 32 * (run + high * kChunks);
            add(high, dot_pairs(even & mask, counts) + dot_pairs(odd & mask, counts + 2 * kLanes),
                halves<2 * (kChunks - 1)>(scales + run + high));
          }
        }
      } else {
#pragma GCC unroll 8
        for (int run = 0; run < Block::kElements / 32; ++run) {
          const ByteCodes codes = groups.run(run) + Traits::kCentre;
          add(run % 2, dot_run<Traits>(*block, codes, token.counts + 32 * run),
              halves<Traits::kGroup == 16>(scales + 32 * run / Traits::kGroup));
        }
      }
      token.counts += Block::kElements, token.steps += kGroups, token.sums += kGroups;
    }
    const float added = total_of(offsets) * (Traits::kCentre ? -Traits::kCentre : 1);
    dots[row] = sum_of(sums[0] + sums[1]) + (Traits::kIsSigned ? 0 : added);
  }
  PerGroup errors = scale_errors * Traits::kCodeVariance + offset_errors;
  // Steps were divided by 16 where codes are too large.
  if constexpr (Traits::kInPlace) errors *= Octet{1, 256, 1, 256, 1, 256, 1, 256};
  if constexpr (Traits::kSignIsApart) errors *= 256;
  return total_of(errors) * Traits::kGroup / 12;  // a twelfth is the variance of a rounding
}
#endif

template <class Block, auto kDecode>
constexpr IntegerDot integer_dot() {
#ifdef __AVX2__
  if constexpr (HasGroups<Block, kDecode>) {
    using Traits = BlockTraits<Block, kDecode>;
    return {count_in_steps<Traits::kGroup, Traits::kInPlace, Traits::kSignIsApart>,
            dot_in_integers<Block, kDecode>};
  }
#endif
  return {};
}

}  // namespace
}  // namespace fusedops::cpu
