// What `attend` asks of a back end.
#pragma once

#include "core/facts.h"
#include "core/norm.h"
#include "core/tensor.h"

namespace fusedops {

// A tensor [batch, heads, tokens, width] with contiguous rows. Strides are in bytes.
struct Heads {
  std::byte* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, token_stride = 0;

  std::byte* row(int64_t batch, int64_t head, int64_t token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

// The cache, in contiguous tensors. Position p lies in entry p % room.
// A `place` is these five words, in this order, in the device's memory.
struct Ring {
  std::byte* keys = nullptr;    // [batch, key heads, room, key width]
  std::byte* values = nullptr;  // likewise
  int64_t room = 0;
  const std::byte* mask = nullptr;  // [batch, mask_length]: 0 where a position is padding
  int64_t mask_length = 0;
};

// RoPE on a head's first `2 * half` columns: column c turns with column `c + half`.
struct Rotation {
  const std::byte *cosines = nullptr, *sines = nullptr;  // [batch, tokens, angles]
  int64_t batch_stride = 0, token_stride = 0;            // in bytes
  int64_t half = 0;
  int64_t angles = 0;  // `2 * half`, or `half` if both columns read the same one
};

// Nothing is empty.
struct Attention {
  DType dtype;
  int64_t batch, key_heads, group, tokens;  // `group` heads of queries share one of keys
  int64_t key_width, value_width;
  Heads result, q, k, v;

  Ring ring;
  const std::byte* place = nullptr;  // if given, the ring is read from here when the kernel runs
  const int64_t* lengths;
  int64_t length_stride;

  float scale, cap;  // 0 for no cap
  int64_t window;
  const std::byte* sinks = nullptr;
  DType sinks_dtype = DType::Float32;

  // For a GPU in a replay: what comes first, to q and to k. Norms only come with a rotation.
  Norm query_norm, key_norm;
  Rotation rotation;

  // If given, an int32 zero for each query. A GPU counts in them, and leaves zeros again.
  std::byte* arrivals = nullptr;
};

}  // namespace fusedops
