// What `pack` asks of a back end.
#pragma once

#include <cstddef>

#include "core/dtype.h"

namespace fusedops {

// A row of triton_kernels/facts/encoders.py, which explains the fields.
struct Encoder {
  const char* name;
  int number;
  int bits, group, block_bytes;
  DType scales;  // Unsupported if there are none, or if they have the input's dtype
  bool offset;
  uint64_t ranked;
};

#include "facts/encoders.h"

// Groups that follow one another in memory. So do their results. Nothing is empty.
struct Encoding {
  const Encoder* encoder;
  const std::byte* dense;
  DType dtype;
  int64_t groups, group, group_bytes;
  int64_t groups_per_matrix;
  const float* global_scales;  // NVFP4's, one per matrix
  std::byte *codes, *scales;
  int8_t* zero_points;  // null if symmetric
};

}  // namespace fusedops
