#include "core/layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace fusedops {
namespace {

// Merges `outer` into `inner` if one dimension can describe both.
bool merge(Dim& inner, const Dim& outer) {
  for (int role : {kOut, kInput}) {
    if (outer.strides[role] != inner.strides[role] * inner.size) return false;
  }
  if (inner.varies()) {
    if (outer.block != 1 || inner.size % inner.block != 0) return false;
    for (int role : {kScale, kZero}) {
      if (outer.strides[role] != inner.strides[role] * (inner.size / inner.block)) return false;
    }
  } else if (outer.varies()) {
    inner.block = inner.size * outer.block;
    for (int role : {kScale, kZero}) inner.strides[role] = outer.strides[role];
  }
  inner.size *= outer.size;
  return true;
}

// Positive if axis `a` belongs outside axis `b`, negative if inside, zero if no input says.
int compare_axes(Ints shape, std::span<const Tensor* const> inputs, size_t a, size_t b) {
  for (const Tensor* input : inputs) {
    const int64_t stride_a = broadcast_stride(*input, shape, a);
    const int64_t stride_b = broadcast_stride(*input, shape, b);
    if (stride_a == 0 || stride_b == 0) continue;
    if (stride_a != stride_b) return stride_a > stride_b ? 1 : -1;
    if (shape[a] > shape[b]) return 1;
  }
  return 0;
}

}  // namespace

Plan::Plan(Ints shape) : dims(shape.size()) {
  for (size_t axis = 0; axis < shape.size(); ++axis) dims[axis].size = shape[axis];
}

void Plan::bind(Role role, const Tensor& tensor) {
  operands[role] = {tensor.data, tensor.dtype};
  const size_t missing = dims.size() - tensor.sizes.size();
  for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
    dims[missing + axis].strides[role] = tensor.sizes[axis] == 1 ? 0 : tensor.strides[axis];
  }
}

void Plan::simplify() {
  std::erase_if(dims, [](const Dim& dim) { return dim.size == 1; });
  if (dims.empty()) dims.push_back({.strides = {1, 1, 0, 0}});
  for (Dim& dim : dims) {
    if (dim.block >= dim.size) dim.strides[kScale] = dim.strides[kZero] = 0;
    if (!dim.varies()) dim.block = 1;
  }
  std::ranges::sort(dims, {}, [](const Dim& dim) { return dim.strides[kOut]; });
  size_t last = 0;
  for (size_t next = 1; next < dims.size(); ++next) {
    if (!merge(dims[last], dims[next])) dims[++last] = dims[next];
  }
  dims.resize(last + 1);
}

Plan Plan::slice(size_t axis, int64_t start, int64_t length) const {
  Plan part = *this;
  part.dims[axis].size = length;
  for (int role = 0; role < kRoleCount; ++role) {
    Operand& operand = part.operands[role];
    if (operand.data) operand.data = operand.at(dims[axis].offset(role, start));
  }
  part.simplify();
  return part;
}

int64_t Plan::blocks() const {
  int64_t blocks = 1;
  for (const Dim& dim : dims) blocks *= dim.blocks();
  return blocks;
}

int64_t Plan::count() const {
  int64_t count = 1;
  for (const Dim& dim : dims) count *= dim.size;
  return count;
}

int64_t broadcast_stride(const Tensor& tensor, Ints shape, size_t axis) {
  const size_t missing = shape.size() - tensor.sizes.size();
  if (axis < missing || tensor.sizes[axis - missing] != shape[axis]) return 0;
  return tensor.strides[axis - missing];
}

std::vector<int64_t> result_strides(Ints shape, std::span<const Tensor* const> inputs) {
  std::vector<size_t> order(shape.size());  // innermost first
  std::iota(order.rbegin(), order.rend(), 0);
  // The comparison is no total order, so only eager's own insertion sort gives eager's answer.
  for (size_t next = 1; next < order.size(); ++next) {
    size_t moving = next;
    for (size_t other = next; other-- > 0;) {
      const int comparison = compare_axes(shape, inputs, order[other], order[moving]);
      if (comparison < 0) break;
      if (comparison > 0) std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t axis : order) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride)) {
      fail("a result of shape ", shape, " is too large");
    }
  }
  return strides;
}

}  // namespace fusedops
