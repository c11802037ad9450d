// Kernel launches, collected first so that a missing kernel leaves the output untouched.
#pragma once

#include <bit>
#include <vector>

#include "cuda/kernel_table.h"

namespace fusedops::cuda {

class Launch {
 public:
  explicit Launch(const Kernel& kernel);

  // Arguments in the kernel's order. Each type's size must be the compiled parameter's.
  template <class... Values>
  void add(Values... values) {
    (add_slot(bits_of(values), sizeof values), ...);
  }

  void start(int device);

  const Kernel& kernel;
  int64_t programs = 0;

 private:
  template <class Value>
  static int64_t bits_of(Value value) {
    return std::bit_cast<std::conditional_t<sizeof value == 4, uint32_t, int64_t>>(value);
  }

  void add_slot(int64_t bits, size_t width) {
    if (slots_.size() >= kernel.parameter_widths.size() ||
        kernel.parameter_widths[slots_.size()] != static_cast<char>('0' + width)) {
      fail_mismatch();
    }
    slots_.push_back(bits);
  }

  [[noreturn]] void fail_mismatch() const;

  std::vector<int64_t> slots_;
};

class Launches {
 public:
  explicit Launches(int device) : device_(device) {}

  // A launch to fill in, valid until the next one. Null if the variant has no kernel.
  Launch* add(const std::string& variant);

  // Starts all of them, or none if a kernel was missing.
  bool start();

 private:
  int device_;
  bool complete_ = true;
  std::vector<Launch> launches_;
};

}  // namespace fusedops::cuda
