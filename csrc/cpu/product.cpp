// Multiplies by a packed weight, in float32. Each thread has some of its rows, for all tokens.
//
// One token goes straight into the decoder. For more, a small panel is decoded once and serves them
// all from the cache.
#include <algorithm>
#include <numeric>

#include "cpu/isa.h"
#include "cpu/packed_lines.h"
#include "cpu/run.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

constexpr int kFloat32 = code_of(DType::Float32);
constexpr int64_t kMostTokens = 64;               // that share one decoding
constexpr int64_t kStrip = Panel::kSumsPerToken;  // the rows whose sums are kept at a time
constexpr int64_t kRowPanelLength = 1024;
constexpr int64_t kColumnPanelLines = 16;
constexpr int64_t kPadding = 16;  // keeps lines from falling into the same sets of the cache

int64_t padded(int64_t length) { return ceil_div(length, 64) * 64; }

// Whole vectors do not cross a cache line in it.
class AlignedFloats {
 public:
  explicit AlignedFloats(int64_t count) : lines_(new Line[ceil_div(count, 16)]) {}
  float* data() const { return lines_[0].values; }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
};

// Whether one token can take the weight's nibbles in whole words, down its columns.
bool has_words(const Weight& weight) {
  return has_lines_along_n(weight) && weight.bits == 4 && !weight.is_indexed() &&
         weight.parts[kCodes].row_stride == 4 && (weight.K | weight.group) % 8 == 0;
}

// Calls `use(row, place)`, for AWQ's rows in a plane for each nibble of their words.
void for_each_in_planes(int64_t rows, auto use) {
  for (int64_t word = 0; word < rows / 8; ++word) {
    for (int nibble = 0; nibble < 8; ++nibble) {
      use(8 * word + nibble % 4 * 2 + nibble / 4, nibble * (rows / 8) + word);
    }
  }
}

// Tokens that share a matrix. It is -1 for those whose id names none.
struct Batch {
  int64_t matrix;
  std::vector<int64_t> tokens;
  std::vector<const float*> xs;
};

std::vector<Batch> batches_of(const Product& product, const float* x, int64_t stride) {
  const auto matrix_of = [&](int64_t token) {
    const int64_t id = product.ids.data ? product.ids[token] : 0;
    return id >= 0 && id < product.weight.matrices() ? id : -1;
  };
  std::vector<int64_t> order(product.tokens);
  std::iota(order.begin(), order.end(), 0);
  if (product.ids.data) std::ranges::stable_sort(order, {}, matrix_of);
  std::vector<Batch> batches;
  for (int64_t token : order) {
    if (batches.empty() || batches.back().matrix != matrix_of(token) ||
        batches.back().tokens.size() == kMostTokens) {
      batches.push_back({matrix_of(token)});
    }
    batches.back().tokens.push_back(token);
    batches.back().xs.push_back(x + token / product.per_row * stride);
  }
  if (product.batch_invariant || product.ids.data) return batches;  // an expert is read once
  const size_t quicker_one_by_one = has_words(product.weight) ? 8 : 2;
  std::vector<Batch> split;
  for (Batch& batch : batches) {
    if (batch.tokens.size() > quicker_one_by_one) {
      split.push_back(std::move(batch));
      continue;
    }
    for (size_t at = 0; at < batch.tokens.size(); ++at) {
      split.push_back({batch.matrix, {batch.tokens[at]}, {batch.xs[at]}});
    }
  }
  return split;
}

class Multiplier {
 public:
  // `by_lines` is the weight as a LineDecoder takes it.
  Multiplier(const Product& product, const Weight& by_lines, const Kernels& kernels)
      : product_(product),
        weight_(product.weight),
        kernels_(kernels),
        decoder_(by_lines, kernels),
        split_(padded(weight_.K)) {}

  void run(const Batch& batch, int64_t first_row, int64_t end_row) {
    const bool is_single = batch.tokens.size() == 1 && !product_.batch_invariant;
    const bool by_columns = has_lines_along_n(weight_);
    if (batch.matrix >= 0) decoder_.select(batch.matrix);
    if (is_single && !by_columns) split(batch.xs[0]);
    for (int64_t top = first_row, rows; top < end_row; top += rows) {
      const bool by_words = is_single && end_row - top >= kStrip && has_words(weight_);
      rows = by_words ? std::min(kMostLineElements, (end_row - top) / kStrip * kStrip)
                      : std::min(kStrip, end_row - top);
      std::fill_n(sums_, std::max<int64_t>(rows, batch.tokens.size() * kStrip), 0);
      if (batch.matrix < 0) {
        // The sums stay zero.
      } else if (by_words) {
        add_words(batch.xs[0], top, rows);
      } else if (by_columns) {
        add_column_panels(batch, top, rows);
      } else if (is_single) {
        add_dots(batch.xs[0], top, rows);
      } else {
        add_row_panels(batch, top, rows);
      }
      store(batch, top, rows);
    }
  }

 private:
  void split(const float* x) {
    for (int64_t first = 0; first < weight_.K; first += 32) {
      for (int pair = 0; pair < 16; ++pair) {
        split_.data()[first + pair] = x[first + 2 * pair];
        split_.data()[first + 16 + pair] = x[first + 2 * pair + 1];
      }
    }
  }

  void add_dots(const float* x, int64_t top, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t first = 0; first < weight_.K; first += kMostLineElements) {
        decoder_.decode(top + row, first, std::min(kMostLineElements, weight_.K - first),
                        {{x + first, split_.data() + first}, sums_ + row});
      }
    }
  }

  void add_row_panels(const Batch& batch, int64_t top, int64_t rows) {
    for (int64_t first = 0; first < weight_.K; first += kRowPanelLength) {
      const int64_t length = std::min(kRowPanelLength, weight_.K - first);
      const Panel panel{panel_, kRowPanelLength + kPadding, Panel::kRows, length, first};
      for (int64_t row = 0; row < rows; row += Panel::kRows) {
        for (int64_t line = 0; line < Panel::kRows; ++line) {
          prefetch_row(top + row + line + Panel::kRows, first, length);
          fill_line(panel, line, top + std::min(row + line, rows - 1), first);
        }
        kernels_.products->multiply_rows(panel, batch.xs.data(), batch.xs.size(), sums_ + row);
      }
    }
  }

  // The processor does not foresee the jump from one row's stretch to the next.
  void prefetch_row(int64_t row, int64_t first, int64_t length) const {
    const Matrix& codes = decoder_.part(kCodes);
    const double per_element = double(codes.row_stride) / weight_.K;
    const uintptr_t start = reinterpret_cast<uintptr_t>(codes.data) + row * codes.row_stride +
                            int64_t(first * per_element);
    for (int64_t at = 0, bytes = length * std::min(per_element, 1.0); at < bytes + 64; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
    }
  }

  void add_column_panels(const Batch& batch, int64_t top, int64_t rows) {
    for (int64_t first = 0; first < weight_.K; first += kColumnPanelLines) {
      const int64_t lines = std::min(kColumnPanelLines, weight_.K - first);
      const Panel panel{panel_, kStrip + kPadding, lines, rows, first};
      for (int64_t line = 0; line < lines; ++line) fill_line(panel, line, first + line, top);
      kernels_.products->multiply_columns(panel, batch.xs.data(), batch.xs.size(), sums_);
    }
  }

  void fill_line(const Panel& panel, int64_t place, int64_t line, int64_t first) {
    float* values = panel_ + place * panel.stride;
    decoder_.decode(line, first, panel.length, values);
    std::fill(values + panel.length, values + padded(panel.length), 0);
  }

  // Sums a group's codes less their zeros, and then scales it.
  void add_words(const float* x, int64_t top, int64_t rows) {
    const bool along_n = weight_.format->packs_rows;
    const Matrix& codes = decoder_.part(kCodes);
    const int64_t stride = weight_.parts[kCodes].column_stride;
    const std::byte* words = codes.data + (along_n ? top / 2 : top * 4);
    float *unscaled = panel_, *moved = panel_ + kMostLineElements;
    for (int64_t first = 0; first < weight_.K; first += weight_.group) {
      const int64_t end = std::min(first + weight_.group, weight_.K);
      decoder_.decode(first, top, rows, unscaled);  // for its scales and zeros
      std::fill_n(unscaled, rows, 0);
      const float* zeros = decoder_.zeros();
      if (along_n) {
        for_each_in_planes(rows, [&](int64_t row, int64_t place) { moved[place] = zeros[row]; });
        zeros = moved;
      }
      for (int64_t column = first; column < end; column += 8) {
        const std::byte* line = words + (along_n ? column : column / 8) * stride;
        kernels_.products->add_words[along_n](line, stride, x + column, zeros, unscaled, rows);
      }
      if (along_n) {
        for_each_in_planes(rows, [&](int64_t row, int64_t place) { moved[row] = unscaled[place]; });
      }
      const float* ordered = along_n ? moved : unscaled;
      for (int64_t row = 0; row < rows; ++row) sums_[row] += ordered[row] * decoder_.scales()[row];
    }
  }

  void store(const Batch& batch, int64_t top, int64_t rows) {
    const Matrix &bias = product_.bias, &out = product_.out;
    const int dtype = code_of(out.dtype), width = width_of(out.dtype);
    float* added = panel_;
    std::byte* staging = reinterpret_cast<std::byte*>(panel_ + kMostLineElements);
    const bool has_bias = bias.data && batch.matrix >= 0;
    if (has_bias) {
      const std::byte* first =
          bias.data + batch.matrix * bias.row_stride + top * bias.column_stride;
      kernels_.convert[dtype][kFloat32](
          side_by_side(kernels_, first, bias.column_stride / width, width, rows, staging), added,
          rows);
    }
    for (size_t at = 0; at < batch.tokens.size(); ++at) {
      float* sums = sums_ + at * kStrip;
      if (has_bias) std::transform(sums, sums + rows, added, sums, std::plus());
      kernels_.convert[kFloat32][dtype](sums, staging, rows);
      scatter(staging, out.data + batch.tokens[at] * out.row_stride + top * out.column_stride,
              out.column_stride, width, rows);
    }
  }

  const Product& product_;
  const Weight& weight_;
  const Kernels& kernels_;
  LineDecoder decoder_;
  const AlignedFloats split_;  // a single token's `Token::split`
  alignas(64) float panel_[kColumnPanelLines * (kStrip + kPadding)];
  alignas(64) float sums_[kMostTokens * kStrip];
  static_assert(sizeof panel_ / 4 >= Panel::kRows * (kRowPanelLength + kPadding));
  static_assert(sizeof panel_ / 4 >= 2 * kMostLineElements);
};

}  // namespace

// PyTorch's own 16-bit product is slower than this one, unless the processor multiplies that type.
bool takes(const Product& product) {
  const bool dense_is_quick = product.x.dtype == DType::Float32 ||
                              (chosen_path() == Path::Avx512 && multiplies(product.x.dtype));
  return product.tokens <= kMostTokens || product.needs_fusion() || !dense_is_quick;
}

void run(const Product& product) {
  const Path path = chosen_path();
  const Kernels& kernels = kernels_of(path);
  const int64_t rows = product.weight.N, length = product.weight.K;
  if (is_recording()) record(path, concat("linear-", product.weight.format->decoder));

  const int64_t x_rows = product.tokens / product.per_row, stride = padded(length) + kPadding;
  const AlignedFloats x(x_rows * stride);
  share_among_threads(x_rows, x_rows * length, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* values = x.data() + row * stride;
      kernels.convert[code_of(product.x.dtype)][kFloat32](
          product.x.data + row * product.x.row_stride, values, length);
      std::fill(values + length, values + stride, 0);
    }
  });

  Weight by_lines = product.weight;
  by_lines.parts[kResult].dtype = DType::Float32;
  if (by_lines.format->packs_rows) by_lines.transpose();
  const std::vector<Batch> batches = batches_of(product, x.data(), stride);
  // Down the columns, a small portion would be read in short stretches.
  const bool by_columns = has_lines_along_n(product.weight);
  const int64_t unit = by_columns ? kStrip : 16;
  const int64_t pieces = by_columns ? ceil_div(rows, 2 * kMostLineElements) : 16;
  const auto multiply = [&](const Portions& portions) {
    const auto multiplier = std::make_unique<Multiplier>(product, by_lines, kernels);
    portions.for_each([&](int64_t begin, int64_t end) {
      for (const Batch& batch : batches) {
        multiplier->run(batch, begin * unit, std::min(end * unit, rows));
      }
    });
  };
  share_in_portions(ceil_div(rows, unit), rows * length * std::min(product.tokens, kMostTokens),
                    pieces, multiply);
}

}  // namespace fusedops::cpu
