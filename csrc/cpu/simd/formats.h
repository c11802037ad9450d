// Every dtype to and from a vector of float32.
#pragma once

#include <tuple>

#include "core/dtype.h"
#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

using enum DType;

// The C++ type of each dtype; for a small float, that of its bits.
template <DType kDType>
using Stored = std::tuple_element_t<
    code_of(kDType),
    std::tuple<uint8_t, uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, uint64_t, int64_t,
               uint8_t, uint8_t, uint8_t, uint8_t, uint8_t, uint16_t, uint16_t, float, double>>;

constexpr bool is_small_float(DType dtype) { return is_float(dtype) && width_of(dtype) < 4; }

constexpr int32_t kNan = 0x7FC00000;
constexpr int32_t kInfinity = 0x7F800000;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

constexpr float power_of_two(int exponent) {
  return __builtin_bit_cast(float, (127 + exponent) << 23);
}

// Reads sign, exponent and mantissa as a finite number. No operation meets a float32 subnormal,
// which some processors take a hundred cycles over.
template <int kWidth, int kMantissa, int kBias>
inline Words decode_finite(Words bits) {
  const Words fields = bits & ((1 << (kWidth - 1)) - 1);
  const Words normal = (fields << (23 - kMantissa)) + ((127 - kBias) << 23);
  const Floats subnormal =
      __builtin_convertvector(fields, Floats) * power_of_two(1 - kBias - kMantissa);
  return (fields < (1 << kMantissa) ? Words(subnormal) : normal) |
         Words(Bits(bits ^ fields) << (32 - kWidth));
}

// Like float16: the top exponent is infinity or NaN.
template <int kWidth>
inline Floats decode_five_exponent_bits(Words bits) {
  const Words finite = decode_finite<kWidth, kWidth - 6, 15>(bits);
  constexpr int kExponent = 0x1F << (kWidth - 6);
  return Floats((bits & kExponent) == kExponent ? finite | kInfinity : finite);
}

template <int kDropped>
inline Words round_off(Words words) {
  const Bits bits = Bits(words);
  return Words((bits + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped);
}

// Rounds to nearest even. Anything larger than `largest` is encoded as `largest` is.
template <int kWidth, int kMantissa, int kBias>
inline Words encode_small(Floats values, float largest) {
  constexpr int kFields = (1 << (kWidth - 1)) - 1;
  const Words magnitude = Words(values) & 0x7FFFFFFF;
  const Words limit = Words(broadcast(largest));
  const Words size = magnitude < limit ? magnitude : limit;
  const Words normal = round_off<23 - kMantissa>(size - ((127 - kBias) << 23));
  // Adding a number whose last place is one subnormal step makes the adder do the rounding.
  const Words subnormal = Words(Floats(size) + power_of_two(24 - kBias - kMantissa)) & kFields;
  const Words fields = size < ((128 - kBias) << 23) ? subnormal : normal;
  const Words sign = Words(Bits(values) >> 31 << (kWidth - 1));
  return (magnitude > kInfinity ? kFields : fields) | sign;
}

template <DType kDType>
inline Floats load(const void* address) {
  using T = Stored<kDType>;
  if constexpr (sizeof(T) >= 4) {
    static_assert(sizeof(T) == 4);
    return __builtin_convertvector(read<Vector<T>>(address), Floats);
#ifdef __AVX2__
  } else if constexpr (kDType == Float16) {
    return from_half(read<Shorts>(address));
  } else if constexpr (kDType == E5M2) {
    return from_half(load_bytes_as_shorts(address) << 8);
  } else if constexpr (kDType == E4M3) {
    // As float16 with one exponent bit fewer. Only NaN's fields carry into that spare bit.
    const Shorts fields = load_bytes_as_shorts(address) << 7 & 0xBF80;
    return from_half(fields | ((fields + 0x80) & 0x4000)) * 256.0f;
#endif
  } else {
    const Words bits = load_widened<T>(address);
    if constexpr (kDType == Float16 || kDType == E5M2) {
      return decode_five_exponent_bits<8 * sizeof(T)>(bits);
    } else if constexpr (kDType == BFloat16) {
      return Floats(Bits(bits) << 16);
    } else if constexpr (kDType == E4M3) {
      return Floats((bits & 0x7F) == 0x7F ? kNan : decode_finite<8, 3, 7>(bits));
    } else if constexpr (kDType == E4M3Fnuz) {
      return Floats(bits == 0x80 ? kNan : decode_finite<8, 3, 8>(bits));
    } else if constexpr (kDType == E5M2Fnuz) {
      return Floats(bits == 0x80 ? kNan : decode_finite<8, 2, 16>(bits));
    } else if constexpr (kDType == E8M0) {
      return Floats(bits == 0xFF ? kNan : bits == 0 ? 1 << 22 : bits << 23);
    } else {
      return __builtin_convertvector(bits, Floats);
    }
  }
}

// The last, partial vector of an array, and zeros. Nothing after the array is touched.
template <DType kDType>
inline Floats load_rest(const void* address, int64_t count) {
  char padded[sizeof(Floats)] = {};
  std::memcpy(padded, address, count * width_of(kDType));
  return load<kDType>(padded);
}

// An integer is given as its sum with kRounder.
template <DType kDType>
inline void store(void* address, Floats values) {
  if constexpr (kDType == Float32) {
    write(address, values);
  } else if constexpr (!is_float(kDType)) {
    using Unsigned = std::make_unsigned_t<Stored<kDType>>;
    store_narrowed<Unsigned>(address, Words(values) & Unsigned(-1));
  } else if constexpr (kDType == BFloat16) {
    store_narrowed<uint16_t>(address, values == values ? round_off<16>(Words(values)) : kNan >> 16);
  } else if constexpr (kDType == E4M3) {
    store_narrowed<uint8_t>(address, encode_small<8, 3, 7>(values, 448));
  } else if constexpr (kDType == E5M2) {
    store_narrowed<uint8_t>(address, encode_small<8, 2, 15>(values, 57344));
  } else {
    static_assert(kDType == Float16);
#ifdef __AVX2__
    store_half(address, values);
#else
    store_narrowed<uint16_t>(address, encode_small<16, 10, 15>(values, 65536));  // as infinity
#endif
  }
}

// Stores `apply(vector, position, lanes in use)` for `count` elements. The last, partial vector
// goes through a padded copy, so nothing outside the arrays is touched.
template <DType kIn, DType kOut, class Apply>
[[gnu::always_inline]] inline void transform(const char* in, char* out, int64_t count,
                                             Apply apply) {
  // On float32 alone, the hints gain a fifth on a Xeon and lose a tenth on an EPYC.
  const bool prefetches = kIn != Float32 || kOut != Float32 || !is_amd();
  int64_t done = 0;
#pragma GCC unroll 2
  for (; done + kLanes <= count; done += kLanes) {
    if (prefetches) {
      prefetch_ahead(in + done * width_of(kIn));
      prefetch_ahead(out + done * width_of(kOut));
    }
    const Floats values = load<kIn>(in + done * width_of(kIn));
    store<kOut>(out + done * width_of(kOut), apply(values, done, kLanes));
  }
  if (const int64_t left = count - done; left > 0) [[unlikely]] {
    char padded[sizeof(Floats)] = {};
    std::memcpy(padded, in + done * width_of(kIn), left * width_of(kIn));
    store<kOut>(padded, apply(load<kIn>(padded), done, left));
    std::memcpy(out + done * width_of(kOut), padded, left * width_of(kOut));
  }
}

}  // namespace
}  // namespace fusedops::cpu
