// The packed formats: each op checks its arguments and states one PackedProblem. The messages are
// those of fusedops/packed/.
#include "core/packed.h"

#include <algorithm>
#include <utility>

#include "ops/call.h"

namespace fusedops {
namespace {

using enum DType;
using Shape = std::vector<int64_t>;

constexpr DTypeSet kFloats{Float16, BFloat16, Float32};
constexpr DTypeSet kWords{Int32};

// `leading`, without its last `dropped` entries, and then `last`.
Shape shape_of(Ints leading, size_t dropped, std::initializer_list<int64_t> last) {
  Shape shape;
  shape.reserve(leading.size() + 2);
  shape.assign(leading.begin(), leading.end() - dropped);
  shape.insert(shape.end(), last);
  return shape;
}

int64_t times(int64_t size, int64_t factor) {
  int64_t product;
  if (__builtin_mul_overflow(size, factor, &product)) fail("the result is too large");
  return product;
}

void check_rank(const Tensor& tensor, int64_t rank) {
  if (tensor.rank() >= rank) return;
  fail(tensor.name, " has shape ", tensor.sizes, ", but needs at least ", rank, " dimensions");
}

void check_shape(const Tensor& tensor, Ints shape, const Tensor& codes) {
  if (std::ranges::equal(tensor.sizes, shape)) return;
  fail(tensor.name, " has shape ", tensor.sizes, ", but ", codes.name, " (shape ", codes.sizes,
       ") needs ", shape);
}

bool is_contiguous(const Tensor& tensor) {
  int64_t dense = 1;
  for (int64_t axis = tensor.rank(); tensor.numel > 0 && axis-- > 0; dense *= tensor.sizes[axis]) {
    if (tensor.sizes[axis] != 1 && tensor.strides[axis] != dense) return false;
  }
  return true;
}

void check_contiguous(const Tensor& tensor) {
  if (is_contiguous(tensor)) return;
  fail(tensor.name, " must be contiguous, but has shape ", tensor.sizes, " and strides ",
       tensor.strides);
}

// Binds a tensor whose shape does not matter.
void bind_flat(PackedProblem& problem, Part part, const Tensor& tensor, int64_t count) {
  if (tensor.numel != count)
    fail(tensor.name, " has ", tensor.numel, " elements, but needs ", count);
  if (tensor.rank() != 1) check_contiguous(tensor);
  const int64_t step = tensor.rank() == 1 ? tensor.strides[0] : 1;
  problem.parts[part] = {tensor.data, tensor.dtype, 0, step * width_of(tensor.dtype),
                         tensor.extent};
}

// A single value on the host travels as a constant, so it also serves a GPU input.
void bind_scalar(PackedProblem& problem, Part part, const Tensor& tensor) {
  if (tensor.device.is_cpu()) {
    problem.parts[part] = {};
    problem.constant = cpu::read_scalar(tensor.data, tensor.dtype, false);
  } else {
    problem.parts[part] = {tensor.data, tensor.dtype};
  }
}

void turn(Matrix& matrix) { std::swap(matrix.row_stride, matrix.column_stride); }

// `place` adapts the result's binding to the problem.
template <class Place>
void finish(Call& call, PackedProblem& problem, Ints shape, OptionalDType out_dtype, Place place) {
  const DType dtype = call.result_dtype(out_dtype, Float32);
  if (problem.columns > 0 && problem.rows > kMostPackedElements / problem.columns) {
    fail("a matrix of ", problem.rows, " x ", problem.columns,
         " is too large; the limit is 2^33 elements");
  }
  if (!call.prepare(shape, dtype)) return;
  place(call.out());
  problem.simplify();
  call.dispatch(problem);
}

// `turned` if the result's last dimension runs down the problem's columns.
void finish_matrix(Call& call, PackedProblem& problem, Ints leading, bool turned,
                   OptionalDType out_dtype) {
  const auto [first, second] =
      turned ? std::pair(problem.columns, problem.rows) : std::pair(problem.rows, problem.columns);
  const Shape shape = leading.size() < 2 ? Shape{second} : shape_of(leading, 2, {first, second});
  finish(call, problem, shape, out_dtype, [&](const Tensor& out) {
    problem.bind(kResult, out);
    if (turned) turn(problem.parts[kResult]);
  });
}

int64_t rows_of(Ints shape) { return shape.size() > 1 ? shape[shape.size() - 2] : 1; }

void dequantize_gguf(Call& call, Tensor& data, std::string& qtype, OptionalDType& out_dtype) {
  PackedProblem problem{Family::Gguf};
  const auto types = cpu::gguf_types();
  problem.format = std::ranges::find(types, qtype, &cpu::GgufType::name) - types.begin();
  if (problem.format == std::ssize(types)) {
    std::string names;
    for (const cpu::GgufType& type : types) names += concat(names.empty() ? "" : ", ", type.name);
    fail("qtype is '", qtype, "', but must be one of ", names);
  }
  const cpu::GgufType& type = types[problem.format];
  call.input(data, "data",
             type.plain == Unsupported ? DTypeSet(UInt8) : DTypeSet(UInt8, type.plain));
  check_rank(data, 1);
  const int64_t size = data.dtype == UInt8 ? type.bytes : 1, length = data.sizes.back();
  if (length % size != 0) {
    fail("data has rows of ", length, " bytes, which is no multiple of the ", size,
         " bytes in a block of ", qtype);
  }
  problem.rows = rows_of(data.sizes);
  problem.columns = times(length / size, type.elements);
  problem.bind(kCodes, data);
  const Shape shape = shape_of(data.sizes, 1, {problem.columns});
  finish(call, problem, shape, out_dtype, [&](const Tensor& out) {
    problem.bind(kResult, out);
    // Blocks need nothing from their row, so dense rows join into a long one.
    const Matrix &codes = problem.parts[kCodes], &result = problem.parts[kResult];
    if (codes.row_stride == length * codes.column_stride &&
        result.row_stride == problem.columns * result.column_stride) {
      problem.columns *= std::exchange(problem.rows, 1);
    }
  });
}

void dequantize_bnb4(Call& call, Tensor& packed, Tensor& absmax, Tensor& code, int64_t& blocksize,
                     Shape& shape, OptionalTensor& nested_absmax, OptionalTensor& nested_code,
                     OptionalTensor& nested_offset, OptionalDType& out_dtype) {
  call.input(packed, "packed", DTypeSet::range(UInt8, Float64));
  if (nested_absmax.has_value() != nested_code.has_value() ||
      nested_absmax.has_value() != nested_offset.has_value()) {
    fail("nested_absmax, nested_code and nested_offset must be given together");
  }
  call.input(absmax, "absmax", nested_absmax ? DTypeSet(UInt8) : kFloats);
  call.input(code, "code", DTypeSet(Float32));
  if (blocksize < 8 || blocksize % 8 != 0) {
    fail("blocksize is ", blocksize, ", but must be a positive multiple of 8");
  }
  int64_t count = 1, nonzero = 1;
  for (int64_t size : shape) {
    if (size < 0 || size > kMostPackedElements / nonzero) {
      fail("shape is ", shape, ", but needs sizes from 0 up and at most 2^33 elements");
    }
    count *= size, nonzero *= std::max<int64_t>(size, 1);
  }
  const int64_t width = width_of(packed.dtype);
  if (packed.numel != ceil_div(count, 2 * width)) {
    fail("packed has ", times(packed.numel, width), " bytes, but shape ", shape, " needs ",
         ceil_div(count, 2));
  }
  check_contiguous(packed);

  PackedProblem problem{.family = Family::Bnb4, .columns = count, .group = blocksize};
  problem.groups = ceil_div(count, blocksize);
  problem.parts[kCodes] = {packed.data, UInt8, 0, 1, packed.extent};
  bind_flat(problem, kScales, absmax, problem.groups);
  bind_flat(problem, kTable, code, 16);
  if (nested_absmax) {
    call.input(*nested_absmax, "nested_absmax", DTypeSet(Float32));
    call.input(*nested_code, "nested_code", DTypeSet(Float32));
    call.parameter(*nested_offset, "nested_offset", DTypeSet::range(Float16, Float64));
    bind_flat(problem, kOuterScales, *nested_absmax, ceil_div(problem.groups, 256));
    bind_flat(problem, kScaleTable, *nested_code, 256);
    bind_flat(problem, kZeros, *nested_offset, 1);
    bind_scalar(problem, kZeros, *nested_offset);
  }
  if (call.has_out()) check_contiguous(call.out());
  finish(call, problem, shape, out_dtype, [&](const Tensor& out) {
    problem.parts[kResult] = {out.data, out.dtype, 0, width_of(out.dtype)};
  });
}

// E2M1 nibbles of shape [..., K / 2].
PackedProblem nibble_problem(Family family, const Tensor& packed, int64_t group) {
  check_rank(packed, 1);
  if (packed.sizes.back() % (group / 2) != 0) {
    fail("packed has rows of ", packed.sizes.back(), " bytes, which is no multiple of the ",
         group / 2, " bytes in a block");
  }
  PackedProblem problem{family, rows_of(packed.sizes), times(packed.sizes.back(), 2)};
  problem.group = group;
  problem.groups = problem.columns / group;
  problem.bind(kCodes, packed);
  problem.block_stride = group / 2 * packed.strides.back();
  return problem;
}

void dequantize_mxfp4(Call& call, Tensor& packed, Tensor& scales, OptionalDType& out_dtype,
                      bool& transpose) {
  call.input(packed, "packed", DTypeSet(UInt8));
  call.input(scales, "scales", DTypeSet(UInt8, E8M0));
  const bool in_blocks =
      packed.rank() == scales.rank() + 1 && packed.rank() > 1 && packed.sizes.back() == 16;
  if (transpose) check_rank(packed, 2 + in_blocks);
  if (!in_blocks) {
    PackedProblem problem = nibble_problem(Family::Mxfp4, packed, 32);
    check_shape(scales, shape_of(packed.sizes, 1, {problem.groups}), packed);
    problem.bind(kScales, scales);
    return finish_matrix(call, problem, packed.sizes, transpose, out_dtype);
  }

  // gpt-oss has [..., K / 32, 16]. Its scales step over the same blocks.
  check_shape(scales, shape_of(packed.sizes, 1, {}), packed);
  PackedProblem problem{Family::Mxfp4, rows_of(scales.sizes), times(scales.sizes.back(), 32)};
  problem.group = 32;
  problem.groups = scales.sizes.back();
  problem.block_stride = packed.strides[packed.rank() - 2];
  const int64_t byte_stride = packed.strides.back();
  packed.sizes = packed.sizes.first(scales.rank());
  problem.bind(kCodes, packed);
  problem.parts[kCodes].column_stride = byte_stride;
  problem.bind(kScales, scales);
  packed.sizes = {packed.sizes.data(), packed.sizes.size() + 1};
  finish_matrix(call, problem, scales.sizes, transpose, out_dtype);
}

void dequantize_nvfp4(Call& call, Tensor& packed, Tensor& scales, OptionalTensor& global_scale,
                      OptionalDType& out_dtype, bool& divide, bool& high_first, bool& swizzled) {
  call.input(packed, "packed", DTypeSet(UInt8));
  call.input(scales, "scales", DTypeSet(UInt8, E4M3));
  PackedProblem problem = nibble_problem(Family::Nvfp4, packed, 16);
  problem.flags = divide * kDivide | high_first * kHighFirst | swizzled * kSwizzled;
  problem.constant = 1;
  // Binds a contiguous tensor that has `count` elements for each matrix.
  const auto bind_stacked = [&](Part part, const Tensor& tensor, int64_t count) {
    bind_flat(problem, part, tensor, times(count, problem.matrices()));
    int64_t stride = count * problem.parts[part].column_stride;
    for (StackAxis& axis : problem.stack)
      axis.strides[part] = std::exchange(stride, stride * axis.size);
  };
  if (swizzled) {
    bind_stacked(kScales, scales,
                 times(ceil_div(problem.rows, 128), times(ceil_div(problem.groups, 4), 512)));
  } else {
    check_shape(scales, shape_of(packed.sizes, 1, {problem.groups}), packed);
    problem.bind(kScales, scales);
  }
  if (global_scale) {
    call.parameter(*global_scale, "global_scale", DTypeSet::range(Float16, Float64));
    if (global_scale->numel == 1) {
      bind_scalar(problem, kOuterScales, *global_scale);
    } else {
      bind_stacked(kOuterScales, *global_scale, 1);
    }
  }
  finish_matrix(call, problem, packed.sizes, false, out_dtype);
}

void set_groups(PackedProblem& problem, int64_t group_size, int64_t length) {
  if (group_size < 1 && group_size != -1) {
    fail("group_size is ", group_size, ", but must be positive, or -1 for one group");
  }
  problem.group = group_size == -1 || group_size >= length ? kMostPackedElements : group_size;
  problem.groups = group_size == -1 ? 1 : ceil_div(length, group_size);
}

void bind_grouped(Call& call, PackedProblem& problem, Part part, Tensor& tensor,
                  std::string_view name, const Tensor& codes, int64_t first, int64_t second) {
  call.input(tensor, name, part == kScales ? kFloats : kWords);
  check_shape(tensor, shape_of(codes.sizes, 2, {first, second}), codes);
  problem.bind(part, tensor);
}

void dequantize_gptq(Call& call, Tensor& qweight, Tensor& scales, OptionalTensor& qzeros,
                     OptionalTensor& g_idx, int64_t& bits, int64_t& group_size,
                     OptionalDType& out_dtype, int64_t& version, bool& transpose) {
  call.input(qweight, "qweight", kWords);
  check_rank(qweight, 2);
  if (bits != 2 && bits != 3 && bits != 4 && bits != 8)
    fail("bits is ", bits, ", but must be 2, 3, 4 or 8");
  if (version != 1 && version != 2) fail("version is ", version, ", but must be 1 or 2");
  const int64_t words = rows_of(qweight.sizes), n = qweight.sizes.back();
  if (times(words, 32) % bits != 0) {
    fail("qweight has ", words, " rows, but 3-bit values need a multiple of 3");
  }
  PackedProblem problem{
      .family = Family::Stream, .rows = n, .columns = words * 32 / bits, .bits = int(bits)};
  problem.flags = version == 1 ? kZeroPlusOne : 0;
  set_groups(problem, group_size, problem.columns);
  problem.bind(kCodes, qweight);
  bind_grouped(call, problem, kScales, scales, "scales", qweight, problem.groups, n);
  if (qzeros) {
    bind_grouped(call, problem, kZeros, *qzeros, "qzeros", qweight, problem.groups,
                 ceil_div(times(n, bits), 32));
  }
  for (Part part : {kCodes, kScales, kZeros}) turn(problem.parts[part]);
  if (g_idx) {
    call.input(*g_idx, "g_idx", DTypeSet(Int32, Int64));
    check_shape(*g_idx,
                shape_of(qweight.sizes, g_idx->rank() == 1 ? qweight.rank() : 2, {problem.columns}),
                qweight);
    problem.bind(kTable, *g_idx, 1);
  }
  finish_matrix(call, problem, qweight.sizes, !transpose, out_dtype);
}

void dequantize_awq(Call& call, Tensor& qweight, Tensor& scales, OptionalTensor& qzeros,
                    int64_t& group_size, OptionalDType& out_dtype, bool& transpose) {
  call.input(qweight, "qweight", kWords);
  check_rank(qweight, 2);
  const int64_t words = qweight.sizes.back();
  PackedProblem problem{Family::Awq, rows_of(qweight.sizes), times(words, 8)};
  set_groups(problem, group_size, problem.rows);
  problem.bind(kCodes, qweight);
  bind_grouped(call, problem, kScales, scales, "scales", qweight, problem.groups, problem.columns);
  if (qzeros)
    bind_grouped(call, problem, kZeros, *qzeros, "qzeros", qweight, problem.groups, words);
  finish_matrix(call, problem, qweight.sizes, transpose, out_dtype);
}

void dequantize_packed(Call& call, Tensor& packed, Tensor& scales, OptionalTensor& zero_points,
                       int64_t& bits, int64_t& group_size, int64_t& columns,
                       OptionalDType& out_dtype) {
  call.input(packed, "packed", kWords);
  check_rank(packed, 2);
  if (bits < 1 || bits > 8) fail("bits is ", bits, ", but must be from 1 to 8");
  if (columns < 0 || columns > kMostPackedElements ||
      ceil_div(columns * bits, 32) != packed.sizes.back()) {
    fail("columns is ", columns, ", which at ", bits, " bits does not fill rows of ",
         packed.sizes.back(), " words");
  }
  const int64_t n = rows_of(packed.sizes);
  PackedProblem problem{.family = Family::Stream, .rows = n, .columns = columns, .bits = int(bits)};
  set_groups(problem, group_size, columns);
  problem.bind(kCodes, packed);
  bind_grouped(call, problem, kScales, scales, "scales", packed, n, problem.groups);
  if (zero_points) {
    bind_grouped(call, problem, kZeros, *zero_points, "zero_points", packed,
                 ceil_div(times(n, bits), 32), problem.groups);
  }
  finish_matrix(call, problem, packed.sizes, false, out_dtype);
}

void register_ops(torch::stable::detail::StableLibrary& library) {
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
