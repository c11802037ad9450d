#include "core/fused.h"

#include <bit>

#include "core/chain.h"

namespace fusedops {
namespace {

template <class Number>
uint64_t float_bits(Number number, DType dtype) {
  if (dtype == DType::Float64) return std::bit_cast<uint64_t>(static_cast<double>(number));
  return std::bit_cast<uint32_t>(static_cast<float>(number));
}

uint64_t integer_bits(int64_t number, DType dtype, int64_t use) {
  if (is_float(dtype)) return float_bits(number, dtype);
  const int64_t wrapped = wrap(number, dtype);
  if (use == kDivisor && wrapped == 0) {
    fail("a divisor is ", number, ", which divides ", name_of(dtype), " by zero");
  }
  if (use == kBound && wrapped != number) {
    fail("a scalar is ", number, ", which does not fit ", name_of(dtype));
  }
  return wrapped;
}

template <class Number>
Number argument(std::span<const Number> numbers, size_t index) {
  if (index >= numbers.size()) fail("the call has fewer scalars than its bytecode");
  return numbers[index];
}

}  // namespace

std::vector<uint64_t> read_scalars(WordReader& bytecode, Ints integers,
                                   std::span<const double> reals) {
  std::vector<uint64_t> scalars(bytecode.word());
  for (uint64_t& bits : scalars) {
    const int64_t source = bytecode.word(), word = bytecode.word(), use = bytecode.word();
    const DType dtype = bytecode.dtype();
    if (source == kInteger || source == kConstantInteger) {
      bits = integer_bits(source == kInteger ? argument(integers, word) : word, dtype, use);
    } else {
      bits =
          float_bits(source == kReal ? argument(reals, word) : std::bit_cast<double>(word), dtype);
    }
  }
  return scalars;
}

}  // namespace fusedops
