// The quantize ops. The first three are an AffineProblem with limits.
#include "ops/parameters.h"

namespace fusedops {
namespace {

using enum DType;
using OptionalInt = std::optional<int64_t>;

std::pair<int64_t, int64_t> range_of(DType dtype) {
  if (dtype == E4M3) return {-448, 448};
  if (dtype == E5M2) return {-57344, 57344};
  const int64_t values = int64_t{1} << 8 * width_of(dtype);
  const int64_t lowest = dtype == Int8 || dtype == Int16 ? -values / 2 : 0;
  return {lowest, lowest + values - 1};
}

Limits limits_of(DType dtype, OptionalInt quant_min, OptionalInt quant_max, bool dynamic = false) {
  check_dtype("dtype", dtype, dynamic ? dtypes::kSymmetricTargets : dtypes::kTargets);
  const auto [least, most] = range_of(dtype);
  const int64_t lowest = quant_min.value_or(least), highest = quant_max.value_or(most);
  const bool spans_zero = dynamic || is_float(dtype);
  if (lowest < least || highest > most ||
      (spans_zero ? lowest >= 0 || highest <= 0 : lowest > highest)) {
    fail("quant_min is ", lowest, " and quant_max is ", highest, ", but ", name_of(dtype),
         " needs ", least, " <= quant_min ", spans_zero ? "< 0 <" : "<=", " quant_max <= ", most);
  }
  return {float(lowest), float(highest)};
}

void quantize_per_tensor(Call& call, Tensor& x, Tensor& scale, OptionalTensor& zero_point,
                         DType& dtype, OptionalInt& quant_min, OptionalInt& quant_max) {
  call.input(x, "x", dtypes::kWideFloats);
  AffineProblem problem{per_tensor(call, x, scale, zero_point, /*in_float64=*/false),
                        limits_of(dtype, quant_min, quant_max)};
  call.run(problem, x.sizes, dtype);
}

void quantize_per_channel(Call& call, Tensor& x, Tensor& scales, OptionalTensor& zero_points,
                          int64_t& axis, DType& dtype, OptionalInt& quant_min,
                          OptionalInt& quant_max) {
  call.input(x, "x", dtypes::kWideFloats);
  AffineProblem problem{per_channel(call, x, scales, zero_points, axis),
                        limits_of(dtype, quant_min, quant_max)};
  call.run(problem, x.sizes, dtype);
}

void quantize_per_block(Call& call, Tensor& x, Tensor& scales, OptionalTensor& zero_points,
                        std::vector<int64_t>& block_size, DType& dtype, OptionalInt& quant_min,
                        OptionalInt& quant_max) {
  call.input(x, "x", dtypes::kWideFloats);
  AffineProblem problem{per_block(call, x, scales, zero_points, block_size),
                        limits_of(dtype, quant_min, quant_max)};
  call.run(problem, x.sizes, dtype);
}

void quantize_dynamic(Call& call, Tensor& x, std::vector<int64_t>& block_size, DType& dtype,
                      OptionalInt& quant_min, OptionalInt& quant_max) {
  call.input(x, "x", dtypes::kWideFloats);
  const std::vector<int64_t> counts = count_blocks(x, block_size);
  DynamicProblem problem{plan_in_blocks(x, block_size),
                         limits_of(dtype, quant_min, quant_max, /*dynamic=*/true)};
  const bool has_elements = call.prepare(x.sizes, dtype, /*leaders=*/1);
  call.prepare(counts, Float32);
  if (!has_elements) return;
  problem.plan.bind(kScale, call.out(1));
  call.run_prepared(problem);
}

void register_ops(torch::stable::detail::StableLibrary& library) {
  register_op<"quantize_per_tensor", quantize_per_tensor>(library);
  register_op<"quantize_per_channel", quantize_per_channel>(library);
  register_op<"quantize_per_block", quantize_per_block>(library);
  register_op<"quantize_dynamic", quantize_dynamic, /*kResults=*/2>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { register_ops(library); }

}  // namespace fusedops
