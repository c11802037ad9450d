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
template <class T>
inline T larger(T a, T b) {
  return a > b ? a : b;
}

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

// Widens a window from every position until it covers a run, which needs no shuffle. `sizes` holds
// `runs` whole runs, and room for one more and a vector.
inline void raise_to_short_runs(int32_t* maxima, int32_t* sizes, int64_t runs, int64_t run) {
  for (int64_t window = 1, step; window < run; window += step) {
    step = window < run - window ? window : run - window;
    for (int64_t at = 0; at < runs * run; at += kLanes) {
      write(sizes + at, larger(read<Words>(sizes + at), read<Words>(sizes + at + step)));
    }
  }
  for (int64_t at = 0; at < runs; ++at) maxima[at] = larger(maxima[at], sizes[at * run]);
}

template <DType kIn>
[[gnu::flatten]] void measure(const void* source, int32_t* maxima, int64_t count, int64_t first_run,
                              int64_t run, int32_t* scratch) {
  const char* in = static_cast<const char*>(source);
  if (run == 1) {
    char* bytes = reinterpret_cast<char*>(maxima);
    return transform<kIn, Float32>(in, bytes, count, [=](Floats x, int64_t at, int64_t lanes) {
      return Floats(larger(Words(load_some(bytes + 4 * at, lanes)), sizes_of(x)));
    });
  }
  if (is_short(run, kLanes)) {
    const int64_t before = run - first_run, runs = (before + count + run - 1) / run;
    std::memset(scratch, 0, 4 * before);
    transform<kIn, Float32>(in, reinterpret_cast<char*>(scratch + before), count,
                            [](Floats x, int64_t, int64_t) { return Floats(sizes_of(x)); });
    std::memset(scratch + before + count, 0, 4 * (2 * run + kLanes));
    return raise_to_short_runs(maxima, scratch, runs, run);
  }
  for_each_run(count, first_run, run, [=](int64_t at, int64_t length, int64_t index) {
    const int64_t end = at + length;
    Words largest = {};
#pragma GCC unroll 4
    for (; at + kLanes <= end; at += kLanes) {
      prefetch_ahead(in + at * width_of(kIn));
      largest = larger(largest, sizes_of(load<kIn>(in + at * width_of(kIn))));
    }
    if (at < end) [[unlikely]] {
      char padded[sizeof(Floats)] = {};
      std::memcpy(padded, in + at * width_of(kIn), (end - at) * width_of(kIn));
      largest = larger(largest, sizes_of(load<kIn>(padded)));
    }
    maxima[index] = larger(maxima[index], largest_lane(largest));
  });
}

}  // namespace
}  // namespace fusedops::cpu
