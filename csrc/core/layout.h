// Layout planning: any shapes and strides become the fewest dimensions, in memory order.
#pragma once

#include <array>
#include <vector>

#include "core/tensor.h"

namespace fusedops {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }

enum Role { kOut, kInput, kScale, kZero, kRoleCount };

// Position p is element p of the output and the input, and element p / block of a parameter.
struct Dim {
  int64_t size = 1;
  int64_t block = 1;
  std::array<int64_t, kRoleCount> strides{};

  bool varies() const { return strides[kScale] != 0 || strides[kZero] != 0; }

  // How many positions in a row share their parameters.
  int64_t run() const { return varies() ? block : size; }
  int64_t blocks() const { return ceil_div(size, run()); }

  int64_t offset(int role, int64_t position) const {
    return (role >= kScale && block > 1 ? position / block : position) * strides[role];
  }
};

struct Operand {
  std::byte* data = nullptr;  // null: every element is `constant`
  DType dtype = DType::Unsupported;
  double constant = 0;

  std::byte* at(int64_t offset) const { return data + offset * width_of(dtype); }
};

struct Plan {
  std::vector<Dim> dims;  // innermost first once simplified
  std::array<Operand, kRoleCount> operands{};

  explicit Plan(Ints shape);

  // Sets an operand from a tensor that broadcasts to the shape.
  void bind(Role role, const Tensor& tensor);

  // Drops, orders and merges dimensions. At least one remains. The shape must not be empty.
  void simplify();

  // The result is simplified. `start` must lie on the border of two blocks.
  Plan slice(size_t axis, int64_t start, int64_t length) const;

  int64_t count() const;
  int64_t blocks() const;
};

// The stride of `tensor` along an axis of a shape that it broadcasts to.
int64_t broadcast_stride(const Tensor& tensor, Ints shape, size_t axis);

// The strides that eager PyTorch gives the result of an elementwise op. Earlier inputs count more.
std::vector<int64_t> result_strides(Ints shape, std::span<const Tensor* const> inputs);

// Contiguous, with no values yet.
inline Tensor allocate_like(const Tensor& tensor) {
  return Tensor::allocate(tensor.sizes, result_strides(tensor.sizes, {}), tensor.dtype,
                          tensor.device);
}

}  // namespace fusedops
