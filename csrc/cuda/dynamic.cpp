// Chooses among the kernels of triton_kernels/dynamic.py.
#include <bit>

#include "cuda/affine.h"
#include "cuda/geometry.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

// The spans of triton_kernels/variants.py.
constexpr int64_t kLanes = 8;
constexpr int64_t kLongestResident = 32768;
constexpr int64_t kLongestResidentAlong = 2048;
constexpr int64_t kVectorSpan = 8192;
constexpr int64_t kGatheredSpan = 2048;
constexpr int64_t kAcrossSpan = 16;

// Every thread of a block works out the scale, so a short block goes to few.
struct Span {
  int64_t most_elements, span;
};
constexpr Span kAlongSpans[] = {{2047, 128}, {INT64_MAX, 1024}};
constexpr Span kColumnsSpans[] = {{15, 4}, {63, 8}, {INT64_MAX, 32}};
constexpr int64_t kWideRow = 4096;

// A program that loops more often than this is slow, unless there are enough others.
constexpr int64_t kMostRounds = 16;
constexpr int64_t kEnoughPrograms = 1024;
constexpr int64_t kUsualTile = 1024;  // in elements, to estimate the number of programs
constexpr int64_t kSharedRounds = 4;  // of a program that only measures
// With fewer programs than about one per multiprocessor, several measure the same blocks, and each
// writes a share.
constexpr int64_t kFewPrograms = 128;

int64_t span_for(int64_t elements, std::span<const Span> spans) {
  return std::ranges::lower_bound(spans, elements, {}, &Span::most_elements)->span;
}

bool has_aligned_rows(const Plan& plan, Role role) {
  const Operand& operand = plan.operands[role];
  const int64_t alignment = std::min(kVectorBytes, kLanes * width_of(operand.dtype));
  return reinterpret_cast<uintptr_t>(operand.data) % alignment == 0 &&
         plan.dims[0].size % kLanes == 0 && plan.dims[0].strides[role] == 1 &&
         std::all_of(plan.dims.begin() + 1, plan.dims.end(),
                     [=](const Dim& outer) { return outer.strides[role] % kLanes == 0; });
}

int64_t block_elements(const Plan& plan) {
  int64_t elements = 1;
  for (const Dim& dim : plan.dims) elements *= dim.run();
  return elements;
}

enum Layout { kResident, kVectors, kColumns, kGathered, kAcross, kAlong, kResidentAlong };
constexpr const char* kLayoutNames[] = {"resident", "vectors", "columns",       "gathered",
                                        "across",   "along",   "resident_along"};

struct Choice {
  Layout layout;
  int64_t span;
};

// A kernel that `finishes` writes the results. Otherwise it only measures.
Choice choose(const Plan& plan, bool finishes) {
  const Dim& inner = plan.dims[0];
  const int64_t elements = block_elements(plan);
  const int64_t padded = std::bit_ceil<uint64_t>(std::max<int64_t>(elements, 2));
  const bool writes_vectors = has_aligned_rows(plan, kOut);
  const bool reads_vectors = writes_vectors && has_aligned_rows(plan, kInput);
  if (reads_vectors && inner.run() == 1) {
    // To measure alone, the shortest span is quickest if a row fills its tile.
    return {kColumns, span_for(!finishes && inner.size >= kWideRow ? 0 : elements, kColumnsSpans)};
  }
  if (writes_vectors && inner.run() % kLanes == 0) {
    if (reads_vectors && finishes && padded <= kLongestResident) return {kResident, padded};
    if (reads_vectors) return {kVectors, kVectorSpan};
    if (elements > kGatheredSpan / 2) return {kGathered, kGatheredSpan};
  }
  if (elements > kLanes && inner.run() < kLanes && inner.size >= 32) return {kAcross, kAcrossSpan};
  // To read a long block twice costs less than much padding.
  if (finishes && padded <= kLongestResidentAlong && (padded <= 512 || 8 * elements > 5 * padded)) {
    return {kResidentAlong, padded};
  }
  return {kAlong, span_for(elements, kAlongSpans)};
}

// Whether the GPU stays busy if each program measures whole blocks.
bool can_finish(const Plan& plan) {
  const auto [layout, span] = choose(plan, true);
  const int64_t programs = plan.blocks() / std::max<int64_t>(kUsualTile / span, 1);
  return block_elements(plan) <= kMostRounds * span || programs >= kEnoughPrograms;
}

// The dimensions counted in vectors. The strides of an input that is gathered stay in elements.
std::vector<Dim> in_vectors(std::vector<Dim> dims, bool gathers) {
  Dim& inner = dims[0];
  if (inner.run() == 1) {
    inner.strides[kScale] *= kLanes;
  } else if (inner.varies()) {
    inner.block /= kLanes;
  }
  inner.size /= kLanes;
  if (gathers) inner.strides[kInput] *= kLanes;
  for (Dim& outer : std::span(dims).subspan(1)) {
    outer.strides[kOut] /= kLanes;
    if (!gathers) outer.strides[kInput] /= kLanes;
  }
  return dims;
}

void add_dim(Launch& launch, const Dim& dim) {
  launch.add_divisor(dim.blocks());
  launch.add_divisor(dim.run());
  launch.add(int32_t(dim.size - 1), int32_t(dim.strides[kOut]), int32_t(dim.strides[kInput]),
             int32_t(dim.strides[kScale]));
}

void add_launch(Plan plan, Limits limits, bool finishes, Launches& launches) {
  const auto [layout, span] = choose(plan, finishes);
  const int64_t rank = strided_rank(plan), bits = 8 * width_of(plan.operands[kInput].dtype);
  Launch* launch = launches.add({{"dynamic", kLayoutNames[layout], bits, span, rank}});
  if (!launch) return;
  const int64_t lanes = layout <= kGathered ? kLanes : 1;
  if (lanes > 1) plan.dims = in_vectors(std::move(plan.dims), layout == kGathered);
  launch->add(plan.operands[kOut].data, plan.operands[kInput].data, plan.operands[kScale].data);
  for (int64_t axis = 0; axis < rank; ++axis) {
    add_dim(*launch, axis < std::ssize(plan.dims) ? plan.dims[axis] : Dim{});
  }
  const int64_t places = block_elements(plan), held = layout == kColumns ? span : span / lanes;
  launch->add(int32_t(plan.blocks()), int32_t(places));
  add_target(*launch, plan, limits);
  launch->programs = ceil_div(plan.blocks(), launch->kernel.tile_elements / lanes / held);
  if (layout == kResident || layout == kResidentAlong) return;
  const int64_t sharers = std::max<int64_t>(kFewPrograms / launch->programs, 1);
  const int64_t share = held * (finishes ? ceil_div(places, held * sharers) : kSharedRounds);
  launch->add(int32_t(share), int32_t(finishes));
  launch->programs *= ceil_div(places, share);
}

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
    finishes &= can_finish(piece);
  });
  finishes &= blocks == plan.blocks();  // or two pieces share a block

  Launches launches(device);
  if (!finishes) add_settling(plan, 0, launches);
  for_each_piece(plan, [&](const Plan& piece) { add_launch(piece, limits, finishes, launches); });
  if (!finishes) {
    add_settling(plan, limits.highest, launches);
    add_launches({plan, limits}, launches);
  }
  return launches.start();
}

}  // namespace fusedops::cuda
