// Launches a generated kernel with the arguments that its bytecode lists.
#include "core/divider.h"
#include "cuda/launch.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

constexpr Variant::Description kSource[] = {{"source", ""}};

uint64_t address_of(const FusedProblem& problem, int64_t tensor, int64_t offset) {
  return reinterpret_cast<uintptr_t>(problem.tensors.at(tensor)) + offset;
}

uint64_t value_of(const FusedProblem& problem, int64_t kind, int64_t first, int64_t second) {
  if (kind == kPointer) return address_of(problem, first, second);
  if (kind == kNumber) return first;
  const uint64_t scalar = problem.scalars.at(first);
  if (kind == kScalar) return scalar;
  const FloorDivisor divisor = floor_divisor(scalar, /*bytes=*/second);
  return kind == kMultiplier ? divisor.multiplier : divisor.header;
}

}  // namespace

bool run(const FusedProblem& problem, int device) {
  WordReader bytecode = problem.bytecode;
  Launches launches(device);
  Launch* launch = launches.add(Variant{"fused", kSource, {bytecode.word()}});
  if (!launch) return false;

  // The bytecode has the arguments twice: with vectors, and without for pointers that are
  // unaligned.
  bool aligned = true;
  for (WordReader needs(bytecode.list(3)); !needs.done();) {
    const int64_t tensor = needs.word(), offset = needs.word();
    aligned &= (address_of(problem, tensor, offset) & (needs.word() - 1)) == 0;
  }
  if (!aligned) bytecode.word(), bytecode.list(3);
  launch->programs = bytecode.word();
  const Ints arguments = bytecode.list(3);
  for (size_t at = 0; at < arguments.size(); at += 3) {
    launch->add(Integer(value_of(problem, arguments[at], arguments[at + 1], arguments[at + 2])));
  }
  return launches.start();
}

}  // namespace fusedops::cuda
