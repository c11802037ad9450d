// Casts between dtypes.
#pragma once

#include "cpu/simd/formats.h"

namespace fusedops::cpu {
namespace {

template <class To, class From>
inline To cast(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    // Out of range is unspecified for our users, but undefined in C++.
    constexpr From kLimit = From(uint64_t{1} << (8 * sizeof(To) - 1));
    return static_cast<To>(value >= -kLimit && value < kLimit ? value : 0);
  } else {
    return static_cast<To>(value);
  }
}

// float64 to float32 such that a second rounding gives what a single one would.
inline float narrow_to_odd(double value) {
  const float nearest = static_cast<float>(value);
  const int32_t truncated =
      __builtin_bit_cast(int32_t, nearest) - (__builtin_fabs(nearest) > __builtin_fabs(value));
  return __builtin_bit_cast(float, truncated | (nearest != value));
}

template <DType kFrom, DType kTo>
void convert(const void* source, void* target, int64_t count) {
  const char* __restrict in = static_cast<const char*>(source);
  char* __restrict out = static_cast<char*>(target);
  if constexpr (!is_small_float(kFrom) && !is_small_float(kTo)) {
    for (int64_t i = 0; i < count; ++i) {
      write(out + i * width_of(kTo),
            cast<Stored<kTo>>(read<Stored<kFrom>>(in + i * width_of(kFrom))));
    }
  } else if constexpr (kFrom != Float64 && kTo != Float64) {
    transform<kFrom, kTo>(in, out, count, [](Floats values, int64_t, int64_t) { return values; });
  } else {
    constexpr int64_t kChunk = 256;
    float staged[kChunk];
    for (int64_t done = 0; done < count; done += kChunk) {
      const int64_t size = count - done < kChunk ? count - done : kChunk;
      if constexpr (kFrom == Float64) {
        for (int64_t i = 0; i < size; ++i)
          staged[i] = narrow_to_odd(read<double>(in + (done + i) * 8));
      } else {
        convert<kFrom, Float32>(in + done * width_of(kFrom), staged, size);
      }
      convert<Float32, kTo>(staged, out + done * width_of(kTo), size);
    }
  }
}

}  // namespace
}  // namespace fusedops::cpu
