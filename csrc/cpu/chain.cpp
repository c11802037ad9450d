#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/isa.h"
#include "cpu/run.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

// Small enough that a value stays in the first-level cache from one instruction to the next.
constexpr int64_t kChunk = 512;

void interpret(const ChainProblem& problem, const Kernels& kernels, const std::byte* in,
               std::byte* out, int64_t count) {
  const int in_width = width_of(problem.plan.operands[kInput].dtype);
  const int out_width = width_of(problem.plan.operands[kOut].dtype);
  const std::vector<Instruction>& program = problem.program;
  if (program.empty()) std::memcpy(out, in, count * in_width);
  alignas(64) std::byte registers[2][kChunk * 8];
  for (int64_t done = 0; done < count; done += kChunk) {
    const int64_t size = std::min(kChunk, count - done);
    const std::byte* source = in + done * in_width;
    for (size_t step = 0; step < program.size(); ++step) {
      const Instruction& instruction = program[step];
      std::byte* target = step + 1 == program.size() ? out + done * out_width : registers[step % 2];
      if (instruction.divides()) {
        kernels.floor_divide[code_of(instruction.source)](source, target, size,
                                                          instruction.divisor);
      } else {
        kernels.convert[code_of(instruction.source)][code_of(instruction.target)](source, target,
                                                                                  size);
      }
      source = target;
    }
  }
}

}  // namespace

void run(const ChainProblem& problem) {
  const Path path = chosen_path();
  const Kernels& kernels = kernels_of(path);
  const Plan& plan = problem.plan;
  const bool by_table = width_of(plan.operands[kInput].dtype) == 1;
  record(path, by_table ? "chain-table" : "chain-steps");

  std::byte table[256 * 8];
  if (by_table) {
    uint8_t every_byte[256];
    std::iota(every_byte, every_byte + 256, 0);
    interpret(problem, kernels, reinterpret_cast<std::byte*>(every_byte), table, 256);
  }
  const Lookup lookup = kernels.lookup[width_of(plan.operands[kOut].dtype)];
  for_each_share(plan, [&](TileWalk& walk) {
    for (Tile tile; walk.next(tile);) {
      const std::byte* in = walk.read(kInput, tile, kernels, walk.buffer(0));
      std::byte* direct = walk.contiguous(kOut, tile);
      std::byte* result = direct ? direct : walk.buffer(1);
      if (by_table) {
        lookup(in, result, tile.count(), table);
      } else {
        interpret(problem, kernels, in, result, tile.count());
      }
      if (!direct) walk.write(tile, result);
    }
  });
}

}  // namespace fusedops::cpu
