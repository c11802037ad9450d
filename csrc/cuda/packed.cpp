// Chooses a variant of triton_kernels/decode/kernel.py, and passes it the weight.
#include <algorithm>

#include "core/layout.h"
#include "cuda/decoder.h"
#include "cuda/run.h"
#include "cuda/weight.h"

namespace fusedops::cuda {
namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kNarrowestPatch = 4;
constexpr int64_t kMostCells = (int64_t{1} << 31) - (1 << 20);

bool has_aligned_rows(const RowLookup& lookup) {
  const Weight& weight = lookup.weight;
  return weight.format->decodes_one && has_aligned_inputs(weight) &&
         has_vectors(weight, kResult, false) &&
         (lookup.count == 1 || weight.parts[kResult].row_stride % 16 == 0);
}

// The weight comes transposed if its words hold neighbours along N.
std::optional<Decode> aligned_variant(const Weight& weight) {
  const Format& format = *weight.format;
  Decode variant = aligned_by_row(weight);
  variant.down = !has_vectors(weight, kResult, false);
  if (!has_aligned_inputs(weight) || (variant.down && !has_vectors(weight, kResult, true)))
    return {};

  bool takes_eight =
      weight.N % 8 == 0 && (variant.down ? format.decodes_down : format.decodes_across);
  for (int slot = 0; slot < kSlotCount; ++slot) {
    if (format.read_by_eight >> slot & 1)
      takes_eight &= has_vectors(weight, slot, !format.packs_rows);
  }
  if (takes_eight && (!variant.indexed || weight.parts[kScales].dtype == DType::Float16)) {
    variant.rows = 8;
  } else if (variant.down || !format.decodes_one) {
    return {};
  }
  return variant;
}

// What is decoded: all of a weight's rows, or those that some ids name.
struct Rows {
  int64_t count;
  Ids ids;
};

// Returns how many matrices of the stack the launch takes, of the `left` that start at `parts`.
int64_t fill(LaunchOf<Decode> launch, const Decode& variant, const Weight& weight, const Rows& rows,
             const Parts& parts, const StackAxis& stack, int64_t left, int device) {
  // A cell is an octet, or those of eight rows. The minor axis is the result's contiguous one.
  const int64_t octets = ceil_div(weight.K, 8), lines = rows.count / variant.rows;
  const auto [minor, major] = variant.down ? std::pair(lines, octets) : std::pair(octets, lines);
  const int64_t height = launch.kernel().repeats,
                width = height > 1 ? std::max(kWarp / height, kNarrowestPatch) : 1;
  const int64_t per_row = ceil_div(minor, width), per_column = ceil_div(major, height);
  const int64_t cells = per_row * per_column * width * height;
  if (cells > kMostCells || rows.count > kMostCells) {
    fail("a matrix of ", rows.count, " x ", weight.K, " is too narrow for its size");
  }
  int64_t matrices = std::min(left, kMostCells / cells);
  for (int slot = 0; slot < kSlotCount && variant.aligned; ++slot) {
    if (const int64_t stride = stack.strides[slot]; stride > 0) {
      matrices = std::min(matrices, 1 + (kMostOffset - matrix_extent(weight, slot)) / stride);
    }
  }
  const Matrix& result = parts[kResult];
  const bool counts_rows = variant.aligned && weight.format->packs_rows;
  launch.fill(ceil_div(cells * matrices, launch.kernel().tile_elements),
              {.result = {.address = result.data,
                          .stack_stride = stack.strides[kResult],
                          .row_stride = result.row_stride,
                          .column_stride = result.column_stride,
                          .dtype = code_of(result.dtype)},
               .weight = argument_of(weight, parts, stack, counts_rows ? 1 : 8, device),
               .ids = {.address = rows.ids.data,
                       .stack_stride = 0,
                       .row_stride = width_of(rows.ids.dtype),
                       .column_stride = 0,
                       .dtype = code_of(rows.ids.dtype)},
               .cells = cells * matrices,
               .minors = minor,
               .majors = major,
               .patches_across = divisor(per_row),
               .patches_down = divisor(per_column)});
  return matrices;
}

// A launch takes the innermost axis of the stack, or as much of it as 32 bits can count.
bool run_with(const Decode& variant, const Weight& weight, const Rows& rows, int device) {
  Launches launches(device);
  const StackAxis inner = weight.stack.empty() ? StackAxis{} : weight.stack[0];
  for (int64_t matrix = 0; matrix < weight.matrices();) {
    const LaunchOf<Decode> launch = launches.add(variant);
    if (!launch) return false;
    matrix += fill(launch, variant, weight, rows, weight.parts_of(matrix), inner,
                   inner.size - matrix % inner.size, device);
  }
  return launches.start();
}

}  // namespace

bool run(const Weight& weight, int device) {
  Weight transposed;
  if (weight.format->packs_rows) (transposed = weight).transpose();
  const Weight& by_words = weight.format->packs_rows ? transposed : weight;
  if (const auto variant = aligned_variant(by_words))
    return run_with(*variant, by_words, {by_words.N}, device);
  return run_with(unaligned_variant(weight), weight, {weight.N}, device);
}

bool takes(const Requantization& problem, int) {
  const Weight& weight = problem.weight;
  return has_aligned_rows({weight}) && weight.K <= kRequantizedWidest && weight.N <= kMostCells;
}

bool run(const Requantization& problem, int device) {
  const Weight& weight = problem.weight;
  const Decode decode = aligned_by_row(weight);
  Launches launches(device);
  const auto launch = launches.add(Requantize{.decoder = decode.decoder,
                                              .parts = ceil_div(weight.K, kRequantizedAtOnce),
                                              .bits = decode.bits,
                                              .indexed = decode.indexed,
                                              .nested = decode.nested});
  if (!launch) return false;
  launch.fill(weight.N, {.codes = weight.parts[kResult].data,
                         .scales = problem.scales,
                         .weight = argument_of(weight, weight.parts, {}, 8, device)});
  return launches.start();
}

bool takes(const RowLookup& lookup, int) {
  const Weight& weight = lookup.weight;
  return weight.N <= kMostCells && lookup.count <= kMostCells / ceil_div(weight.K, 8) &&
         (!weight.format->flat || has_aligned_rows(lookup));
}

bool run(const RowLookup& lookup, int device) {
  const Weight& weight = lookup.weight;
  Decode variant = has_aligned_rows(lookup) ? aligned_by_row(weight) : unaligned_variant(weight);
  variant.looks_up = true;
  return run_with(variant, weight, {lookup.count, lookup.ids}, device);
}

}  // namespace fusedops::cuda
