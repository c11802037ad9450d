// The steps that encoders share. Their loops are plain, and the compiler makes vectors of them.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/formats.h"

namespace fusedops::cpu {
namespace {

inline int32_t bits_of(float value) { return __builtin_bit_cast(int32_t, value); }
inline float lesser(float a, float b) { return a < b ? a : b; }
inline float greater(float a, float b) { return a > b ? a : b; }

// NaN becomes `lowest`.
inline float clamped(float value, float lowest, float highest) {
  return lesser(greater(value, lowest), highest);
}

inline int32_t nearest(float value, float lowest, float highest) {
  return bits_of(clamped(value, lowest, highest) + kRounder) - bits_of(kRounder);
}

inline float inverse(float value) { return value == 0 ? 0 : 1 / value; }

struct Range {
  float lowest, highest;
  bool is_finite;

  float size() const { return greater(__builtin_fabsf(highest), __builtin_fabsf(lowest)); }
};

// If a value's size is not below the limit, they all become zeros. -0.0 counts as less than 0.0.
inline Range range_of(float* values, int64_t count, float limit = __builtin_inff()) {
  const auto in_order = [](int32_t bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  int32_t low = INT32_MAX, high = INT32_MIN;
#pragma GCC unroll 1
  for (int64_t at = 0; at < count; ++at) {
    const int32_t key = in_order(bits_of(values[at]));
    low = key < low ? key : low;
    high = key > high ? key : high;
  }
  if (high < bits_of(limit) && ~low < bits_of(limit)) [[likely]] {
    return {__builtin_bit_cast(float, in_order(low)), __builtin_bit_cast(float, in_order(high)),
            true};
  }
  std::memset(values, 0, count * sizeof(float));
  return {0, 0, false};
}

// Stores a scale, or NaN, and returns what it was rounded to.
template <DType kDType>
inline float put(void* address, float value, bool is_finite = true) {
  Stored<kDType> lanes[kLanes];
  store<kDType>(lanes, broadcast(value));
  std::memcpy(address, lanes, sizeof lanes[0]);
  if (!is_finite) [[unlikely]] {
    std::memset(address, 0xFF, sizeof lanes[0]);
    static_cast<uint8_t*>(address)[sizeof lanes[0] - 1] = 0x7F;
  }
  return load<kDType>(lanes)[0];
}

// For `count` values, a multiple of 8. Two codes of 4 bits share a byte.
template <int kBits, bool kHighFirst = false>
inline void put_codes(uint8_t* __restrict out, const float* __restrict values, int64_t count,
                      auto code_of) {
  for (int64_t done = 0; done < count; done += 256) {
    const int length = count - done < 256 ? count - done : 256;
    uint8_t codes[256];
    for (int at = 0; at < length; ++at)
      (kBits == 8 ? out + done : codes)[at] = code_of(values[done + at]);
    for (int at = 0; kBits == 4 && at < length / 2; ++at) {
      const uint16_t pair = read<uint16_t>(codes + 2 * at);
      out[done / 2 + at] = kHighFirst ? pair << 4 | pair >> 8 : pair | pair >> 4;
    }
  }
}

}  // namespace
}  // namespace fusedops::cpu
