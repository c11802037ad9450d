// Bytes through a table of 256 entries.
#pragma once

#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

#ifdef __AVX2__
// A shuffle looks up 16 entries, and gives zero where the index has its top bit set. Counting the
// index down by 16 per row therefore selects every row up to the wanted one, and storing each row
// as its difference from the one before makes all but that one cancel.
inline int64_t lookup_whole_vectors(const uint8_t* in, uint8_t* out, int64_t count,
                                    const uint8_t* table) {
  using SignedBytes [[gnu::vector_size(sizeof(Bytes))]] = int8_t;
  Bytes rows[16];
  for (int row = 0; row < 16; ++row) {
    rows[row] = repeat_16_bytes(table + 16 * row);
    if (row % 8 != 0) rows[row] ^= repeat_16_bytes(table + 16 * (row - 1));
  }
  int64_t done = 0;
  for (; done + int64_t{sizeof(Bytes)} <= count; done += sizeof(Bytes)) {
    const Bytes bytes = read<Bytes>(in + done);
    Bytes index = bytes & 0x7F, lower = {}, upper = {};
    for (int row = 0; row < 8; ++row, index -= 16) {
      lower ^= shuffle_bytes(rows[row], index);
      upper ^= shuffle_bytes(rows[8 + row], index);
    }
    write(out + done, SignedBytes(bytes) < 0 ? upper : lower);
  }
  return done;
}
#endif

template <class Entry>
void lookup(const void* source, void* target, int64_t count, const void* entries) {
  const auto* __restrict in = static_cast<const uint8_t*>(source);
  auto* __restrict out = static_cast<uint8_t*>(target);
  const auto* __restrict table = static_cast<const uint8_t*>(entries);
  int64_t done = 0;
#ifdef __AVX2__
  if constexpr (sizeof(Entry) == 1) done = lookup_whole_vectors(in, out, count, table);
#endif
#pragma GCC unroll 4
  for (; done < count; ++done) {
    write(out + done * sizeof(Entry), read<Entry>(table + in[done] * sizeof(Entry)));
  }
}

}  // namespace
}  // namespace fusedops::cpu
