// Arithmetic whose result is rounded to 16 bits, in the same pass.
#pragma once

#include "cpu/simd/formats.h"

namespace fusedops::cpu {
namespace {

// A word holds two bfloat16, and each half is widened where it lies. A NaN that comes of these has
// its low bits clear, so rounding leaves it one.
template <class Function>
inline Bits on_pairs(Bits a, Bits b) {
  const auto rounded = [](Floats vector) {
    return Bits(vector) + 0x7FFF + (Bits(vector) >> 16 & 1);
  };
  const Bits low = rounded(Function()(Floats(a << 16), Floats(b << 16)));
  const Bits high = rounded(Function()(Floats(a & 0xFFFF0000), Floats(b & 0xFFFF0000)));
  return low >> 16 | (high & 0xFFFF0000);
}

// Each operand is float32, or has the result's dtype.
template <DType kFirst, DType kSecond, DType kOut, class Function>
[[gnu::flatten]] void narrowing(const void* first, const void* second, const void*, void* target,
                                int64_t count) {
  const char *a = static_cast<const char*>(first), *b = static_cast<const char*>(second);
  char* out = static_cast<char*>(target);
  if constexpr (kFirst == BFloat16 && kSecond == BFloat16) {
    constexpr int kBytes = sizeof(Bits);
    for (; count >= 2 * kLanes; count -= 2 * kLanes, a += kBytes, b += kBytes, out += kBytes) {
      write(out, on_pairs<Function>(read<Bits>(a), read<Bits>(b)));
    }
  }
  transform<kFirst, kOut>(a, out, count, [=](Floats vector, int64_t at, int64_t lanes) {
    if (lanes == kLanes) return Function()(vector, load<kSecond>(b + at * width_of(kSecond)));
    return Function()(vector, load_rest<kSecond>(b + at * width_of(kSecond), lanes));
  });
}

}  // namespace
}  // namespace fusedops::cpu
