// scale_mul and the dequantize ops: each checks its arguments and states one AffineProblem.
#include "core/affine.h"

#include <algorithm>

#include "ops/call.h"

namespace fusedops {
namespace {

using enum DType;
using OptionalTensor = std::optional<Tensor>;
using OptionalDType = std::optional<DType>;

constexpr DTypeSet kReal = DTypeSet::range(Bool, Float64);
constexpr DTypeSet kQuantized{UInt8, Int8, UInt16, Int16, Int32, E4M3, E5M2};
constexpr DTypeSet kScales = DTypeSet::range(E4M3, Float64);
constexpr DTypeSet kZeroPoints = DTypeSet::range(UInt8, Float64);
constexpr DTypeSet kResults{E4M3, E5M2, Float16, BFloat16, Float32, Float64};

DType product_dtype(const Call& call, const Tensor& x, OptionalDType out_dtype) {
  const bool keeps = DTypeSet::range(Float16, Float64).contains(x.dtype);
  return call.result_dtype(out_dtype, keeps ? x.dtype : Float32, kResults);
}

// A single value on the host travels as a constant, so it also serves a GPU input.
void bind_parameter(Plan& plan, Role role, const Tensor& tensor, bool in_float64) {
  if (tensor.numel == 1 && tensor.device.is_cpu()) {
    plan.operands[role].constant = cpu::read_scalar(tensor.data, tensor.dtype, in_float64);
  } else {
    plan.bind(role, tensor);
  }
}

void scale_mul(Call& call, Tensor& x, double& scale, OptionalDType& out_dtype) {
  call.input(x, "x", kReal);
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
  call.input(x, "x", kReal);
  call.parameter(scale, "scale", kScales);
  const std::vector<int64_t> shape = broadcast_shape(x, scale);
  const DType dtype = product_dtype(call, x, out_dtype);
  AffineProblem problem{Plan(shape)};
  bind_parameter(problem.plan, kScale, scale, x.dtype == Float64 || dtype == Float64);
  call.run(problem, shape, dtype, /*leaders=*/2);
}

// `place` checks a parameter's shape and binds it.
template <class Place>
void dequantize(Call& call, Tensor& q, Tensor& scales, OptionalTensor& zero_points,
                OptionalDType out_dtype, Place place) {
  const DType dtype = call.result_dtype(out_dtype, Float32, kResults);
  AffineProblem problem{Plan(q.sizes)};
  place(problem.plan, kScale, scales, dtype == Float64);
  if (zero_points) place(problem.plan, kZero, *zero_points, dtype == Float64);
  call.run(problem, q.sizes, dtype);
}

void take_operands(Call& call, Tensor& q, Tensor& scales, OptionalTensor& zero_points) {
  call.input(q, "q", kQuantized);
  call.input(scales, "scales", kScales);
  if (zero_points) call.input(*zero_points, "zero_points", kZeroPoints);
}

void dequantize_per_tensor(Call& call, Tensor& q, Tensor& scale, OptionalTensor& zero_point,
                           OptionalDType& out_dtype) {
  call.input(q, "q", kQuantized);
  call.parameter(scale, "scale", kScales);
  if (zero_point) call.parameter(*zero_point, "zero_point", kZeroPoints);
  dequantize(call, q, scale, zero_point, out_dtype,
             [](Plan& plan, Role role, Tensor& tensor, bool in_float64) {
               if (tensor.numel != 1) {
                 fail(tensor.name, " must have one element, but has shape ", tensor.sizes);
               }
               tensor.sizes = tensor.strides = {};
               bind_parameter(plan, role, tensor, in_float64);
             });
}

// The stride between channels of a vector, which may carry dimensions of size 1.
int64_t channel_stride(const Tensor& tensor, const Tensor& q, int64_t axis) {
  if (std::ranges::count(tensor.sizes, 1) < tensor.rank() - 1) {
    fail(tensor.name, " must be a vector, apart from dimensions of size 1, but has shape ",
         tensor.sizes);
  }
  if (tensor.numel != q.sizes[axis]) {
    const int64_t fitting = std::ranges::find(q.sizes, tensor.numel) - q.sizes.begin();
    fail(tensor.name, " has ", tensor.numel, " elements, but q has ", q.sizes[axis], " along axis ",
         axis, " (shape ", q.sizes, ")",
         fitting < q.rank() ? concat("; did you mean axis=", fitting, "?") : "");
  }
  for (int64_t dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.sizes[dim] != 1) return tensor.strides[dim];
  }
  return 0;
}

void dequantize_per_channel(Call& call, Tensor& q, Tensor& scales, OptionalTensor& zero_points,
                            int64_t& axis, OptionalDType& out_dtype) {
  take_operands(call, q, scales, zero_points);
  if (axis < -q.rank() || axis >= q.rank()) {
    fail("axis ", axis, " is out of range for q (shape ", q.sizes, ")");
  }
  const int64_t channels = axis < 0 ? axis + q.rank() : axis;
  dequantize(call, q, scales, zero_points, out_dtype,
             [&](Plan& plan, Role role, Tensor& tensor, bool) {
               plan.dims[channels].strides[role] = channel_stride(tensor, q, channels);
               plan.operands[role] = {tensor.data, tensor.dtype};
             });
}

void dequantize_per_block(Call& call, Tensor& q, Tensor& scales, OptionalTensor& zero_points,
                          std::vector<int64_t>& block_size, OptionalDType& out_dtype) {
  take_operands(call, q, scales, zero_points);
  if (block_size.size() != q.sizes.size() ||
      std::ranges::any_of(block_size, [](int64_t block) { return block < 1; })) {
    fail("block_size is ", block_size, ", but needs one positive entry per dimension of q (shape ",
         q.sizes, ")");
  }
  std::vector<int64_t> blocks(q.rank());
  std::ranges::transform(q.sizes, block_size, blocks.begin(), ceil_div);
  dequantize(call, q, scales, zero_points, out_dtype,
             [&](Plan& plan, Role role, Tensor& tensor, bool) {
               if (!std::ranges::equal(tensor.sizes, blocks)) {
                 fail(tensor.name, " has shape ", tensor.sizes, ", but q (shape ", q.sizes,
                      ") in blocks of ", block_size, " needs ", blocks);
               }
               plan.bind(role, tensor);
               for (int64_t dim = 0; dim < q.rank(); ++dim) plan.dims[dim].block = block_size[dim];
             });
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
