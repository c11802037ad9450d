// The CPU's counterpart of a CUDA graph: the kernels that some calls of ops ran, with their
// addresses, to be run again without the dispatcher, its checks or an allocation.
// fusedops/_replay/cpu_graph.py makes one, and keeps alive the memory that it names.
#pragma once

#include <functional>
#include <vector>

#include "core/tensor.h"

namespace fusedops {

class Tape {
 public:
  // Where a result is to lie.
  struct Place {
    std::byte* data;
    int64_t bytes;
  };

  // The one to which this thread is adding a call, or null.
  static Tape* current() { return current_; }

  // Keeps the current call off the tape. An op calls it if it does more than run kernels.
  static void spoil_call() {
    if (current_) current_->is_spoiled_ = true;
  }

  // Around one call of an op. Its kernels stay only if they are all that it did.
  void begin_call(std::span<const Place> results);
  void end_call(bool is_wanted);

  // The memory of the call's next result, or null if it was to have none of this size.
  std::byte* take_place(int64_t bytes);

  // Any other tensor that the call allocates, as for a reduction.
  void hold(const Tensor& temporary) { temporaries_.emplace_back(temporary.new_handle()); }

  void add(std::function<void()> kernel) { kernels_.push_back(std::move(kernel)); }
  const std::vector<std::function<void()>>& kernels() const { return kernels_; }

 private:
  static inline thread_local Tape* current_ = nullptr;
  std::vector<std::function<void()>> kernels_;
  std::vector<Tensor> temporaries_;
  size_t kept_kernels_ = 0, kept_temporaries_ = 0;
  std::span<const Place> places_;
  bool is_spoiled_ = false;
};

}  // namespace fusedops
