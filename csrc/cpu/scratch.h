// Working memory from a stack that each thread keeps, so that a warm kernel allocates nothing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <utility>

namespace fusedops::cpu {

// Aligned to a cache line. Destroy these on their thread, the newest first, as local variables are.
class ScratchBytes {
 public:
  explicit ScratchBytes(size_t size) : stack_(thread_stack()), start_(stack_.used) {
    const size_t lines = (size + sizeof(Line) - 1) / sizeof(Line);
    if (lines > kLines - start_) {
      heap_.reset(new Line[lines]);
      return;
    }
    stack_.used += lines;
    // Kernels prefetch past their arrays, which is slow on a page that was never written.
    const size_t reached = std::min(stack_.used + 4096 / sizeof(Line), kLines);
    for (; stack_.written < reached; ++stack_.written) stack_.lines[stack_.written] = {};
  }
  ScratchBytes(const ScratchBytes&) = delete;
  ~ScratchBytes() { stack_.used = start_; }

  void* address() const { return heap_ ? heap_.get() : stack_.lines.get() + start_; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kLines = 0;  // AddressSanitizer sees no overrun inside a stack
#else
  static constexpr size_t kLines = (4 << 20) / sizeof(Line);  // pages count once they are written
#endif
  struct Stack {
    std::unique_ptr<Line[]> lines{new Line[kLines]};
    size_t used = 0, written = 0;
  };

  static Stack& thread_stack() {
    thread_local Stack stack;
    return stack;
  }

  Stack& stack_;
  const size_t start_;
  std::unique_ptr<Line[]> heap_;
};

// An array whose elements are not set.
template <class T>
class Scratch : ScratchBytes {
  static_assert(std::is_trivially_destructible_v<T>);

 public:
  explicit Scratch(int64_t count)
      : ScratchBytes(count * sizeof(T)), data_(static_cast<T*>(address())) {}

  // One object, made of these arguments.
  template <class... Arguments>
  explicit Scratch(std::in_place_t, Arguments&&... arguments) : Scratch(1) {
    new (data_) T(std::forward<Arguments>(arguments)...);
  }

  T* data() const { return data_; }
  T* operator->() const { return data_; }
  T& operator[](int64_t at) const { return data_[at]; }

 private:
  T* const data_;
};

}  // namespace fusedops::cpu
