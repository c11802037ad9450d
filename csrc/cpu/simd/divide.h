// Floor division by a scalar.
#pragma once

#include <cmath>
#include <limits>

#include "core/divider.h"
#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

// Negative quotients are divided as their complement, which turns truncation into floor.
template <class Word, bool kNegative>
void floor_divide_by_magnitude(const char* __restrict in, char* __restrict out, int64_t count,
                               Word magnitude) {
  const Divider<Word> divider(magnitude);
  using Wide = typename Divider<Word>::Wide;
  for (int64_t i = 0; i < count; ++i) {
    const auto value = read<std::make_signed_t<Word>>(in + i * sizeof(Word));
    const Word flip = -Word(kNegative ? value > 0 : value < 0);
    const Word dividend = (kNegative ? -Word(value) : Word(value)) ^ flip;
    const Word high = Word(Wide(dividend) * divider.multiplier >> divider.kBits);
    write<Word>(out + i * sizeof(Word), ((high + dividend) >> divider.shift) ^ flip);
  }
}

template <class Word>
void floor_divide_integers(const void* in, void* out, int64_t count, int64_t divisor) {
  const auto loop =
      divisor < 0 ? floor_divide_by_magnitude<Word, true> : floor_divide_by_magnitude<Word, false>;
  loop(static_cast<const char*>(in), static_cast<char*>(out), count,
       divisor < 0 ? -Word(divisor) : Word(divisor));
}

inline float floor_of(float value) { return floorf(value); }
inline double floor_of(double value) { return floor(value); }
inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
inline double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// Python's algorithm, for a quotient that is not near zero.
template <class Real>
Real floor_divide_large(Real a, Real b) {
  const Real remainder = static_cast<Real>(fmod(double{a}, double{b}));  // exact in either type
  Real quotient = (a - remainder) / b;
  if (remainder != 0 && (b < 0) != (remainder < 0)) quotient -= 1;
  const Real floored = floor_of(quotient);
  return quotient - floored > Real(0.5) ? floored + 1 : floored;
}

// Below kExact, Python's algorithm gives the true floor of the quotient, and so does this loop,
// which vectorizes: the sign of the remainder says if the division rounded up to an integer.
template <class Real>
void floor_divide_reals(const void* source, void* target, int64_t count, int64_t divisor) {
  constexpr Real kExact = Real(int64_t{1} << (std::numeric_limits<Real>::digits - 4));
  const char* __restrict in = static_cast<const char*>(source);
  char* __restrict out = static_cast<char*>(target);
  const Real b = static_cast<Real>(divisor);
  const Real sign = b < 0 ? -1 : 1;
  const auto is_large = [](Real quotient) { return !(quotient < kExact) | !(quotient > -kExact); };
  int any_large = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Real a = read<Real>(in + i * sizeof(Real));
    const Real floored = floor_of(a / b);
    const Real quotient = floored - (multiply_add(-floored, b, a) * sign < 0 ? Real(1) : Real(0));
    any_large |= is_large(quotient);
    write(out + i * sizeof(Real), quotient);
  }
  for (int64_t i = 0; any_large && i < count; ++i) {
    if (is_large(read<Real>(out + i * sizeof(Real)))) {
      write(out + i * sizeof(Real), floor_divide_large(read<Real>(in + i * sizeof(Real)), b));
    }
  }
}

}  // namespace
}  // namespace fusedops::cpu
