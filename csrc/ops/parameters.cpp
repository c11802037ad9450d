#include "ops/parameters.h"

#include <algorithm>

namespace fusedops {
namespace {

template <class Place>
void for_each_parameter(Tensor& scales, OptionalTensor& zero_points, Place place) {
  place(kScale, scales);
  if (zero_points) place(kZero, *zero_points);
}

void take_parameters(Call& call, Tensor& scales, OptionalTensor& zero_points) {
  call.input(scales, "scales", dtypes::kScales);
  if (zero_points) call.input(*zero_points, "zero_points", dtypes::kZeroPoints);
}

// The stride between channels of a vector, which may carry dimensions of size 1.
int64_t channel_stride(const Tensor& tensor, const Tensor& x, int64_t axis) {
  if (std::ranges::count(tensor.sizes, 1) < tensor.rank() - 1) {
    fail(tensor.name, " must be a vector, apart from dimensions of size 1, but has shape ",
         tensor.sizes);
  }
  if (tensor.numel != x.sizes[axis]) {
    const int64_t fitting = std::ranges::find(x.sizes, tensor.numel) - x.sizes.begin();
    fail(tensor.name, " has ", tensor.numel, " elements, but ", x.name, " has ", x.sizes[axis],
         " along axis ", axis, " (shape ", x.sizes, ")",
         fitting < x.rank() ? concat("; did you mean axis=", fitting, "?") : "");
  }
  for (int64_t dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.sizes[dim] != 1) return tensor.strides[dim];
  }
  return 0;
}

}  // namespace

void bind_parameter(Plan& plan, Role role, const Tensor& tensor, bool in_float64) {
  if (tensor.numel == 1 && tensor.device.is_cpu()) {
    plan.operands[role].constant = cpu::read_scalar(tensor.data, tensor.dtype, in_float64);
  } else {
    plan.bind(role, tensor);
  }
}

Plan per_tensor(Call& call, const Tensor& x, Tensor& scale, OptionalTensor& zero_point,
                bool in_float64) {
  call.parameter(scale, "scale", dtypes::kScales);
  if (zero_point) call.parameter(*zero_point, "zero_point", dtypes::kZeroPoints);
  Plan plan(x.sizes);
  for_each_parameter(scale, zero_point, [&](Role role, Tensor& tensor) {
    if (tensor.numel != 1) {
      fail(tensor.name, " must have one element, but has shape ", tensor.sizes);
    }
    tensor.sizes = tensor.strides = {};
    bind_parameter(plan, role, tensor, in_float64);
  });
  return plan;
}

Plan per_channel(Call& call, const Tensor& x, Tensor& scales, OptionalTensor& zero_points,
                 int64_t axis) {
  take_parameters(call, scales, zero_points);
  if (axis < -x.rank() || axis >= x.rank()) {
    fail("axis ", axis, " is out of range for ", x.name, " (shape ", x.sizes, ")");
  }
  const int64_t channels = axis < 0 ? axis + x.rank() : axis;
  Plan plan(x.sizes);
  for_each_parameter(scales, zero_points, [&](Role role, Tensor& tensor) {
    plan.dims[channels].strides[role] = channel_stride(tensor, x, channels);
    plan.operands[role] = {tensor.data, tensor.dtype};
  });
  return plan;
}

std::vector<int64_t> count_blocks(const Tensor& x, Ints block_size) {
  if (block_size.size() != x.sizes.size() ||
      std::ranges::any_of(block_size, [](int64_t block) { return block < 1; })) {
    fail("block_size is ", block_size, ", but needs one positive entry per dimension of ", x.name,
         " (shape ", x.sizes, ")");
  }
  std::vector<int64_t> counts(x.rank());
  std::ranges::transform(x.sizes, block_size, counts.begin(), ceil_div);
  return counts;
}

Plan plan_in_blocks(const Tensor& x, Ints block_size) {
  Plan plan(x.sizes);
  for (int64_t dim = 0; dim < x.rank(); ++dim) plan.dims[dim].block = block_size[dim];
  return plan;
}

Plan per_block(Call& call, const Tensor& x, Tensor& scales, OptionalTensor& zero_points,
               Ints block_size) {
  take_parameters(call, scales, zero_points);
  const std::vector<int64_t> counts = count_blocks(x, block_size);
  Plan plan = plan_in_blocks(x, block_size);
  for_each_parameter(scales, zero_points, [&](Role role, Tensor& tensor) {
    if (!std::ranges::equal(tensor.sizes, counts)) {
      fail(tensor.name, " has shape ", tensor.sizes, ", but ", x.name, " (shape ", x.sizes,
           ") in blocks of ", block_size, " needs ", counts);
    }
    plan.bind(role, tensor);
  });
  return plan;
}

}  // namespace fusedops
