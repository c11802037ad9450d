// The codebooks of GGUF's IQ types. triton_kernels/formats.py has the same offsets.
#pragma once

#include <cstdint>

namespace fusedops {

struct alignas(64) Codebooks {
  int8_t iq2_xxs[256][8];
  int8_t iq2_xs[512][8];
  int8_t iq2_s[1024][8];
  int8_t iq3_xxs[256][4];
  int8_t iq3_s[512][4];
  int8_t iq1_s[2048][8];
  float iq4[16];
};
static_assert(sizeof(Codebooks) == 33856);

const Codebooks& codebooks();

}  // namespace fusedops
