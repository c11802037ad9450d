#include "cpu/affine.h"

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/run.h"

namespace fusedops::cpu {
namespace {

// Gives a tile's scales or zeros in the compute type, and keeps them while the tiles repeat them.
class ParameterReader {
 public:
  ParameterReader(const TileWalk& walk, Role role, const Kernels& kernels, DType compute,
                  std::byte* decoded, Convert finish = nullptr)
      : walk_(walk),
        kernels_(kernels),
        role_(role),
        operand_(walk.plan.operands[role]),
        compute_(compute),
        convert_(operand_.data ? kernels.convert[code_of(operand_.dtype)][code_of(compute)]
                               : nullptr),
        finish_(finish),
        decoded_(decoded) {}

  // A value for each of the tile's `runs`. `staging` and `compact` are scratch.
  const void* read(const Tile& tile, bool per_element, int64_t runs, std::byte* staging,
                   std::byte* compact) {
    if (!operand_.data) return constants(runs);
    const TileWalk::Key key = walk_.key(role_, tile);
    if (key == held_) return decoded_;
    const int64_t block = walk_.inner.block;
    if (per_element && tile.rows == 1 && block > 1 && compute_ == DType::Float32) {
      const int64_t skipped = tile.column % block, blocks = ceil_div(skipped + runs, block);
      decode(along_row(tile, blocks, staging), compact, blocks);
      kernels_.spread(reinterpret_cast<float*>(compact), reinterpret_cast<float*>(decoded_), runs,
                      block - skipped, block);
    } else {
      const std::byte* stored =
          per_element ? walk_.read(role_, tile, kernels_, staging) : along_row(tile, runs, staging);
      if (operand_.dtype == compute_ && stored != staging && !finish_) return stored;
      decode(stored, decoded_, runs);
    }
    held_ = key;
    return decoded_;
  }

 private:
  void decode(const std::byte* stored, std::byte* values, int64_t count) const {
    convert_(stored, values, count);
    if (finish_) finish_(values, values, count);
  }

  const std::byte* along_row(const Tile& tile, int64_t count, std::byte* staging) const {
    return side_by_side(kernels_, operand_.at(walk_.offset(role_, tile)),
                        walk_.inner.strides[role_], width_of(operand_.dtype), count, staging);
  }

  const void* constants(int64_t count) {
    if (count > filled_) {
      if (compute_ == DType::Float64) {
        std::fill_n(reinterpret_cast<double*>(decoded_), count, operand_.constant);
      } else {
        std::fill_n(reinterpret_cast<float*>(decoded_), count,
                    static_cast<float>(operand_.constant));
      }
      if (finish_) finish_(decoded_, decoded_, count);
      filled_ = count;
    }
    return decoded_;
  }

  const TileWalk& walk_;
  const Kernels& kernels_;
  const Role role_;
  const Operand operand_;
  const DType compute_;
  const Convert convert_;
  const Convert finish_;
  std::byte* const decoded_;
  TileWalk::Key held_{};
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
  ParameterReader zeros(walk, kZero, kernels, compute, walk.buffer(4),
                        problem.limits ? kernels.to_offsets[is_float(out_dtype)] : nullptr);

  // With nothing to stage, the steps between tiles only interrupt the stream.
  const bool streams = walk.plan.dims.size() == 1 && !walk.inner.varies() &&
                       walk.inner.strides[kInput] == 1 && walk.inner.strides[kOut] == 1 &&
                       kernel_in == in_dtype && kernel_out == out_dtype;

  for (Tile tile; walk.next(tile);) {
    if (streams) walk.take_rest(tile);
    const int64_t count = tile.count();
    Parameters parameters{nullptr, nullptr, count, count, limits.lowest, limits.highest};
    if (walk.inner.varies() || (tile.rows > 1 && walk.second.varies())) {
      const int64_t block = walk.inner.block;
      const bool has_own_loop = problem.limits && block == kernels.lanes;
      const bool by_element =
          compute == DType::Float64 ? block < 8 : is_short(block, kernels.lanes) && !has_own_loop;
      parameters.run = tile.rows > 1 || by_element ? 1 : block;
      parameters.first_run = parameters.run == 1 ? 1 : block - tile.column % block;
    }
    const int64_t runs =
        1 + ceil_div(std::max<int64_t>(count - parameters.first_run, 0), parameters.run);
    parameters.scales = scales.read(tile, parameters.run == 1, runs, staging, widened);
    parameters.zeros = zeros.read(tile, parameters.run == 1, runs, staging, widened);

    const std::byte* in = walk.read(kInput, tile, kernels, staging);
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
