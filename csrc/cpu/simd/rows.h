// The two products of attention, each for one query and some rows of the cache.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace fusedops::cpu {
namespace {

void dot_rows(const FloatRows& rows, const float* x, float* dots) {
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* values = rows.values + row * rows.width;
    Floats sums{};
    int64_t at = 0;
    for (; at + kLanes <= rows.width; at += kLanes) {
      sums = multiply_add(read<Floats>(values + at), read<Floats>(x + at), sums);
    }
    float dot = sum_of(sums);
    for (; at < rows.width; ++at) dot += values[at] * x[at];
    dots[row] = dot;
  }
}

// Returns the first column that is left. Several vectors at a time hide each other's latency.
template <int kVectors>
int64_t add_columns(const FloatRows& rows, const float* weights, float shrink, float* sums,
                    int64_t first) {
  for (; first + kVectors * kLanes <= rows.width; first += kVectors * kLanes) {
    Floats totals[kVectors];
    for (int at = 0; at < kVectors; ++at)
      totals[at] = read<Floats>(sums + first + at * kLanes) * shrink;
    for (int64_t row = 0; row < rows.count; ++row) {
      const float* values = rows.values + row * rows.width + first;
      for (int at = 0; at < kVectors; ++at) {
        totals[at] =
            multiply_add(read<Floats>(values + at * kLanes), broadcast(weights[row]), totals[at]);
      }
    }
    for (int at = 0; at < kVectors; ++at) write(sums + first + at * kLanes, totals[at]);
  }
  return first;
}

void add_rows(const FloatRows& rows, const float* weights, float shrink, float* sums) {
  int64_t at = add_columns<4>(rows, weights, shrink, sums, 0);
  for (at = add_columns<1>(rows, weights, shrink, sums, at); at < rows.width; ++at) {
    sums[at] *= shrink;
    for (int64_t row = 0; row < rows.count; ++row)
      sums[at] += weights[row] * rows.values[row * rows.width + at];
  }
}

}  // namespace
}  // namespace fusedops::cpu
