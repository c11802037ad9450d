// Transposing a panel, in squares of 16 bytes a side.
#pragma once

#include <utility>

#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

template <class T>
using Row [[gnu::vector_size(16)]] = T;

// The elements of one half of `a` and of `b`, alternating.
template <class T, size_t kStart, size_t... kAt>
inline Row<T> zip(Row<T> a, Row<T> b, std::index_sequence<kAt...>) {
  return Row<T>{(kAt % 2 ? b[kStart + kAt / 2] : a[kStart + kAt / 2])...};
}

// Zipping the first half of the rows with the second, once per bit of the side, transposes them.
template <class T>
inline void transpose_square(const char* in, int64_t in_stride, char* out, int64_t out_stride) {
  constexpr size_t kSide = 16 / sizeof(T);
  Row<T> rows[kSide], zipped[kSide];
  for (size_t at = 0; at < kSide; ++at) rows[at] = read<Row<T>>(in + at * in_stride);
#pragma GCC unroll 4
  for (size_t pass = 1; pass < kSide; pass *= 2) {
    for (size_t at = 0; at < kSide / 2; ++at) {
      const Row<T> a = rows[at], b = rows[at + kSide / 2];
      zipped[2 * at] = zip<T, 0>(a, b, std::make_index_sequence<kSide>());
      zipped[2 * at + 1] = zip<T, kSide / 2>(a, b, std::make_index_sequence<kSide>());
    }
    for (size_t at = 0; at < kSide; ++at) rows[at] = zipped[at];
  }
  for (size_t at = 0; at < kSide; ++at) write(out + at * out_stride, rows[at]);
}

template <class T>
void transpose(const void* source, int64_t in_stride, void* target, int64_t out_stride,
               int64_t rows, int64_t columns) {
  constexpr int64_t kWidth = sizeof(T), kSide = 16 / kWidth;
  const char* in = static_cast<const char*>(source);
  char* out = static_cast<char*>(target);
  const int64_t whole_rows = rows / kSide * kSide, whole_columns = columns / kSide * kSide;
  for (int64_t column = 0; column < whole_columns; column += kSide) {
    for (int64_t row = 0; row < whole_rows; row += kSide) {
      transpose_square<T>(in + row * in_stride + column * kWidth, in_stride,
                          out + column * out_stride + row * kWidth, out_stride);
    }
  }
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = column < whole_columns ? whole_rows : 0; row < rows; ++row) {
      write(out + column * out_stride + row * kWidth,
            read<T>(in + row * in_stride + column * kWidth));
    }
  }
}

}  // namespace
}  // namespace fusedops::cpu
