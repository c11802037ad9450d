#include "core/checks.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace fusedops {
namespace {

// The bytes that a tensor covers within each `period`, leaving out steps of whole periods.
int64_t footprint(const Tensor& tensor, int64_t period) {
  const int width = width_of(tensor.dtype);
  int64_t bytes = width;
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    bytes += (tensor.sizes[axis] - 1) * (tensor.strides[axis] * width % period);
  }
  return bytes;
}

// True for views such as the left and right half of one matrix.
bool interleaved(const Tensor& out, const Tensor& input) {
  for (int64_t axis = 0; axis < out.rank(); ++axis) {
    if (out.sizes[axis] == 1) continue;
    const int64_t period = out.strides[axis] * width_of(out.dtype);
    const int64_t gap = ((input.data - out.data) % period + period) % period;
    if (footprint(out, period) <= gap && gap + footprint(input, period) <= period) return true;
  }
  return false;
}

}  // namespace

std::string names_of(DTypeSet dtypes) {
  std::string names;
  for (int code = 0; code < kDTypeCount; ++code) {
    if (dtypes.contains(DType(code)))
      names += concat(names.empty() ? "" : ", ", name_of(DType(code)));
  }
  return names;
}

void check_dtype(std::string_view argument, DType dtype, DTypeSet allowed) {
  if (allowed.contains(dtype)) return;
  const bool may_be_exponents =
      DTypeSet(DType::UInt8, DType::Int8).contains(dtype) && allowed.contains(DType::E8M0);
  fail(argument, " is ", name_of(dtype), ", but must be one of ", names_of(allowed),
       may_be_exponents
           ? concat("; if it holds MX exponents, pass ", argument, ".view(torch.float8_e8m0fnu)")
           : "");
}

void check_same_device(const Tensor& tensor, const Tensor& leader) {
  if (tensor.device == leader.device || (tensor.device.is_cpu() && leader.device.is_cpu())) return;
  fail(tensor.name, " is on ", tensor.device.name(), ", but ", leader.name, " is on ",
       leader.device.name());
}

void check_contiguous(const Tensor& tensor) {
  int64_t dense = 1;
  for (int64_t axis = tensor.rank(); tensor.numel > 0 && axis-- > 0; dense *= tensor.sizes[axis]) {
    if (tensor.sizes[axis] != 1 && tensor.strides[axis] != dense) {
      fail(tensor.name, " must be contiguous, but has shape ", tensor.sizes, " and strides ",
           tensor.strides);
    }
  }
}

void check_no_self_overlap(const Tensor& out) {
  if (out.numel == 0) return;
  std::vector<std::pair<int64_t, int64_t>> steps;
  for (int64_t axis = 0; axis < out.rank(); ++axis) {
    if (out.sizes[axis] > 1) steps.emplace_back(out.strides[axis], out.sizes[axis]);
  }
  std::ranges::sort(steps);
  int64_t reach = 0;
  for (auto [stride, size] : steps) {
    if (stride <= reach) {
      fail(out.name, " overlaps itself (shape ", out.sizes, ", strides ", out.strides, ")");
    }
    reach += (size - 1) * stride;
  }
}

void check_no_overlap(const Tensor& out, const Tensor& input) {
  if (out.numel == 0 || input.numel == 0 || out.device.type != input.device.type) return;
  if (out.data >= input.data + input.extent || input.data >= out.data + out.extent) return;
  if (!interleaved(out, input)) fail(out.name, " overlaps ", input.name, "; pass separate memory");
}

}  // namespace fusedops
