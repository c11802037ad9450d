// Encodes a dense weight. A thread widens a few groups at a time, which stay in its cache.
#include <algorithm>

#include "cpu/isa.h"
#include "cpu/run.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {

void run(const Encoding& encoding) {
  const Path path = chosen_path();
  if (is_recording()) record(path, concat("pack-", encoding.encoder->name));
  const Kernels& kernels = kernels_of(path);
  const Convert widen = kernels.convert[code_of(encoding.dtype)][code_of(DType::Float32)];
  const int64_t group = encoding.group, step = std::max<int64_t>(kTileElements / group, 1);
  share_among_threads(encoding.groups, encoding.groups * group, [&](int64_t begin, int64_t end) {
    std::vector<float> values(step * group);
    for (int64_t first = begin; first < end; first += step) {
      const int64_t count = std::min(step, end - first);
      widen(encoding.dense + first * group * width_of(encoding.dtype), values.data(),
            count * group);
      kernels.encoders[encoding.encoder->number](encoding, first, count, values.data());
    }
  });
}

}  // namespace fusedops::cpu
