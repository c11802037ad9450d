#include "cuda/product_form.h"

#include <algorithm>

#include "cuda/weight.h"

namespace fusedops::cuda {
namespace {

// Whether the kernel can copy the codes 16 bytes at a time.
bool has_lines(const Weight& weight, bool down) {
  const Format& format = *weight.format;
  const Matrix& codes = weight.parts[kCodes];
  const int width = width_of(codes.dtype);
  if (down) {
    const int64_t bytes = format.packs_rows ? weight.N / 2 : weight.N * width;
    return codes.row_stride == width && bytes % 16 == 0 && is_aligned(weight, kCodes, 16, true);
  }
  if (codes.column_stride != width) return false;
  if (format.block_bytes % 16 != 0) {  // only the last row may reach the matrix's last bytes
    const bool rows_overlap = weight.N > 1 && codes.row_stride < row_bytes(weight);
    return !rows_overlap && is_aligned(weight, kCodes, format.alignment);
  }
  const bool has_gaps = format.block_axis && weight.block_stride != format.block_axis;
  return !has_gaps && row_bytes(weight) % 16 == 0 && is_aligned(weight, kCodes, 16);
}

// For a format whose codes are whole elements.
bool has_usual_dtypes(const Weight& weight, bool fp8) {
  using enum DType;
  const DType codes = weight.parts[kCodes].dtype;
  const Matrix& zeros = weight.parts[kZeros];
  return dtypes::kCommonScales.contains(weight.parts[kScales].dtype) &&
         (fp8 ? codes == E4M3 && !zeros.data
              : (codes == Int8 || codes == UInt8) && (!zeros.data || zeros.dtype == codes));
}

// The kernel reads g_idx in vectors, and keeps all of a tile's scales in shared memory.
bool has_usual_g_idx(const Weight& weight) {
  const Matrix& g_idx = weight.parts[kTable];
  return g_idx.dtype == DType::Int32 && g_idx.column_stride == 4 &&
         is_aligned(weight, kTable, 16) && weight.groups <= kLinearWarps * kIndexedGroupsPerWarp;
}

bool fits(const Format::Product& form, const Weight& weight) {
  const Format& format = *weight.format;
  if (form.indexed != weight.is_indexed()) return false;
  const bool has_groups =
      form.indexed ? has_usual_g_idx(weight)
      : format.flat
          ? weight.group % form.group == 0 && weight.K % form.group == 0
          : format.block_bytes || weight.group % form.group == 0 || weight.group >= weight.K;
  return has_groups && weight.K % std::min(form.group, 32) == 0 &&
         (!form.bits || form.bits == weight.bits) &&
         form.nested == (weight.parts[kScaleTable].data != nullptr) &&
         (format.has_cells() || has_usual_dtypes(weight, form.fp8)) && has_lines(weight, form.down);
}

}  // namespace

const Format::Product* form_of(const Weight& weight, bool for_batch) {
  for (int slot = 0; slot < kSlotCount; ++slot) {
    if (matrix_extent(weight, slot) > kMostCount) return nullptr;
  }
  if (std::max(weight.N, weight.K) > kMostCount / 8) return nullptr;
  for (const Format::Product& form : weight.format->products) {
    // A batch zeroes the weights past a row's end by their scale, so only in whole groups.
    if (for_batch && (form.indexed || weight.K % form.group != 0)) continue;
    if (fits(form, weight)) return &form;
  }
  return nullptr;
}

}  // namespace fusedops::cuda
