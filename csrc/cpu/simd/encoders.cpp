// The encoders of triton_kernels/facts/encoders.py, for the instruction set FUSEDOPS_ISA.
#include "cpu/simd/encode_gguf.h"
#include "cpu/simd/encode_scaled.h"

namespace fusedops::cpu {
namespace {

template <auto kEncode>
[[gnu::flatten]] void each_group(const Encoding& given, int64_t first, int64_t count,
                                 float* values) {
  const Encoding encoding = given;  // which no store can then change
  for (int64_t index = first; index < first + count; ++index, values += encoding.group) {
    kEncode(encoding, index, values,
            reinterpret_cast<uint8_t*>(encoding.codes) + index * encoding.group_bytes);
  }
}

}  // namespace

#define ENCODER(family, number) each_group<family<number>>,
constinit const Encode FUSEDOPS_ISA::kEncodes[] = {FUSEDOPS_FOR_EACH_ENCODER(ENCODER)};
#undef ENCODER

}  // namespace fusedops::cpu
