// linear, linear_experts, linear_group with the form that a replay calls, and embedding.
#include "core/product.h"

#include <algorithm>

#include "ops/norm.h"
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

// `_scaled_mm` writes only to rows without gaps, at an aligned address.
bool is_whole_and_aligned(const Tensor& tensor) {
  const std::optional<Matrix> rows = as_rows(tensor);
  const int width = width_of(tensor.dtype);
  return rows && rows->column_stride == width && rows->row_stride == tensor.sizes.back() * width &&
         reinterpret_cast<intptr_t>(rows->data) % 16 == 0;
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

// A group registers x once, before its weights.
Product checked_product(Call& call, Tensor& x, Weight weight, OptionalTensor& bias, bool is_stack) {
  check_weight(weight, is_stack);
  if (x.name.empty()) call.input(x, "x", dtypes::kFloats);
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

void check_ids(Call& call, Tensor& ids, const Tensor& x) {
  call.input(ids, "expert_ids", dtypes::kIds);
  if (!std::ranges::equal(leading(x), ids.rank() == x.rank() ? leading(ids) : ids.sizes)) {
    fail("expert_ids has shape ", ids.sizes, ", but x (shape ", x.sizes, ") needs ", leading(x),
         ", or that and one more dimension");
  }
}

void set_tokens(Product& product, const Rows& x, const Rows* ids) {
  product.x = x.matrix;
  product.tokens = ids ? ids->given.numel : x.given.numel / product.weight.K;
  if (!ids) return;
  product.per_row = ids->given.rank() == x.given.rank() ? ids->given.sizes.back() : 1;
  product.ids = {ids->matrix.data, ids->given.dtype};
}

void linear(Call& call, Tensor& x, FUSEDOPS_WEIGHT_ARGUMENTS, OptionalTensor& bias,
            bool& batch_invariant, bool& in_fp8) {
  Product product = checked_product(call, x, FUSEDOPS_BIND_WEIGHT(call), bias, false);
  if (batch_invariant && in_fp8) fail("FP8 activations are not batch invariant");
  const Shape shape = with_last(leading(x), product.weight.N);
  if (!call.prepare(shape, x.dtype)) return;
  if (!find_rows(product.weight)) return call.use_reference();

  const Rows rows = rows_to_read(x, false);
  set_tokens(product, rows, nullptr);
  product.batch_invariant = batch_invariant;
  const auto added = [&] { return bias ? OptionalTensor(bias->detached()) : std::nullopt; };
  if (in_fp8 && call.runs_triton() && cuda::is_quicker_in_fp8(product, x.device.index)) {
    const Rows out(call.out(), is_whole_and_aligned(call.out()));
    call_python("multiply_in_fp8", rows.as_matrix(), codes, scales, zeros, table, outer_scales,
                scale_table, format, options, added(), out.as_matrix());
    if (out.spare) out.given.copy_from(*out.spare);
    return;
  }
  write_rows(call, [&](const Rows& out) {
    product.out = out.matrix;
    if (call.has_kernel_for(product)) return call.dispatch(product);
    if (batch_invariant || forced_path() == Path::Reference) return call.use_reference();
    const int64_t sizes[] = {product.weight.N, product.weight.K}, strides[] = {sizes[1], 1};
    const Tensor dense = Tensor::allocate(sizes, strides, x.dtype, x.device);
    Box<Tensor>::take(call_op("fusedops::dequantize_weight", "out", codes, scales, zeros, table,
                              outer_scales, scale_table, format, options, OptionalDType(), dense));
    Box<Tensor>::take(
        call_op("aten::linear", "out", rows.as_matrix(), dense, added(), out.as_matrix()));
  });
}

void linear_experts(Call& call, Tensor& x, FUSEDOPS_WEIGHT_ARGUMENTS, Tensor& expert_ids,
                    OptionalTensor& bias) {
  Product product = checked_product(call, x, FUSEDOPS_BIND_WEIGHT(call), bias, true);
  check_ids(call, expert_ids, x);
  const Shape shape = with_last(expert_ids.sizes, product.weight.N);
  if (!call.prepare(shape, x.dtype)) return;
  if (!find_rows(product.weight)) return call.use_reference();

  const Rows rows = rows_to_read(x, false), ids = rows_to_read(expert_ids, true);
  set_tokens(product, rows, &ids);
  write_rows(call, [&](const Rows& out) {
    product.out = out.matrix;
    if (call.has_kernel_for(product)) return call.dispatch(product);
    call.dispatch_to_triton(ScalarProduct{product});
  });
}

// One of a group's weights, with its bias.
struct Member {
  OptionalTensor &codes, &scales, &zeros, &table, &outer_scales, &scale_table;
  std::string& format;
  std::optional<std::vector<int64_t>>& options;
  OptionalTensor& bias;

  Product checked(Call& call, Tensor& x, bool is_stack) const {
    const WeightTensors tensors = {given(codes), given(scales),       given(zeros),
                                   given(table), given(outer_scales), given(scale_table)};
    Weight weight = bind_weight(call, find_format("format", format), tensors,
                                options ? Ints(*options) : Ints());
    return checked_product(call, x, std::move(weight), bias, is_stack);
  }

  void multiply_alone(const Tensor& x, const OptionalTensor& ids, const Tensor& out) const {
    const auto call = [&](const char* op, const auto&... rest) {
      Box<Tensor>::take(call_op(op, "out", x, *codes, scales, zeros, table, outer_scales,
                                scale_table, format, options, rest..., out));
    };
    ids ? call("fusedops::linear_experts", *ids, bias)
        : call("fusedops::linear", bias, false, false);
  }
};

ProductGroup checked_group(Call& call, Tensor& x, OptionalTensor& ids,
                           std::span<const Member> members) {
  call.input(x, "x", dtypes::kFloats);
  ProductGroup group;
  for (const Member& member : members) {
    try {
      group.push_back(member.checked(call, x, ids.has_value()));
    } catch (const Error& error) {
      fail("weight ", std::ssize(group) + 1, ": ", error.what());
    }
  }
  if (ids) check_ids(call, *ids, x);
  return group;
}

void multiply_group(Call& call, Tensor& x, OptionalTensor& ids, std::span<const Member> members,
                    ProductGroup group) {
  std::array<Shape, kLinearMembers> shapes;
  bool has_kernels = true;
  for (size_t at = 0; at < shapes.size(); ++at) {
    shapes[at] =
        with_last(ids ? ids->sizes : leading(x), at < group.size() ? group[at].weight.N : 0);
    const bool has_elements = call.prepare(shapes[at], x.dtype);
    if (at < group.size())
      has_kernels &= has_elements && find_rows(group[at].weight) && as_rows(call.out(at));
  }
  if (has_kernels) {
    const Rows rows = rows_to_read(x, false);
    const auto id_rows = ids ? std::optional(rows_to_read(*ids, true)) : std::nullopt;
    for (size_t at = 0; at < group.size(); ++at) {
      set_tokens(group[at], rows, id_rows ? &*id_rows : nullptr);
      group[at].out = *as_rows(call.out(at));
      has_kernels &= call.has_kernel_for(group[at]);
    }
    if (has_kernels) return call.dispatch(group);
  }
  if (group[0].has_neighbours()) return call.use_reference();
  for (size_t at = 0; at < group.size(); ++at) members[at].multiply_alone(x, ids, call.out(at));
}

#define MEMBER_ARGUMENTS(n)                                                                      \
  OptionalTensor &codes##n, OptionalTensor &scales##n, OptionalTensor &zeros##n,                 \
      OptionalTensor &table##n, OptionalTensor &outer_scales##n, OptionalTensor &scale_table##n, \
      std::string &format##n, std::optional<std::vector<int64_t>>&options##n,                    \
      OptionalTensor &bias##n
#define MEMBER(n)                                                    \
  {codes##n,       scales##n, zeros##n,   table##n, outer_scales##n, \
   scale_table##n, format##n, options##n, bias##n}

void linear_group(Call& call, Tensor& x, OptionalTensor& expert_ids, MEMBER_ARGUMENTS(1),
                  MEMBER_ARGUMENTS(2), MEMBER_ARGUMENTS(3)) {
  const Member members[] = {MEMBER(1), MEMBER(2), MEMBER(3)};
  const auto given = std::span(members).first(codes3 ? 3 : 2);
  multiply_group(call, x, expert_ids, given, checked_group(call, x, expert_ids, given));
}

// One to three products, whose weights and biases no recent kernel has written. x may first go
// through a norm or a gate, and a residual may be added to a lone result.
void linear_step(Call& call, Tensor& x, OptionalTensor& expert_ids, MEMBER_ARGUMENTS(1),
                 MEMBER_ARGUMENTS(2), MEMBER_ARGUMENTS(3), OptionalTensor& residual,
                 OptionalTensor& up, double& linear, double& cubic, OptionalTensor& norm_weight,
                 double& epsilon, double& added, bool& rounds_first) {
  const Member members[] = {MEMBER(1), MEMBER(2), MEMBER(3)};
  const auto given = std::span(members).first(codes3 ? 3 : codes2 ? 2 : 1);
  ProductGroup group = checked_group(call, x, expert_ids, given);
  const Norm norm = checked_norm(call, x, norm_weight, epsilon, added, rounds_first);
  std::optional<Rows> up_rows;
  if (up) {
    call.input(*up, "up", DTypeSet(x.dtype));
    if (!std::ranges::equal(up->sizes, x.sizes) || norm.weight) {
      fail("up needs the shape of x, ", x.sizes, ", and no norm");
    }
    up_rows.emplace(rows_to_read(*up, false));
  }
  if (residual) {
    if (group.size() > 1 || expert_ids) fail("a residual needs one weight, which is no stack");
    group[0].residual =
        checked_operand(call, *residual, "residual", x, with_last(leading(x), group[0].weight.N));
  }
  for (Product& product : group) {
    product.is_settled = !expert_ids, product.norm = norm;
    if (up) product.gate = {up_rows->matrix, linear, cubic};
  }
  multiply_group(call, x, expert_ids, given, std::move(group));
  call.require_kernel();
}

// The weight as FP8, and a scale for each row.
void requantize(Call& call, FUSEDOPS_WEIGHT_ARGUMENTS) {
  Requantization problem{FUSEDOPS_BIND_WEIGHT(call)};
  Weight& weight = problem.weight;
  check_weight(weight, false);
  const int64_t shape[] = {weight.N, weight.K}, of_scales[] = {weight.N, 1};
  call.prepare(shape, DType::E4M3), call.prepare(of_scales, DType::Float32);
  weight.parts[kResult] = *as_rows(call.out(0)), problem.scales = call.out(1).data;
  find_rows(weight) ? call.dispatch_to_triton(problem) : call.use_reference();
  call.require_kernel();
}

constexpr OutNames kGroupOuts = {"out", "out_2", "out_3"};

void embedding(Call& call, Tensor& ids, FUSEDOPS_WEIGHT_ARGUMENTS, OptionalDType& out_dtype) {
  RowLookup lookup{FUSEDOPS_BIND_WEIGHT(call)};
  Weight& weight = lookup.weight;
  check_weight(weight, false);
  call.input(ids, "ids", dtypes::kIds);
  const DType dtype = call.result_dtype(out_dtype, DType::Float32);
  const Rows list = rows_to_read(ids, true);
  lookup.ids = {list.matrix.data, ids.dtype}, lookup.count = ids.numel;
  // A GPU would have to stall for this check, and gives NaN.
  if (ids.device.is_cpu() && forced_path() != Path::Interpreter) check_ids(lookup);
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
  register_op<"linear_group", linear_group, kLinearMembers, kGroupOuts>(library);
  register_op<"embedding", embedding>(library);
}

void register_private_ops(torch::stable::detail::StableLibrary& library) {
  register_without_out<"requantize", requantize, 2>(library);
  register_without_out<"linear_step", linear_step, kLinearMembers>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(_fusedops, CPU, library) { register_private_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(_fusedops, CUDA, library) { register_private_ops(library); }

}  // namespace fusedops
