// The element types of triton_kernels/facts/dtypes.py. Kernels receive these codes.
#pragma once

#include <cstdint>

#include "facts/dtypes.h"

namespace fusedops {

#define ENUMERATOR(type, name, width) type,
enum class DType : uint8_t { FUSEDOPS_FOR_EACH_DTYPE(ENUMERATOR) Unsupported };
#undef ENUMERATOR

inline constexpr int kDTypeCount = static_cast<int>(DType::Unsupported);

struct DTypeTraits {
  const char* name;
  int width;
};

#define TRAITS(type, name, width) {#name, width},
inline constexpr DTypeTraits kDTypeTraits[] = {
    FUSEDOPS_FOR_EACH_DTYPE(TRAITS){"a complex, quantized or packed dtype", 1}};
#undef TRAITS

constexpr int code_of(DType dtype) { return static_cast<int>(dtype); }
constexpr const char* name_of(DType dtype) { return kDTypeTraits[code_of(dtype)].name; }
constexpr int width_of(DType dtype) { return kDTypeTraits[code_of(dtype)].width; }

class DTypeSet {
 public:
  template <class... DTypes>
  constexpr explicit DTypeSet(DTypes... dtypes) : bits_((0u | ... | (1u << code_of(dtypes)))) {}

  constexpr bool contains(DType dtype) const { return bits_ >> code_of(dtype) & 1; }

 private:
  uint32_t bits_;
};

namespace dtypes {
#define SET(name, ...) inline constexpr DTypeSet name = __VA_ARGS__;
FUSEDOPS_FOR_EACH_DTYPE_SET(SET)
#undef SET
}  // namespace dtypes

constexpr bool is_float(DType dtype) { return dtypes::kScales.contains(dtype); }

}  // namespace fusedops
