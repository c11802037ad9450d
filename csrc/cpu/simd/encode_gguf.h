// The encoders of GGUF's blocks. fusedops/_formats/encoding.py is the same in PyTorch.
#pragma once

#include <iterator>
#include <type_traits>

#include "core/facts.h"
#include "cpu/simd/encode_steps.h"

namespace fusedops::cpu {
namespace {

// `kBits` of each code, from bit `kFrom` on: the inverse of `planes` in gguf.h.
template <int kBits, int kRun, int kFrom, int kCount>
inline void put_planes(uint8_t* __restrict out, const uint8_t (&codes)[kCount]) {
  constexpr int kFields = 8 / kBits;
  for (int start = 0; start < kCount; start += kRun * kFields, out += kRun) {
    uint8_t run[kRun] = {};
    for (int field = 0; field < kFields; ++field) {
#pragma GCC unroll 1
      for (int at = 0; at < kRun; ++at)
        run[at] |= (codes[start + field * kRun + at] >> kFrom & ((1 << kBits) - 1))
                   << field * kBits;
    }
    std::memcpy(out, run, kRun);
  }
}

// The value of the largest magnitude, with its sign. In a tie, the one that comes first.
inline float peak_of(const float* values, Range range) {
  if (range.highest != -range.lowest)
    return range.highest > -range.lowest ? range.highest : range.lowest;
  while (__builtin_fabsf(*values) != range.size()) ++values;
  return *values;
}

template <int kNumber>
inline void plain(const Encoding&, int64_t, float* values, uint8_t* out) {
  constexpr Encoder kRow = kEncoders[kNumber];
  constexpr float kTop = (1 << kRow.bits) - 1, kMiddle = 1 << (kRow.bits - 1);
  const Range range = range_of(values, 32);
  const float d = kRow.offset      ? (range.highest - range.lowest) / kTop
                  : kRow.bits == 8 ? range.size() / 127
                                   : peak_of(values, range) / -kMiddle;
  const float factor = inverse(d);
  put<Float16>(out, d, range.is_finite);
  if (kRow.offset) put<Float16>(out += 2, range.lowest);
  uint8_t codes[32];
#pragma GCC unroll 1
  for (int at = 0; at < 32; ++at) {
    if constexpr (kRow.bits == 8) {
      const float scaled = clamped(values[at] * factor, -127, 127);
      codes[at] = int(scaled + __builtin_copysignf(0.49999997f, scaled));  // ties away from zero
    } else {
      const float scaled = kRow.offset ? (values[at] - range.lowest) * factor + 0.5f
                                       : values[at] * factor + (kMiddle + 0.5f);
      codes[at] = int(clamped(scaled, 0, kTop));
    }
  }
  out += 2;
  for (int octet = 0; kRow.bits == 5 && octet < 4; ++octet) {
    *out++ =
        (read<uint64_t>(codes + 8 * octet) >> 4 & 0x0101010101010101) * 0x0102040810204080 >> 56;
  }
  kRow.bits == 8 ? put_planes<8, 32, 0>(out, codes) : put_planes<4, 16, 0>(out, codes);
}

struct Sums {
  int32_t codes = 0, squares = 0, products = 0;
};

template <int kCount>
inline Sums sums_of(const float (&grid)[kCount], float factor, float shift, float lowest,
                    float highest) {
  Sums sums;
#pragma GCC unroll 1
  for (int at = 0; at < kCount; ++at) {
    const float code = (clamped(grid[at] * factor + shift, lowest, highest) + kRounder) - kRounder;
    sums.codes += int(code), sums.squares += int(code * code),
        sums.products += int(code * grid[at]);
  }
  return sums;
}

// `scale * code - minimum` fits the 32 values.
template <int kTop>
inline void fit_with_offset(float* values, float& scale, float& minimum) {
  const Range range = range_of(values, 32);
  const float lowest = lesser(range.lowest, 0), step = (range.highest - lowest) / kGrid;
  const float factor = inverse(step);
  float grid[32], best = 0;
  int32_t total = 0;
#pragma GCC unroll 1
  for (int at = 0; at < 32; ++at) {
    const int32_t place = nearest((values[at] - lowest) * factor, 0, kGrid);
    grid[at] = place, total += place;
  }
  scale = (range.highest - lowest) / kTop, minimum = 0 - lowest;
  const auto& trials = kTop == 15 ? kQ4KTrials : kQ5KTrials;
  for (size_t at = 0; at < std::size(trials); at += 2) {
    const Sums sums = sums_of(grid, trials[at], trials[at + 1], 0, kTop);
    const float together = 32 * sums.products - sums.codes * total;
    const float slope = together * inverse(32 * sums.squares - sums.codes * sums.codes);
    const float start = lowest + (total - slope * sums.codes) * 0.03125f * step;
    if (slope * together > best && start <= 0) {
      best = slope * together, scale = slope * step, minimum = 0 - start;
    }
  }
}

template <int kBits>
inline void with_minima(float* values, bool is_finite, uint8_t* out) {
  constexpr int kTop = (1 << kBits) - 1;
  auto& block = *reinterpret_cast<std::conditional_t<kBits == 4, Q4_K, Q5_K>*>(out);
  float scales[8], minima[8];
  for (int sub = 0; sub < 8; ++sub)
    fit_with_offset<kTop>(values + 32 * sub, scales[sub], minima[sub]);
  const float d = put<Float16>(block.d, range_of(scales, 8).highest / 63, is_finite);
  const float m = put<Float16>(block.m, range_of(minima, 8).highest / 63);
  uint8_t six_bits[2][8], codes[256];
  for (int sub = 0; sub < 8; ++sub) {
    six_bits[0][sub] = nearest(scales[sub] * inverse(d), 0, 63);
    six_bits[1][sub] = nearest(minima[sub] * inverse(m), 0, 63);
    const float factor = inverse(d * six_bits[0][sub]), minimum = m * six_bits[1][sub];
#pragma GCC unroll 1
    for (int at = 32 * sub; at < 32 * sub + 32; ++at) {
      codes[at] = nearest((values[at] + minimum) * factor, 0, kTop);
    }
  }
  for (int at = 0; at < 4; ++at) {
    for (int kind = 0; kind < 2; ++kind)
      block.scales[4 * kind + at] = six_bits[kind][at] | six_bits[kind][at + 4] >> 4 << 6;
    block.scales[8 + at] = (six_bits[0][at + 4] & 15) | six_bits[1][at + 4] << 4;
  }
  if constexpr (kBits == 4) {
    put_planes<4, 32, 0>(block.codes, codes);
  } else {
    put_planes<4, 32, 0>(block.low, codes);
    put_planes<1, 32, 4>(block.high, codes);
  }
}

inline float signed_size(Range range) {
  return range.highest >= -range.lowest ? range.highest : range.lowest;
}

// `scale * code` fits the 16 values. The largest of them gets the lowest code.
inline float fit_centred(float* values) {
  const float step = signed_size(range_of(values, 16)) / -kGrid, factor = inverse(step);
  float grid[16], best = 0, scale = 0;
#pragma GCC unroll 1
  for (int at = 0; at < 16; ++at) grid[at] = nearest(values[at] * factor, -kGrid, kGrid);
  for (size_t at = 0; at < std::size(kQ6KTrials); at += 2) {
    const Sums sums = sums_of(grid, kQ6KTrials[at], 0, -32, 31);
    const float slope = sums.products * inverse(sums.squares);
    if (slope * sums.products > best) best = slope * sums.products, scale = slope * step;
  }
  return scale;
}

inline void centred(float* values, bool is_finite, Q6_K& block) {
  float scales[16];
  for (int sub = 0; sub < 16; ++sub) scales[sub] = fit_centred(values + 16 * sub);
  const float d = put<Float16>(block.d, 0 - signed_size(range_of(scales, 16)) / 128, is_finite);
  uint8_t codes[256];
  for (int sub = 0; sub < 16; ++sub) {
    const int scale = nearest(scales[sub] * inverse(d), -128, 127);
    const float factor = inverse(d * scale);
    block.scales[sub] = scale;
#pragma GCC unroll 1
    for (int at = 16 * sub; at < 16 * sub + 16; ++at)
      codes[at] = nearest(values[at] * factor, -32, 31) + 32;
  }
  put_planes<4, 64, 0>(block.low, codes);
  put_planes<2, 32, 4>(block.high, codes);
}

template <int kNumber>
inline void searched(const Encoding&, int64_t, float* values, uint8_t* out) {
  const bool is_finite = range_of(values, 256, kLargestSearched).is_finite;
  if constexpr (kEncoders[kNumber].offset) {
    with_minima<kEncoders[kNumber].bits>(values, is_finite, out);
  } else {
    centred(values, is_finite, *reinterpret_cast<Q6_K*>(out));
  }
}

}  // namespace
}  // namespace fusedops::cpu
