#include "core/path.h"

#include <atomic>
#include <iterator>

#include "core/error.h"

namespace fusedops {
namespace {

constexpr const char* kNames[] = {"auto",   "reference", "precompiled", "jit",
                                  "avx512", "avx2",      "portable",    "interpreter"};

std::atomic<Path> forced{Path::Automatic};
thread_local bool recording = false;
thread_local std::string recorded;

}  // namespace

const char* name_of(Path path) { return kNames[static_cast<int>(path)]; }

Path forced_path() { return forced.load(std::memory_order_relaxed); }

bool force_path(std::string_view name) {
  for (size_t index = 0; index < std::size(kNames); ++index) {
    if (name == kNames[index]) {
      forced = static_cast<Path>(index);
      return true;
    }
  }
  return false;
}

bool is_recording() { return recording; }

void record(Path path, std::string_view variant) {
  if (recording) recorded += concat(name_of(path), " ", variant, "\n");
}

void start_recording() {
  recording = true;
  recorded.clear();
}

const std::string& stop_recording() {
  recording = false;
  return recorded;
}

}  // namespace fusedops
