#include "cpu/tiles.h"

#include <algorithm>
#include <cstring>
#include <memory>

namespace fusedops::cpu {
namespace {

constexpr int64_t kShortRow = 64;

// Scales that change along a row but not between rows are decoded once per panel of rows. Other
// plans go in memory order.
int64_t panel_rows(const Dim& inner, const Dim& second, int64_t rows) {
  if (rows > 1) return rows;
  const bool reuses = inner.varies() && second.run() > 1 && inner.size > kTileElements;
  return reuses || inner.strides[kInput] > second.strides[kInput] ? 32 : 1;
}

Buffer* thread_buffers() {
  // On the heap, since a caller's stack may be small.
  thread_local const std::unique_ptr<Buffer[]> buffers(new Buffer[TileWalk::kBufferCount]);
  return buffers.get();
}

}  // namespace

TileWalk::TileWalk(const Plan& plan, int64_t begin, int64_t end)
    : plan(plan),
      inner(plan.dims[0]),
      second(plan.dims.size() > 1 ? plan.dims[1] : Dim{}),
      columns_(std::min(inner.size, kTileElements)),
      rows_(inner.size < kShortRow ? kTileElements / inner.size : 1),
      panel_(std::min(second.size, panel_rows(inner, second, rows_))),
      index_(begin),
      end_(end),
      buffers_(thread_buffers()) {}

bool TileWalk::next(Tile& tile) {
  if (rows_left_ > 0) {
    current_.row += current_.rows;
  } else {
    if (index_ == end_) return false;
    int64_t rest = index_++;
    const auto take = [&rest](int64_t size) {
      const int64_t position = size == 1 ? 0 : rest % size;
      if (size != 1) rest /= size;
      return position;
    };
    current_.column = take(ceil_div(inner.size, columns_)) * columns_;
    current_.columns = std::min(columns_, inner.size - current_.column);
    current_.row = take(ceil_div(second.size, panel_)) * panel_;
    rows_left_ = std::min(panel_, second.size - current_.row);
    current_.outer = {};
    for (size_t axis = 2; axis < plan.dims.size(); ++axis) {
      const int64_t position = take(plan.dims[axis].size);
      for (int role = 0; role < kRoleCount; ++role) {
        current_.outer[role] += plan.dims[axis].offset(role, position);
      }
    }
  }
  current_.rows = std::min(rows_, rows_left_);
  rows_left_ -= current_.rows;
  tile = current_;
  return true;
}

void TileWalk::take_rest(Tile& tile) {
  tile.columns = std::min(end_ * columns_, inner.size) - tile.column;
  index_ = end_;
}

int64_t TileWalk::offset(Role role, const Tile& tile) const {
  return tile.outer[role] + second.offset(role, tile.row) + inner.offset(role, tile.column);
}

TileWalk::Key TileWalk::key(Role role, const Tile& tile) const {
  return {offset(role, tile), tile.rows, tile.columns, tile.column % inner.block,
          tile.rows > 1 ? tile.row % second.block : 0};
}

std::byte* TileWalk::contiguous(Role role, const Tile& tile) const {
  const bool blocked = role >= kScale && (inner.block > 1 || (tile.rows > 1 && second.block > 1));
  const bool dense =
      inner.strides[role] == 1 && (tile.rows == 1 || second.strides[role] == tile.columns);
  return dense && !blocked ? plan.operands[role].at(offset(role, tile)) : nullptr;
}

const std::byte* TileWalk::read(Role role, const Tile& tile, const Kernels& kernels,
                                std::byte* staging) const {
  if (const std::byte* direct = contiguous(role, tile)) return direct;
  const Operand& operand = plan.operands[role];
  const int64_t block = role >= kScale ? inner.block : 1;
  if (tile.rows == 1 && block == 1) {
    kernels.gather[width_of(operand.dtype)](operand.at(offset(role, tile)), inner.strides[role],
                                            staging, tile.columns);
    return staging;
  }
  with_width(width_of(operand.dtype), [&](auto width) {
    const int64_t step = inner.strides[role] * width;
    const int64_t first = tile.outer[role] + inner.offset(role, tile.column);
    const int64_t first_run = block - tile.column % block;
    std::byte* target = staging;
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      const std::byte* source = operand.data + (first + second.offset(role, row)) * width;
      for (int64_t left = tile.columns, run = first_run; left > 0; --left, target += width) {
        std::memcpy(target, source, width);
        if (--run == 0) source += step, run = block;
      }
    }
  });
  return staging;
}

void TileWalk::write(const Tile& tile, const std::byte* staged) const {
  std::byte* first = plan.operands[kOut].at(offset(kOut, tile));
  with_width(width_of(plan.operands[kOut].dtype), [&](auto width) {
    const int64_t step = inner.strides[kOut] * width;
    for (int64_t row = 0; row < tile.rows; ++row) {
      std::byte* target = first + row * second.strides[kOut] * width;
      for (int64_t left = tile.columns; left > 0; --left, target += step, staged += width) {
        std::memcpy(target, staged, width);
      }
    }
  });
}

int64_t TileWalk::panels() const {
  return plan.count() / (inner.size * second.size) * ceil_div(inner.size, columns_) *
         ceil_div(second.size, panel_);
}

void walk_alone(const Plan& plan, const std::function<void(TileWalk&)>& work) {
  TileWalk walk(plan, 0, TileWalk(plan, 0, 0).panels());
  work(walk);
}

void for_each_share(const Plan& plan, const std::function<void(TileWalk&)>& work) {
  share_among_threads(TileWalk(plan, 0, 0).panels(), plan.count(), [&](int64_t begin, int64_t end) {
    TileWalk walk(plan, begin, end);
    work(walk);
  });
}

}  // namespace fusedops::cpu
