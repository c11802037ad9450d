#include "core/packed.h"

namespace fusedops {

void PackedProblem::bind(Part part, const Tensor& tensor, int matrix_rank) {
  const int64_t rank = tensor.rank(), width = width_of(tensor.dtype);
  const auto stride = [&](int64_t axis) { return axis < 0 ? 0 : tensor.strides[axis] * width; };
  parts[part] = {tensor.data, tensor.dtype, matrix_rank > 1 ? stride(rank - 2) : 0,
                 matrix_rank > 0 ? stride(rank - 1) : 0, tensor.extent};
  // The stack is kept innermost first.
  for (int64_t axis = rank - matrix_rank - 1, at = 0; axis >= 0; --axis, ++at) {
    if (at == std::ssize(stack)) stack.push_back({tensor.sizes[axis]});
    stack[at].strides[part] = stride(axis);
  }
}

void PackedProblem::simplify() {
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

int64_t PackedProblem::matrices() const {
  int64_t count = 1;
  for (const StackAxis& axis : stack) count *= axis.size;
  return count;
}

std::array<Matrix, kPartCount> PackedProblem::parts_of(int64_t index, size_t skipped) const {
  std::array<Matrix, kPartCount> moved = parts;
  for (size_t axis = skipped; axis < stack.size(); index /= stack[axis++].size) {
    for (int part = 0; part < kPartCount; ++part) {
      if (moved[part].data)
        moved[part].data += index % stack[axis].size * stack[axis].strides[part];
    }
  }
  return moved;
}

}  // namespace fusedops
