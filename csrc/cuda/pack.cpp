// Launches triton_kernels/encode/kernel.py.
#include <algorithm>
#include <bit>

#include "core/layout.h"
#include "cuda/launch.h"
#include "cuda/run.h"

namespace fusedops::cuda {

bool run(const Encoding& encoding, int device) {
  const int64_t group = encoding.group;
  const int64_t span = encoding.encoder->group ? group
                       : group > 1024          ? 4096
                       : group > 128           ? 1024
                                               : std::bit_ceil(std::max<uint64_t>(group, 32));
  Launches launches(device);
  const auto launch =
      launches.add(Encode{.encoder = encoding.encoder->name,
                          .x = encoding.dtype == DType::Float32 ? "uint32" : "uint16",
                          .span = span});
  if (!launch) return false;
  launch.fill(ceil_div(encoding.groups, launch.kernel().tile_elements / span),
              {.out = encoding.codes,
               .x = encoding.dense,
               .scales = encoding.scales,
               .zero_points = encoding.zero_points,
               .global_scales = encoding.global_scales,
               .groups = encoding.groups,
               .groups_per_matrix = encoding.groups_per_matrix,
               .group = group,
               .dtype = code_of(encoding.dtype),
               .symmetric = !encoding.zero_points});
  return launches.start();
}

}  // namespace fusedops::cuda
