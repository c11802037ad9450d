// Which form of its decoder in triton_kernels/decode/ can read a weight.
#pragma once

#include "core/weight.h"
#include "cuda/launch.h"

namespace fusedops::cuda {

// The aligned variants count the inputs' bytes, and a stream's bits, in 32 bits.
inline constexpr int64_t kMostOffset = UINT32_MAX;

// Whether an aligned variant can read each matrix of the stack.
bool has_aligned_inputs(const Weight& weight);

// Whether eight neighbours, in a row or in a column, are one aligned vector.
bool has_vectors(const Weight& weight, int slot, bool columns);

// For any strides. It reads an element at a time.
Decode unaligned_variant(const Weight& weight);

// The aligned variant in which a thread decodes eight neighbours of one row.
Decode aligned_by_row(const Weight& weight);

}  // namespace fusedops::cuda
