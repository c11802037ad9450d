// out = (input - zero) * scale: scale_mul and every dequantize op. Or its inverse: quantize.
#pragma once

#include <optional>

#include "core/layout.h"

namespace fusedops {

// The range that a quantized result is clamped to.
struct Limits {
  float lowest;
  float highest;
};

struct AffineProblem {
  Plan plan;
  std::optional<Limits> limits;  // if given: out = clamp(round(input / scale) + zero)

  bool in_float64() const {
    return !limits && (plan.operands[kInput].dtype == DType::Float64 ||
                       plan.operands[kOut].dtype == DType::Float64);
  }
};

// quantize_dynamic: the float32 scales are written first, and then used. There are no zeros.
struct DynamicProblem {
  Plan plan;
  Limits limits;
};

}  // namespace fusedops
