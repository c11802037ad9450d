#include "cpu/affine.h"

#include <algorithm>
#include <tuple>

#include "cpu/isa.h"
#include "cpu/run.h"

namespace fusedops::cpu {
namespace {

constexpr int64_t kShortRun = 8;  // below this, a parameter per element is quicker than one per run

// Gives a tile's scales or zeros in the compute type, and keeps them while the tiles repeat them.
class ParameterReader {
 public:
  ParameterReader(const TileWalk& walk, Role role, const Kernels& kernels, DType compute,
                  std::byte* decoded)
      : walk_(walk),
        role_(role),
        operand_(walk.plan.operands[role]),
        compute_(compute),
        convert_(operand_.data ? kernels.convert[code_of(operand_.dtype)][code_of(compute)]
                               : nullptr),
        decoded_(decoded) {}

  // `count` values: one per element, or one per run.
  const void* read(const Tile& tile, bool per_element, int64_t count, std::byte* staging) {
    if (!operand_.data) return constants(count);
    const Key key{walk_.offset(role_, tile), count,
                  per_element ? tile.column % walk_.inner.block : -1,
                  tile.rows > 1 ? tile.row % walk_.second.block : -1};
    if (key == held_) return decoded_;
    const std::byte* stored = operand_.at(std::get<0>(key));
    if (per_element) {
      stored = walk_.read(role_, tile, staging);
    } else if (count > 1 && walk_.inner.strides[role_] != 1) {
      gather(stored, walk_.inner.strides[role_], width_of(operand_.dtype), count, staging);
      stored = staging;
    }
    if (operand_.dtype == compute_ && stored != staging) return stored;
    convert_(stored, decoded_, count);
    held_ = key;
    return decoded_;
  }

 private:
  const void* constants(int64_t count) {
    if (count > filled_) {
      if (compute_ == DType::Float64) {
        std::fill_n(reinterpret_cast<double*>(decoded_), count, operand_.constant);
      } else {
        std::fill_n(reinterpret_cast<float*>(decoded_), count,
                    static_cast<float>(operand_.constant));
      }
      filled_ = count;
    }
    return decoded_;
  }

  // Offset, count, and where in its block the tile starts along the columns and along the rows.
  using Key = std::tuple<int64_t, int64_t, int64_t, int64_t>;

  const TileWalk& walk_;
  const Role role_;
  const Operand operand_;
  const DType compute_;
  const Convert convert_;
  std::byte* const decoded_;
  Key held_{};
  int64_t filled_ = 0;
};

}  // namespace

void run_share(const AffineProblem& problem, TileWalk& walk, const Kernels& kernels) {
  const DType compute = problem.in_float64() ? DType::Float64 : DType::Float32;
  const Limits limits = problem.limits.value_or(Limits{});
  const auto& table = problem.limits ? kernels.quantize : kernels.affine;
  const DType in_dtype = walk.plan.operands[kInput].dtype;
  const DType out_dtype = walk.plan.operands[kOut].dtype;
  // Where there is no fused kernel, the input and the result pass through the compute type.
  const DType kernel_out = compute == DType::Float64 ? compute : out_dtype;
  const DType kernel_in = table[code_of(in_dtype)][code_of(kernel_out)] ? in_dtype : compute;
  const Affine affine = table[code_of(kernel_in)][code_of(kernel_out)];

  std::byte *staging = walk.buffer(0), *widened = walk.buffer(1), *product = walk.buffer(2);
  ParameterReader scales(walk, kScale, kernels, compute, walk.buffer(3));
  ParameterReader zeros(walk, kZero, kernels, compute, walk.buffer(4));

  for (Tile tile; walk.next(tile);) {
    const int64_t count = tile.count();
    Parameters parameters{nullptr, nullptr, count, count, limits.lowest, limits.highest};
    if (walk.inner.varies() || (tile.rows > 1 && walk.second.varies())) {
      const int64_t block = walk.inner.block;
      parameters.run = tile.rows > 1 || block < kShortRun ? 1 : block;
      parameters.first_run = parameters.run == 1 ? 1 : block - tile.column % block;
    }
    const int64_t runs =
        1 + ceil_div(std::max<int64_t>(count - parameters.first_run, 0), parameters.run);
    parameters.scales = scales.read(tile, parameters.run == 1, runs, staging);
    parameters.zeros = zeros.read(tile, parameters.run == 1, runs, staging);

    const std::byte* in = walk.read(kInput, tile, staging);
    if (kernel_in != in_dtype) {
      kernels.convert[code_of(in_dtype)][code_of(kernel_in)](in, widened, count);
      in = widened;
    }
    std::byte* direct = walk.contiguous(kOut, tile);
    std::byte* result = direct && kernel_out == out_dtype ? direct : product;
    affine(in, result, count, parameters);
    if (kernel_out != out_dtype) {
      result = direct ? direct : staging;
      kernels.convert[code_of(kernel_out)][code_of(out_dtype)](product, result, count);
    }
    if (!direct) walk.write(tile, result);
  }
}

void record_affine(Path path, const char* family, const Plan& plan) {
  if (!is_recording()) return;
  record(path, concat(family, "-", name_of(plan.operands[kInput].dtype), "-",
                      name_of(plan.operands[kOut].dtype)));
}

void run(const AffineProblem& problem) {
  const Path path = chosen_path();
  record_affine(path, problem.limits ? "quantize" : "affine", problem.plan);
  for_each_share(problem.plan, [&](TileWalk& walk) { run_share(problem, walk, kernels_of(path)); });
}

double read_scalar(const std::byte* data, DType dtype, bool in_float64) {
  const auto& convert = portable::kernels().convert[code_of(dtype)];
  double wide = 0;
  float narrow = 0;
  convert[code_of(DType::Float64)](data, &wide, 1);
  convert[code_of(DType::Float32)](data, &narrow, 1);
  return in_float64 ? wide : narrow;
}

}  // namespace fusedops::cpu
