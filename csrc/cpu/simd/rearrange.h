// Bringing strided elements together, and repeating parameters for their elements.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

// The compiler turns a constant stride into shuffles.
template <class Word, class Stride>
[[gnu::always_inline]] inline void gather_row(const char* __restrict in, Stride stride,
                                              char* __restrict out, int64_t count) {
#pragma GCC unroll 4
  for (int64_t at = 0; at < count; ++at) {
    write(out + at * sizeof(Word), read<Word>(in + at * stride * int64_t{sizeof(Word)}));
  }
}

template <class Word>
void gather(const void* source, int64_t stride, void* target, int64_t count) {
  const char* in = static_cast<const char*>(source);
  char* out = static_cast<char*>(target);
  switch (stride) {
    case 2:
      return gather_row<Word>(in, std::integral_constant<int, 2>(), out, count);
    case 4:
      return gather_row<Word>(in, std::integral_constant<int, 4>(), out, count);
    default:
      return gather_row<Word>(in, stride, out, count);
  }
}

// A step stores whole vectors for as many runs as fit one. The next overwrites what spills.
void spread(const float* values, float* out, int64_t count, int64_t first_run, int64_t run) {
  for (int64_t at = 0; at < first_run; ++at) out[at] = *values;
  ++values;
  Words owners;
  for (int lane = 0; lane < kLanes; ++lane) owners[lane] = lane / int(run);
  const int64_t runs = run < kLanes ? kLanes / run : 1;
  for (int64_t done = first_run; done < count; done += runs * run, values += runs) {
    const Floats repeated = __builtin_shuffle(read<Floats>(values), owners);
    write(out + done, repeated);
    for (int64_t at = kLanes; at < run; at += kLanes) write(out + done + at, repeated);
  }
}

// The last piece may overlap the one before.
template <class Piece>
inline void copy_pieces(const std::byte* from, std::byte* to, int64_t bytes) {
  constexpr int64_t kPiece = sizeof(Piece);
  for (int64_t at = 0; at + kPiece < bytes; at += kPiece) write(to + at, read<Piece>(from + at));
  write(to + bytes - kPiece, read<Piece>(from + bytes - kPiece));
}

// A call to `memcpy` would cost more than a run.
template <bool kGathers>
void copy_runs(const std::byte* in, std::byte* out, const Runs& runs) {
  const auto [offsets, count, length, width] = runs;
  for (int64_t at = 0; at < count; at += length) {
    const std::byte* from = in + (kGathers ? offsets[at] : at) * width;
    std::byte* to = out + (kGathers ? at : offsets[at]) * width;
    if (length * width < int64_t{sizeof(Floats)}) {
      copy_pieces<FloatsIn<16>>(from, to, length * width);
    } else {
      copy_pieces<Words>(from, to, length * width);
    }
  }
}

}  // namespace
}  // namespace fusedops::cpu
