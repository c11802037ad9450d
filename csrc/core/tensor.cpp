#include "core/tensor.h"

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "core/tape.h"

namespace fusedops {
namespace {

int32_t aoti_torch_dtype_float8_e8m0fnu() { return torch_dtype_float8_e8m0fnu(); }

const std::array<int32_t, kDTypeCount>& torch_codes() {
#define CODE(type, name, width) aoti_torch_dtype_##name(),
  static const std::array<int32_t, kDTypeCount> codes = {FUSEDOPS_FOR_EACH_DTYPE(CODE)};
#undef CODE
  return codes;
}

template <class Value>
Value read(AOTITorchError (*getter)(AtenTensorHandle, Value*), AtenTensorHandle handle) {
  Value value{};
  check_torch(getter(handle, &value));
  return value;
}

}  // namespace

Device Device::of_index(int32_t index) {
  return {index < 0 ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(), index};
}

bool Device::is_cpu() const { return type == aoti_torch_device_type_cpu(); }

std::string Device::name() const {
  if (is_cpu()) return "cpu";
  return type == aoti_torch_device_type_cuda() ? concat("cuda:", index) : "another device";
}

DType dtype_from_torch(int32_t code) {
  const auto& codes = torch_codes();
  return static_cast<DType>(std::ranges::find(codes, code) - codes.begin());
}

int32_t dtype_to_torch(DType dtype) { return torch_codes()[code_of(dtype)]; }

void check_torch(int32_t status) {
  if (status != AOTI_TORCH_SUCCESS) fail("a call into PyTorch failed");
}

void Tensor::Deleter::operator()(AtenTensorOpaque* handle) const {
  aoti_torch_delete_tensor_object(handle);
}

Tensor Tensor::allocate(Ints sizes, Ints strides, DType dtype, Device device) {
  AtenTensorHandle handle = nullptr;
  const int64_t numel = std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
  Tape* const tape = numel > 0 ? Tape::current() : nullptr;
  std::byte* const place = tape ? tape->take_place(numel * width_of(dtype)) : nullptr;
  if (place) {
    check_torch(aoti_torch_create_tensor_from_blob(place, sizes.size(), sizes.data(),
                                                   strides.data(), 0, dtype_to_torch(dtype),
                                                   device.type, device.index, &handle));
  } else if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                      dtype_to_torch(dtype), device.type, device.index,
                                      &handle) != AOTI_TORCH_SUCCESS) {
    // The stable ABI hides torch's exception. Callers that retry look for "CUDA out of memory."
    fail(device.is_cpu() ? "CPU" : "CUDA", " out of memory. Could not allocate a ", name_of(dtype),
         " result of shape ", sizes, " on ", device.name());
  }
  Tensor tensor(handle);
  if (tape && !place) tape->hold(tensor);
  // Everything else is known, and each question to torch adds to the cost of a call.
  tensor.sizes = sizes;
  tensor.strides = {read(aoti_torch_get_strides, handle), sizes.size()};
  tensor.numel = numel;
  tensor.extent = tensor.numel * width_of(dtype);
  tensor.dtype = dtype;
  tensor.device = device;
  tensor.data = static_cast<std::byte*>(read(torch_get_mutable_data_ptr, handle));
  return tensor;
}

Tensor Tensor::detached() const { return viewed(sizes, strides); }

Tensor Tensor::viewed(Ints sizes, Ints strides) const {
  AtenTensorHandle alias = nullptr;
  check_torch(aoti_torch__reinterpret_tensor(handle(), sizes.size(), sizes.data(), strides.data(),
                                             /*added offset=*/0, &alias));
  return Tensor(alias);
}

void Tensor::copy_from(const Tensor& source) {
  Tape::spoil_call();
  check_torch(aoti_torch_copy_(detached().handle(), source.detached().handle(), 0));
}

AtenTensorOpaque* Tensor::new_handle() const {
  return read(aoti_torch_new_tensor_handle, handle());
}

void Tensor::inspect(std::string_view argument) {
  name = argument;
  if (!read(aoti_torch_is_defined, handle())) fail(name, " must be a tensor, but is None");
  const size_t dimensions = read(aoti_torch_get_dim, handle());
  sizes = {read(aoti_torch_get_sizes, handle()), dimensions};
  strides = {read(aoti_torch_get_strides, handle()), dimensions};
  numel = read(aoti_torch_get_numel, handle());
  dtype = dtype_from_torch(read(aoti_torch_get_dtype, handle()));
  device = {read(aoti_torch_get_device_type, handle()),
            read(aoti_torch_get_device_index, handle())};
  if (numel == 0) return;

  const int width = width_of(dtype);
  extent = width;
  for (size_t axis = 0; axis < dimensions; ++axis) {
    extent += (sizes[axis] - 1) * strides[axis] * width;
  }
  // Sharded training frees a storage and keeps the tensor.
  const int64_t needed = read(aoti_torch_get_storage_offset, handle()) * width + extent;
  const int64_t stored = read(aoti_torch_get_storage_size, handle());
  if (stored < needed) fail(name, " needs ", needed, " bytes, but its storage has ", stored);
  const void* address = nullptr;
  if (torch_get_const_data_ptr(handle(), &address) != AOTI_TORCH_SUCCESS || !address) {
    fail(name, " has no data");
  }
  data = static_cast<std::byte*>(const_cast<void*>(address));
}

}  // namespace fusedops
