// Cuts a plan into cache-sized tiles and shares them among torch's threads.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>

#include "core/layout.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace fusedops::cpu {

inline constexpr int64_t kTileElements = 4096;

// Part of the two innermost dimensions: a piece of one long row, or several whole short ones.
struct Tile {
  int64_t row, rows;
  int64_t column, columns;
  std::array<int64_t, kRoleCount> outer;  // each operand's offset from the other dimensions

  int64_t count() const { return rows * columns; }
};

// Room for a tile of the widest dtype.
struct alignas(64) Buffer {
  std::byte bytes[kTileElements * 8];
};

// One thread's share of the tiles.
class TileWalk {
 public:
  TileWalk(const Plan& plan, int64_t begin, int64_t end);

  bool next(Tile& tile);

  // In a plan of one dimension, grows the tile to the end of the share. No buffer can hold it then.
  void take_rest(Tile& tile);

  // In the whole plan. `begin` and `end` count these.
  int64_t panels() const;

  // Scratch memory that belongs to this thread.
  static constexpr int kBufferCount = 5;
  std::byte* buffer(int index) const { return buffers_[index].bytes; }

  int64_t offset(Role role, const Tile& tile) const;

  // Tiles of equal keys read the same parameters for the same positions.
  using Key = std::array<int64_t, 5>;
  Key key(Role role, const Tile& tile) const;

  // The tile's own memory if it is contiguous, else null.
  std::byte* contiguous(Role role, const Tile& tile) const;

  // The tile's elements in order, one per position: in place if possible, else copied to `staging`.
  const std::byte* read(Role role, const Tile& tile, const Kernels& kernels,
                        std::byte* staging) const;

  // Copies a result that was staged because `contiguous` was null.
  void write(const Tile& tile, const std::byte* staged) const;

  const Plan& plan;
  const Dim inner;
  const Dim second;

 private:
  const int64_t columns_;  // per tile
  const int64_t rows_;
  const int64_t panel_;  // rows that are finished column by column
  int64_t index_;
  const int64_t end_;
  int64_t rows_left_ = 0;
  Tile current_{};
  Buffer* buffers_;
};

// Calls `work` once per thread. It must not throw.
void for_each_share(const Plan& plan, const std::function<void(TileWalk&)>& work);

// The same on the calling thread alone.
void walk_alone(const Plan& plan, const std::function<void(TileWalk&)>& work);

// Calls `body` with the width as a compile-time constant, so that each copy is one move.
template <class Body>
void with_width(int width, Body body) {
  switch (width) {
    case 1:
      return body(std::integral_constant<int, 1>());
    case 2:
      return body(std::integral_constant<int, 2>());
    case 4:
      return body(std::integral_constant<int, 4>());
    default:
      return body(std::integral_constant<int, 8>());
  }
}

// Copies contiguous elements to places that are `step` bytes apart.
inline void scatter(const std::byte* source, std::byte* target, int64_t step, int width,
                    int64_t count) {
  if (step == width) return void(std::memcpy(target, source, count * width));
  with_width(width, [=](auto size) {
#pragma GCC unroll 8
    for (int64_t at = 0; at < count; ++at)
      std::memcpy(target + at * step, source + at * size, size);
  });
}

}  // namespace fusedops::cpu
