// pack. fusedops/_ops/pack.py has the same checks for other devices.
#include <algorithm>

#include "ops/call.h"

namespace fusedops {
namespace {

const Encoder& encoder_named(const std::string& format) {
  std::string names;
  for (const Encoder& encoder : kEncoders) {
    if (format == encoder.name) return encoder;
    names += concat(names.empty() ? "" : ", ", encoder.name);
  }
  fail("format is '", format, "', but must be one of ", names);
}

bool is_plain(const Tensor& tensor) {
  int64_t step = 1;
  for (int64_t dim = tensor.rank(); dim-- > 0; step *= tensor.sizes[dim]) {
    if (tensor.sizes[dim] > 1 && tensor.strides[dim] != step) return false;
  }
  return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
}

void check_global_scale(Call& call, const Tensor& dense, OptionalTensor& scale, bool is_needed) {
  if (scale.has_value() != is_needed) fail("global_scale is for nvfp4, which needs it");
  if (!scale) return;
  call.input(*scale, "global_scale", DTypeSet(DType::Float32));
  const Ints stack = dense.sizes.first(dense.rank() - 2);
  if (!std::ranges::equal(scale->sizes, stack)) {
    fail("global_scale has shape ", scale->sizes, ", but needs ", stack);
  }
  check_contiguous(*scale);
}

void pack(Call& call, Tensor& dense, std::string& format, int64_t& group, bool& symmetric,
          OptionalTensor& global_scale) {
  call.input(dense, "dense", dtypes::kFloats);
  const Encoder& encoder = encoder_named(format);
  if (dense.rank() < 2) fail("dense has shape ", dense.sizes, ", but must be [..., N, K]");
  if (encoder.group ? group != encoder.group : group <= 0 || group % 8 || group > 1 << 30) {
    fail("group_size is ", group, ", but ", format, " needs ",
         encoder.group ? concat(encoder.group) : "a multiple of 8 up to 2^30");
  }
  const int64_t columns = dense.sizes.back();
  if (columns % group) {
    fail("dense has ", columns, " columns, which is no multiple of the ", group, " in a group of ",
         format);
  }
  if (!symmetric && (encoder.block_bytes || !encoder.offset)) {
    fail("symmetric is False, but only int4 and int8 have zero points");
  }
  check_global_scale(call, dense, global_scale, format == "nvfp4");

  const int64_t bytes = encoder.block_bytes ? encoder.block_bytes : group * encoder.bits / 8;
  const DType scales = encoder.scales == DType::Unsupported ? dense.dtype : encoder.scales;
  const std::pair<int64_t, DType> per_group[] = {
      {bytes, DType::UInt8}, {!encoder.block_bytes, scales}, {!symmetric, DType::Int8}};
  std::vector<int64_t> shapes[3];
  for (size_t at = 0; at < 3; ++at) {
    shapes[at].assign(dense.sizes.begin(), dense.sizes.end());
    shapes[at].back() = columns / group * per_group[at].first;
    call.prepare(shapes[at], per_group[at].second);
    check_contiguous(call.out(at));
  }
  if (dense.numel == 0) return;
  if (!is_plain(call.out()) || (!encoder.block_bytes && !is_plain(call.out(1)))) {
    return call.use_reference();
  }

  OptionalTensor copy;
  if (!is_plain(dense)) {
    copy = allocate_like(dense);
    copy->copy_from(dense);
  }
  call.dispatch(Encoding{
      .encoder = &encoder,
      .dense = copy ? copy->data : dense.data,
      .dtype = dense.dtype,
      .groups = dense.numel / group,
      .group = group,
      .group_bytes = bytes,
      .groups_per_matrix = dense.sizes[dense.rank() - 2] * (columns / group),
      .global_scales = global_scale ? reinterpret_cast<const float*>(global_scale->data) : nullptr,
      .codes = call.out(0).data,
      .scales = call.out(1).data,
      .zero_points = symmetric ? nullptr : reinterpret_cast<int8_t*>(call.out(2).data)});
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { register_op<"pack", pack, 3>(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { register_op<"pack", pack, 3>(library); }

}  // namespace fusedops
