#include "cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

static bool has_matrix_registers() {
#ifdef __x86_64__
  static const bool is_granted = [] {
    constexpr int kRequestPermission = 0x1023, kTileData = 18, kAmxBFloat16 = 1 << 22;
    unsigned unused, features = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    return features & kAmxBFloat16 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return is_granted;
#else
  return false;
#endif
}

// Intel's vectors multiply float32 more quickly than pairs.
TileUnit tile_unit(Path path, DType dtype) {
  if (path != Path::Avx512 || dtype != DType::BFloat16 || !multiplies_bfloat16()) {
    return TileUnit::Floats;
  }
  if (has_matrix_registers()) return TileUnit::Matrices;
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return TileUnit::Pairs;
#endif
  return TileUnit::Floats;
}

const Kernels& kernels_of([[maybe_unused]] Path path) {
#ifdef __x86_64__
  if (path == Path::Avx512) return avx512::kernels();
  if (path == Path::Avx2) return avx2::kernels();
#endif
  return portable::kernels();
}

}  // namespace fusedops::cpu
