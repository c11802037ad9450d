// Several tokens times a decoded panel, added to `sums`. A token's bits do not depend on the
// others.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

// Calls `tile` for kMost tokens at a time, and then for the rest, with their number as a constant.
template <int kMost>
inline void for_token_tiles(int64_t first, int64_t tokens, auto tile) {
  for (; first + kMost <= tokens; first += kMost) tile.template operator()<kMost>(first);
  if constexpr (kMost > 1) for_token_tiles<kMost - 1>(first, tokens, tile);
}

// The tiles' sizes are such that their sums just fit the registers.
void multiply_rows(const Panel& panel, const float* const* xs, int64_t tokens, float* sums) {
  for_token_tiles<kLanes == 16 ? 6 : 3>(0, tokens, [&]<int kTokens>(int64_t first) {
    Floats partial[kTokens][Panel::kRows] = {};
    for (int64_t at = 0; at < panel.length; at += kLanes) {
      Floats x[kTokens];
#pragma GCC unroll 6
      for (int token = 0; token < kTokens; ++token)
        x[token] = read<Floats>(xs[first + token] + panel.first_column + at);
#pragma GCC unroll 4
      for (int row = 0; row < Panel::kRows; ++row) {
        const Floats weights = read<Floats>(panel.lines + row * panel.stride + at);
#pragma GCC unroll 6
        for (int token = 0; token < kTokens; ++token)
          partial[token][row] = multiply_add(weights, x[token], partial[token][row]);
      }
    }
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token) {
#pragma GCC unroll 4
      for (int row = 0; row < Panel::kRows; ++row)
        sums[(first + token) * Panel::kSumsPerToken + row] += sum_of(partial[token][row]);
    }
  });
}

void multiply_columns(const Panel& panel, const float* const* xs, int64_t tokens, float* sums) {
  constexpr int kVectors = kLanes == 16 ? 4 : 2;
  for_token_tiles<6>(0, tokens, [&]<int kTokens>(int64_t first) {
    for (int64_t row = 0; row < panel.length; row += kVectors * kLanes) {
      Floats partial[kTokens][kVectors] = {};
      for (int64_t line = 0; line < panel.count; ++line) {
#pragma GCC unroll 6
        for (int token = 0; token < kTokens; ++token) {
          const Floats x = broadcast(xs[first + token][panel.first_column + line]);
#pragma GCC unroll 4
          for (int at = 0; at < kVectors; ++at) {
            const Floats weights =
                read<Floats>(panel.lines + line * panel.stride + row + at * kLanes);
            partial[token][at] = multiply_add(weights, x, partial[token][at]);
          }
        }
      }
#pragma GCC unroll 6
      for (int token = 0; token < kTokens; ++token) {
#pragma GCC unroll 4
        for (int at = 0; at < kVectors; ++at) {
          float* sum = sums + (first + token) * Panel::kSumsPerToken + row + at * kLanes;
          write(sum, read<Floats>(sum) + partial[token][at]);
        }
      }
    }
  });
}

}  // namespace
}  // namespace fusedops::cpu
