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

}  // namespace fusedops
