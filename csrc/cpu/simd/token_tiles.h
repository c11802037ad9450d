// A tile of tokens times a decoded panel. The tokens lie along the lanes and each weight is
// broadcast, so no sum crosses lanes, and the panel's lines may be rows or columns.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

struct OfFloats {
  static Floats add(Floats sums, Floats a, Floats b) { return multiply_add(a, b, sums); }
};

#ifdef __AVX512F__
// As assembly, so that the compiler may not use these instructions anywhere else.
struct OfPairs {
  static Floats add(Floats sums, Floats a, Floats b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

inline Pairs to_bfloat16(Floats first, Floats second) {
  Pairs both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

// Both of these take whole multiples of 32 values.
void pair_neighbours(const float* line, int64_t count, float* words) {
  for (int64_t at = 0; at < count; at += 32) {
    write(words + at / 2, to_bfloat16(read<Floats>(line + at), read<Floats>(line + at + 16)));
  }
}

void pair_lines(const float* first, const float* second, int64_t count, float* words) {
  const Pairs order =
      Pairs(Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16));
  for (int64_t at = 0; at < count; at += 16) {
    const Pairs both = to_bfloat16(read<Floats>(first + at), read<Floats>(second + at));
    write(words + at, __builtin_shuffle(both, order));
  }
}
#endif

// The sums of a step just fit the registers.
template <class Multiplier, int kVectors, bool kByColumns>
void multiply_tile(const TokenTile& tile) {
  constexpr int kRows = kLanes == 16 || kVectors == 1 ? 12 : 6, kTokens = kVectors * kLanes;
  static_assert(TokenTile::kRows % kRows == 0);
  constexpr int64_t kRowStride = kByColumns ? 1 : TokenTile::kLineStride;
  constexpr int64_t kStep = kByColumns ? TokenTile::kLineStride : 1;
  // The x after this tile's is fetched a little with each step.
  uintptr_t next = reinterpret_cast<uintptr_t>(tile.x + tile.depth * kTokens);
  const int64_t fetched = 4 * kTokens * kRows / tile.rows;
  for (int64_t top = 0; top < tile.rows; top += kRows) {
    Floats sums[kRows][kVectors] = {};
    const float *weights = tile.weights + top * kRowStride, *x = tile.x;
#pragma GCC unroll 2
    for (int64_t left = tile.depth; left > 0; --left, weights += kStep, x += kTokens) {
      __builtin_prefetch(reinterpret_cast<const void*>(next += fetched), 0, 2);
      Floats tokens[kVectors];
      for (int at = 0; at < kVectors; ++at) tokens[at] = read<Floats>(x + at * kLanes);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Floats weight = Floats(Words{} + read<int32_t>(weights + row * kRowStride));
        for (int at = 0; at < kVectors; ++at) {
          sums[row][at] = Multiplier::add(sums[row][at], weight, tokens[at]);
        }
      }
    }
    float* const totals = tile.sums + top * kTokens;
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      for (int at = 0; at < kVectors; ++at) {
        float* total = totals + row * kTokens + at * kLanes;
        write(total, read<Floats>(total) + sums[row][at]);
      }
    }
  }
}

template <class Multiplier>
void multiply_tile(const TokenTile& tile) {
  const auto by = [&]<int kVectors>() {
    return tile.by_columns ? multiply_tile<Multiplier, kVectors, true>(tile)
                           : multiply_tile<Multiplier, kVectors, false>(tile);
  };
  tile.tokens == kLanes ? by.template operator()<1>() : by.template operator()<2>();
}

}  // namespace
}  // namespace fusedops::cpu
