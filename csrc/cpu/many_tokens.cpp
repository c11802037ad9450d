// Many tokens times a packed weight. A thread decodes a panel that stays in its cache, and passes
// each tile of tokens over it. Both are in words: a float32, or two bfloat16 that are neighbours
// along K.
#include <algorithm>

#include "cpu/packed_lines.h"
#include "cpu/product.h"
#include "cpu/scratch.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

constexpr int kFloat32 = code_of(DType::Float32);
constexpr int64_t kStride = TokenTile::kLineStride;
constexpr int64_t kRowLength = 1024;  // words in a line of a panel of rows
constexpr int64_t kColumnUnit = 96;   // suits both the tiles and the decoders
constexpr int64_t kMostColumnRows = 768;
constexpr int64_t kTileWords = 4096;  // of x: half of the first cache

// x in tiles, each of which is `[depth, its tokens]`, padded with zeros. The last may be half as
// wide as the others.
class Tiles {
 public:
  Tiles(const Multiplication& job, const Batch& batch)
      : per_word(job.has_pairs() ? 2 : 1),
        depth(ceil_div(job.product.weight.K, 16 * per_word) * 16),
        tokens(ceil_div(batch.tokens.size(), job.kernels.lanes) * job.kernels.lanes),
        widest(2 * job.kernels.lanes),
        words_(tokens * depth) {
    const int64_t parts = ceil_div(depth, kPart), count = ceil_div(tokens, widest);
    share_among_threads(count * parts, tokens * depth, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) {
        fill(job, batch.tokens, at / parts * widest, at % parts * kPart);
      }
    });
  }

  int64_t width_at(int64_t token) const { return std::min(widest, tokens - token); }
  float* at(int64_t token, int64_t word) const {
    return &words_[token * depth + word * width_at(token)];
  }

  const int64_t per_word, depth, tokens, widest;

 private:
  static constexpr int64_t kPart = 128;

  void fill(const Multiplication& job, Ints batch, int64_t token, int64_t word) const {
    const DType dtype = job.product.x.dtype;
    const int64_t width = width_at(token), first = word * per_word;
    const int64_t count = std::min(kPart * per_word, job.product.weight.K - first);
    const Scratch<float> rows(width * kPart);
    if (count < kPart * per_word || token + width > std::ssize(batch)) {
      std::fill_n(rows.data(), width * kPart, 0);
    }
    for (int64_t row = 0; row < std::min(width, std::ssize(batch) - token); ++row) {
      const std::byte* source = job.x_of(batch[token + row]) + first * width_of(dtype);
      job.has_pairs()
          ? void(std::memcpy(&rows[row * kPart], source, 2 * count))
          : job.kernels.convert[code_of(dtype)][kFloat32](source, &rows[row * kPart], count);
    }
    job.kernels.transpose[4](rows.data(), 4 * kPart, at(token, word), 4 * width, width,
                             std::min(kPart, depth - word));
  }

  const Scratch<float> words_;
};

// One thread's work on strips of up to `most_rows` of the weight's rows.
class Strips {
 public:
  Strips(const Multiplication& job, const Batch& batch, const Tiles& tiles, int64_t most_rows)
      : job_(job),
        batch_(batch),
        tiles_(tiles),
        by_columns_(has_lines_along_n(job.product.weight)),
        decoder_(std::in_place, job.by_lines, job.kernels),
        panel_((by_columns_ ? TokenTile::kMostColumns : most_rows) * kStride),
        unpaired_(2 * kRowLength),
        sums_(most_rows * tiles.tokens),
        by_token_(most_rows * tiles.widest) {
    decoder_->select(batch.matrix);
  }

  void run(int64_t top, int64_t rows) const {
    const int64_t padded = ceil_div(rows, TokenTile::kRows) * TokenTile::kRows;
    std::fill_n(sums_.data(), padded * tiles_.tokens, 0);
    for (int64_t first = 0, depth; first < tiles_.depth; first += depth) {
      depth = std::min(by_columns_ ? TokenTile::kMostColumns : kRowLength, tiles_.depth - first);
      by_columns_ ? fill_columns(top, rows, first, depth) : fill_rows(top, rows, padded, first);
      multiply(padded, first, depth);
    }
    for (int64_t token = 0; token < tiles_.tokens; token += tiles_.widest) {
      const int64_t width = tiles_.width_at(token);
      job_.kernels.transpose[4](&sums_[token * padded], 4 * width, by_token_.data(), 4 * padded,
                                padded, width);
      const Ints tokens = batch_.tokens.subspan(token);
      job_.store({batch_.matrix, tokens.first(std::min(width, std::ssize(tokens)))}, top, rows,
                 by_token_.data(), padded);
    }
  }

 private:
  // With zeros up to a multiple of `unit`. Lines past the last have only those.
  void decode(int64_t line, int64_t lines, int64_t first, int64_t count, int64_t unit,
              float* values) const {
    if (line < lines) decoder_->decode(line, first, count, values);
    std::fill(values + (line < lines ? count : 0), values + ceil_div(count, unit) * unit, 0);
  }

  void fill_rows(int64_t top, int64_t rows, int64_t padded, int64_t word) const {
    const int64_t first = word * tiles_.per_word;
    const int64_t count = std::min(kRowLength * tiles_.per_word, job_.product.weight.K - first);
    for (int64_t row = 0; row < padded; ++row) {
      float* const line = &panel_[row * kStride];
      decoder_->prefetch(top + row + 4, first, count);
      decode(top + row, top + rows, first, count, 32, job_.has_pairs() ? unpaired_.data() : line);
      if (job_.has_pairs()) job_.kernels.products->pair_neighbours(unpaired_.data(), count, line);
    }
  }

  void fill_columns(int64_t top, int64_t rows, int64_t word, int64_t depth) const {
    const int64_t columns = job_.product.weight.K,
                  padded = ceil_div(rows, kColumnUnit) * kColumnUnit;
    for (int64_t at = 0; at < depth; ++at) {
      float* const line = &panel_[at * kStride];
      const int64_t column = (word + at) * tiles_.per_word;
      for (int64_t half = 0; half < tiles_.per_word; ++half) {
        decoder_->prefetch(column + half + 16, top, rows);
        decode(column + half, columns, top, rows, kColumnUnit,
               job_.has_pairs() ? &unpaired_[half * kRowLength] : line);
      }
      if (job_.has_pairs()) {
        job_.kernels.products->pair_lines(&unpaired_[0], &unpaired_[kRowLength], padded, line);
      }
    }
  }

  void multiply(int64_t rows, int64_t first, int64_t depth) const {
    const auto loop = job_.kernels.products->multiply_tile[int(job_.unit)];
    const int64_t most = job_.unit == TileUnit::Matrices ? depth : kTileWords / tiles_.widest;
    for (int64_t token = 0; token < tiles_.tokens; token += tiles_.widest) {
      for (int64_t at = 0; at < depth; at += most) {
        loop({.weights = &panel_[by_columns_ ? at * kStride : at],
              .by_columns = by_columns_,
              .rows = rows,
              .depth = std::min(most, depth - at),
              .x = tiles_.at(token, first + at),
              .tokens = tiles_.width_at(token),
              .sums = &sums_[token * rows]});
      }
    }
  }

  const Multiplication& job_;
  const Batch& batch_;
  const Tiles& tiles_;
  const bool by_columns_;
  const Scratch<LineDecoder> decoder_;
  const Scratch<float> panel_, unpaired_, sums_, by_token_;
  static_assert(kRowLength <= kStride && kMostColumnRows <= kRowLength);
  static_assert(2 * kRowLength <= kMostLineElements);
};

}  // namespace

void multiply_many(const Multiplication& job, const Batch& batch) {
  const Weight& weight = job.product.weight;
  const Tiles tiles(job, batch);
  // Columns are quicker to decode in long stretches, as long as each thread has two.
  const int64_t units = ceil_div(weight.N, 2 * thread_count() * kColumnUnit);
  const int64_t strip =
      has_lines_along_n(weight) ? std::min(units * kColumnUnit, kMostColumnRows) : TokenTile::kRows;
  const auto multiply = [&](const Portions& portions) {
    const Strips strips(job, batch, tiles, strip);
    portions.for_each([&](int64_t begin, int64_t end) {
      for (int64_t top = begin * strip; top < end * strip; top += strip) {
        strips.run(top, std::min(strip, weight.N - top));
      }
    });
  };
  share_in_portions(ceil_div(weight.N, strip), weight.N * weight.K * tiles.tokens, 64, multiply);
}

}  // namespace fusedops::cpu
