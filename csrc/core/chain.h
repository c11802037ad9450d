// A chain of casts and floor divisions, as a program that both the CPU and the GPU interpret.
#pragma once

#include <vector>

#include "core/layout.h"

namespace fusedops {

// Different dtypes: a conversion, of which at least one side is a register type. Equal dtypes: a
// floor division in that register type. The register types are int32, int64, float32 and float64.
struct Instruction {
  DType source;
  DType target;
  int64_t divisor = 0;

  bool divides() const { return source == target; }
};

constexpr DType register_of(DType dtype) {
  if (is_float(dtype)) return dtype == DType::Float64 ? dtype : DType::Float32;
  return dtype == DType::Int64 ? dtype : DType::Int32;
}

// The value modulo the range of an integer dtype.
int64_t wrap(int64_t value, DType dtype);

// Throws if a divisor is zero in the dtype that it divides.
std::vector<Instruction> compile_chain(DType input, Ints divisors, std::span<const DType> dtypes);

struct ChainProblem {
  Plan plan;
  std::vector<Instruction> program;  // empty for a plain copy
};

}  // namespace fusedops
