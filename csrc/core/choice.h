// What the ops that choose among scores ask of a back end.
#pragma once

#include "core/facts.h"
#include "core/tensor.h"

namespace fusedops {

// A mixture's router. Tensors are contiguous, and not empty.
struct ExpertChoice {
  DType dtype;
  int64_t tokens, experts, columns, chosen;
  const std::byte *x, *weight, *bias;
  bool takes_softmax;
  std::byte*
      arrivals;  // an int32 zero for each token. A GPU counts in them, and leaves zeros again
  std::byte *scores, *ids;
};

// Top-k or top-p, on rows of float32. The result is contiguous, and not empty.
struct Truncation {
  int64_t rows, length, row_stride;
  const float* scores;
  float* result;
  int64_t count;  // of the scores that stay, with their ties; or 0 for top-p
  float dropped_share;
};

}  // namespace fusedops
