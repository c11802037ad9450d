// Where the scales and zero points of the quantize and dequantize ops lie in a plan.
#pragma once

#include "ops/call.h"

namespace fusedops {

// A single value on the host travels as a constant, so it also serves a GPU input.
void bind_parameter(Plan& plan, Role role, const Tensor& tensor, bool in_float64);

// Each checks the parameters of the input `x`, and returns a plan with them bound.
Plan per_tensor(Call& call, const Tensor& x, Tensor& scale, OptionalTensor& zero_point,
                bool in_float64);
Plan per_channel(Call& call, const Tensor& x, Tensor& scales, OptionalTensor& zero_points,
                 int64_t axis);
Plan per_block(Call& call, const Tensor& x, Tensor& scales, OptionalTensor& zero_points,
               Ints block_size);

// Checks `block_size`, and returns the number of blocks along each dimension.
std::vector<int64_t> count_blocks(const Tensor& x, Ints block_size);
Plan plan_in_blocks(const Tensor& x, Ints block_size);

}  // namespace fusedops
