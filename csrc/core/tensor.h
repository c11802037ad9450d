// A tensor behind PyTorch's stable C ABI, with its metadata read once.
#pragma once

#include <cstddef>
#include <memory>

#include "core/dtype.h"
#include "core/error.h"

struct AtenTensorOpaque;

namespace fusedops {

struct Device {
  int32_t type;
  int32_t index;

  // A GPU; or for a negative index the CPU, where the interpreter runs GPU kernels.
  static Device of_index(int32_t index);

  bool is_cpu() const;
  std::string name() const;
  bool operator==(const Device&) const = default;
};

DType dtype_from_torch(int32_t code);
int32_t dtype_to_torch(DType dtype);

// Throws if a call into the stable ABI failed.
void check_torch(int32_t status);

class Tensor {
 public:
  // Owns the handle. Nothing is read until `inspect`, so that taking ownership cannot throw.
  explicit Tensor(AtenTensorOpaque* handle) : handle_(handle) {}

  // The strides must be dense. `sizes` must outlive any use of the fields.
  static Tensor allocate(Ints sizes, Ints strides, DType dtype, Device device);

  // Fills the fields, and refuses a tensor whose elements cannot safely be addressed.
  void inspect(std::string_view argument);

  // The same memory, unknown to autograd. Its fields are not filled.
  Tensor detached() const;

  // As `detached`, with another shape.
  Tensor viewed(Ints sizes, Ints strides) const;

  // Autograd does not see this copy.
  void copy_from(const Tensor& source);

  AtenTensorOpaque* handle() const { return handle_.get(); }
  AtenTensorOpaque* new_handle() const;
  AtenTensorOpaque* release() { return handle_.release(); }

  int64_t rank() const { return static_cast<int64_t>(sizes.size()); }

  std::string_view name;
  std::byte* data = nullptr;
  Ints sizes;
  Ints strides;
  int64_t numel = 0;
  int64_t extent = 0;  // bytes from the first element to the end of the last
  DType dtype = DType::Unsupported;
  Device device{};

 private:
  struct Deleter {
    void operator()(AtenTensorOpaque* handle) const;
  };
  std::unique_ptr<AtenTensorOpaque, Deleter> handle_;
};

}  // namespace fusedops
