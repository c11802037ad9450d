// The choice of instruction set.
#pragma once

#include "core/path.h"
#include "cpu/kernels.h"

namespace fusedops::cpu {

Path best_path();

// The forced path, or else the best. Throws if the forced one cannot run here.
Path chosen_path();

// Whether the processor has AVX-512 instructions that multiply bfloat16.
bool multiplies_bfloat16();

// The quickest for many tokens of this dtype.
TileUnit tile_unit(Path path, DType dtype);

const Kernels& kernels_of(Path path);

// Elements that lie `stride` elements apart: in place if they touch, and else copied to `staging`.
inline const std::byte* side_by_side(const Kernels& kernels, const std::byte* source,
                                     int64_t stride, int width, int64_t count, std::byte* staging) {
  if (stride == 1 || count == 1) return source;
  kernels.gather[width](source, stride, staging, count);
  return staging;
}

}  // namespace fusedops::cpu
