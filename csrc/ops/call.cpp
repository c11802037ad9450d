#include "ops/call.h"

#include <algorithm>

#include "cpu/huge_pages.h"

namespace fusedops {

void Call::inspect_outs(const OutNames& names) {
  for (size_t index = 0; index < outs_.size(); ++index) {
    if (outs_[index]) outs_[index]->inspect(names[index]);
  }
}

void Call::input(Tensor& tensor, std::string_view name, DTypeSet dtypes) {
  parameter(tensor, name, dtypes);
  check_same_device(tensor, *inputs_[0]);
}

void Call::parameter(Tensor& tensor, std::string_view name, DTypeSet dtypes) {
  tensor.inspect(name);
  check_dtype(name, tensor.dtype, dtypes);
  inputs_.at(input_count_++) = &tensor;
  if (tensor.rank() != 0 || !tensor.device.is_cpu()) check_same_device(tensor, *inputs_[0]);
}

DType Call::result_dtype(OptionalDType out_dtype, DType fallback) const {
  const DType dtype = out_dtype.value_or(outs_[0] ? outs_[0]->dtype : fallback);
  check_dtype(out_dtype ? "out_dtype" : "out", dtype, dtypes::kResults);
  return dtype;
}

bool Call::prepare(Ints shape, DType dtype, size_t leaders) {
  std::optional<Tensor>& out = outs_.at(prepared_++);
  if (out) {
    claim(*out, shape, dtype);
  } else {
    const Device device = inputs_[0]->device;
    out = Tensor::allocate(shape, result_strides(shape, {inputs_.data(), leaders}), dtype, device);
    if (device.is_cpu()) cpu::prefer_huge_pages(out->data, out->extent);
  }
  return out->numel > 0;
}

void Call::claim(Tensor& out, Ints shape, DType dtype) {
  check_same_device(out, *inputs_[0]);
  if (out.dtype != dtype) {
    fail(out.name, " is ", name_of(out.dtype), ", but the result is ", name_of(dtype));
  }
  if (!std::ranges::equal(out.sizes, shape)) {
    fail(out.name, " has shape ", out.sizes, ", but the result has shape ", shape);
  }
  writes_to(out);
}

void Call::writes_to(Tensor& out) {
  // A mutable pointer detaches a copy-on-write storage, so overlap is judged after it.
  void* data = nullptr;
  check_torch(torch_get_mutable_data_ptr(out.handle(), &data));
  out.data = static_cast<std::byte*>(data);
  check_no_self_overlap(out);
  for (size_t index = 0; index < input_count_; ++index) {
    if (inputs_[index] != &out) check_no_overlap(out, *inputs_[index]);
  }
  for (size_t index = 0; index + 1 < prepared_; ++index) check_no_overlap(out, *outs_[index]);
  // Copying the same memory moves no data. It tells autograd that a constant overwrote `out`, which
  // ends its gradient and its tangent.
  if (aoti_torch_copy_(out.handle(), out.detached().handle(), 0) != AOTI_TORCH_SUCCESS) {
    fail(out.name, " cannot be written: it requires a gradient, or was made in inference mode");
  }
}

}  // namespace fusedops
