// Floor division and its remainder.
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
inline float with_sign_of(float value, float sign) { return copysignf(value, sign); }
inline double with_sign_of(double value, double sign) { return copysign(value, sign); }

// Python's algorithm. As in eager, a remainder of zero has the sign of `a`.
template <class Real, bool kRemainder>
Real divide_like_python(Real a, Real b) {
  const Real remainder = static_cast<Real>(fmod(double{a}, double{b}));  // exact in either type
  const bool opposes = remainder != 0 && (b < 0) != (remainder < 0);
  if (kRemainder) return opposes ? remainder + b : remainder;
  if (b == 0) return a / b;
  const Real quotient = (a - remainder) / b - opposes;
  if (quotient == 0) return with_sign_of(Real(0), a / b);
  const Real floored = floor_of(quotient);
  return quotient - floored > Real(0.5) ? floored + 1 : floored;
}

// Below kExact, Python's algorithm gives the true floor of the quotient, and so does the first
// loop, which vectorizes: the sign of the remainder says if the division rounded up to an integer.
// It leaves NaN wherever the slow way is needed.
template <class Real, bool kRemainder, class Divisors>
void divide_reals(const void* source, Divisors divisor_at, void* target, int64_t count) {
  using Limits = std::numeric_limits<Real>;
  constexpr Real kExact = Real(int64_t{1} << (Limits::digits - 4));
  constexpr Real kLargest = Limits::max(), kPending = Limits::quiet_NaN();
  const char* __restrict in = static_cast<const char*>(source);
  char* __restrict out = static_cast<char*>(target);
  int any_pending = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Real a = read<Real>(in + i * sizeof(Real)), b = divisor_at(i);
    const Real floored = floor_of(a / b);
    const bool overshoots = multiply_add(-floored, b, a) * with_sign_of(Real(1), b) < 0;
    Real result = floored - (overshoots ? Real(1) : Real(0));
    const bool exact = (with_sign_of(result, 1) < kExact) & (with_sign_of(b, 1) <= kLargest);
    if (kRemainder) {
      result = multiply_add(-result, b, a);
      result = result == 0 ? with_sign_of(Real(0), a) : result;
    }
    any_pending |= !exact;
    write(out + i * sizeof(Real), exact ? result : kPending);
  }
  for (int64_t i = 0; any_pending && i < count; ++i) {
    if (const Real result = read<Real>(out + i * sizeof(Real)); result != result) {
      write(out + i * sizeof(Real),
            divide_like_python<Real, kRemainder>(read<Real>(in + i * sizeof(Real)), divisor_at(i)));
    }
  }
}

template <class Real>
void floor_divide_reals(const void* in, void* out, int64_t count, int64_t divisor) {
  divide_reals<Real, false>(
      in, [b = static_cast<Real>(divisor)](int64_t) { return b; }, out, count);
}

}  // namespace
}  // namespace fusedops::cpu
