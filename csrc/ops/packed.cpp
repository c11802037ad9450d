// dequantize_weight, and the ops that spell it out for one format each.
#include <algorithm>
#include <utility>

#include "ops/weight.h"

namespace fusedops {
namespace {

using Shape = std::vector<int64_t>;

// For a format whose codes are whole elements, which is a case of dequantize_per_block.
void dequantize_elementwise(Call& call, const Weight& weight, Ints shape, DType dtype) {
  Plan plan(shape);
  const size_t rank = shape.size();
  plan.dims[rank - 2].block = weight.row_group, plan.dims[rank - 1].block = weight.group;
  for (auto [role, slot] : {std::pair(kScale, kScales), {kZero, kZeros}}) {
    const Matrix& matrix = weight.parts[slot];
    const int width = width_of(matrix.dtype);
    plan.operands[role] = {matrix.data, matrix.dtype};
    plan.dims[rank - 1].strides[role] = matrix.column_stride / width;
    plan.dims[rank - 2].strides[role] = matrix.row_stride / width;
    for (size_t axis = 0; axis + 2 < rank; ++axis) {
      plan.dims[rank - 3 - axis].strides[role] = weight.stack[axis].strides[slot] / width;
    }
  }
  call.run(AffineProblem{plan}, shape, dtype, /*leaders=*/0);
}

// `transposed` gives [..., K, N]. A flat weight has the shape that its options say.
void dequantize(Call& call, Weight weight, OptionalDType out_dtype, bool transposed = false,
                Ints flat_shape = {}) {
  const Format& format = *weight.format;
  const DType dtype = call.result_dtype(out_dtype, DType::Float32);
  const int64_t sizes[] = {transposed ? weight.K : weight.N, transposed ? weight.N : weight.K};
  const Shape matrices = weight.shape_with(Ints(sizes).subspan(weight.is_row));
  const Ints shape = format.flat ? flat_shape : matrices;
  if (!format.has_cells()) return dequantize_elementwise(call, weight, shape, dtype);
  if (format.flat && call.has_out()) check_contiguous(call.out());
  if (!call.prepare(shape, dtype)) return;

  const Tensor& out = call.out();
  Matrix& result = weight.parts[kResult];
  if (format.flat) {
    result = {out.data, out.dtype, 0, width_of(out.dtype)};
    weight.N = 1, weight.K = out.numel, weight.stack.clear();
  } else {
    weight.bind(kResult, out, transposed ? "KN" : "NK");
  }
  // Blocks need nothing from their row, so dense rows join into a long one.
  const Matrix& codes = weight.parts[kCodes];
  if (format.block_bytes && result.row_stride == weight.K * result.column_stride &&
      codes.row_stride * width_of(codes.dtype) ==
          weight.K / format.block_elements * format.block_bytes * codes.column_stride) {
    weight.K *= std::exchange(weight.N, 1);
  }
  weight.simplify();
  call.dispatch(weight);
}

void dequantize_weight(Call& call, FUSEDOPS_WEIGHT_ARGUMENTS, OptionalDType& out_dtype) {
  const Weight weight = FUSEDOPS_BIND_WEIGHT(call);
  dequantize(call, weight, out_dtype, false,
             options ? Ints(*options).subspan(weight.format->options) : Ints());
}

Weight bind(Call& call, const char* format, const WeightTensors& tensors,
            std::initializer_list<int64_t> options = {}) {
  return bind_weight(call, find_format("format", format), tensors, options);
}

void dequantize_gguf(Call& call, Tensor& data, std::string& qtype, OptionalDType& out_dtype) {
  dequantize(call,
             bind_weight(call, find_format("qtype", qtype, /*only_blocks=*/true), {&data}, {}),
             out_dtype);
}

void dequantize_bnb4(Call& call, Tensor& packed, Tensor& absmax, Tensor& code, int64_t& blocksize,
                     Shape& shape, OptionalTensor& nested_absmax, OptionalTensor& nested_code,
                     OptionalTensor& nested_offset, OptionalDType& out_dtype) {
  Shape options(shape.size() + 1, blocksize);
  std::ranges::copy(shape, options.begin() + 1);
  const WeightTensors tensors{
      &packed, &absmax, given(nested_offset), &code, given(nested_absmax), given(nested_code)};
  dequantize(call, bind_weight(call, find_format("format", "bnb4"), tensors, options), out_dtype,
             false, shape);
}

void dequantize_mxfp4(Call& call, Tensor& packed, Tensor& scales, OptionalDType& out_dtype,
                      bool& transpose) {
  const Weight weight = bind(call, "mxfp4", {&packed, &scales});
  if (transpose && weight.is_row) {
    fail("packed has shape ", packed.sizes, ", but needs at least ", packed.rank() + 1,
         " dimensions");
  }
  dequantize(call, weight, out_dtype, transpose);
}

void dequantize_nvfp4(Call& call, Tensor& packed, Tensor& scales, OptionalTensor& global_scale,
                      OptionalDType& out_dtype, bool& divide, bool& high_first, bool& swizzled) {
  const WeightTensors tensors{&packed, &scales, nullptr, nullptr, given(global_scale)};
  dequantize(call, bind(call, "nvfp4", tensors, {divide, high_first, swizzled}), out_dtype);
}

void dequantize_gptq(Call& call, Tensor& qweight, Tensor& scales, OptionalTensor& qzeros,
                     OptionalTensor& g_idx, int64_t& bits, int64_t& group_size,
                     OptionalDType& out_dtype, int64_t& version, bool& transpose) {
  const WeightTensors tensors{&qweight, &scales, given(qzeros), given(g_idx)};
  dequantize(call, bind(call, "gptq", tensors, {bits, group_size, version}), out_dtype, !transpose);
}

void dequantize_awq(Call& call, Tensor& qweight, Tensor& scales, OptionalTensor& qzeros,
                    int64_t& group_size, OptionalDType& out_dtype, bool& transpose) {
  dequantize(call, bind(call, "awq", {&qweight, &scales, given(qzeros)}, {group_size}), out_dtype,
             !transpose);
}

void dequantize_packed(Call& call, Tensor& packed, Tensor& scales, OptionalTensor& zero_points,
                       int64_t& bits, int64_t& group_size, int64_t& columns,
                       OptionalDType& out_dtype) {
  const WeightTensors tensors{&packed, &scales, given(zero_points)};
  dequantize(call, bind(call, "pack_quantized", tensors, {bits, group_size, columns}), out_dtype);
}

void register_ops(torch::stable::detail::StableLibrary& library) {
  register_op<"dequantize_weight", dequantize_weight>(library);
  register_op<"dequantize_gguf", dequantize_gguf>(library);
  register_op<"dequantize_bnb4", dequantize_bnb4>(library);
  register_op<"dequantize_mxfp4", dequantize_mxfp4>(library);
  register_op<"dequantize_nvfp4", dequantize_nvfp4>(library);
  register_op<"dequantize_gptq", dequantize_gptq>(library);
  register_op<"dequantize_awq", dequantize_awq>(library);
  register_op<"dequantize_packed", dequantize_packed>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { register_ops(library); }

}  // namespace fusedops
