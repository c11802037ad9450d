// out = (input - zero) * scale: scale_mul and every dequantize op.
#pragma once

#include "core/layout.h"

namespace fusedops {

struct AffineProblem {
  Plan plan;

  bool in_float64() const {
    return plan.operands[kInput].dtype == DType::Float64 ||
           plan.operands[kOut].dtype == DType::Float64;
  }
};

}  // namespace fusedops
