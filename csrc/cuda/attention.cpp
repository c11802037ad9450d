// Launches triton_kernels/attention.py.
#include <algorithm>
#include <bit>

#include "core/boxing.h"
#include "core/layout.h"
#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

int64_t tiles_of(const Attention& problem) {
  return problem.batch * problem.key_heads *
         ceil_div(problem.group * problem.tokens, kAttendQueries);
}

Heads argument_of(const fusedops::Heads& heads) {
  return {.address = heads.data,
          .batch_stride = heads.batch_stride,
          .head_stride = heads.head_stride,
          .token_stride = heads.token_stride};
}

Rotation argument_of(const fusedops::Rotation& rotation) {
  return {.cosines = rotation.cosines,
          .sines = rotation.sines,
          .batch_stride = rotation.batch_stride,
          .token_stride = rotation.token_stride,
          .half = rotation.half,
          .angles = rotation.angles};
}

}  // namespace

bool takes(const Attention& problem, int) {
  const intptr_t addresses = reinterpret_cast<intptr_t>(problem.ring.keys) |
                             reinterpret_cast<intptr_t>(problem.ring.values);
  if (problem.rotation.half && problem.dtype == DType::Float32) return false;
  return addresses % 16 == 0 && (problem.key_width | problem.value_width) % 8 == 0 &&
         std::max(problem.key_width, problem.value_width) <= kAttendWidest &&
         tiles_of(problem) < kAttendLongest / kAttendQueries;
}

bool run(const Attention& problem, int device) {
  const int64_t width =
      std::bit_ceil<uint64_t>(std::max<int64_t>({problem.key_width, problem.value_width, 64}));
  Launches launches(device);
  const LaunchOf<Attend> launch =
      launches.add(Attend{.dtype = name_of(problem.dtype), .width = width});
  if (!launch) return false;

  // The keys are split until each core has one program. Two programs on a core are slower.
  const int64_t tiles = tiles_of(problem);
  const int64_t parts =
      std::clamp<int64_t>(multiprocessors_of(device) / tiles, 1, kAttendMostParts);
  std::optional<Tensor> workspace, arrivals;
  if (parts > 1) {
    workspace =
        allocate_workspace(tiles * parts * kAttendQueries * (width + 1), DType::Float32, device);
  }
  if (parts > 1 && !problem.arrivals) {
    arrivals = allocate_workspace(tiles, DType::Int32, device);
    check_torch(aoti_torch_zero_(arrivals->handle()));
  }
  launch.fill(tiles * parts, {.result = argument_of(problem.result),
                              .q = argument_of(problem.q),
                              .k = argument_of(problem.k),
                              .v = argument_of(problem.v),
                              .ring = {.key_cache = problem.ring.keys,
                                       .value_cache = problem.ring.values,
                                       .room = problem.ring.room,
                                       .mask = problem.ring.mask,
                                       .mask_length = problem.ring.mask_length,
                                       .place = problem.place},
                              .scoring = {.scale = problem.scale,
                                          .cap = problem.cap,
                                          .window = problem.window,
                                          .sinks = problem.sinks,
                                          .sinks_dtype = code_of(problem.sinks_dtype)},
                              .rotation = argument_of(problem.rotation),
                              .query_norm = argument_of(problem.query_norm),
                              .key_norm = argument_of(problem.key_norm),
                              .lengths = problem.lengths,
                              .length_stride = problem.length_stride,
                              .tokens = problem.tokens,
                              .key_heads = problem.key_heads,
                              .group = problem.group,
                              .key_width = problem.key_width,
                              .value_width = problem.value_width,
                              .most_parts = parts,
                              .workspace = workspace ? workspace->data : nullptr,
                              .arrivals = arrivals ? arrivals->data : problem.arrivals});
  return launches.start();
}

}  // namespace fusedops::cuda
