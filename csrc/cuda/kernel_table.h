// Finds a variant's kernel: already loaded, in the wheel, or compiled by Python.
#pragma once

#include <string>

#include "core/path.h"
#include "cuda/variant.h"

namespace fusedops::cuda {

// The fields of an image's first line, written by triton_kernels/compiler.py, and what was loaded.
struct Kernel {
  std::string variant;
  Path path;
  int threads;
  int shared_bytes;
  int64_t tile_elements;
  int64_t repeats;
  int lone_shared_bytes = 0;  // with which a core has room for only one program, if that matters
  bool starts_early;
  std::string parameter_widths;  // one digit each, in bytes
  size_t parameter_bytes;
  void* function;
};

// Where a parameter ends that follows `used` bytes. Each is aligned to its own width.
constexpr size_t place_after(size_t used, size_t width) { return (used + 2 * width - 1) & -width; }

// Null if the reference has to run, which Python has then warned about. Throws instead if a path is
// forced.
const Kernel* find_kernel(const Variant& variant, int device);

// Forgets every kernel, and names the folder of precompiled ones.
void reset_kernels(const std::string& folder);

}  // namespace fusedops::cuda
