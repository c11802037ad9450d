// Attention's work on a block of keys. A few queries at a time share each load from the cache.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/transcendental.h"

namespace fusedops::cpu {
namespace {

using Four [[gnu::vector_size(16)]] = float;

inline Four sums_of(const Floats (&vectors)[4]) {
  Four parts[4];
#pragma GCC unroll 4
  for (int at = 0; at < 4; ++at)
    parts[at] = fold_to_four(vectors[at], [](auto a, auto b) { return a + b; });
  const auto joined = [](Four a, Four b) {
    return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]};
  };
  return joined(joined(parts[0], parts[1]), joined(parts[2], parts[3]));
}

template <DType kDType, int kQueries>
void score(const KeyBlock& block, const Query* queries, float (*scores)[KeyBlock::kMost]) {
  const int64_t width = block.key_width, stride = width * width_of(kDType);
  for (int64_t first = 0; first < block.count; first += 4) {
    const std::byte* keys[4];
    for (int key = 0; key < 4; ++key) {
      keys[key] = block.keys + (first + key < block.count ? first + key : first) * stride;
    }
    // Values are read in columns, which no prefetcher follows.
    const int64_t value_bytes = block.value_width * width_of(kDType);
    for (int64_t at = 0; at < 4 * value_bytes; at += 64) {
      __builtin_prefetch(block.values + first * value_bytes + at);
    }
    for (int64_t at = 0; at < 4 * stride; at += 64) prefetch_ahead(keys[0] + at);

    Floats sums[kQueries][4] = {};
    const auto add = [&](int64_t at, auto load_key) {
#pragma GCC unroll 4
      for (int key = 0; key < 4; ++key) {
        const Floats part = load_key(keys[key] + at * width_of(kDType));
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query) {
          sums[query][key] += part * read<Floats>(queries[query].values + at);
        }
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= width; at += kLanes) add(at, load<kDType>);
    if (at < width) add(at, [&](auto address) { return load_rest<kDType>(address, width - at); });
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
      write(scores[query] + first, sums_of(sums[query]));
    }
  }
}

// Turns scores into weights. Returns the factor by which the query's earlier sums shrink.
inline float weigh(const KeyBlock& block, Query& query, float* scores) {
  Words lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1 << lane;
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Floats tops = broadcast(query.top), totals{};
  for (int64_t at = 0; at < block.count; at += kLanes) {
    Floats score = read<Floats>(scores + at) * block.scale;
    if (block.cap > 0) score = block.cap * vector_tanh(score / block.cap);
    score = (lane_bits & int32_t(query.visible >> at)) != 0 ? score : -INFINITY;
    write(scores + at, score);
    tops = larger(score, tops);
  }
  const float top = fold(tops, larger);
  for (int64_t at = 0; at < block.count; at += kLanes) {
    // Subnormal weights would be slow to multiply by.
    const Floats below = read<Floats>(scores + at) - top;
    const Floats weights = below < -80.f ? 0 : vector_exp(below < -80.f ? 0 : below);
    write(scores + at, weights);
    totals += weights;
  }
  const float shrink = top == query.top ? 1 : expf(query.top - top);
  query.top = top, query.total = query.total * shrink + sum_of(totals);
  return shrink;
}

template <DType kDType, int kQueries>
void add_values(const KeyBlock& block, const Query* queries,
                const float (*weights)[KeyBlock::kMost], const float* shrinks) {
  const int64_t width = block.value_width, stride = width * width_of(kDType);
  const auto add_columns = [&]<int kVectors>(int64_t first, auto load_value) {
    Floats sums[kQueries][kVectors] = {};
    const std::byte* values = block.values + first * width_of(kDType);
    for (int64_t key = 0; key < block.count; ++key, values += stride) {
#pragma GCC unroll 4
      for (int at = 0; at < kVectors; ++at) {
        const Floats part = load_value(values + at * kLanes * width_of(kDType));
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query)
          sums[query][at] += part * weights[query][key];
      }
    }
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
#pragma GCC unroll 4
      for (int at = 0; at < kVectors; ++at) {
        float* total = queries[query].sums + first + at * kLanes;
        write(total, read<Floats>(total) * shrinks[query] + sums[query][at]);
      }
    }
  };
  int64_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    add_columns.template operator()<4>(at, load<kDType>);
  }
  for (; at + kLanes <= width; at += kLanes) add_columns.template operator()<1>(at, load<kDType>);
  if (at < width) {
    add_columns.template operator()<1>(
        at, [&](auto address) { return load_rest<kDType>(address, width - at); });
  }
}

template <DType kDType>
[[gnu::flatten]] void attend_block(const KeyBlock& block, Query* queries, int64_t count) {
  for_token_tiles<kLanes == 16 ? 4 : 3>(0, count, [&]<int kQueries>(int64_t first) {
    alignas(64) float scores[kQueries][KeyBlock::kMost] = {};
    float shrinks[kQueries];
    score<kDType, kQueries>(block, queries + first, scores);
    for (int at = 0; at < kQueries; ++at)
      shrinks[at] = weigh(block, queries[first + at], scores[at]);
    add_values<kDType, kQueries>(block, queries + first, scores, shrinks);
  });
}

}  // namespace
}  // namespace fusedops::cpu
