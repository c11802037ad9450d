// Encodes a program for triton_kernels/elementwise/chain.py.
#include <bit>

#include "core/divider.h"
#include "cuda/geometry.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

constexpr size_t kLeastCapacity = 16;

Operation encode(const Instruction& instruction) {
  const int32_t header = code_of(instruction.source) | code_of(instruction.target) << 8;
  const int64_t divisor = instruction.divisor;
  if (!instruction.divides()) return {.header = header, .operand = 0};
  if (instruction.source == DType::Float32) {
    return {.header = header, .operand = std::bit_cast<uint32_t>(static_cast<float>(divisor))};
  }
  if (instruction.source == DType::Float64) {
    return {.header = header, .operand = std::bit_cast<uint64_t>(static_cast<double>(divisor))};
  }
  const FloorDivisor encoded = floor_divisor(divisor, width_of(instruction.source));
  return {.header = header | encoded.header, .operand = encoded.multiplier};
}

struct Program {
  explicit Program(const ChainProblem& problem) {
    const DType input = problem.plan.operands[kInput].dtype;
    wide = width_of(input) == 8;
    instructions.reserve(kLeastCapacity);
    for (const Instruction& instruction : problem.program) {
      const DType source = instruction.source, target = instruction.target;
      wide |= width_of(target) == 8;
      floats |= is_float(source) || is_float(target);
      // A narrower integer is the low bits of the word, which are already in place.
      const bool narrows =
          !is_float(source) && !is_float(target) && width_of(target) < width_of(source);
      if (!narrows) instructions.push_back(encode(instruction));
    }
    // A byte has 256 values, whose results go into a table. So the general variant is as quick.
    floats |= width_of(input) == 1 && !wide;
  }

  std::vector<Operation> instructions;
  bool wide = false;
  bool floats = false;
};

void add_launch(Launches& launches, const Program& program, const Plan& plan, int64_t lanes,
                bool aligned, int64_t begin, int64_t end) {
  const int64_t length = program.instructions.size(),
                rank = lanes > 1 ? kVectorRank : strided_rank(plan);
  const int64_t capacity = std::bit_ceil(std::max<size_t>(length, kLeastCapacity));
  const char* const values[2][2] = {{"int32", "int64"}, {"any32", "any64"}};
  const Operand &x = plan.operands[kInput], &out = plan.operands[kOut];
  const auto launch = launches.add(Chain{.x = bits_name(x.dtype),
                                         .out = bits_name(out.dtype),
                                         .lanes = lanes,
                                         .values = values[program.floats][program.wide],
                                         .aligned = aligned,
                                         .capacity = capacity,
                                         .rank = rank});
  if (!launch) return;
  std::vector<Operation> padded(capacity, {.header = 0, .operand = 0});
  std::ranges::copy(program.instructions, padded.begin());
  launch.fill(ceil_div(end - begin, launch.kernel().tile_elements),
              {.out = out.data,
               .x = x.data,
               .space = space_of(plan, rank, begin, end),
               .length = length,
               .program = std::move(padded)});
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
    // The further apart two threads gather, the more cache lines each load touches.
    const int64_t taken = gathers ? std::min<int64_t>(lanes, 8) : lanes;
    if (done > 0) add_launch(launches, program, piece, taken, !gathers, 0, done);
    if (done < piece.count()) add_launch(launches, program, piece, 1, true, done, piece.count());
  });
  return launches.start();
}

}  // namespace fusedops::cuda
