#pragma once

#include "core/affine.h"
#include "cuda/launch.h"

namespace fusedops::cuda {

void add_launches(const AffineProblem& problem, Launches& launches);

inline Target target_of(const Plan& plan, Limits limits) {
  return {.source = code_of(plan.operands[kInput].dtype),
          .dtype = code_of(plan.operands[kOut].dtype),
          .lowest = limits.lowest,
          .highest = limits.highest};
}

}  // namespace fusedops::cuda
