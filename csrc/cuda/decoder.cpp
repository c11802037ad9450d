#include "cuda/decoder.h"

#include <algorithm>

#include "cuda/weight.h"

namespace fusedops::cuda {

bool has_aligned_inputs(const Weight& weight) {
  for (int slot = 0; slot < kSlotCount; ++slot) {
    if (matrix_extent(weight, slot) > kMostOffset) return false;
  }
  const Matrix &codes = weight.parts[kCodes], &table = weight.parts[kTable];
  if (weight.K % 8 != 0 || !is_aligned(weight, kCodes, weight.format->alignment)) return false;
  if (table.dtype == DType::Float32 && table.column_stride != 4) return false;
  if (codes.dtype == DType::Int32)
    return weight.group % 8 == 0 && std::max(weight.N, weight.K) <= kMostOffset / 8;
  return codes.column_stride == width_of(codes.dtype) && weight.block_stride % 4 == 0;
}

bool has_vectors(const Weight& weight, int slot, bool columns) {
  const Matrix& matrix = weight.parts[slot];
  const int width = width_of(matrix.dtype);
  return (columns ? matrix.row_stride : matrix.column_stride) == width &&
         (columns ? weight.N : weight.K) % 8 == 0 &&
         is_aligned(weight, slot, std::min(16, 8 * width), columns);
}

Decode unaligned_variant(const Weight& weight) {
  const DType result = weight.parts[kResult].dtype;
  return {.decoder = weight.format->decoder,
          .aligned = false,
          .indexed = weight.is_indexed(),
          .nested = weight.parts[kScaleTable].data != nullptr,
          .result = dtypes::kFloats.contains(result) ? "common" : name_of(result)};
}

Decode aligned_by_row(const Weight& weight) {
  Decode variant = unaligned_variant(weight);
  variant.aligned = true;
  variant.bits = weight.format->takes_bits && weight.bits == 4 ? 4 : 0;
  return variant;
}

}  // namespace fusedops::cuda
