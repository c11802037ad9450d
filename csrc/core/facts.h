// The codes and the GGUF blocks of triton_kernels/facts/.
#pragma once

#include <cstdint>

namespace fusedops {

#include "facts/blocks.h"
#include "facts/codes.h"

// The tables that GGUF's IQ types index.
const Codebooks& codebooks();

}  // namespace fusedops
