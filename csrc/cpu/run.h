// The CPU back end. Plans are simplified and not empty.
#pragma once

#include "core/affine.h"
#include "core/chain.h"

namespace fusedops::cpu {

void run(const AffineProblem& problem);
void run(const ChainProblem& problem);

// One element, rounded as the kernels would round it.
double read_scalar(const std::byte* data, DType dtype, bool in_float64);

}  // namespace fusedops::cpu
