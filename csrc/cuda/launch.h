// Kernel launches, collected first so that a missing kernel leaves the output untouched.
#pragma once

#include <cstring>
#include <vector>

#include "core/divider.h"
#include "cuda/kernel_table.h"

namespace fusedops::cuda {

class Launch {
 public:
  explicit Launch(const Kernel& kernel);

  // Arguments in the kernel's order. Each type's size must be the compiled parameter's.
  template <class... Values>
  void add(Values... values) {
    constexpr char kWidths[] = {'0' + sizeof values...};
    const std::string_view remaining = std::string_view(kernel.parameter_widths).substr(count_);
    if (!remaining.starts_with({kWidths, sizeof kWidths})) fail_mismatch();
    count_ += sizeof kWidths;
    uint8_t* const buffer = buffer_.data();
    size_t used = used_;
    ((used = place_after(used, sizeof values),
      std::memcpy(buffer + used - sizeof values, &values, sizeof values)),
     ...);
    used_ = used;
  }

  // The three parameters with which a kernel divides by multiplying.
  void add_divisor(int64_t divisor) {
    const Divider<uint32_t> divider(divisor);
    add(static_cast<int32_t>(divisor), divider.multiplier, divider.shift);
  }

  // As much of `bits` as the next parameter holds: four bytes or eight.
  void add_low_bytes(uint64_t bits) {
    kernel.parameter_widths[count_] == '8' ? add(bits) : add(static_cast<uint32_t>(bits));
  }

  void start(int device);

  const Kernel& kernel;
  int64_t programs = 0;

 private:
  [[noreturn]] void fail_mismatch() const;

  std::vector<uint8_t> buffer_;  // laid out as the GPU reads it
  size_t count_ = 0;
  size_t used_ = 0;
};

class Launches {
 public:
  explicit Launches(int device) : device_(device) {}

  // A launch to fill in, valid until the next one. Null if the variant has no kernel.
  Launch* add(const Variant& variant);

  // Starts all of them, or none if a kernel was missing.
  bool start();

 private:
  int device_;
  bool complete_ = true;
  std::vector<Launch> launches_;
};

}  // namespace fusedops::cuda
