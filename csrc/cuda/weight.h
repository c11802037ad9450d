// A packed weight as kernels take it.
#pragma once

#include "core/weight.h"
#include "cuda/launch.h"

namespace fusedops::cuda {

// Whether every row of a part, or every column, starts at a multiple of `bytes`.
bool is_aligned(const Weight& weight, int slot, int64_t bytes, bool columns = false);

// The bytes that one matrix of a part spans.
int64_t matrix_extent(const Weight& weight, int slot);

// Of the codes.
int64_t row_bytes(const Weight& weight);

// `stack` is the axis that the kernel steps along, and `unit` what it counts a group's columns in.
PackedWeight argument_of(const Weight& weight, const Parts& parts, const StackAxis& stack,
                         int64_t unit, int device);

}  // namespace fusedops::cuda
