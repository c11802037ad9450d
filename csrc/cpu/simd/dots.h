// One token times packed codes, which go from the decoder straight into the sum.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/byte_dots.h"
#include "cpu/simd/gguf.h"

namespace fusedops::cpu {
namespace {

#ifdef __AVX512F__
using Widest = TwoOctets;
#else
using Widest = int;
#endif

template <class Block, auto kDecode>
[[gnu::flatten]] float dot_blocks(const void* source, const float* x, int64_t count) {
  const Block* block = static_cast<const Block*>(source);
#ifdef FUSEDOPS_BYTE_DOTS
  if constexpr (HasByteDot<Block>) return dot_bytes(block, x, count);
#endif
  const Codebooks& books = codebooks();
  using Values = decltype(kDecode(*block, Widest{}, books));
  constexpr int kOctets = sizeof(Values) / sizeof(Octet);
  Values sums[4] = {};
  for (; count > 0; count -= Block::kElements, ++block, x += Block::kElements) {
    for (size_t line = 0; line < sizeof(Block); line += 64) {
      prefetch_ahead(reinterpret_cast<const char*>(block) + line);
    }
#ifdef __AVX2__
#pragma GCC unroll 32
#endif
    for (int o = 0; o < Block::kElements / 8; o += kOctets) {
      sums[o / kOctets % 4] += kDecode(*block, Widest{o}, books) * read<Values>(x + 8 * o);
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
    char padded[sizeof(Floats)] = {};
    std::memcpy(padded, codes + done * kWidth, (count - done) * kWidth);
    const Floats last = load<kCodes>(padded) - zero;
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

// The low four bits of each lane.
inline Floats nibble_values(Words codes) {
#ifdef __AVX512F__
  return __builtin_shuffle(Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, codes);
#else
  return __builtin_convertvector(codes & 15, Floats);
#endif
}

// Groups are multiples of kRun. Without levels, a nibble counts from its group's zero.
template <int kRun, bool kHasLevels>
float dot_nibbles_by(const char* in, const float* x, int64_t count, const Parameters& parameters,
                     bool high_first, const float* levels) {
  const float *scale = static_cast<const float*>(parameters.scales),
              *zero = static_cast<const float*>(parameters.zeros);
  const Codes shifts = (kLane ^ int(high_first)) * 4;
#ifdef __AVX512F__
  using Values = Floats;
  const Codes twice[] = {shifts, shifts};
  const Words both = read<Words>(twice);
  const Floats table =
      kHasLevels ? read<Floats>(levels)
                 : nibble_values(Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
  const auto values_at = [&](const char* at) {
    const Words words =
        Words(_mm512_mask_set1_epi32(_mm512_set1_epi32(read<int>(at)), 0xFF00, read<int>(at + 4)));
    return __builtin_shuffle(kHasLevels ? table : table - *zero, words >> both);
  };
#else
  using Values = Octet;
  const auto values_at = [&](const char* at) {
    const Codes codes = shifted(read<uint32_t>(at), shifts) & 15;
    return kHasLevels ? look_up(levels, codes) : floats(codes) - *zero;
  };
#endif
  constexpr int kWidth = sizeof(Values) / sizeof(float);
  Values total{};
  for (int64_t left = parameters.first_run; count > 0; count -= kRun, in += kRun / 2, x += kRun) {
    prefetch_ahead(in);
    Values part = values_at(in) * read<Values>(x);
#pragma GCC unroll 8
    for (int at = kWidth; at < kRun; at += kWidth)
      part += values_at(in + at / 2) * read<Values>(x + at);
    total += part * *scale;
    if ((left -= kRun) == 0) left = parameters.run, ++scale, ++zero;
  }
  return sum_of(total);
}

// The count and the runs are multiples of 16.
float dot_nibbles(const void* nibbles, const float* x, int64_t count, const Parameters& parameters,
                  bool high_first, const float* levels) {
  const int64_t sizes = count | parameters.first_run | parameters.run;
#ifdef FUSEDOPS_BYTE_DOTS
  if (levels && sizes % 32 == 0) {
    return dot_levels(static_cast<const char*>(nibbles), x, count, parameters,
                      {levels, high_first});
  }
#endif
  const auto by = [&]<bool kHasLevels>() {
    return sizes % 64 == 0   ? dot_nibbles_by<64, kHasLevels>
           : sizes % 32 == 0 ? dot_nibbles_by<32, kHasLevels>
                             : dot_nibbles_by<16, kHasLevels>;
  };
  return (levels ? by.operator()<true>() : by.operator()<false>())(
      static_cast<const char*>(nibbles), x, count, parameters, high_first, levels);
}

// For weights that are contiguous along N. Each adds the nibbles of eight columns, times x, to the
// sums of `count` rows, a multiple of 128. `stride` leads to the next line of words.

// GPTQ: a word has all eight columns of a row.
void add_words_along_k(const std::byte* words, int64_t stride, const float* __restrict x,
                       float* __restrict sums, int64_t count) {
  for (int64_t row = 0; row < count; row += kLanes) {
    __builtin_prefetch(words + 4 * row + 2 * stride);
    const Words codes = read<Words>(words + 4 * row);
    Floats sum = read<Floats>(sums + row);
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column)
      sum += nibble_values(codes >> 4 * column) * x[column];
    write(sums + row, sum);
  }
}

// AWQ: a word has one column of eight rows. The sums are in eight planes, one per nibble.
void add_words_along_n(const std::byte* words, int64_t stride, const float* __restrict x,
                       float* __restrict sums, int64_t count) {
  const int64_t plane = count / 8;
  for (int64_t word = 0; word < plane; word += kLanes) {
    Floats own[8];
    for (int nibble = 0; nibble < 8; ++nibble)
      own[nibble] = read<Floats>(sums + nibble * plane + word);
    for (int column = 0; column < 8; ++column) {
      __builtin_prefetch(words + 4 * word + (column + 8) * stride);
      const Words codes = read<Words>(words + 4 * word + column * stride);
#pragma GCC unroll 8
      for (int nibble = 0; nibble < 8; ++nibble)
        own[nibble] += nibble_values(codes >> 4 * nibble) * x[column];
    }
    for (int nibble = 0; nibble < 8; ++nibble) write(sums + nibble * plane + word, own[nibble]);
  }
}

}  // namespace
}  // namespace fusedops::cpu
