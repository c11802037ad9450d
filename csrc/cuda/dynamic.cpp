// Chooses among the kernels of triton_kernels/dynamic.py.
#include <bit>

#include "core/divider.h"
#include "cuda/affine.h"
#include "cuda/geometry.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

// The spans of triton_kernels/variants.py.
constexpr int64_t kLanes = 8;
constexpr int64_t kShortestSpan = 32;
constexpr int64_t kLongestResident = 32768;
constexpr int64_t kVectorSpan = 4096;
constexpr int64_t kLongSpan = 1024;
constexpr int64_t kAcrossSpan = 16;

// A program that loops more often than this is slow, unless there are enough others.
constexpr int64_t kMostRounds = 16;
constexpr int64_t kEnoughPrograms = 1024;

bool has_block_vectors(const Plan& plan) {
  const Dim& inner = plan.dims[0];
  if (inner.size % kLanes != 0 || inner.run() % kLanes != 0) return false;
  for (Role role : {kOut, kInput}) {
    const Operand& operand = plan.operands[role];
    const int64_t alignment = std::min(kVectorBytes, kLanes * width_of(operand.dtype));
    if (reinterpret_cast<uintptr_t>(operand.data) % alignment != 0) return false;
    if (inner.strides[role] != 1) return false;
    for (size_t axis = 1; axis < plan.dims.size(); ++axis) {
      if (plan.dims[axis].strides[role] % kLanes != 0) return false;
    }
  }
  return true;
}

// One piece of the problem, and the kernel that suits it.
class BlockLauncher {
 public:
  BlockLauncher(const Plan& plan, Limits limits) : plan_(plan), limits_(limits) {
    for (const Dim& dim : plan.dims) elements_ *= dim.run();
    if (has_block_vectors(plan)) {
      lanes_ = kLanes;
      const bool fits = elements_ <= kLongestResident;
      layout_ = fits ? "resident" : "vectors";
      span_ =
          fits ? std::max<int64_t>(kShortestSpan, std::bit_ceil(uint64_t(elements_))) : kVectorSpan;
      is_resident_ = fits;
    } else if (plan.dims[0].run() < kLanes && plan.dims[0].size >= kShortestSpan) {
      layout_ = "across";
      span_ = kAcrossSpan;
    } else {
      layout_ = "along";
      span_ = elements_ > kLongSpan / 2 ? kLongSpan : kShortestSpan;
    }
  }

  // Whether one program per block keeps the GPU busy.
  bool can_finish() const {
    const int64_t programs = plan_.blocks() / std::max<int64_t>(kLongSpan / span_, 1);
    return is_resident_ || elements_ <= kMostRounds * span_ || programs >= kEnoughPrograms;
  }

  void add_launch(Launches& launches, bool finishes) const {
    const bool resident = is_resident_ && finishes;
    const char* layout = is_resident_ && !finishes ? "vectors" : layout_;
    const int64_t span = is_resident_ && !finishes ? kVectorSpan : span_;
    const int64_t rank = strided_rank(plan_), bits = 8 * width_of(plan_.operands[kInput].dtype);
    Launch* launch = launches.add({{"dynamic", layout, bits, span, rank}});
    if (!launch) return;
    launch->add(plan_.operands[kOut].data, plan_.operands[kInput].data,
                plan_.operands[kScale].data);
    for (int64_t axis = 0; axis < rank; ++axis) add_dim(*launch, axis);
    launch->add(int32_t(plan_.blocks()), int32_t(elements_ / lanes_));
    add_target(*launch, plan_, limits_);
    launch->programs = ceil_div(plan_.blocks(), launch->kernel.tile_elements / span);
    if (resident) return;
    const int64_t share = finishes ? elements_ : kMostRounds / 2 * span;
    launch->add(int32_t(share / lanes_), int32_t(finishes));
    launch->programs *= ceil_div(elements_, share);
  }

 private:
  // In vectors: they shorten the innermost dimension, and the strides of the others.
  void add_dim(Launch& launch, size_t axis) const {
    const Dim dim = axis < plan_.dims.size() ? plan_.dims[axis] : Dim{};
    const int64_t along = axis == 0 ? lanes_ : 1, across = lanes_ / along;
    for (int64_t divisor : {dim.blocks(), dim.run() / along}) {
      const Divider<uint32_t> divider(divisor);
      launch.add(int32_t(divisor), divider.multiplier, divider.shift);
    }
    launch.add(int32_t(dim.size / along - 1), int32_t(dim.strides[kOut] / across),
               int32_t(dim.strides[kInput] / across), int32_t(dim.strides[kScale]));
  }

  const Plan& plan_;
  const Limits limits_;
  int64_t elements_ = 1;  // of a block
  int64_t lanes_ = 1;
  int64_t span_;
  const char* layout_;
  bool is_resident_ = false;
};

// Clears the scales if `highest` is 0, and else turns the maxima in them into scales.
void add_settling(const Plan& plan, float highest, Launches& launches) {
  Plan scales = plan;
  scales.operands = {plan.operands[kScale], plan.operands[kScale]};
  for (Dim& dim : scales.dims) {
    dim = {.size = dim.blocks(), .strides = {dim.strides[kScale], dim.strides[kScale]}};
  }
  scales.simplify();
  for_each_piece(scales, [&](const Plan& piece) {
    const int64_t rank = strided_rank(piece);
    if (Launch* launch = launches.add({{"dynamic", "settle", 32, 1, rank}})) {
      add_geometry(*launch, piece, rank, 0, piece.count());
      launch->add(highest);
    }
  });
}

}  // namespace

bool run(const DynamicProblem& problem, int device) {
  const auto& [plan, limits] = problem;
  int64_t blocks = 0;
  bool finishes = true;
  for_each_piece(plan, [&](const Plan& piece) {
    blocks += piece.blocks();
    finishes &= BlockLauncher(piece, limits).can_finish();
  });
  finishes &= blocks == plan.blocks();  // or two pieces share a block

  Launches launches(device);
  if (!finishes) add_settling(plan, 0, launches);
  for_each_piece(plan, [&](const Plan& piece) {
    BlockLauncher(piece, limits).add_launch(launches, finishes);
  });
  if (!finishes) {
    add_settling(plan, limits.highest, launches);
    add_launches({plan, limits}, launches);
  }
  return launches.start();
}

}  // namespace fusedops::cuda
