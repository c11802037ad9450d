// Unsigned division by a constant as a multiplication and a shift (Granlund and Montgomery).
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace fusedops {

// n / divisor == (high_half(n * multiplier) + n) >> shift, for n and divisor up to 2^(bits - 1).
template <class Word>
struct Divider {
  using Wide = std::conditional_t<sizeof(Word) == 4, uint64_t, unsigned __int128>;
  static constexpr int kBits = 8 * sizeof(Word);

  // Always inlined, so that each instruction set keeps its own copy.
  [[gnu::always_inline]] explicit Divider(Word divisor)
      : shift(std::bit_width(Word(divisor - 1))),
        multiplier((((Wide(1) << shift) - divisor) << kBits) / divisor + 1) {}

  int shift;
  Word multiplier;
};

// A signed divisor, as floor_divide_by in triton_kernels/elementwise/arithmetic.py takes it.
struct FloorDivisor {
  int32_t header;  // the shift in the third byte, and the sign in the fourth
  uint64_t multiplier;
};

inline FloorDivisor floor_divisor(int64_t divisor, int bytes) {
  const uint64_t size = divisor < 0 ? -uint64_t(divisor) : divisor;
  const auto encode = [=](auto divider) {
    return FloorDivisor{divider.shift << 16 | (divisor < 0) << 24, divider.multiplier};
  };
  return bytes == 4 ? encode(Divider<uint32_t>(size)) : encode(Divider<uint64_t>(size));
}

}  // namespace fusedops
