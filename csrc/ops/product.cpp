// linear, linear_experts and embedding.
#include "core/product.h"

#include <algorithm>

#include "ops/weight.h"

namespace fusedops {
namespace {

using Shape = std::vector<int64_t>;

Shape with_last(Ints leading, int64_t last) {
  Shape shape(leading.size() + 1, last);
  std::ranges::copy(leading, shape.begin());
  return shape;
}

Ints leading(const Tensor& tensor) { return tensor.sizes.first(tensor.rank() - 1); }

// All but the last dimension as one, if a single stride steps through them.
std::optional<Matrix> as_rows(const Tensor& tensor) {
  const int width = width_of(tensor.dtype);
  const int64_t step = tensor.rank() == 0 || tensor.sizes.back() == 1 ? 1 : tensor.strides.back();
  int64_t stride = 0, rows = 1;
  for (int64_t dim = tensor.rank() - 2; dim >= 0; rows *= tensor.sizes[dim--]) {
    if (rows == 1) stride = tensor.strides[dim];
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] != stride * rows) return {};
  }
  if (rows == 1) stride = tensor.rank() ? step * tensor.sizes.back() : 1;
  return Matrix{tensor.data, tensor.dtype, stride * width, step * width};
}

// A tensor as rows, or a contiguous one that stands in for it.
struct Rows {
  Rows(Tensor& tensor, bool is_usable) : given(tensor) {
    if (!is_usable) spare = allocate_like(tensor);
    matrix = *as_rows(used());
  }

  const Tensor& used() const { return spare ? *spare : given; }

  // With exactly two dimensions.
  Tensor as_matrix() const {
    const int64_t length = given.sizes.back(), width = width_of(given.dtype);
    const int64_t sizes[] = {given.numel / length, length};
    const int64_t strides[] = {matrix.row_stride / width, matrix.column_stride / width};
    return used().viewed(sizes, strides);
  }

  Tensor& given;
  OptionalTensor spare;
  Matrix matrix;
};

// Kernels read x in vectors, and ids as a plain list.
Rows rows_to_read(Tensor& tensor, bool is_list) {
  const std::optional<Matrix> rows = as_rows(tensor);
  const int width = width_of(tensor.dtype);
  const int64_t length = (tensor.rank() ? tensor.sizes.back() : 1) * width;
  const bool is_usable =
      rows && rows->column_stride == width &&
      (is_list ? rows->row_stride == length
               : length % 16 != 0 ||
                     (reinterpret_cast<intptr_t>(rows->data) | rows->row_stride) % 16 == 0);
  Rows result(tensor, is_usable);
  if (result.spare) result.spare->copy_from(tensor);
  return result;
}

// Calls `write` with the result as rows.
void write_rows(Call& call, auto write) {
  Rows out(call.out(), as_rows(call.out()).has_value());
  write(out);
  if (out.spare && !call.needs_reference()) out.given.copy_from(*out.spare);
}

void check_weight(const Weight& weight, bool is_stack) {
  if (weight.is_row || weight.stack.size() != is_stack) {
    const int64_t sizes[] = {weight.N, weight.K};
    fail("weight has shape ", weight.shape_with(Ints(sizes).subspan(weight.is_row)),
         ", but must be ", is_stack ? "[E, N, K]" : "[N, K]");
  }
}

// False if no kernel can address the weight by rows.
bool find_rows(Weight& weight) {
  if (weight.N == 0 || weight.K == 0 || weight.matrices() == 0) return false;
  if (weight.format->flat && weight.K % 2 != 0) return false;
  if (weight.format->flat) weight.find_rows();
  return true;
}

Product checked_product(Call& call, Tensor& x, Weight weight, OptionalTensor& bias, bool is_stack) {
  check_weight(weight, is_stack);
  call.input(x, "x", dtypes::kFloats);
  if (x.rank() == 0 || x.sizes.back() != weight.K) {
    fail("x has shape ", x.sizes, ", but the weight needs [..., ", weight.K, "]");
  }
  Product product{std::move(weight)};
  if (bias) {
    call.input(*bias, "bias", dtypes::kFloats);
    if (bias->dtype != x.dtype)
      fail("bias is ", name_of(bias->dtype), ", but x is ", name_of(x.dtype));
    const Shape needed = product.weight.shape_with({&product.weight.N, 1});
    if (!std::ranges::equal(bias->sizes, needed)) {
      fail("bias has shape ", bias->sizes, ", but the weight needs ", needed);
    }
    product.bias = *as_rows(*bias);
  }
  return product;
}

void linear(Call& call, Tensor& x, FUSEDOPS_WEIGHT_ARGUMENTS, OptionalTensor& bias,
            bool& batch_invariant) {
  Product product = checked_product(call, x, FUSEDOPS_BIND_WEIGHT(call), bias, false);
  const Shape shape = with_last(leading(x), product.weight.N);
  if (!call.prepare(shape, x.dtype)) return;
  if (!find_rows(product.weight)) return call.use_reference();

  const Rows rows = rows_to_read(x, false);
  product.x = rows.matrix, product.tokens = x.numel / product.weight.K;
  product.batch_invariant = batch_invariant;
  write_rows(call, [&](const Rows& out) {
    product.out = out.matrix;
    if (call.has_kernel_for(product)) return call.dispatch(product);
    if (batch_invariant || forced_path() == Path::Reference) return call.use_reference();
    const int64_t sizes[] = {product.weight.N, product.weight.K}, strides[] = {sizes[1], 1};
    const Tensor dense = Tensor::allocate(sizes, strides, x.dtype, x.device);
    Box<Tensor>::take(call_op("fusedops::dequantize_weight", "out", codes, scales, zeros, table,
                              outer_scales, scale_table, format, options, OptionalDType(), dense));
    const OptionalTensor added = bias ? OptionalTensor(bias->detached()) : std::nullopt;
    Box<Tensor>::take(
        call_op("aten::linear", "out", rows.as_matrix(), dense, added, out.as_matrix()));
  });
}

void linear_experts(Call& call, Tensor& x, FUSEDOPS_WEIGHT_ARGUMENTS, Tensor& expert_ids,
                    OptionalTensor& bias) {
  Product product = checked_product(call, x, FUSEDOPS_BIND_WEIGHT(call), bias, true);
  call.input(expert_ids, "expert_ids", dtypes::kIds);
  const bool shares_rows = expert_ids.rank() == x.rank();
  if (!std::ranges::equal(leading(x), shares_rows ? leading(expert_ids) : expert_ids.sizes)) {
    fail("expert_ids has shape ", expert_ids.sizes, ", but x (shape ", x.sizes, ") needs ",
         leading(x), ", or that and one more dimension");
  }
  const Shape shape = with_last(expert_ids.sizes, product.weight.N);
  if (!call.prepare(shape, x.dtype)) return;
  if (!find_rows(product.weight)) return call.use_reference();

  const Rows rows = rows_to_read(x, false), ids = rows_to_read(expert_ids, true);
  product.x = rows.matrix, product.tokens = expert_ids.numel;
  product.per_row = shares_rows ? expert_ids.sizes.back() : 1;
  product.ids = {ids.matrix.data, expert_ids.dtype};
  write_rows(call, [&](const Rows& out) {
    product.out = out.matrix;
    call.has_kernel_for(product) ? call.dispatch(product) : call.use_reference();
  });
}

void embedding(Call& call, Tensor& ids, FUSEDOPS_WEIGHT_ARGUMENTS, OptionalDType& out_dtype) {
  RowLookup lookup{FUSEDOPS_BIND_WEIGHT(call)};
  Weight& weight = lookup.weight;
  check_weight(weight, false);
  call.input(ids, "ids", dtypes::kIds);
  const DType dtype = call.result_dtype(out_dtype, DType::Float32);
  const Rows list = rows_to_read(ids, true);
  lookup.ids = {list.matrix.data, ids.dtype}, lookup.count = ids.numel;
  // A GPU would have to stall for this check, and gives NaN.
  if (ids.device.is_cpu() && forced_path() != Path::Interpreter) {
    for (int64_t at = 0; at < lookup.count; ++at) {
      if (lookup.ids[at] < 0 || lookup.ids[at] >= weight.N) {
        fail("ids has the value ", lookup.ids[at], ", but the weight has ", weight.N, " rows");
      }
    }
  }
  const Shape shape = with_last(ids.sizes, weight.K);
  if (!call.prepare(shape, dtype)) return;
  const bool computes_in_float64 = dtype == DType::Float64 && !weight.format->has_cells();
  if (computes_in_float64 || !find_rows(weight)) return call.use_reference();
  write_rows(call, [&](const Rows& out) {
    weight.parts[kResult] = out.matrix;
    call.has_kernel_for(lookup) ? call.dispatch(lookup) : call.use_reference();
  });
}

void register_ops(torch::stable::detail::StableLibrary& library) {
  register_op<"linear", linear>(library);
  register_op<"linear_experts", linear_experts>(library);
  register_op<"embedding", embedding>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { register_ops(library); }

}  // namespace fusedops
