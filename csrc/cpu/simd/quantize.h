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
template <bool kForFloat8>
[[gnu::flatten]] void to_offsets(const void* source, void* target, int64_t count) {
  const auto offset_of = [](Floats zeros, int64_t, int64_t) {
    const Floats bounded = zeros == zeros ? clamped(zeros, -0x1p20f, 0x1p20f) : Floats{};
    return 0.0f - (kForFloat8 ? bounded : (bounded + kRounder) - kRounder);
  };
  transform<Float32, Float32>(static_cast<const char*>(source), static_cast<char*>(target), count,
                              offset_of);
}

template <DType kOut>
inline Floats quantized(Floats quotient, Floats offset, float lowest, float highest) {
  if constexpr (is_float(kOut)) return clamped(quotient - offset, lowest, highest);
  const Floats shifted = (quotient == quotient ? quotient : Floats{}) + kRounder - offset;
  return clamped(shifted, kRounder + lowest, kRounder + highest);
}

// Ends a run with a vector that overlaps the one before, which is quicker than a padded copy.
template <DType kIn, DType kOut, class Apply>
[[gnu::always_inline]] inline void transform_run(const char* in, char* out, int64_t count,
                                                 Apply apply) {
  const int64_t rest = count > kLanes ? count % kLanes : 0, last = count - kLanes;
  transform<kIn, kOut>(in, out, count - rest, [=](Floats x, int64_t, int64_t) { return apply(x); });
  if (rest) store<kOut>(out + last * width_of(kOut), apply(load<kIn>(in + last * width_of(kIn))));
}

template <DType kIn, DType kOut>
[[gnu::flatten]] void quantize(const void* source, void* target, int64_t count,
                               const Parameters& parameters) {
  const char* in = static_cast<const char*>(source);
  char* out = static_cast<char*>(target);
  const char* scales = static_cast<const char*>(parameters.scales);
  const char* offsets = static_cast<const char*>(parameters.zeros);
  const float lowest = parameters.lowest, highest = parameters.highest;
  if (parameters.run == 1) {
    return transform<kIn, kOut>(in, out, count, [=](Floats x, int64_t at, int64_t lanes) {
      return quantized<kOut>(x / load_some(scales + 4 * at, lanes),
                             load_some(offsets + 4 * at, lanes), lowest, highest);
    });
  }
  if (parameters.run == kLanes && parameters.first_run == kLanes) {
    return transform<kIn, kOut>(in, out, count, [=](Floats x, int64_t at, int64_t) {
      const uint64_t index = uint64_t(at) / kLanes;
      return quantized<kOut>(x / broadcast(read<float>(scales + 4 * index)),
                             broadcast(read<float>(offsets + 4 * index)), lowest, highest);
    });
  }
  for_each_run(count, parameters.first_run, parameters.run,
               [=](int64_t first, int64_t length, int64_t index) {
                 const Floats scale = broadcast(read<float>(scales + 4 * index));
                 const Floats offset = broadcast(read<float>(offsets + 4 * index));
                 transform_run<kIn, kOut>(
                     in + first * width_of(kIn), out + first * width_of(kOut), length,
                     [=](Floats x) { return quantized<kOut>(x / scale, offset, lowest, highest); });
               });
}

// Magnitudes are compared as bits, which sort like the values, with NaN on top.
inline Words sizes_of(Floats values) { return Words(values) & 0x7FFFFFFF; }
template <class T>
inline T larger(T a, T b) {
  return a > b ? a : b;
}

// Turns a vector for each run into a word for each, halving many runs in one step.
inline void raise_to_vectors(int32_t* maxima, int32_t* sizes, int64_t runs) {
  Words evens;
  for (int lane = 0; lane < kLanes; ++lane) evens[lane] = 2 * lane;
  for (int64_t words = runs * kLanes; words > runs; words /= 2) {
    for (int64_t at = 0; at < words; at += 2 * kLanes) {
      const Words first = read<Words>(sizes + at), second = read<Words>(sizes + at + kLanes);
      write(sizes + at / 2, larger(__builtin_shuffle(first, second, evens),
                                   __builtin_shuffle(first, second, evens + 1)));
    }
  }
  for (int64_t at = 0; at < runs; ++at) maxima[at] = larger(maxima[at], sizes[at]);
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
  if (run <= kLanes) {
    const int64_t before = run - first_run, runs = (before + count + run - 1) / run;
    std::memset(scratch, 0, 4 * before);
    transform<kIn, Float32>(in, reinterpret_cast<char*>(scratch + before), count,
                            [](Floats x, int64_t, int64_t) { return Floats(sizes_of(x)); });
    std::memset(scratch + before + count, 0, 4 * (2 * run + kLanes));
    if (run == kLanes) return raise_to_vectors(maxima, scratch, runs);
    return raise_to_short_runs(maxima, scratch, runs, run);
  }
  int64_t runs = 0;
  for_each_run(count, first_run, run, [=, &runs](int64_t at, int64_t length, int64_t) {
    const int64_t end = at + length;
    Words largest = {};
#pragma GCC unroll 4
    for (; at + kLanes <= end; at += kLanes) {
      prefetch_ahead(in + at * width_of(kIn));
      largest = larger(largest, sizes_of(load<kIn>(in + at * width_of(kIn))));
    }
    if (at < end && length >= kLanes) {
      largest = larger(largest, sizes_of(load<kIn>(in + (end - kLanes) * width_of(kIn))));
    } else if (at < end) [[unlikely]] {
      char padded[sizeof(Floats)] = {};
      std::memcpy(padded, in + at * width_of(kIn), (end - at) * width_of(kIn));
      largest = larger(largest, sizes_of(load<kIn>(padded)));
    }
    write(scratch + runs++ * kLanes, largest);
  });
  raise_to_vectors(maxima, scratch, runs);
}

}  // namespace
}  // namespace fusedops::cpu
