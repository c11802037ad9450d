#include "cuda/host_experts.h"

#include "core/layout.h"
#include "cuda/driver.h"
#include "cuda/weight.h"

namespace fusedops::cuda {

bool add_fetches(const Product& product, Parts& parts, Launches& launches,
                 std::vector<Tensor>& workspace, int device) {
  const Weight& weight = product.weight;
  if (weight.stack.empty() || !is_on_host(parts[kCodes].data, device)) return true;
  for (int slot = 0; slot < kSlotCount; ++slot) {
    // Only a part whose matrices are whole, aligned vectors is copied. Others are read in place.
    const int64_t bytes = weight.stack[0].strides[slot];
    const bool is_in_vectors = (reinterpret_cast<intptr_t>(parts[slot].data) | bytes) % 16 == 0;
    if (!parts[slot].data || !is_in_vectors || bytes != matrix_extent(weight, slot) ||
        !is_on_host(parts[slot].data, device)) {
      continue;
    }
    const LaunchOf<Fetch> launch = launches.add(Fetch{});
    if (!launch) return false;
    // The copy has room for every expert, so that the ids stay as they are.
    const int64_t matrices = weight.matrices();
    std::byte* copy =
        workspace.emplace_back(allocate_workspace(matrices * bytes, DType::UInt8, device)).data;
    launch.fill(matrices * ceil_div(bytes, kFetchedBytes), {.target = copy,
                                                            .source = parts[slot].data,
                                                            .words = bytes / 4,
                                                            .ids = product.ids.data,
                                                            .dtype = code_of(product.ids.dtype),
                                                            .count = product.tokens,
                                                            .matrices = matrices});
    parts[slot].data = copy;
  }
  return true;
}

}  // namespace fusedops::cuda
