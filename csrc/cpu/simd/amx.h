// A tile of tokens times a panel, in bfloat16 pairs, on Intel's matrix registers. They are
// named in assembly, so that the compiler may not use them anywhere else.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

#ifdef __AVX512F__
template <int kRegister>
inline void load_matrix(const float* words, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(words), "r"(stride), "i"(kRegister)
               : "memory");
}

template <int kRegister>
inline void store_matrix(float* words, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(words), "r"(stride), "i"(kRegister)
               : "memory");
}

template <int kSums, int kWeights, int kTokens>
inline void add_product() {
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(kTokens), "i"(kWeights), "i"(kSums));
}

// Eight registers of 16 x 16 words.
struct alignas(64) MatrixShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// 16 x 16 words of a panel, as transpose.h does it.
inline void turn_square(const float* in, float* out) {
  constexpr Words kZip = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  Words lines[16], zipped[16];
#pragma GCC unroll 16
  for (int at = 0; at < 16; ++at) lines[at] = read<Words>(in + at * TokenTile::kLineStride);
#pragma GCC unroll 4
  for (int pass = 0; pass < 4; ++pass) {
#pragma GCC unroll 16
    for (int at = 0; at < 16; ++at) {
      zipped[at] = __builtin_shuffle(lines[at / 2], lines[at / 2 + 8], kZip + at % 2 * 8);
    }
#pragma GCC unroll 16
    for (int at = 0; at < 16; ++at) lines[at] = zipped[at];
  }
#pragma GCC unroll 16
  for (int at = 0; at < 16; ++at) write(out + at * TokenTile::kMostColumns, lines[at]);
}

// Registers 0 to 2 have sums, 3 to 5 their weights, and 6 the tokens.
void multiply_matrices(const TokenTile& tile) {
  static constexpr MatrixShapes kShapes;
  static_assert(TokenTile::kRows == 3 * 16);
  const auto for_thirds = [](auto step) {
    step.template operator()<0>(), step.template operator()<1>(), step.template operator()<2>();
  };
  // The registers take weights as rows, so a panel of columns is turned, a square at a time.
  alignas(64) float turned[TokenTile::kRows][TokenTile::kMostColumns];
  const int64_t stride = tile.by_columns ? TokenTile::kMostColumns : TokenTile::kLineStride;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
  for (int64_t top = 0; top < tile.rows; top += TokenTile::kRows) {
    const float* const weights = tile.by_columns ? turned[0] : tile.weights + top * stride;
    for (int64_t word = 0; tile.by_columns && word < tile.depth; word += 16) {
      for (int row = 0; row < TokenTile::kRows; row += 16) {
        turn_square(tile.weights + word * TokenTile::kLineStride + top + row, &turned[row][word]);
      }
    }
    for (int64_t token = 0; token < tile.tokens; token += 16) {
      const auto sums = [&](int third) {
        return tile.sums + (top + 16 * third) * tile.tokens + token;
      };
      for_thirds([&]<int kThird> { load_matrix<kThird>(sums(kThird), tile.tokens); });
      for (int64_t word = 0; word < tile.depth; word += 16) {
        load_matrix<6>(tile.x + word * tile.tokens + token, tile.tokens);
        for_thirds([&]<int kThird> {
          load_matrix<3 + kThird>(weights + 16 * kThird * stride + word, stride);
          add_product<kThird, 3 + kThird, 6>();
        });
      }
      for_thirds([&]<int kThird> { store_matrix<kThird>(sums(kThird), tile.tokens); });
    }
  }
  asm volatile("tilerelease");
}
#endif

}  // namespace
}  // namespace fusedops::cpu
