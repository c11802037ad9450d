// Chooses a variant of triton_kernels/linear/kernel.py, and shares the work among its programs.
#include <algorithm>
#include <bit>

#include "core/layout.h"
#include "cuda/driver.h"
#include "cuda/run.h"
#include "cuda/weight.h"

namespace fusedops::cuda {
namespace {

// Each slot decodes the weight again. For more, dequantizing once and a dense product are quicker.
constexpr int64_t kMostSlots = 2;
// Warps split K until the GPU has about this many rows to work on.
constexpr int64_t kRowsInFlight = 1 << 15;
// The kernel counts in 32 bits, also a little past the ends.
constexpr int64_t kMostCount = (int64_t{1} << 31) - (1 << 24);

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

const Format::Product* form_of(const Weight& weight) {
  for (int slot = 0; slot < kSlotCount; ++slot) {
    if (matrix_extent(weight, slot) > kMostCount) return nullptr;
  }
  if (std::max(weight.N, weight.K) > kMostCount / 8) return nullptr;
  const auto form = std::ranges::find_if(weight.format->products,
                                         [&](const auto& own) { return fits(own, weight); });
  return form == weight.format->products.end() ? nullptr : &*form;
}

// Tokens that share a matrix.
struct Slots {
  Slots(const Product& product, const Format::Product& form) {
    const int64_t tokens = product.tokens, matrices = product.weight.matrices();
    if (!product.ids.data) {
      size = size_for(tokens, form);
      count = ceil_div(tokens, size);
    } else if (tokens == product.per_row || 4 * tokens <= matrices) {  // hardly any are shared
      size = 1, count = tokens;
    } else {
      are_routed = true;
      size = size_for(2 * tokens / matrices, form);
      count = tokens / size + matrices + 1;
    }
  }

  static int64_t size_for(int64_t tokens, const Format::Product& form) {
    return tokens <= 8 ? 8 : tokens <= 16 || !form.is_common ? 16 : 32;
  }

  int64_t size, count;
  bool are_routed = false;
};

// Without experts it depends on the weight alone, and so do a token's bits.
int halvings_of(const Product& product, const Slots& slots) {
  const Weight& weight = product.weight;
  const int64_t rows = weight.N * (product.ids.data ? std::min(slots.count, product.tokens) : 1);
  const int64_t parts = std::min(kRowsInFlight / rows, weight.K / kLinearStep);
  const uint64_t fewest = weight.is_indexed() ? ceil_div(weight.groups, kIndexedGroupsPerWarp) : 1;
  return std::bit_width(uint64_t(std::clamp<int64_t>(parts, std::bit_ceil(fewest), kLinearWarps))) -
         1;
}

}  // namespace

bool takes(const Product& product, int device) {
  const bool has_tensor_cores = device < 0 || architecture_of(device) >= 80;
  const Format::Product* form = form_of(product.weight);
  if (!has_tensor_cores || !form || product.x.dtype == DType::Float32) return false;
  const Slots slots(product, *form);
  const int64_t most = kMostCount / std::max(slots.size, ceil_div(product.weight.N, 16));
  return slots.count <= (product.needs_fusion() ? most : kMostSlots);
}

bool run(const Product& product, int device) {
  const Weight& weight = product.weight;
  const Format::Product& form = *form_of(weight);
  const Slots slots(product, form);
  Launches launches(device);
  Ids experts = product.ids;
  std::optional<Tensor> order;
  if (slots.are_routed) {
    const int64_t size = slots.count * (slots.size + 1), stride = 1;
    order = Tensor::allocate({&size, 1}, {&stride, 1}, DType::Int32, Device::of_index(device));
    experts = {order->data + 4 * slots.count * slots.size, DType::Int32};
    const LaunchOf<Route> launch = launches.add(Route{});
    if (!launch) return false;
    launch.fill(weight.matrices() + 1, {.order = order->data,
                                        .experts = experts.data,
                                        .ids = product.ids.data,
                                        .dtype = code_of(product.ids.dtype),
                                        .count = product.tokens,
                                        .matrices = weight.matrices(),
                                        .per_slot = slots.size});
  }

  const LaunchOf<Linear> launch = launches.add(Linear{.decoder = weight.format->decoder,
                                                      .x = name_of(product.x.dtype),
                                                      .tokens = std::max<int64_t>(slots.size, 8),
                                                      .group = form.group,
                                                      .bits = form.bits,
                                                      .down = form.down,
                                                      .nested = form.nested,
                                                      .fp8 = form.fp8,
                                                      .indexed = form.indexed});
  if (!launch) return false;
  const int halvings = halvings_of(product, slots);
  const int64_t per_slot =
      ceil_div(weight.N, 16 * launch.kernel().repeats * (kLinearWarps >> halvings));
  const StackAxis stack = weight.stack.empty() ? StackAxis{} : weight.stack[0];
  launch.fill(slots.count * per_slot,
              {.out = {.address = product.out.data,
                       .stack_stride = 0,
                       .row_stride = product.out.row_stride,
                       .column_stride = product.out.column_stride,
                       .dtype = 0},
               .bias = {.address = product.bias.data,
                        .stack_stride = product.bias.row_stride,
                        .row_stride = product.bias.column_stride,
                        .column_stride = 0,
                        .dtype = 0},
               .tokens = {.x = product.x.data,
                          .x_stride = product.x.row_stride,
                          .per_row = divisor(product.per_row),
                          .count = product.tokens,
                          .per_slot = slots.size,
                          .order = order ? order->data : nullptr,
                          .experts = experts.data,
                          .experts_dtype = code_of(experts.dtype),
                          .matrices = weight.matrices()},
               .weight = argument_of(weight, weight.parts, stack,
                                     form.indexed ? weight.group : form.group, device),
               .programs_per_slot = divisor(per_slot),
               .halvings = halvings});
  return launches.start();
}

}  // namespace fusedops::cuda
