// The commonest transcendental functions on vectors of float32. The C library's vector versions
// are too new for a wheel to depend on.
#pragma once

#include <math.h>

#include "cpu/simd/formats.h"
#include "facts/series.h"

namespace fusedops::cpu {
namespace {

// ln 2 in two parts. The first is short, so its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f;
constexpr float kLn2Low = -2.12194440e-4f;

// Coefficients come highest power first.
template <class... Rest>
inline Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats sum = broadcast(highest);
  ((sum = multiply_add(sum, x, broadcast(rest))), ...);
  return sum;
}

inline Floats magnitude(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }
inline Floats at_most(Floats x, float limit) { return x > limit ? limit : x; }  // keeps NaN
inline Floats two_to_the(Words exponent) { return Floats(Bits(exponent + 127) << 23); }

// e^(high + low) is 2^exponent * (1 + fraction).
struct Exponential {
  explicit Exponential(Floats high, Floats low = Floats{}) {
    constexpr float kRounder = 0x1.8p23f;
    const Floats shifted = multiply_add(high, broadcast(1.44269504f), broadcast(kRounder));
    whole = shifted - kRounder;
    exponent = Words(Bits(shifted) - Bits(broadcast(kRounder))) << 16 >> 16;
    const Floats r = multiply_add(whole, broadcast(-kLn2High), high) +
                     multiply_add(whole, broadcast(-kLn2Low), low);
    const Floats series =
        polynomial(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f);
    fraction = multiply_add(r * r, series, r);
  }

  // The result may be subnormal or infinite, so without an instruction for it this takes two
  // halves.
  Floats scale(Floats value) const {
#ifdef __AVX512F__
    return _mm512_scalef_ps(value, whole);
#else
    return value * two_to_the(exponent >> 1) * two_to_the(exponent - (exponent >> 1));
#endif
  }

  Floats whole;
  Words exponent;  // the same as an integer
  Floats fraction;
};

inline Floats vector_exp(Floats x) {
  const Exponential e(at_most(x < -110.f ? -110.f : x, 90));
  return e.scale(1.f + e.fraction);
}

inline Floats vector_log(Floats x) {
  constexpr int32_t kRootOfHalf = 0x3F3504F3;
  const Words subnormal = x < 0x1p-126f;
  const Words bits = Words(Bits(subnormal ? x * 0x1p23f : x) - kRootOfHalf);
  const Floats exponent = __builtin_convertvector((bits >> 23) - (subnormal & 23), Floats);
  const Floats f = Floats((bits & 0x7FFFFF) + kRootOfHalf) - 1.f;
  // log(1 + f) is 2 atanh(s), arranged so that the rounding errors fall on small terms.
  const Floats s = f / (2.f + f), z = s * s, half_square = 0.5f * f * f;
  const Floats series = z * polynomial(z, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f);
  const Floats result =
      exponent * kLn2High + (f - (half_square - (s * (half_square + series) + exponent * kLn2Low)));
  const Floats infinity = Floats(Words{} + kInfinity);
  const Floats special = x == 0.f ? -infinity : x < 0.f ? Floats(Words{} + kNan) : x;
  return (x > 0.f) & (x < infinity) ? result : special;
}

inline Floats vector_tanh(Floats x) {
  const Exponential e(2.f * at_most(magnitude(x), 10));
  const Floats power = two_to_the(e.exponent);
  const Floats expm1 = power * e.fraction + (power - 1.f);
  return Floats(Words(expm1 / (expm1 + 2.f)) | (Words(x) ^ Words(magnitude(x))));
}

// triton_kernels/facts/series.py has the formula.
inline Floats vector_normal_cdf(Floats x) {
  const Floats a = at_most(magnitude(x), 15);
  const Floats leading = Floats(Words(a) & ~0xFFF);  // its square is exact
  const Exponential e(-0.5f * leading * leading, -0.5f * (a - leading) * (a + leading));
  const Floats inverse = 1.f / (a + 3.f);
  const Floats ratio = polynomial((a - 3.f) * inverse, FUSEDOPS_NORMAL_TAIL) * inverse;
  const Floats tail = e.scale(ratio + ratio * e.fraction);
  return x > 0.f ? 1.f - tail : tail;
}

inline Floats with_sign_of(Floats x, Floats size) {
  return Floats(Words(size) ^ Words(x) ^ Words(magnitude(x)));
}

// Near zero, where 1 - erfc would cancel, by its Taylor series.
inline Floats vector_erf(Floats x) {
  const Floats a = magnitude(x);
  const Floats series = polynomial(a * a, -1 / 75600.f, 1 / 9360.f, -1 / 1320.f, 1 / 216.f,
                                   -1 / 42.f, 1 / 10.f, -1 / 3.f, 1.f);
  return with_sign_of(
      x, a < 0.75f ? a * 1.12837917f * series : 1.f - 2.f * vector_normal_cdf(a * -1.41421356f));
}

inline Floats vector_exp2(Floats x) {
  const Floats inside = at_most(x < -160.f ? -160.f : x, 130);
  const Floats whole = (inside + kRounder) - kRounder;
  const Exponential e(whole * kLn2High, whole * kLn2Low + (inside - whole) * 0.693147181f);
  return e.scale(1.f + e.fraction);
}

inline Floats vector_expm1(Floats x) {
  const Exponential e(at_most(x < -20.f ? -20.f : x, 90));
  const Floats power = two_to_the(e.exponent);
  return x == 0.f ? x : x > 20.f ? e.scale(1.f + e.fraction) : power * e.fraction + (power - 1.f);
}

// The exponent is taken off first, so that a power of two gives it exactly.
inline Floats vector_log2(Floats x) {
  const Words is_normal = (x >= 0x1p-126f) & (x < __builtin_inff());
  const Words exponent = is_normal & (Words(Bits(x) - 0x3F3504F3) >> 23);
  const Floats rest = vector_log(Floats(Bits(x) - (Bits(exponent) << 23))) * 1.44269504f;
  return __builtin_convertvector(exponent, Floats) + rest;
}

// What rounding 1 + x loses is made up for to first order.
inline Floats vector_log1p(Floats x) {
  const Floats sum = 1.f + x;
  const Words is_inside = (sum > 0.f) & (sum < 0x1p24f);
  return x == 0.f ? x : vector_log(sum) + (is_inside ? (x - (sum - 1.f)) / sum : 0.f);
}

// Multiples of pi are taken off in float64, which is exact enough up to 2^20.
template <bool kIsCosine>
inline Floats vector_sin(Floats x) {
  using Doubles = Vector<double>;
  const Floats a = magnitude(x);
  const Floats shifted = a * 0.318309886f + (kIsCosine ? 0.5f : 0.f) + kRounder;
  const Doubles turns =
      __builtin_convertvector((shifted - kRounder) - (kIsCosine ? 0.5f : 0.f), Doubles);
  const Doubles rest =
      (__builtin_convertvector(a, Doubles) - turns * 0x1.921fb54p1) - turns * 0x1.10b4611a62633p-29;
  const Floats r = __builtin_convertvector(rest, Floats), square = r * r;
  const Floats series = polynomial(square, 1 / 6227020800.f, -1 / 39916800.f, 1 / 362880.f,
                                   -1 / 5040.f, 1 / 120.f, -1 / 6.f);
  Floats result = Floats(Bits(multiply_add(r * square, series, r)) ^ (Bits(shifted) << 31));
  if (!kIsCosine) result = with_sign_of(x, result);
  if (sum_of(a) < 0x1p20f) [[likely]]
    return result;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!(a[lane] < 0x1p20f))
      result[lane] = kIsCosine ? cos(double(x[lane])) : sin(double(x[lane]));
  }
  return result;
}

}  // namespace
}  // namespace fusedops::cpu
