// The C functions that fusedops/_runtime/native.py calls through ctypes.
#include "core/facts.h"
#include "core/path.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"
#include "cpu/run.h"
#include "cpu/threads.h"
#include "cuda/driver.h"
#include "cuda/kernel_table.h"

#define FUSEDOPS_EXPORT extern "C" [[gnu::visibility("default")]]

using namespace fusedops;

FUSEDOPS_EXPORT bool fusedops_force_path(const char* name) { return force_path(name); }
FUSEDOPS_EXPORT const char* fusedops_forced_path() { return name_of(forced_path()); }
FUSEDOPS_EXPORT const char* fusedops_best_cpu_path() { return name_of(cpu::best_path()); }
FUSEDOPS_EXPORT bool fusedops_multiplies_bfloat16() { return cpu::multiplies_bfloat16(); }
FUSEDOPS_EXPORT const void* fusedops_codebooks() { return &codebooks(); }
FUSEDOPS_EXPORT int fusedops_find_operation(const char* name) { return cpu::find_operation(name); }
FUSEDOPS_EXPORT void fusedops_start_recording() { start_recording(); }
FUSEDOPS_EXPORT const char* fusedops_stop_recording() { return stop_recording().c_str(); }
FUSEDOPS_EXPORT void fusedops_set_kernel_folder(const char* folder) { cuda::reset_kernels(folder); }
FUSEDOPS_EXPORT void fusedops_pretend_architecture(int number) {
  cuda::pretend_architecture(number);
}
FUSEDOPS_EXPORT void fusedops_prefer_huge_pages(std::byte* data, size_t bytes) {
  cpu::prefer_huge_pages(data, bytes);
}

FUSEDOPS_EXPORT Tape* fusedops_new_tape() { return new Tape; }
FUSEDOPS_EXPORT void fusedops_delete_tape(Tape* tape) { delete tape; }
FUSEDOPS_EXPORT void fusedops_begin_call(Tape* tape, const Tape::Place* results, size_t count) {
  tape->begin_call({results, count});
}

// Gives the tape's length.
FUSEDOPS_EXPORT size_t fusedops_end_call(Tape* tape, bool is_wanted) {
  tape->end_call(is_wanted);
  return tape->kernels().size();
}

// Gives the text of an error, or null.
FUSEDOPS_EXPORT const char* fusedops_play_tape(const Tape* tape, size_t begin, size_t end) {
  thread_local std::string text;
  try {
    cpu::with_threads_awake([&] {
      for (size_t at = begin; at < end; ++at) tape->kernels()[at]();
    });
    return nullptr;
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}
