// Interprets the loops of fusedops/fuser/_cpu/instructions.py. Each instruction is one SIMD step
// over a tile that stays in the cache.
#include <algorithm>
#include <cstring>

#include "core/facts.h"
#include "cpu/isa.h"
#include "cpu/run.h"
#include "cpu/scratch.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

constexpr int64_t kLongRun = 16;  // of a tile's first axis: moved whole, and not by elements

struct Step {
  int64_t opcode;
  int64_t target;
  int64_t sources[3];  // to reduce: the register, the operation, and whether to accumulate
  int64_t dtype;
  int64_t detail;   // a scalar, an access, the dtype to convert from, or an operation
  int64_t into;     // the access that the result is next stored to, or -1
  int64_t per_run;  // it has one element for each run along the tile's first axis
};

std::span<const Step> read_steps(WordReader& bytecode) {
  constexpr size_t kWords = sizeof(Step) / sizeof(int64_t);
  const Ints words = bytecode.list(kWords);
  return {reinterpret_cast<const Step*>(words.data()), words.size() / kWords};
}

struct Access {
  std::byte* data;
  int width;
  Ints strides;
  bool contiguous = true;        // within a tile
  bool uniform = true;           // a tile is one element over and over
  std::vector<int64_t> pattern;  // if neither: the offset of each element of a tile
};

// A tile takes `extents` positions of each axis. Those of the `repeated` axis are taken one by one,
// and the steps that do not depend on it run for the first only.
struct Loop {
  Loop(WordReader& bytecode, const FusedProblem& problem)
      : sizes(bytecode.list()),
        extents(bytecode.take(sizes.size())),
        repeated(bytecode.word()),
        reduced(bytecode.word()) {
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      tiles *= ceil_div(sizes[axis], extents[axis]);
      elements *= sizes[axis];
      if (axis != repeated) capacity *= extents[axis];
      if (axis < reduced) tiles_per_row = tiles, row_in_tile = capacity;
    }
    for (int64_t left = bytecode.word(); left > 0; --left) {
      std::byte* const tensor = problem.tensors.at(bytecode.word());
      accesses.push_back(
          {tensor + bytecode.word(), width_of(bytecode.dtype()), bytecode.take(sizes.size())});
      classify(accesses.back());
    }
    registers = bytecode.word();
    per_thread = read_steps(bytecode), per_tile = read_steps(bytecode),
    per_repeat = read_steps(bytecode);
  }

  void classify(Access& access) const {
    int64_t dense = 1;
    for (size_t axis = 0; dense < capacity; dense *= extents[axis++]) {
      access.contiguous &= access.strides[axis] == dense;
      access.uniform &= access.strides[axis] == 0;
    }
    if (access.contiguous || access.uniform) return;
    std::vector<int64_t>& pattern = access.pattern;
    pattern.resize(capacity);
    dense = 1;
    for (size_t axis = 0; dense < capacity; dense *= extents[axis++]) {
      for (int64_t at = dense; at < dense * extents[axis]; ++at) {
        pattern[at] = pattern[at - dense] + access.strides[axis];
      }
    }
  }

  Ints sizes, extents;
  size_t repeated;  // the rank if there is none
  size_t reduced;   // the first axes, along which a row is reduced
  int64_t tiles_per_row = 1, row_in_tile = 1;
  int64_t tiles = 1, elements = 1, capacity = 1, registers;
  std::vector<Access> accesses;
  std::span<const Step> per_thread, per_tile, per_repeat;
};

class Interpreter {
 public:
  Interpreter(const Loop& loop, const FusedProblem& problem, const Kernels& kernels)
      : loop_(loop),
        problem_(problem),
        kernels_(kernels),
        lines_(ceil_div(loop.capacity * 8, sizeof(Line)) + 1),
        memory_(loop.registers * lines_),
        values_(loop.registers),
        positions_(loop.sizes.size()),
        position_(positions_.data(), loop.sizes.size()) {
    std::fill_n(values_.data(), loop.registers, nullptr);
    std::ranges::fill(position_, 0);
    execute(loop_.per_thread, loop_.capacity);
  }

  void run(int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      int64_t rest = tile, count = 1, repeats = 1;
      // Whether this tile differs from the one before only along the repeated axis.
      bool only_repeats = has_run_;
      for (size_t axis = 0; axis < position_.size(); ++axis) {
        const int64_t size = loop_.sizes[axis], extent = loop_.extents[axis];
        const int64_t tiles = extent == size ? 1 : ceil_div(size, extent);
        const int64_t position = tiles == 1 ? 0 : rest % tiles * extent;
        only_repeats &= axis == loop_.repeated || position == position_[axis];
        position_[axis] = position;
        if (tiles != 1) rest /= tiles;
        (axis == loop_.repeated ? repeats : count) *= std::min(extent, size - position_[axis]);
      }
      // A tile that starts the axis also stores what does not depend on it.
      if (!only_repeats || position_[loop_.repeated] == 0) execute(loop_.per_tile, count);
      has_run_ = loop_.repeated < position_.size();
      execute(loop_.per_repeat, count);
      while (--repeats > 0) {
        ++position_[loop_.repeated];
        execute(loop_.per_repeat, count);
      }
    }
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  std::byte* address(const Access& access) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < position_.size(); ++axis) {
      offset += position_[axis] * access.strides[axis];
    }
    return access.data + offset * access.width;
  }

  // An output that is smaller than the loop is written by the first tile that reaches it.
  bool is_first_visit(const Access& access) const {
    for (size_t axis = 0; axis < position_.size(); ++axis) {
      if (access.strides[axis] == 0 && position_[axis] != 0) return false;
    }
    return true;
  }

  std::byte* target_of(const Step& step) const {
    if (step.into >= 0) {
      const Access& access = loop_.accesses[step.into];
      if (access.contiguous && is_first_visit(access)) return address(access);
    }
    return memory_[step.target * lines_].bytes;
  }

  const std::byte* load(const Access& access, std::byte* staging, int64_t count) const {
    const std::byte* const source = address(access);
    if (access.contiguous) return source;
    if (access.uniform) {
      kernels_.fill[access.width](source, staging, count);
      return staging;
    }
    if (const int64_t run = std::min(loop_.extents[0], count); run >= kLongRun) {
      if (access.strides[0] == 1) {
        kernels_.gather_runs(source, staging, {access.pattern.data(), count, run, access.width});
        return staging;
      }
      for (int64_t at = 0; at < count; at += run) {
        const std::byte* from = source + access.pattern[at] * access.width;
        std::byte* to = staging + at * access.width;
        kernels_.gather[access.width](from, access.strides[0], to, run);
      }
      return staging;
    }
    with_width(access.width, [&, pattern = access.pattern.data()](auto width) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(staging + i * width, source + pattern[i] * width, width);
      }
    });
    return staging;
  }

  const std::byte* load_firsts(const Access& access, std::byte* staging, int64_t runs) const {
    const std::byte* const source = address(access);
    if (runs == 1) return source;
    for (int64_t at = 0; at < runs; ++at) {
      const int64_t offset = access.uniform ? 0 : access.pattern[at * loop_.extents[0]];
      std::memcpy(staging + at * access.width, source + offset * access.width, access.width);
    }
    return staging;
  }

  void store(const Access& access, const std::byte* values, int64_t count) const {
    std::byte* const target = address(access);
    if (values == target || !is_first_visit(access)) return;
    if (access.pattern.empty()) {
      std::memcpy(target, values, (access.contiguous ? count : 1) * access.width);
      return;
    }
    if (const int64_t run = std::min(loop_.extents[0], count); run >= kLongRun) {
      if (access.strides[0] == 1) {
        return kernels_.scatter_runs(values, target,
                                     {access.pattern.data(), count, run, access.width});
      }
      for (int64_t at = 0; at < count; at += run) {
        scatter(values + at * access.width, target + access.pattern[at] * access.width,
                access.strides[0] * access.width, access.width, run);
      }
      return;
    }
    with_width(access.width, [&, pattern = access.pattern.data()](auto width) {
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(target + pattern[i] * width, values + i * width, width);
      }
    });
  }

  // Joins values by halves, which keeps a sum's error small. The result is in place or in
  // `scratch`.
  static const std::byte* joined(const Operation& operation, DType dtype, const std::byte* values,
                                 int64_t count, std::byte* scratch) {
    const int width = width_of(dtype);
    std::byte *next = scratch, *spare = scratch + ceil_div(count, 2) * width;
    for (; count > 1; count -= count / 2, values = next, std::swap(next, spare)) {
      if (count == kFolded && dtype == DType::Float32 && operation.fold) {
        const float result = operation.fold(values);
        return static_cast<std::byte*>(std::memcpy(next, &result, sizeof result));
      }
      const int64_t half = count / 2;
      operation.apply[code_of(dtype)](values, values + half * width, nullptr, next, half);
      if (count % 2) std::memcpy(next + half * width, values + 2 * half * width, width);
    }
    return values;
  }

  // Each stretch of a row joins the row's earlier ones. A stretch is the usual tile, so that a
  // longer tile gives the same sums.
  void reduce(const Step& step, const std::byte* values, std::byte* scratch, int64_t count) const {
    const Access& access = loop_.accesses[step.detail];
    const Operation& operation = kernels_.operations[step.sources[1]];
    const int64_t length = std::min(loop_.row_in_tile, count), width = access.width;
    const bool starts_rows = !step.sources[2] && is_first_visit(access);
    std::byte* const first_target = address(access);
    for (int64_t start = 0; start < count; start += length) {
      const int64_t offset = access.contiguous ? start : access.uniform ? 0 : access.pattern[start];
      std::byte *target = first_target + offset * width, total[8];
      for (int64_t at = 0; at < length; at += kFusedTileElements) {
        const std::byte* partial =
            joined(operation, DType(step.dtype), values + (start + at) * width,
                   std::min(kFusedTileElements, length - at), scratch);
        const bool is_first = starts_rows && at == 0;
        if (!is_first) operation.apply[step.dtype](target, partial, nullptr, total, 1);
        with_width(width,
                   [&](auto size) { std::memcpy(target, is_first ? partial : total, size); });
      }
    }
  }

  void execute(std::span<const Step> steps, int64_t elements) {
    const int64_t run = std::min(loop_.extents[0], elements), runs = elements / run;
    for (const Step& step : steps) {
      const int64_t count = step.per_run ? runs : elements;
      const std::byte* const first = values_[step.sources[0]];
      if (step.opcode == kStore) {
        store(loop_.accesses[step.detail], first, count);
        continue;
      }
      std::byte* const target = target_of(step);
      values_[step.target] = target;
      switch (step.opcode) {
        case kFill:
          kernels_.fill[width_of(DType(step.dtype))](&problem_.scalars[step.detail], target, count);
          break;
        case kLoad:
          values_[step.target] = step.per_run
                                     ? load_firsts(loop_.accesses[step.detail], target, runs)
                                     : load(loop_.accesses[step.detail], target, count);
          break;
        case kSpread:
          for (int64_t at = 0, width = width_of(DType(step.dtype)); at < runs; ++at) {
            kernels_.fill[width](first + at * width, target + at * run * width, run);
          }
          break;
        case kReduce:
          reduce(step, first, target, count);
          break;
        case kConvert:
          kernels_.convert[step.detail][step.dtype](first, target, count);
          break;
        case kFloorDivide:
          kernels_.floor_divide[step.dtype](first, target, count, problem_.scalars[step.detail]);
          break;
        default:
          kernels_.operations[step.detail].apply[step.dtype](
              first, values_[step.sources[1]], values_[step.sources[2]], target, count);
      }
    }
  }

  const Loop& loop_;
  const FusedProblem& problem_;
  const Kernels& kernels_;
  const int64_t lines_;  // per register
  const Scratch<Line> memory_;
  const Scratch<const std::byte*> values_;  // each in its register, or in place in a tensor
  const Scratch<int64_t> positions_;
  const std::span<int64_t> position_;
  bool has_run_ = false;  // whether a tile has run, if the loop has a repeated axis
};

std::vector<Loop> loops_of(const FusedProblem& problem) {
  std::vector<Loop> loops;
  WordReader bytecode = problem.bytecode;
  for (int64_t left = bytecode.word(); left > 0; --left) loops.emplace_back(bytecode, problem);
  return loops;
}

void run_loops(const FusedProblem& problem, const std::vector<Loop>& loops) {
  const Path path = chosen_path();
  record(path, "fused-steps");
  for (const Loop& loop : loops) {
    const int64_t unit = loop.tiles_per_row;  // so that a row's order does not depend on threads
    share_in_portions(loop.tiles / unit, loop.elements, 8, [&](const Portions& portions) {
      Interpreter interpreter(loop, problem, kernels_of(path));
      portions.for_each(
          [&](int64_t begin, int64_t end) { interpreter.run(begin * unit, end * unit); });
    });
  }
}

}  // namespace

void run(const FusedProblem& problem) { run_loops(problem, loops_of(problem)); }

std::function<void()> for_tape(const FusedProblem& problem) {
  return [problem, loops = loops_of(problem)] { run_loops(problem, loops); };
}

int find_operation(std::string_view name) {
  const Kernels& kernels = portable::kernels();
  for (int index = 0; index < kernels.operation_count; ++index) {
    if (name == kernels.operations[index].name) return index;
  }
  return -1;
}

}  // namespace fusedops::cpu
