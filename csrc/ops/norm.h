// The arguments by which a replay's ops take a norm.
#pragma once

#include "core/norm.h"
#include "ops/call.h"

namespace fusedops {

// A tensor that a kernel reads in vectors beside `leader`.
inline const std::byte* checked_operand(Call& call, Tensor& tensor, std::string_view name,
                                        const Tensor& leader, Ints shape) {
  call.input(tensor, name, DTypeSet(leader.dtype));
  if (!std::ranges::equal(tensor.sizes, shape)) {
    fail(name, " has shape ", tensor.sizes, ", but needs ", shape);
  }
  check_contiguous(tensor);
  if (reinterpret_cast<intptr_t>(tensor.data) % 16 != 0) fail(name, " is not aligned to 16 bytes");
  return tensor.data;
}

// Over the last axis of `x`.
inline Norm checked_norm(Call& call, const Tensor& x, OptionalTensor& weight, double epsilon,
                         double added, bool rounds_first) {
  if (!weight) return {};
  if (rounds_first && added != 0) fail("a norm that rounds first adds nothing to its weight");
  return {checked_operand(call, *weight, "the norm's weight", x, x.sizes.last(1)), float(epsilon),
          float(added), rounds_first};
}

}  // namespace fusedops
