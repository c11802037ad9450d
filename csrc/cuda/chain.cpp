// Encodes a program for triton_kernels/chain.py.
#include <bit>

#include "core/divider.h"
#include "cuda/geometry.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

constexpr size_t kFewestSlots = 16;

struct Encoded {
  int32_t header;
  uint64_t operand;
};

Encoded encode(const Instruction& instruction) {
  const int32_t header = code_of(instruction.source) | code_of(instruction.target) << 8;
  const int64_t divisor = instruction.divisor;
  if (!instruction.divides()) return {header, 0};
  if (instruction.source == DType::Float32) {
    return {header, std::bit_cast<uint32_t>(static_cast<float>(divisor))};
  }
  if (instruction.source == DType::Float64) {
    return {header, std::bit_cast<uint64_t>(static_cast<double>(divisor))};
  }
  const FloorDivisor encoded = floor_divisor(divisor, width_of(instruction.source));
  return {header | encoded.header, encoded.multiplier};
}

struct Program {
  explicit Program(const ChainProblem& problem) {
    const DType input = problem.plan.operands[kInput].dtype;
    wide = width_of(input) == 8;
    instructions.reserve(kFewestSlots);
    for (const Instruction& instruction : problem.program) {
      const DType source = instruction.source, target = instruction.target;
      wide |= width_of(target) == 8;
      floats |= is_float(source) || is_float(target);
      // A narrower integer is the low bits of the word, which are already in place.
      const bool narrows =
          !is_float(source) && !is_float(target) && width_of(target) < width_of(source);
      if (!narrows) instructions.push_back(encode(instruction));
    }
    // Bytes run the program 256 times only, so the general variant costs them nothing.
    floats |= width_of(input) == 1 && !wide;
  }

  std::vector<Encoded> instructions;
  bool wide = false;
  bool floats = false;
};

void add_launch(Launches& launches, const Program& program, const Plan& plan, const char* layout,
                int64_t rank, int64_t begin, int64_t end) {
  const size_t length = program.instructions.size();
  const size_t slots = std::bit_ceil(std::max(length, kFewestSlots));
  const char* const values[2][2] = {{"int32", "int64"}, {"any32", "any64"}};
  Launch* launch = launches.add({{"chain", layout, 8 * width_of(plan.operands[kInput].dtype),
                                  8 * width_of(plan.operands[kOut].dtype),
                                  values[program.floats][program.wide], slots, rank}});
  if (!launch) return;
  add_geometry(*launch, plan, rank, begin, end);
  launch->add(static_cast<int32_t>(length));
  for (size_t slot = 0; slot < slots; ++slot) {
    const auto [header, operand] = slot < length ? program.instructions[slot] : Encoded{};
    program.wide ? launch->add(header, operand)
                 : launch->add(header, static_cast<uint32_t>(operand));
  }
}

}  // namespace

bool run(const ChainProblem& problem, int device) {
  const Program program(problem);
  const auto& operands = problem.plan.operands;
  const int64_t lanes =
      kVectorBytes / std::max(width_of(operands[kInput].dtype), width_of(operands[kOut].dtype));
  Launches launches(device);
  for_each_piece(problem.plan, [&](const Plan& piece) {
    int64_t done = vector_count(piece, lanes);
    const bool gathers = done == 0 && width_of(operands[kInput].dtype) == 1 && !program.wide;
    if (gathers) done = gathered_count(piece, lanes);
    if (done > 0) {
      add_launch(launches, program, piece, gathers ? "gathered" : "vector", kVectorRank, 0, done);
    }
    if (done < piece.count())
      add_launch(launches, program, piece, "strided", strided_rank(piece), done, piece.count());
  });
  return launches.start();
}

}  // namespace fusedops::cuda
