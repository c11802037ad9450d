// Which weights the product kernels can read, and in which of their format's forms.
#pragma once

#include "core/weight.h"

namespace fusedops::cuda {

// The kernels count in 32 bits, also a little past the ends.
inline constexpr int64_t kMostCount = (int64_t{1} << 31) - (1 << 24);

// Null if none fits. The kernel for a batch of many tokens takes fewer weights.
const Format::Product* form_of(const Weight& weight, bool for_batch);

}  // namespace fusedops::cuda
