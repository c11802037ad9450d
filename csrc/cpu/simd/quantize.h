// clamp(round(x / scale) + zero), and the maxima from which quantize_dynamic takes its scales.
#pragma once

#include "cpu/simd/affine.h"

namespace fusedops::cpu {
namespace {

// NaN stays.
inline Floats clamped(Floats values, float lowest, float highest) {
  values = values < lowest ? broadcast(lowest) : values;
  return values > highest ? broadcast(highest) : values;
}

// Minus the zero point: subtracting 0.0 keeps the sign of a zero, and adding it would not.
template <DType kOut>
inline Floats offset_of(Floats zeros) {
  const Floats bounded = zeros == zeros ? clamped(zeros, -0x1p20f, 0x1p20f) : Floats{};
  return 0.0f - (is_float(kOut) ? bounded : (bounded + kRounder) - kRounder);
}

template <DType kOut>
inline Floats quantized(Floats quotient, Floats offset, float lowest, float highest) {
  if constexpr (is_float(kOut)) return clamped(quotient - offset, lowest, highest);
  const Floats shifted = (quotient == quotient ? quotient : Floats{}) + kRounder - offset;
  return clamped(shifted, kRounder + lowest, kRounder + highest);
}

template <DType kIn, DType kOut>
[[gnu::flatten]] void quantize(const void* source, void* target, int64_t count,
                               const Parameters& parameters) {
  const char* in = static_cast<const char*>(source);
  char* out = static_cast<char*>(target);
  const char* scales = static_cast<const char*>(parameters.scales);
  const char* zeros = static_cast<const char*>(parameters.zeros);
  const float lowest = parameters.lowest, highest = parameters.highest;
  if (parameters.run == 1) {
    return transform<kIn, kOut>(in, out, count, [=](Floats x, int64_t at, int64_t lanes) {
      return quantized<kOut>(x / load_some(scales + 4 * at, lanes),
                             offset_of<kOut>(load_some(zeros + 4 * at, lanes)), lowest, highest);
    });
  }
  for_each_run(count, parameters.first_run, parameters.run,
               [=](int64_t first, int64_t length, int64_t index) {
                 const Floats scale = broadcast(read<float>(scales + 4 * index));
                 const Floats offset = offset_of<kOut>(broadcast(read<float>(zeros + 4 * index)));
                 transform<kIn, kOut>(in + first * width_of(kIn), out + first * width_of(kOut),
                                      length, [=](Floats x, int64_t, int64_t) {
                                        return quantized<kOut>(x / scale, offset, lowest, highest);
                                      });
               });
}

// Magnitudes are compared as bits, which sort like the values, with NaN on top.
inline Words sizes_of(Floats values) { return Words(values) & 0x7FFFFFFF; }
inline Words larger(Words a, Words b) { return a > b ? a : b; }

template <int kDistance = kLanes / 2>
inline int32_t largest_lane(Words words) {
  if constexpr (kDistance == 0) {
    return words[0];
  } else {
    Words partners;
    for (int lane = 0; lane < kLanes; ++lane) partners[lane] = lane ^ kDistance;
    return largest_lane<kDistance / 2>(larger(words, __builtin_shuffle(words, partners)));
  }
}

template <DType kIn>
[[gnu::flatten]] void measure(const void* source, int32_t* sizes, int64_t count, int64_t first_run,
                              int64_t run) {
  const char* in = static_cast<const char*>(source);
  if (run == 1) {
    return transform<kIn, Float32>(in, reinterpret_cast<char*>(sizes), count,
                                   [](Floats x, int64_t, int64_t) { return Floats(sizes_of(x)); });
  }
  for_each_run(count, first_run, run, [=](int64_t at, int64_t length, int64_t index) {
    const int64_t end = at + length;
    Words largest = {};
#pragma GCC unroll 4
    for (; at + kLanes <= end; at += kLanes) {
      largest = larger(largest, sizes_of(load<kIn>(in + at * width_of(kIn))));
    }
    if (at < end) [[unlikely]] {
      char padded[sizeof(Floats)] = {};
      std::memcpy(padded, in + at * width_of(kIn), (end - at) * width_of(kIn));
      largest = larger(largest, sizes_of(load<kIn>(padded)));
    }
    sizes[index] = largest_lane(largest);
  });
}

}  // namespace
}  // namespace fusedops::cpu
