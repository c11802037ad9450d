// An RMS norm that a kernel applies to its input as it reads it.
#pragma once

#include <cstddef>

namespace fusedops {

// `x * rsqrt(mean(x * x) + epsilon) * (weight + added)` in float32, rounded to the dtype of x.
struct Norm {
  const std::byte* weight = nullptr;  // contiguous and aligned. Without one there is no norm
  float epsilon = 0, added = 0;
  bool rounds_first = false;  // also before the weight. Then nothing is added
};

}  // namespace fusedops
