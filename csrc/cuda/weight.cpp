#include "cuda/weight.h"

#include <algorithm>

#include "cuda/driver.h"

namespace fusedops::cuda {

bool is_aligned(const Weight& weight, int slot, int64_t bytes, bool columns) {
  const Matrix& matrix = weight.parts[slot];
  uintptr_t bits = reinterpret_cast<uintptr_t>(matrix.data);
  if (columns || weight.N > 1) bits |= columns ? matrix.column_stride : matrix.row_stride;
  for (const StackAxis& axis : weight.stack) bits |= axis.strides[slot];
  return bits % bytes == 0;
}

int64_t matrix_extent(const Weight& weight, int slot) {
  int64_t extent = weight.parts[slot].extent;
  for (const StackAxis& axis : weight.stack) extent -= axis.strides[slot] * (axis.size - 1);
  return extent;
}

int64_t row_bytes(const Weight& weight) {
  const Format& format = *weight.format;
  return format.block_bytes ? weight.K / format.block_elements * format.block_bytes
                            : weight.K * weight.bits / 8;
}

PackedWeight argument_of(const Weight& weight, const Parts& parts, const StackAxis& stack,
                         int64_t unit, int device) {
  const auto matrices = [&](Slot slot) -> Matrices {
    return {.address = parts[slot].data,
            .stack_stride = stack.strides[slot],
            .row_stride = parts[slot].row_stride,
            .column_stride = parts[slot].column_stride,
            .dtype = code_of(parts[slot].dtype)};
  };
  const Divider<uint64_t> in_elements(weight.group);
  // The interpreter runs on the host.
  const void* books = !weight.format->has_codebook ? nullptr
                      : device < 0                 ? &codebooks()
                                                   : codebooks_on(device);
  return {.codes = matrices(kCodes),
          .scales = matrices(kScales),
          .zeros = matrices(kZeros),
          .table = matrices(kTable),
          .outer_scales = matrices(kOuterScales),
          .scale_table = matrices(kScaleTable),
          .group = divisor(std::clamp<int64_t>(weight.group / unit, 1, INT32_MAX)),
          .group_in_elements = {.multiplier = in_elements.multiplier, .shift = in_elements.shift},
          .row_group = divisor(std::min<int64_t>(weight.row_group, INT32_MAX)),
          .rows = std::min<int64_t>(weight.N, INT32_MAX),
          .columns = weight.K,
          .row_bytes = row_bytes(weight),
          .block_stride = weight.block_stride,
          .books = books,
          .groups = std::min<int64_t>(weight.groups, INT32_MAX),
          .bits = weight.bits,
          .flags = weight.flags,
          .constant = weight.constant};
}

}  // namespace fusedops::cuda
