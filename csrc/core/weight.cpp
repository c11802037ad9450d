#include "core/weight.h"

#include <algorithm>
#include <utility>

namespace fusedops {

std::vector<int64_t> Weight::shape_with(Ints last) const {
  std::vector<int64_t> shape(stack.size() + last.size());
  for (size_t at = 0; at < stack.size(); ++at) shape[at] = stack[stack.size() - 1 - at].size;
  std::ranges::copy(last, shape.begin() + stack.size());
  return shape;
}

void Weight::bind(int slot, const Tensor& tensor, std::string_view axes) {
  Matrix& matrix = parts[slot] = {tensor.data, tensor.dtype, 0, 0, tensor.extent};
  for (int64_t dim = tensor.rank() - 1, at = 0; dim >= 0; --dim, ++at) {
    const int64_t stride = tensor.strides[dim] * width_of(tensor.dtype);
    if (at >= std::ssize(axes)) {
      stack[at - axes.size()].strides[slot] = stride;
    } else {
      (axes[axes.size() - 1 - at] == 'N' ? matrix.row_stride : matrix.column_stride) = stride;
    }
  }
}

void Weight::transpose() {
  std::swap(N, K);
  for (Matrix& matrix : parts) matrix.transpose();
}

void Weight::simplify() {
  std::erase_if(stack, [](const StackAxis& axis) { return axis.size == 1; });
  for (size_t outer = 1; outer < stack.size();) {
    StackAxis& inner = stack[outer - 1];
    bool merges = true;
    for (int part = 0; part < kPartCount; ++part) {
      merges &= stack[outer].strides[part] == inner.strides[part] * inner.size;
    }
    if (merges) {
      inner.size *= stack[outer].size;
      stack.erase(stack.begin() + outer);
    } else {
      ++outer;
    }
  }
}

void Weight::find_rows() {
  int64_t stride = (parts[kCodes].row_stride = K / 2) * N;
  for (StackAxis& axis : stack) axis.strides[kCodes] = std::exchange(stride, stride * axis.size);
}

int64_t Weight::matrices() const {
  int64_t count = 1;
  for (const StackAxis& axis : stack) count *= axis.size;
  return count;
}

Parts Weight::parts_of(int64_t index) const {
  Parts moved = parts;
  for (size_t axis = 0; axis < stack.size(); index /= stack[axis++].size) {
    for (int part = 0; part < kPartCount; ++part) {
      if (moved[part].data)
        moved[part].data += index % stack[axis].size * stack[axis].strides[part];
    }
  }
  return moved;
}

}  // namespace fusedops
