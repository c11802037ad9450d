// Cuts packed matrices into tiles of lines, and stores what a LineDecoder gives for them.
#include <algorithm>
#include <cstring>

#include "cpu/isa.h"
#include "cpu/packed_lines.h"
#include "cpu/run.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

// A transposed result is written this many neighbours at a time.
constexpr int64_t kPanelLines = 64;
constexpr int64_t kPanelElements = 256;

struct Lines {
  explicit Lines(const PackedProblem& problem) {
    const Matrix& result = problem.parts[kResult];
    count = problem.rows, length = problem.columns;
    stride = result.row_stride, step = result.column_stride;
    if (reads_columns(problem)) std::swap(count, length), std::swap(stride, step);
    width = width_of(result.dtype);
    direct = step == width || length == 1;
    // Short lines go several to a tile, and so do lines that share their scales.
    const bool shares_scales = problem.family == Family::Awq || reads_columns(problem);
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
  with_width(lines.width, [&](auto width) {
    for (int64_t line = 0; line < count; ++line) {
      for (int64_t at = 0; at < length; ++at, panel += width) {
        std::memcpy(target + line * lines.stride + at * lines.step, panel, width);
      }
    }
  });
}

}  // namespace

void run(const PackedProblem& problem) {
  const Path path = chosen_path();
  const Kernels& kernels = kernels_of(path);
  if (is_recording()) record(path, concat("packed-", format_name(problem)));
  const Lines lines(problem);
  const int64_t across = ceil_div(lines.length, lines.tile_length);
  const int64_t per_matrix = across * ceil_div(lines.count, lines.tile_lines);
  const int64_t matrices = problem.matrices();

  share_among_threads(
      matrices * per_matrix, matrices * lines.count * lines.length,
      [&](int64_t begin, int64_t end) {
        const auto decoder = std::make_unique<LineDecoder>(problem, kernels);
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

std::span<const GgufType> gguf_types() {
  return {portable::kernels().gguf_types, static_cast<size_t>(portable::kernels().gguf_type_count)};
}

const char* format_name(const PackedProblem& problem) {
  switch (problem.family) {
    case Family::Bnb4:
      return "bnb4";
    case Family::Mxfp4:
      return "mxfp4";
    case Family::Nvfp4:
      return "nvfp4";
    case Family::Stream:
      return "stream";
    case Family::Awq:
      return "awq";
    case Family::Gguf:
      break;
  }
  return gguf_types()[problem.format].name;
}

}  // namespace fusedops::cpu
