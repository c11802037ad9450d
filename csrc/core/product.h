// What `linear`, `linear_experts` and `embedding` ask of a back end.
#pragma once

#include "core/norm.h"
#include "core/weight.h"

namespace fusedops {

// Contiguous, and int32 or int64.
struct Ids {
  const std::byte* data = nullptr;
  DType dtype = DType::Unsupported;

  // On the host only.
  int64_t operator[](int64_t at) const {
    return dtype == DType::Int64 ? reinterpret_cast<const int64_t*>(data)[at]
                                 : reinterpret_cast<const int32_t*>(data)[at];
  }
};

// Turns x into `activation(x) * up`. The activation is `x * sigmoid(linear * x + cubic * x^3)`.
struct Gate {
  Matrix up;  // like x. Without it there is no gate
  double linear = 0, cubic = 0;
};

// A token is a row of `out`. Nothing is empty, and x, out and the bias have one dtype.
struct Product {
  Weight weight;  // with ids, a stack of one axis; else one matrix
  Matrix x;       // its rows are contiguous, and aligned to 16 bytes if their length allows
  Matrix out;
  Matrix bias;  // a row per matrix
  int64_t tokens = 0;
  int64_t per_row = 1;  // the neighbouring tokens that share a row of x
  Ids ids;              // each token's matrix
  bool batch_invariant = false;

  // In a replay. Only a GPU's kernel for one token takes a norm, a gate or a residual.
  bool is_settled = false;  // no recent kernel has written the weight or the bias
  Norm norm;
  Gate gate;
  const std::byte* residual = nullptr;  // contiguous. It is added to the rounded result

  bool has_neighbours() const { return norm.weight || gate.up.data || residual; }

  // Without one of these, many tokens may as well be multiplied by a dense copy of the weight.
  bool needs_fusion() const { return ids.data || batch_invariant; }
};

// Products that differ only in their weights, biases and results. At most kLinearMembers.
using ProductGroup = std::vector<Product>;

// A product with ids that a GPU's tensor cores cannot take.
struct ScalarProduct {
  const Product& product;
};

// One matrix, to the weight's result as FP8 with a float32 scale for each row.
struct Requantization {
  Weight weight;
  std::byte* scales;
};

// The rows that `ids` name, to the rows of the weight's result.
struct RowLookup {
  Weight weight;
  Ids ids;
  int64_t count = 0;
};

// On the host only.
inline void check_ids(const RowLookup& lookup) {
  for (int64_t at = 0; at < lookup.count; ++at) {
    if (const int64_t id = lookup.ids[at]; id < 0 || id >= lookup.weight.N) {
      fail("ids has the value ", id, ", but the weight has ", lookup.weight.N, " rows");
    }
  }
}

}  // namespace fusedops
