// One token times packed codes, which go from the decoder straight into the sum.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/gguf.h"

namespace fusedops::cpu {
namespace {

template <int kElements, class Decoded>
inline void add_groups(const Decoded& groups, const float* x, Floats (&sums)[4]) {
  if constexpr (Decoded::kHasOffsets || Decoded::kLooksUp) {
    for_each_vector<kElements, /*kScaled=*/true>(groups, [&](int at, Floats values, float) {
      sums[at / kLanes % 4] += values * read<Floats>(x + at);
    });
  } else {  // it is less work to scale a few vectors' sum
    constexpr int kRun = kElements / Decoded::kCount == 16 ? 16 : 32;
    Floats part{};
    for_each_vector<kElements, /*kScaled=*/false>(groups, [&](int at, Floats codes, float scale) {
      const Floats term = codes * read<Floats>(x + at);
      part = at % kRun == 0 ? term : part + term;
      if ((at + kLanes) % kRun == 0) sums[at / kRun % 4] += part * scale;
    });
  }
}

template <class Block, auto kDecode>
[[gnu::flatten]] float dot_blocks(const void* source, const float* x, int64_t count) {
  const Block* block = static_cast<const Block*>(source);
  const Codebooks* books = HasGroups<Block, kDecode> ? nullptr : &codebooks();
  std::conditional_t<HasGroups<Block, kDecode>, Floats, Octet> sums[4] = {};
  for (; count > 0; count -= Block::kElements, ++block, x += Block::kElements) {
    prefetch_block(block);
    if constexpr (HasGroups<Block, kDecode>) {
      add_groups<Block::kElements>(kDecode(*block), x, sums);
    } else {
#ifdef __AVX2__
#pragma GCC unroll 32
#endif
      for (int o = 0; o < Block::kElements / 8; ++o) {
        sums[o % 4] += kDecode(*block, o, *books) * read<Octet>(x + 8 * o);
      }
    }
  }
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The lanes of the sum of `(code - zero) * x`.
template <DType kCodes>
inline Floats centred_dot(const char* codes, const float* x, int64_t count, float zero) {
  constexpr int kWidth = width_of(kCodes);
  const auto term = [&](int64_t at) {
    return (load<kCodes>(codes + at * kWidth) - zero) * read<Floats>(x + at);
  };
  Floats sums[4] = {};
  int64_t done = 0;
  for (; done + 4 * kLanes <= count; done += 4 * kLanes) {
    prefetch_ahead(codes + done * kWidth);
    for (int at = 0; at < 4; ++at) sums[at] += term(done + at * kLanes);
  }
  for (; done + kLanes <= count; done += kLanes) sums[0] += term(done);
  if (done < count) {
    const Floats last = load_rest<kCodes>(codes + done * kWidth, count - done) - zero;
    for (int lane = 0; done + lane < count; ++lane) sums[1][0] += last[lane] * x[done + lane];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <DType kDType>
float dot_floats(const void* values, const float* x, int64_t count) {
  return sum_of(centred_dot<kDType>(static_cast<const char*>(values), x, count, 0));
}

template <DType kCodes>
float dot(const void* source, const float* x, int64_t count, const Parameters& parameters) {
  const char* codes = static_cast<const char*>(source);
  const float *scale = static_cast<const float*>(parameters.scales),
              *zero = static_cast<const float*>(parameters.zeros);
  Floats total{};
  for (int64_t run = parameters.first_run; count > 0; run = parameters.run) {
    run = run < count ? run : count;
    total += centred_dot<kCodes>(codes, x, run, *zero++) * *scale++;
    count -= run, x += run, codes += run * width_of(kCodes);
  }
  return sum_of(total);
}

// The low four bits of each lane, less a whole number.
inline Floats nibbles_less(Words codes, Floats zero) {
#ifdef __AVX512F__
  return __builtin_shuffle(read<Floats>(kCounting.floats), codes) - zero;
#else
  // As floats, the subtraction would compete with the conversion for the same units.
  return __builtin_convertvector((codes & 15) - __builtin_convertvector(zero, Words), Floats);
#endif
}

// For weights that are contiguous along N. Each adds the nibbles of eight columns, times x, to the
// sums of `count` rows, a multiple of 128. `stride` leads to the next line of words. Zeros come off
// each nibble: off the sum, a large x on a weight of zero would leave only its rounding error.

// GPTQ: a word has all eight columns of a row.
void add_words_along_k(const std::byte* words, int64_t stride, const float* __restrict x,
                       const float* __restrict zeros, float* __restrict sums, int64_t count) {
  for (int64_t row = 0; row < count; row += kLanes) {
    __builtin_prefetch(words + 4 * row + 2 * stride);
    const Words codes = read<Words>(words + 4 * row);
    const Floats zero = read<Floats>(zeros + row);
    Floats sum = read<Floats>(sums + row);
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column)
      sum += nibbles_less(codes >> 4 * column, zero) * x[column];
    write(sums + row, sum);
  }
}

// AWQ: a word has one column of eight rows. Zeros and sums are in eight planes, one per nibble.
void add_words_along_n(const std::byte* words, int64_t stride, const float* __restrict x,
                       const float* __restrict zeros, float* __restrict sums, int64_t count) {
  const int64_t plane = count / 8;
  for (int64_t word = 0; word < plane; word += kLanes) {
    Floats totals[8], zeros_of[8];
    for (int nibble = 0; nibble < 8; ++nibble) {
      totals[nibble] = read<Floats>(sums + nibble * plane + word);
      zeros_of[nibble] = read<Floats>(zeros + nibble * plane + word);
    }
    for (int column = 0; column < 8; ++column) {
      __builtin_prefetch(words + 4 * word + (column + 8) * stride);
      const Words codes = read<Words>(words + 4 * word + column * stride);
#pragma GCC unroll 8
      for (int nibble = 0; nibble < 8; ++nibble) {
        totals[nibble] += nibbles_less(codes >> 4 * nibble, zeros_of[nibble]) * x[column];
      }
    }
    for (int nibble = 0; nibble < 8; ++nibble) write(sums + nibble * plane + word, totals[nibble]);
  }
}

}  // namespace
}  // namespace fusedops::cpu
