#include "core/chain.h"

namespace fusedops {
namespace {

bool holds_every_value(DType wide, DType narrow) {
  if (wide == narrow) return true;
  if (is_float(wide) != is_float(narrow) || width_of(wide) <= width_of(narrow)) return false;
  return !(wide == DType::UInt16 && narrow == DType::Int8);
}

class Builder {
 public:
  explicit Builder(DType input) : current_(input) { program_.reserve(8); }

  void convert(DType target) {
    if (target != current_) program_.push_back({current_, target});
    current_ = target;
  }

  void divide(DType dtype, int64_t divisor) {
    convert(register_of(dtype));
    program_.push_back({current_, current_, divisor});
    // An integer quotient leaves its dtype only for the most negative number over -1.
    if (is_float(dtype) || divisor == -1) convert(dtype);
  }

  void cast(DType source, DType target) {
    if (source == target) return;
    convert(register_of(source));
    convert(register_of(target));
    if (!holds_every_value(target, source)) convert(target);
  }

  std::vector<Instruction> finish(DType result) {
    convert(result);
    return std::move(program_);
  }

 private:
  DType current_;  // the chain's dtype at this point, or its register type
  std::vector<Instruction> program_;
};

}  // namespace

int64_t wrap(int64_t value, DType dtype) {
  const int spare = 64 - 8 * width_of(dtype);
  const uint64_t top = static_cast<uint64_t>(value) << spare;
  const bool is_unsigned = dtype == DType::UInt8 || dtype == DType::UInt16;
  return is_unsigned ? static_cast<int64_t>(top >> spare) : static_cast<int64_t>(top) >> spare;
}

std::vector<Instruction> compile_chain(DType input, Ints divisors, std::span<const DType> dtypes) {
  Builder builder(input);
  DType dtype = input;
  for (size_t step = 0; step < divisors.size(); ++step) {
    const int64_t divisor = is_float(dtype) ? divisors[step] : wrap(divisors[step], dtype);
    if (divisor == 0) {
      fail("divisors[", step, "] is ", divisors[step], ", which divides ", name_of(dtype),
           " by zero");
    }
    if (is_float(dtype) || divisor != 1) builder.divide(dtype, divisor);
    builder.cast(dtype, dtypes[step]);
    dtype = dtypes[step];
  }
  return builder.finish(dtype);
}

}  // namespace fusedops
