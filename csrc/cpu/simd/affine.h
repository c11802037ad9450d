// (x - zero) * scale.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/formats.h"

namespace fusedops::cpu {
namespace {

// Calls `apply(first element, length, index of the parameters)` for each run.
template <class Apply>
[[gnu::always_inline]] inline void for_each_run(int64_t count, int64_t first_run, int64_t run,
                                                Apply apply) {
  for (int64_t done = 0, index = 0, length = first_run; done < count;
       done += length, length = run, ++index) {
    apply(done, length < count - done ? length : count - done, index);
  }
}

inline Floats load_some(const char* address, int64_t lanes) {
  Floats values = {};
  std::memcpy(&values, address, lanes * sizeof(float));
  return values;
}

template <DType kIn, DType kOut>
[[gnu::flatten]] void affine_float32(const void* source, void* target, int64_t count,
                                     const Parameters& parameters) {
  const char* in = static_cast<const char*>(source);
  char* out = static_cast<char*>(target);
  const char* scales = static_cast<const char*>(parameters.scales);
  const char* zeros = static_cast<const char*>(parameters.zeros);
  if (parameters.run == 1) {
    return transform<kIn, kOut>(in, out, count, [=](Floats x, int64_t at, int64_t lanes) {
      return (x - load_some(zeros + 4 * at, lanes)) * load_some(scales + 4 * at, lanes);
    });
  }
  for_each_run(count, parameters.first_run, parameters.run,
               [=](int64_t first, int64_t length, int64_t index) {
                 const Floats scale = broadcast(read<float>(scales + 4 * index));
                 const Floats zero = broadcast(read<float>(zeros + 4 * index));
                 transform<kIn, kOut>(
                     in + first * width_of(kIn), out + first * width_of(kOut), length,
                     [=](Floats x, int64_t, int64_t) { return (x - zero) * scale; });
               });
}

void affine_float64(const void* source, void* target, int64_t count, const Parameters& parameters) {
  const char* __restrict in = static_cast<const char*>(source);
  char* __restrict out = static_cast<char*>(target);
  const char* scales = static_cast<const char*>(parameters.scales);
  const char* zeros = static_cast<const char*>(parameters.zeros);
  const auto compute = [=](int64_t at, int64_t index) {
    write(out + 8 * at, (read<double>(in + 8 * at) - read<double>(zeros + 8 * index)) *
                            read<double>(scales + 8 * index));
  };
  if (parameters.run == 1) {
    for (int64_t at = 0; at < count; ++at) compute(at, at);
    return;
  }
  for_each_run(count, parameters.first_run, parameters.run,
               [=](int64_t first, int64_t length, int64_t index) {
                 for (int64_t at = first; at < first + length; ++at) compute(at, index);
               });
}

}  // namespace
}  // namespace fusedops::cpu
