// Chooses among the kernels of triton_kernels/elementwise/dynamic.py.
#include <bit>

#include "cuda/affine.h"
#include "cuda/geometry.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

// The spans of triton_kernels/facts/kernels/elementwise.py.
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

// The fields of a Looping variant, or of a Resident one.
struct Choice {
  int64_t lanes, span;
  bool resident = false, aligned = true, across_blocks = false, scale_per_lane = false;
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
    const int64_t span =
        span_for(!finishes && inner.size >= kWideRow ? 0 : elements, kColumnsSpans);
    return {.lanes = kLanes, .span = span, .scale_per_lane = true};
  }
  if (writes_vectors && inner.run() % kLanes == 0) {
    if (reads_vectors && finishes && padded <= kLongestResident)
      return {.lanes = kLanes, .span = padded, .resident = true};
    if (reads_vectors) return {.lanes = kLanes, .span = kVectorSpan};
    if (elements > kGatheredSpan / 2)
      return {.lanes = kLanes, .span = kGatheredSpan, .aligned = false};
  }
  if (elements > kLanes && inner.run() < kLanes && inner.size >= 32) {
    return {.lanes = 1, .span = kAcrossSpan, .across_blocks = true};
  }
  // To read a long block twice costs less than much padding.
  if (finishes && padded <= kLongestResidentAlong && (padded <= 512 || 8 * elements > 5 * padded)) {
    return {.lanes = 1, .span = padded, .resident = true};
  }
  return {.lanes = 1, .span = span_for(elements, kAlongSpans)};
}

// Whether the GPU stays busy if each program measures whole blocks.
bool can_finish(const Plan& plan) {
  const int64_t span = choose(plan, true).span;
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

void fill(const auto& launch, Plan plan, const Choice& choice, Limits limits, bool finishes) {
  if (!launch) return;
  const int64_t rank = strided_rank(plan);
  if (choice.lanes > 1) plan.dims = in_vectors(std::move(plan.dims), !choice.aligned);
  std::vector<BlockAxis> dims;
  dims.reserve(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Dim dim = axis < std::ssize(plan.dims) ? plan.dims[axis] : Dim{};
    dims.push_back({.blocks = divisor(dim.blocks()),
                    .block = divisor(dim.run()),
                    .last = dim.size - 1,
                    .out = dim.strides[kOut],
                    .x = dim.strides[kInput],
                    .scale = dim.strides[kScale]});
  }
  const int64_t places = block_elements(plan),
                held = choice.span / (choice.scale_per_lane ? 1 : choice.lanes);
  const int64_t tiles =
      ceil_div(plan.blocks(), launch.kernel().tile_elements / choice.lanes / held);
  const int64_t sharers = choice.resident ? 1 : std::max<int64_t>(kFewPrograms / tiles, 1);
  const int64_t share = held * (finishes ? ceil_div(places, held * sharers) : kSharedRounds);
  launch.fill(tiles * ceil_div(places, share), {.out = plan.operands[kOut].data,
                                                .x = plan.operands[kInput].data,
                                                .scales_out = plan.operands[kScale].data,
                                                .dims = std::move(dims),
                                                .blocks = plan.blocks(),
                                                .places = places,
                                                .target = target_of(plan, limits),
                                                .share = share,
                                                .finishes = finishes});
}

void add_launch(const Plan& plan, Limits limits, bool finishes, Launches& launches) {
  const Choice choice = choose(plan, finishes);
  const char* x = bits_name(plan.operands[kInput].dtype);
  const int64_t rank = strided_rank(plan);
  if (choice.resident) {
    const Resident variant{.x = x, .lanes = choice.lanes, .span = choice.span, .rank = rank};
    return fill(launches.add(variant), plan, choice, limits, finishes);
  }
  const Looping variant{.x = x,
                        .lanes = choice.lanes,
                        .span = choice.span,
                        .aligned = choice.aligned,
                        .across_blocks = choice.across_blocks,
                        .scale_per_lane = choice.scale_per_lane,
                        .rank = rank};
  fill(launches.add(variant), plan, choice, limits, finishes);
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
    if (const auto launch = launches.add(Settle{.rank = rank})) {
      launch.fill(ceil_div(piece.count(), launch.kernel().tile_elements),
                  {.scales = piece.operands[kOut].data,
                   .space = space_of(piece, rank, 0, piece.count()),
                   .highest = highest});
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
  finishes &= blocks == plan.blocks();  // false if two pieces share a block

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
