// What the two ways to multiply by a packed weight share. Both sum in float32, and give each thread
// some of the weight's rows for all tokens.
#pragma once

#include "core/product.h"
#include "cpu/kernels.h"

namespace fusedops::cpu {

// Tokens that share a matrix. It is -1 for those whose id names none.
struct Batch {
  int64_t matrix;
  Ints tokens;
};

struct Multiplication {
  const Product& product;
  const Weight& by_lines;  // the weight as a LineDecoder takes it
  const Kernels& kernels;
  TileUnit unit;

  bool has_pairs() const { return unit != TileUnit::Floats; }
  const std::byte* x_of(int64_t token) const {
    return product.x.data + token / product.per_row * product.x.row_stride;
  }

  // Adds the bias to the sums of `rows` rows from `top` on, and writes them out. Those of the
  // batch's tokens lie `stride` apart.
  void store(const Batch& batch, int64_t top, int64_t rows, float* sums, int64_t stride) const;
};

inline constexpr int64_t kMostFewTokens = 64, kMostManyTokens = 512;  // in a batch

// The jobs are those of a group. With `batch_invariant`, a token's bits do not depend on the
// others.
void multiply_few(std::span<const Multiplication> jobs, std::span<const Batch> batches);
void multiply_many(const Multiplication& job, const Batch& batch);

}  // namespace fusedops::cpu
