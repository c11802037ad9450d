#pragma once

#include "core/affine.h"
#include "cuda/launch.h"

namespace fusedops::cuda {

void add_launches(const AffineProblem& problem, Launches& launches);

// The `target` of triton_kernels/quantizing.py.
inline void add_target(Launch& launch, const Plan& plan, Limits limits) {
  launch.add(code_of(plan.operands[kInput].dtype), code_of(plan.operands[kOut].dtype),
             limits.lowest, limits.highest);
}

}  // namespace fusedops::cuda
