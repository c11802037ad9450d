// quantize_dynamic. A thread takes a slice of whole blocks, and reads it again from its cache.
#include <algorithm>
#include <atomic>
#include <bit>

#include "cpu/affine.h"
#include "cpu/isa.h"
#include "cpu/run.h"

namespace fusedops::cpu {
namespace {

constexpr int64_t kSliceElements = 16384;
constexpr int64_t kNarrowestSlice = 256;  // of the innermost dimension
constexpr int64_t kTallestSlice = 256;    // rows, of a slice of columns
constexpr int64_t kFewestSlices = 8;      // with fewer, threads share blocks

// Until they are settled, the scales hold the bits of each block's largest magnitude.
int32_t* scales_of(const Plan& plan) {
  return reinterpret_cast<int32_t*>(plan.operands[kScale].data);
}

template <class Update>
void update_scales(std::span<const Dim> dims, int32_t* first, Update update) {
  const int64_t count = dims.back().blocks(), stride = dims.back().strides[kScale];
  if (dims.size() == 1) {
    for (int64_t at = 0; at < count; ++at) first[at * stride] = update(first[at * stride]);
    return;
  }
  for (int64_t at = 0; at < count; ++at) {
    update_scales(dims.first(dims.size() - 1), first + at * stride, update);
  }
}

void raise(int32_t* maxima, int64_t stride, const int32_t* sizes, int64_t count, bool shared) {
  if (!shared) {
    for (int64_t at = 0; at < count; ++at) {
      maxima[at * stride] = std::max(maxima[at * stride], sizes[at]);
    }
    return;
  }
  for (int64_t at = 0; at < count; ++at) {
    const std::atomic_ref maximum(maxima[at * stride]);
    int32_t seen = maximum.load(std::memory_order_relaxed);
    while (seen < sizes[at] && !maximum.compare_exchange_weak(seen, sizes[at])) {
    }
  }
}

// A thread's own maxima, kept while its tiles belong to the same blocks. There is one per run, or
// in a tile of several rows one per element.
class Maxima {
 public:
  Maxima(const TileWalk& walk, bool shared, std::byte* memory)
      : walk_(walk), shared_(shared), values_(reinterpret_cast<int32_t*>(memory)) {}

  int32_t* of(const Tile& tile) {
    if (const TileWalk::Key key = walk_.key(kScale, tile); key != key_) {
      hand_in();
      key_ = key;
      tile_ = tile;
      std::fill_n(values_, tile.rows > 1 ? tile.count() : runs_in_row(), 0);
    }
    return values_;
  }

  void hand_in() {
    const int64_t stride = walk_.inner.strides[kScale], run = walk_.inner.run();
    int32_t* row = values_;
    for (Tile left = tile_; left.rows > 0; --left.rows, ++left.row, row += left.columns) {
      int32_t* scales = scales_of(walk_.plan) + walk_.offset(kScale, left);
      if (tile_.rows == 1) return raise(scales, stride, row, runs_in_row(), shared_);
      for (int64_t at = 0; at < left.columns; at += run, scales += stride) {
        int32_t largest = 0;
        for (int32_t size : std::span(row + at, std::min(run, left.columns - at))) {
          largest = std::max(largest, size);
        }
        raise(scales, 0, &largest, 1, shared_);
      }
    }
  }

 private:
  int64_t runs_in_row() const {
    return ceil_div(tile_.column % walk_.inner.run() + tile_.columns, walk_.inner.run());
  }

  const TileWalk& walk_;
  const bool shared_;
  int32_t* const values_;
  TileWalk::Key key_{};
  Tile tile_{};
};

void measure_share(TileWalk& walk, const Kernels& kernels, bool shared) {
  const DType stored = walk.plan.operands[kInput].dtype;
  const DType dtype = kernels.measure[code_of(stored)] ? stored : DType::Float32;
  Maxima maxima(walk, shared, walk.buffer(2));
  for (Tile tile; walk.next(tile);) {
    const std::byte* in = walk.read(kInput, tile, kernels, walk.buffer(0));
    if (dtype != stored) {
      kernels.convert[code_of(stored)][code_of(dtype)](in, walk.buffer(1), tile.count());
      in = walk.buffer(1);
    }
    const int64_t run = tile.rows > 1 ? 1 : walk.inner.run();
    kernels.measure[code_of(dtype)](in, maxima.of(tile), tile.count(), run - tile.column % run, run,
                                    reinterpret_cast<int32_t*>(walk.buffer(3)));
  }
  maxima.hand_in();
}

void run_passes(const AffineProblem& problem, const Kernels& kernels, bool shared) {
  const Plan& plan = problem.plan;
  const auto walk_with = shared ? for_each_share : walk_alone;
  update_scales(plan.dims, scales_of(plan), [](int32_t) { return 0; });
  walk_with(plan, [&](TileWalk& walk) { measure_share(walk, kernels, shared); });
  update_scales(plan.dims, scales_of(plan), [highest = problem.limits->highest](int32_t size) {
    const float scale = std::bit_cast<float>(size) / highest;
    return std::bit_cast<int32_t>(scale == 0 ? 1.0f : scale);
  });
  walk_with(plan, [&](TileWalk& walk) { run_share(problem, walk, kernels); });
}

// The positions along an axis that one slice takes.
int64_t slice_length(const Plan& plan, size_t axis) {
  const Dim& dim = plan.dims[axis];
  const int64_t wanted = ceil_div(kSliceElements, plan.count() / dim.size);
  const int64_t narrowest = axis == 0 ? kNarrowestSlice : 1;
  return ceil_div(std::max(wanted, narrowest), dim.run()) * dim.run();
}

}  // namespace

void run(const DynamicProblem& problem) {
  const Path path = chosen_path();
  const auto& [plan, limits] = problem;
  record_affine(path, "dynamic", plan);
  const Kernels& kernels = kernels_of(path);
  if (plan.count() <= kFewestSlices * kSliceElements)
    return run_passes({plan, limits}, kernels, false);
  for (size_t axis = plan.dims.size(); axis-- > 0;) {
    const int64_t size = plan.dims[axis].size, length = slice_length(plan, axis);
    // Pieces of rows that outgrow the cache are slower to read twice than whole rows. The limit
    // comes sooner where even a thread's whole piece is less than a tile wide.
    const int64_t tallest = size > kTileElements ? kTallestSlice : kTallestSlice / 4;
    const bool is_tall = axis == 0 && plan.count() / size > tallest;
    if (ceil_div(size, length) < kFewestSlices || is_tall) continue;
    // Narrow slices share the work evenly but are slow to read, so a thread joins its own.
    const int64_t joined = axis == 0 ? std::max(kTileElements / length * length, length) : length;
    return share_among_threads(ceil_div(size, length), plan.count(), [&](int64_t from, int64_t to) {
      const int64_t end = std::min(to * length, size);
      for (int64_t at = from * length; at < end; at += joined) {
        run_passes({plan.slice(axis, at, std::min(joined, end - at)), limits}, kernels, false);
      }
    });
  }
  run_passes({plan, limits}, kernels, true);
}

}  // namespace fusedops::cpu
