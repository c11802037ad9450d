#include "cpu/isa.h"

#include "core/error.h"

namespace fusedops::cpu {
namespace {

Path detect() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Path::Portable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Path::Avx512 : Path::Avx2;
#else
  return Path::Portable;
#endif
}

}  // namespace

Path best_path() {
  static const Path best = detect();
  return best;
}

Path chosen_path() {
  const Path forced = forced_path();
  if (forced == Path::Automatic) return best_path();
  if (forced < Path::Avx512 || forced > Path::Portable) {
    fail("the path is forced to ", name_of(forced), ", which cannot run a CPU tensor");
  }
  if (forced < best_path()) {
    fail("the path is forced to ", name_of(forced), ", which this processor does not have");
  }
  return forced;
}

bool multiplies_bfloat16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

const Kernels& kernels_of([[maybe_unused]] Path path) {
#ifdef __x86_64__
  if (path == Path::Avx512) return avx512::kernels();
  if (path == Path::Avx2) return avx2::kernels();
#endif
  return portable::kernels();
}

}  // namespace fusedops::cpu
