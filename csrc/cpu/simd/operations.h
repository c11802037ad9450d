// The steps of fused functions, by the names that fusedops/fuser/_graph/operations.py gives them.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/divide.h"
#include "cpu/simd/narrow.h"
#include "cpu/simd/transcendental.h"

namespace fusedops::cpu {
namespace {

// A plain loop, which the compiler vectorizes. A boolean is an int32.
template <class T, class Function>
void map(const void* first, const void* second, const void* third, void* target, int64_t count) {
  const char* __restrict a = static_cast<const char*>(first);
  const char* __restrict b = static_cast<const char*>(second);
  const char* __restrict c = static_cast<const char*>(third);
  char* __restrict out = static_cast<char*>(target);
  const auto compute = [=](int64_t i) {
    const T x = read<T>(a + i * sizeof(T));
    if constexpr (std::is_invocable_v<Function, T>) {
      return Function()(x);
    } else if constexpr (std::is_invocable_v<Function, T, T>) {
      return Function()(x, read<T>(b + i * sizeof(T)));
    } else {
      return Function()(x, read<T>(b + i * sizeof(T)), read<int32_t>(c + i * 4));
    }
  };
  using Computed = decltype(compute(0));
  using Result = std::conditional_t<std::is_same_v<Computed, bool>, int32_t, Computed>;
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; ++i) write<Result>(out + i * sizeof(Result), compute(i));
}

template <Floats (*kFunction)(Floats)>
[[gnu::flatten]] void map_vectors(const void* in, const void*, const void*, void* out,
                                  int64_t count) {
  transform<Float32, Float32>(static_cast<const char*>(in), static_cast<char*>(out), count,
                              [](Floats x, int64_t, int64_t) { return kFunction(x); });
}

[[gnu::flatten]] void over_one_plus_exp(const void* numerators, const void* exponents, const void*,
                                        void* out, int64_t count) {
  const auto apply = [=](Floats exponent, int64_t at, int64_t lanes) {
    Floats numerator{};
    std::memcpy(&numerator, static_cast<const char*>(numerators) + at * 4, lanes * 4);
    return numerator / (vector_exp(exponent) + 1.f);
  };
  transform<Float32, Float32>(static_cast<const char*>(exponents), static_cast<char*>(out), count,
                              apply);
}

template <DType kDType>
[[gnu::flatten]] void silu_16(const void* in, const void*, const void*, void* out, int64_t count) {
  transform<kDType, kDType>(static_cast<const char*>(in), static_cast<char*>(out), count,
                            [](Floats x, int64_t, int64_t) { return x / (vector_exp(-x) + 1.f); });
}

template <class Real, bool kRemainder>
void divide_tensors(const void* a, const void* b, const void*, void* out, int64_t count) {
  const char* divisors = static_cast<const char*>(b);
  divide_reals<Real, kRemainder>(
      a, [=](int64_t i) { return read<Real>(divisors + i * sizeof(Real)); }, out, count);
}

constexpr Operation row(const char* name, Apply int32, Apply int64, Apply float32, Apply float64) {
  Operation operation{name, {}, nullptr};
  operation.apply[code_of(Int32)] = int32;
  operation.apply[code_of(Int64)] = int64;
  operation.apply[code_of(Float32)] = float32;
  operation.apply[code_of(Float64)] = float64;
  return operation;
}

template <class F>
constexpr Operation ordered(const char* name, F) {
  return row(name, map<int32_t, F>, map<int64_t, F>, map<float, F>, map<double, F>);
}

// Integers are unsigned here, because signed overflow is undefined.
template <class F>
constexpr Operation wrapping(const char* name, F) {
  return row(name, map<uint32_t, F>, map<uint64_t, F>, map<float, F>, map<double, F>);
}

template <class F>
constexpr Operation reducing(Operation operation, F) {
  operation.fold = [](const void* values) {
    const auto vector = [=](int at) {
      return read<Floats>(static_cast<const char*>(values) + 4 * at);
    };
    Floats parts[kFolded / kLanes];
    for (int at = 0; at < kFolded / kLanes; ++at) parts[at] = vector(at * kLanes);
    for (int half = kFolded / kLanes / 2; half > 0; half /= 2) {
      for (int at = 0; at < half; ++at) parts[at] = F()(parts[at], parts[at + half]);
    }
    return fold(parts[0], F());
  };
  return operation;
}

template <class F>
constexpr Operation integral(const char* name, F, Apply float32 = nullptr,
                             Apply float64 = nullptr) {
  return row(name, map<int32_t, F>, map<int64_t, F>, float32, float64);
}

constexpr auto kDivide = []<class T>(T a, T b) { return a / b; };

template <class Narrow, class Wide>
constexpr Operation real(const char* name, Narrow, Wide) {
  return row(name, nullptr, nullptr, map<float, Narrow>, map<double, Wide>);
}

template <Floats (*kNarrow)(Floats), class Wide>
constexpr Operation transcendental(const char* name, Wide) {
  return row(name, nullptr, nullptr, map_vectors<kNarrow>, map<double, Wide>);
}

constexpr Operation narrow(const char* name, Apply float16, Apply bfloat16) {
  Operation operation{name, {}, nullptr};
  operation.apply[code_of(Float16)] = float16;
  operation.apply[code_of(BFloat16)] = bfloat16;
  return operation;
}

template <int kFirstBits, int kSecondBits, class F>
constexpr Operation rounding(const char* name, F) {
  constexpr auto operand = [](int bits, DType result) { return bits == 16 ? result : Float32; };
  return narrow(
      name, narrowing<operand(kFirstBits, Float16), operand(kSecondBits, Float16), Float16, F>,
      narrowing<operand(kFirstBits, BFloat16), operand(kSecondBits, BFloat16), BFloat16, F>);
}

template <class T>
constexpr T negated(T a) {
  return -std::make_unsigned_t<T>(a);
}

template <class T>
constexpr bool is_shift(T count) {
  return std::make_unsigned_t<T>(count) < 8 * sizeof(T);
}

constexpr auto kFloatAbs = [](float a) { return fabsf(a); };
constexpr auto kDoubleAbs = [](double a) { return fabs(a); };
constexpr auto kDoubleOverOnePlusExp = [](double a, double b) { return a / (exp(b) + 1); };

#define ROUNDING(name, F)                                                 \
  rounding<16, 16>(name "_16_16", F), rounding<16, 32>(name "_16_32", F), \
      rounding<32, 16>(name "_32_16", F), rounding<32, 32>(name "_32_32", F)
// From the C library, an element at a time. float32 goes by way of float64, which is closer.
#define UNARY(f) \
  real(#f, [](float a) -> float { return f(double(a)); }, [](double a) { return f(a); })
#define BINARY(f)                                                            \
  real(                                                                      \
      #f, [](float a, float b) -> float { return f(double(a), double(b)); }, \
      [](double a, double b) { return f(a, b); })

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kSub = [](auto a, auto b) { return a - b; };
constexpr auto kMul = [](auto a, auto b) { return a * b; };
constexpr auto kMinimum = [](auto a, auto b) { return (b < a) | (b != b) ? b : a; };
constexpr auto kMaximum = [](auto a, auto b) { return (a < b) | (b != b) ? b : a; };

constexpr Operation kOperations[] = {
    reducing(wrapping("add", kAdd), kAdd),
    wrapping("sub", kSub),
    wrapping("mul", kMul),
    ROUNDING("add", kAdd),
    ROUNDING("sub", kSub),
    ROUNDING("mul", kMul),
    real("div", kDivide, kDivide),
    real("quantizing_div", kDivide, kDivide),
    integral(
        "floor_divide",
        []<class T>(T a, T b) -> T {
          if (b == 0 || b == -1) return negated(a) & b;  // dividing by either can trap
          return a / b - (a % b != 0 && (a < 0) != (b < 0));
        },
        divide_tensors<float, false>, divide_tensors<double, false>),
    integral(
        "remainder",
        []<class T>(T a, T b) -> T {
          if (b == 0 || b == -1) return 0;
          return a % b != 0 && (a < 0) != (b < 0) ? a % b + b : a % b;
        },
        divide_tensors<float, true>, divide_tensors<double, true>),
    integral(
        "abs", [](auto a) { return a < 0 ? negated(a) : a; }, map<float, decltype(kFloatAbs)>,
        map<double, decltype(kDoubleAbs)>),
    reducing(ordered("minimum", kMinimum), kMinimum),
    reducing(ordered("maximum", kMaximum), kMaximum),
    real(
        "floor", [](float a) { return floorf(a); }, [](double a) { return floor(a); }),
    real(
        "ceil", [](float a) { return ceilf(a); }, [](double a) { return ceil(a); }),
    real(
        "trunc", [](float a) { return truncf(a); }, [](double a) { return trunc(a); }),
    real(
        "round", [](float a) { return rintf(a); }, [](double a) { return rint(a); }),
    real(
        "sqrt", [](float a) { return sqrtf(a); }, [](double a) { return sqrt(a); }),
    ordered("lt", [](auto a, auto b) { return a < b; }),
    ordered("le", [](auto a, auto b) { return a <= b; }),
    ordered("eq", [](auto a, auto b) { return a == b; }),
    ordered("ne", [](auto a, auto b) { return a != b; }),
    ordered("where", [](auto a, auto b, int32_t condition) { return condition ? a : b; }),
    integral("bitwise_and", [](auto a, auto b) { return a & b; }),
    integral("bitwise_or", [](auto a, auto b) { return a | b; }),
    integral("bitwise_xor", [](auto a, auto b) { return a ^ b; }),
    integral("bitwise_left_shift",
             []<class T>(T a, T b) { return (a << (b & (8 * sizeof(T) - 1))) & -T(is_shift(b)); }),
    integral("bitwise_right_shift",
             []<class T>(T a, T b) { return a >> (is_shift(b) ? b : T(8 * sizeof(T) - 1)); }),
    transcendental<vector_exp>("exp", [](double a) { return exp(a); }),
    transcendental<vector_log>("log", [](double a) { return log(a); }),
    transcendental<vector_tanh>("tanh", [](double a) { return tanh(a); }),
    transcendental<vector_sin<false>>("sin", [](double a) { return sin(a); }),
    transcendental<vector_sin<true>>("cos", [](double a) { return cos(a); }),
    transcendental<vector_erf>("erf", [](double a) { return erf(a); }),
    transcendental<vector_exp2>("exp2", [](double a) { return exp2(a); }),
    transcendental<vector_expm1>("expm1", [](double a) { return expm1(a); }),
    transcendental<vector_log2>("log2", [](double a) { return log2(a); }),
    transcendental<vector_log1p>("log1p", [](double a) { return log1p(a); }),
    UNARY(tan),
    UNARY(asin),
    UNARY(acos),
    UNARY(atan),
    UNARY(sinh),
    UNARY(cosh),
    UNARY(asinh),
    UNARY(acosh),
    UNARY(atanh),
    UNARY(erfc),
    UNARY(log10),
    BINARY(atan2),
    BINARY(hypot),
    BINARY(pow),
    BINARY(fmod),
    BINARY(copysign),
    row("over_one_plus_exp", nullptr, nullptr, over_one_plus_exp,
        map<double, decltype(kDoubleOverOnePlusExp)>),
    narrow("silu_16", silu_16<Float16>, silu_16<BFloat16>),
    // erfc magnifies the error of its argument, so that is formed in extended precision.
    transcendental<vector_normal_cdf>(
        "normal_cdf", [](double a) -> double { return erfcl(a * -0.70710678118654752440L) / 2; }),
};

#undef ROUNDING
#undef UNARY
#undef BINARY

template <class Word>
void fill(const void* value, void* target, int64_t count) {
  const Word word = read<Word>(value);
  for (int64_t i = 0; i < count; ++i) write(static_cast<char*>(target) + i * sizeof(Word), word);
}

}  // namespace
}  // namespace fusedops::cpu
