// Kernel launches, collected first so that a missing kernel leaves the output untouched.
#pragma once

#include <cstring>
#include <vector>

#include "core/divider.h"
#include "core/norm.h"
#include "core/tensor.h"
#include "cuda/kernel_table.h"

namespace fusedops::cuda {

// A kernel argument. It has no default, so leaving one out does not compile. Nor does naming them
// out of order.
template <class T>
struct Argument {
  Argument(T value) : value(value) {}
  T value;
};
using Pointer = Argument<const void*>;
using Integer = Argument<int64_t>;
using Real = Argument<double>;

#include "facts/kernels.h"

inline Divisor divisor(int64_t value) {
  const Divider<uint32_t> divider(value);
  return {.value = value, .multiplier = divider.multiplier, .shift = divider.shift};
}

inline Norm argument_of(const fusedops::Norm& norm) {
  return {.weight = norm.weight,
          .epsilon = norm.epsilon,
          .added = norm.added,
          .rounds_first = norm.rounds_first};
}

class Launch {
 public:
  explicit Launch(const Kernel& kernel);

  // Each number takes the width that the compiled parameter has.
  void add(const auto&... arguments) { (add_one(arguments), ...); }

  void start(int device);

  const Kernel& kernel;
  int64_t programs = 0;

 private:
  void add_one(Pointer pointer) { add_one(Integer(reinterpret_cast<intptr_t>(pointer.value))); }
  void add_one(Integer number) { is_wide() ? put(number.value) : put(int32_t(number.value)); }
  void add_one(Real number) { is_wide() ? put(number.value) : put(float(number.value)); }
  void add_one(const auto& fields) { fields.add_to(*this); }

  template <class T>
  void add_one(const std::vector<T>& repeated) {
    for (const T& each : repeated) add_one(each);
  }

  bool is_wide() const {
    if (count_ == kernel.parameter_widths.size()) fail_mismatch();
    return kernel.parameter_widths[count_] == '8';
  }

  void put(auto value) {
    ++count_, used_ = place_after(used_, sizeof value);
    std::memcpy(buffer_.data() + used_ - sizeof value, &value, sizeof value);
  }

  [[noreturn]] void fail_mismatch() const;

  std::vector<uint8_t> buffer_;  // laid out as the GPU reads it
  size_t count_ = 0;
  size_t used_ = 0;
};

// A launch that takes the arguments of one kernel only.
template <class Kind>
struct LaunchOf {
  Launch* launch;

  explicit operator bool() const { return launch; }
  const Kernel& kernel() const { return launch->kernel; }

  void fill(int64_t programs, const typename Kind::Arguments& arguments) const {
    launch->programs = programs;
    launch->add(arguments);
  }
};

class Launches {
 public:
  explicit Launches(int device) : device_(device) {}

  // A launch to fill in, valid until the next one. Null if the variant has no kernel.
  Launch* add(const Variant& variant);

  template <class Kind>
  LaunchOf<Kind> add(const Kind& kind) {
    return {add(kind.variant())};
  }

  // Starts all of them, or none if a kernel was missing.
  bool start();

 private:
  int device_;
  bool complete_ = true;
  std::vector<Launch> launches_;
};

// Memory for a launch. Once that has started, the tensor may go: the stream orders its reuse.
inline Tensor allocate_workspace(int64_t size, DType dtype, int device) {
  const int64_t stride = 1;
  return Tensor::allocate({&size, 1}, {&stride, 1}, dtype, Device::of_index(device));
}

// The name of the unsigned type as wide as `dtype`, for kernels that care about no more.
inline const char* bits_name(DType dtype) {
  using enum DType;
  const int width = width_of(dtype);
  return name_of(width == 1 ? UInt8 : width == 2 ? UInt16 : width == 4 ? UInt32 : UInt64);
}

}  // namespace fusedops::cuda
