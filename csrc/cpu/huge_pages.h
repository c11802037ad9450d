#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace fusedops::cpu {

// Faulting in a fresh result 4 KB at a time costs more than computing it. This is only advice.
inline void prefer_huge_pages(std::byte* data, int64_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < static_cast<int64_t>(2 * kHugePage)) return;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace fusedops::cpu
