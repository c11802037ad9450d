// Cuts packed matrices into tiles of lines, and stores what a LineDecoder gives for them.
#include <algorithm>

#include "cpu/isa.h"
#include "cpu/packed_lines.h"
#include "cpu/run.h"
#include "cpu/scratch.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

// A transposed result is written this many neighbours at a time.
constexpr int64_t kPanelLines = 64;
constexpr int64_t kPanelElements = 256;

struct Lines {
  explicit Lines(const Weight& weight) {
    const Matrix& result = weight.parts[kResult];
    count = weight.N, length = weight.K;
    stride = result.row_stride, step = result.column_stride;
    if (reads_columns(weight)) std::swap(count, length), std::swap(stride, step);
    width = width_of(result.dtype);
    direct = step == width || length == 1;
    // Short lines go several to a tile, and so do lines that share their scales.
    const bool shares_scales = has_lines_along_n(weight);
    tile_length = std::min(length, direct ? kMostLineElements : kPanelElements);
    tile_lines =
        std::min(count, !direct || shares_scales ? kPanelLines : kMostLineElements / tile_length);
  }

  int64_t count, length;
  int64_t stride, step;  // in the result: between lines, and between elements
  int width;
  bool direct;
  int64_t tile_lines, tile_length;
};

void store_panel(const Lines& lines, const Kernels& kernels, const std::byte* panel, int64_t count,
                 int64_t length, std::byte* target) {
  if (lines.stride == lines.width) {
    return kernels.transpose[lines.width](panel, length * lines.width, target, lines.step, count,
                                          length);
  }
  for (int64_t line = 0; line < count; ++line, panel += length * lines.width) {
    scatter(panel, target + line * lines.stride, lines.step, lines.width, length);
  }
}

}  // namespace

void run(const Weight& given) {
  Weight weight = given;
  if (weight.format->packs_rows) weight.transpose();
  const Path path = chosen_path();
  const Kernels& kernels = kernels_of(path);
  if (is_recording()) record(path, concat("packed-", weight.format->decoder));
  const Lines lines(weight);
  const int64_t across = ceil_div(lines.length, lines.tile_length);
  const int64_t per_matrix = across * ceil_div(lines.count, lines.tile_lines);
  const int64_t matrices = weight.matrices();

  share_among_threads(
      matrices * per_matrix, matrices * lines.count * lines.length,
      [&](int64_t begin, int64_t end) {
        const auto decoder = std::make_unique<LineDecoder>(weight, kernels);
        const std::unique_ptr<std::byte[]> panel(
            lines.direct ? nullptr
                         : new std::byte[lines.tile_lines * lines.tile_length * lines.width]);
        for (int64_t tile = begin; tile < end; ++tile) {
          decoder->select(tile / per_matrix);
          const int64_t top = tile % per_matrix / across * lines.tile_lines;
          const int64_t first = tile % across * lines.tile_length;
          const int64_t count = std::min(lines.tile_lines, lines.count - top);
          const int64_t length = std::min(lines.tile_length, lines.length - first);
          std::byte* target = decoder->part(kResult).data + top * lines.stride + first * lines.step;
          for (int64_t line = 0; line < count; ++line) {
            decoder->decode(
                top + line, first, length,
                lines.direct ? target + line * lines.stride : &panel[line * length * lines.width]);
          }
          if (!lines.direct) store_panel(lines, kernels, panel.get(), count, length, target);
        }
      });
}

void run(const RowLookup& lookup) {
  Weight weight = lookup.weight;
  const int64_t rows = weight.N, length = weight.K;
  check_ids(lookup);  // on a tape they change from run to run
  const Matrix result = weight.parts[kResult];
  const int width = width_of(result.dtype);
  const bool by_columns = has_lines_along_n(weight);
  if (weight.format->packs_rows) weight.transpose();
  const Path path = chosen_path();
  if (is_recording()) record(path, concat("packed-", weight.format->decoder));

  share_among_threads(lookup.count, lookup.count * length, [&](int64_t begin, int64_t end) {
    const Scratch<LineDecoder> decoder(std::in_place, weight, kernels_of(path));
    const Scratch<Buffer> buffer(1);
    decoder->select(0);
    for (int64_t at = begin; at < end; ++at) {
      const int64_t row = lookup.ids[at], top = row / 32 * 32;
      std::byte* target = result.data + at * result.row_stride;
      for (int64_t first = 0, count; first < length; first += count) {
        count = by_columns ? 1 : std::min(kMostLineElements, length - first);
        const std::byte* values = buffer->bytes;
        if (by_columns) {
          decoder->decode(first, top, std::min<int64_t>(32, rows - top), buffer->bytes);
          values += (row - top) * width;
        } else {
          decoder->decode(row, first, count, buffer->bytes);
        }
        scatter(values, target + first * result.column_stride, result.column_stride, width, count);
      }
    }
  });
}

}  // namespace fusedops::cpu
