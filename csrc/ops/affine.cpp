// scale_mul and the dequantize ops: each checks its arguments and states one AffineProblem.
#include "core/affine.h"

#include <algorithm>

#include "ops/parameters.h"

namespace fusedops {
namespace {

using enum DType;

DType product_dtype(const Call& call, const Tensor& x, OptionalDType out_dtype) {
  const bool keeps = dtypes::kWideFloats.contains(x.dtype);
  return call.result_dtype(out_dtype, keeps ? x.dtype : Float32);
}

void scale_mul(Call& call, Tensor& x, double& scale, OptionalDType& out_dtype) {
  call.input(x, "x", dtypes::kReal);
  AffineProblem problem{Plan(x.sizes)};
  problem.plan.operands[kScale].constant = scale;
  call.run(problem, x.sizes, product_dtype(call, x, out_dtype));
}

std::vector<int64_t> broadcast_shape(const Tensor& x, const Tensor& scale) {
  std::vector<int64_t> shape(std::max(x.rank(), scale.rank()), 1);
  std::ranges::copy_backward(x.sizes, shape.end());
  auto size = shape.end() - scale.rank();
  for (int64_t other : scale.sizes) {
    if (*size == 1) *size = other;
    if (other != 1 && other != *size) {
      fail("scale has shape ", scale.sizes, ", which does not broadcast with x (shape ", x.sizes,
           ")");
    }
    ++size;
  }
  return shape;
}

void scale_mul_tensor(Call& call, Tensor& x, Tensor& scale, OptionalDType& out_dtype) {
  call.input(x, "x", dtypes::kReal);
  call.parameter(scale, "scale", dtypes::kScales);
  const std::vector<int64_t> shape = broadcast_shape(x, scale);
  const DType dtype = product_dtype(call, x, out_dtype);
  AffineProblem problem{Plan(shape)};
  bind_parameter(problem.plan, kScale, scale, x.dtype == Float64 || dtype == Float64);
  call.run(problem, shape, dtype, /*leaders=*/2);
}

DType take_codes(Call& call, Tensor& q, OptionalDType out_dtype) {
  call.input(q, "q", dtypes::kQuantized);
  return call.result_dtype(out_dtype, Float32);
}

void dequantize_per_tensor(Call& call, Tensor& q, Tensor& scale, OptionalTensor& zero_point,
                           OptionalDType& out_dtype) {
  const DType dtype = take_codes(call, q, out_dtype);
  call.run(AffineProblem{per_tensor(call, q, scale, zero_point, dtype == Float64)}, q.sizes, dtype);
}

void dequantize_per_channel(Call& call, Tensor& q, Tensor& scales, OptionalTensor& zero_points,
                            int64_t& axis, OptionalDType& out_dtype) {
  const DType dtype = take_codes(call, q, out_dtype);
  call.run(AffineProblem{per_channel(call, q, scales, zero_points, axis)}, q.sizes, dtype);
}

void dequantize_per_block(Call& call, Tensor& q, Tensor& scales, OptionalTensor& zero_points,
                          std::vector<int64_t>& block_size, OptionalDType& out_dtype) {
  const DType dtype = take_codes(call, q, out_dtype);
  call.run(AffineProblem{per_block(call, q, scales, zero_points, block_size)}, q.sizes, dtype);
}

void register_ops(torch::stable::detail::StableLibrary& library) {
  register_op<"scale_mul", scale_mul>(library);
  register_op<"scale_mul_tensor", scale_mul_tensor>(library);
  register_op<"dequantize_per_tensor", dequantize_per_tensor>(library);
  register_op<"dequantize_per_channel", dequantize_per_channel>(library);
  register_op<"dequantize_per_block", dequantize_per_block>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { register_ops(library); }

}  // namespace fusedops
