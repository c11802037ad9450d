// The element types. Kernels receive these codes: the order is that of triton_kernels/dtypes.py.
#pragma once

#include <cstdint>

namespace fusedops {

enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  UInt16,
  Int16,
  UInt32,
  Int32,
  UInt64,
  Int64,
  E4M3,
  E5M2,
  E4M3Fnuz,
  E5M2Fnuz,
  E8M0,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Unsupported,
};

inline constexpr int kDTypeCount = static_cast<int>(DType::Unsupported);

struct DTypeTraits {
  const char* name;
  int width;
};

inline constexpr DTypeTraits kDTypeTraits[kDTypeCount + 1] = {
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"uint16", 2},
    {"int16", 2},
    {"uint32", 4},
    {"int32", 4},
    {"uint64", 8},
    {"int64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"a complex, quantized or packed dtype", 1},
};

constexpr int code_of(DType dtype) { return static_cast<int>(dtype); }
constexpr const char* name_of(DType dtype) { return kDTypeTraits[code_of(dtype)].name; }
constexpr int width_of(DType dtype) { return kDTypeTraits[code_of(dtype)].width; }
constexpr bool is_float(DType dtype) { return dtype >= DType::E4M3 && dtype <= DType::Float64; }

class DTypeSet {
 public:
  template <class... DTypes>
  constexpr explicit DTypeSet(DTypes... dtypes) : bits_((0u | ... | (1u << code_of(dtypes)))) {}

  static constexpr DTypeSet range(DType first, DType last) {
    DTypeSet set;
    set.bits_ = (2u << code_of(last)) - (1u << code_of(first));
    return set;
  }

  constexpr bool contains(DType dtype) const { return bits_ >> code_of(dtype) & 1; }

 private:
  uint32_t bits_;
};

}  // namespace fusedops
