// The encoders whose scales lie in a tensor of their own. Each takes group number `index`.
#pragma once

#include "cpu/simd/encode_steps.h"

namespace fusedops::cpu {
namespace {

template <size_t kCount>
inline int rank_among(const float (&bounds)[kCount], float value) {
  int rank = 0;
#pragma GCC unroll 15
  for (float bound : bounds) rank += value > bound;
  return rank;
}

template <int kNumber>
inline void table(const Encoding& encoding, int64_t index, float* values, uint8_t* out) {
  constexpr uint64_t kRanked = kEncoders[kNumber].ranked;
  constexpr bool kIsInOrder = kRanked == 0xFEDCBA9876543210;
  const Range range = range_of(values, encoding.group);
  put<Float32>(encoding.scales + 4 * index, range.size(), range.is_finite);
  const float factor = 1 / greater(range.size(), 1e-38f);
  put_codes<4, /*kHighFirst=*/true>(out, values, encoding.group, [&](float value) {
    const int rank = rank_among(kIsInOrder ? kNf4Bounds : kFp4Bounds, value * factor);
    return kIsInOrder ? rank : uint32_t(rank < 8 ? kRanked : kRanked >> 32) >> (rank & 7) * 4 & 15;
  });
}

inline void put_e4m3(uint8_t* out, const float* values, int64_t count, auto scaled) {
  transform<Float32, E4M3>(reinterpret_cast<const char*>(values), reinterpret_cast<char*>(out),
                           count, [&](Floats vector, auto...) { return scaled(vector); });
}

template <int kNumber>
inline void microscaled(const Encoding& encoding, int64_t index, float* values, uint8_t* out) {
  constexpr Encoder kRow = kEncoders[kNumber];
  const Range range = range_of(values, kRow.group);
  float factor;
  if constexpr (kRow.group == 16) {
    const float global = encoding.global_scales[index / encoding.groups_per_matrix];
    const float scale = clamped(range.size() / 6 / global, 0x1p-6f, 448);
    factor = 1 / global / put<E4M3>(encoding.scales + index, scale, range.is_finite);
  } else {
    const int exponent = (bits_of(range.size()) >> 23) - (kRow.bits == 4 ? 2 : 8);
    encoding.scales[index] = std::byte(!range.is_finite ? 255 : exponent > 0 ? exponent : 0);
    factor = power_of_two(127 - (exponent > 1 ? exponent : 1));
  }
  if (kRow.bits == 8)
    return put_e4m3(out, values, 32, [&](Floats vector) { return vector * factor; });
  put_codes<4>(out, values, kRow.group, [&](float value) {
    return rank_among(kE2M1Bounds, __builtin_fabsf(value) * factor) | (bits_of(value) >> 28 & 8);
  });
}

// Rounded to the input's dtype at each step, as in compressed-tensors.
template <int kNumber, DType kDType>
inline void affine_of(const Encoding& encoding, int64_t index, float* values, uint8_t* out) {
  constexpr Encoder kRow = kEncoders[kNumber];
  constexpr float kLowest = -(1 << (kRow.bits - 1)), kHighest = -kLowest - 1;
  const auto rounded = [](float value) {
    Stored<kDType> unused;
    return put<kDType>(&unused, value);
  };
  const Range range = range_of(values, encoding.group);
  const float lowest = lesser(range.lowest, 0), highest = greater(range.highest, 0);
  float scale =
      rounded(encoding.zero_points ? rounded(highest - lowest) / (kHighest - kLowest)
                                   : range.size() / (kRow.offset ? kHighest + 0.5f : 448));
  scale = put<kDType>(encoding.scales + index * width_of(kDType), scale == 0 ? 1 : scale,
                      range.is_finite);
  if (!kRow.offset) {
    return put_e4m3(out, values, encoding.group, [&](Floats vector) { return vector / scale; });
  }
  int zero = 0;
  if (encoding.zero_points) {
    zero = nearest(rounded(kLowest - rounded(lowest / scale)), kLowest, kHighest);
    encoding.zero_points[index] = zero;
  }
  put_codes<kRow.bits>(out, values, encoding.group, [&](float value) {
    return nearest(value / scale, kLowest - zero, kHighest - zero) + zero +
           (kRow.bits == 4 ? 8 : 0);
  });
}

template <int kNumber>
inline void affine(const Encoding& encoding, int64_t index, float* values, uint8_t* out) {
  if (encoding.dtype == Float16) return affine_of<kNumber, Float16>(encoding, index, values, out);
  if (encoding.dtype == BFloat16) return affine_of<kNumber, BFloat16>(encoding, index, values, out);
  affine_of<kNumber, Float32>(encoding, index, values, out);
}

}  // namespace
}  // namespace fusedops::cpu
