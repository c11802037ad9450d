// The C functions that fusedops/_runtime/native.py calls through ctypes.
#include "core/facts.h"
#include "core/path.h"
#include "cpu/isa.h"
#include "cpu/run.h"
#include "cuda/kernel_table.h"

#define FUSEDOPS_EXPORT extern "C" [[gnu::visibility("default")]]

using namespace fusedops;

FUSEDOPS_EXPORT bool fusedops_force_path(const char* name) { return force_path(name); }
FUSEDOPS_EXPORT const char* fusedops_forced_path() { return name_of(forced_path()); }
FUSEDOPS_EXPORT const char* fusedops_best_cpu_path() { return name_of(cpu::best_path()); }
FUSEDOPS_EXPORT bool fusedops_multiplies_bfloat16() { return cpu::multiplies(DType::BFloat16); }
FUSEDOPS_EXPORT const void* fusedops_codebooks() { return &codebooks(); }
FUSEDOPS_EXPORT int fusedops_find_operation(const char* name) { return cpu::find_operation(name); }
FUSEDOPS_EXPORT void fusedops_start_recording() { start_recording(); }
FUSEDOPS_EXPORT const char* fusedops_stop_recording() { return stop_recording().c_str(); }
FUSEDOPS_EXPORT void fusedops_set_kernel_folder(const char* folder) { cuda::reset_kernels(folder); }
