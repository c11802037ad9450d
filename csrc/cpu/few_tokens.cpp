// A few tokens times a packed weight.
//
// One token goes straight into the decoder. For more, a small panel is decoded once and serves them
// all from the cache.
#include <algorithm>
#include <numeric>
#include <optional>

#include "cpu/packed_lines.h"
#include "cpu/product.h"
#include "cpu/scratch.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

constexpr int kFloat32 = code_of(DType::Float32);
constexpr int64_t kStrip = Panel::kSumsPerToken;  // the rows whose sums are kept at a time
constexpr int64_t kRowUnit = 16;                  // a thread's rows are a multiple of this
constexpr int64_t kRowPanelLength = 1024;
constexpr int64_t kColumnPanelLines = 16;
constexpr int64_t kPadding = 16;  // keeps lines from falling into the same sets of the cache

int64_t padded(int64_t length) { return ceil_div(length, 64) * 64; }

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

// Where integers can serve a weight's blocks for this dtype of x.
const IntegerDot* integer_dot_of(const Multiplication& job) {
  const Weight& weight = job.product.weight;
  const Matrix& codes = weight.parts[kCodes];
  if (weight.format->family != Family::gguf || codes.column_stride != 1) return nullptr;
  const IntegerDot& dot = job.kernels.products->integer_dots[weight.format->number];
  return dot.prepare && job.product.x.dtype != DType::Float32 ? &dot : nullptr;
}

// The batches' tokens, one after another, as the loops read them.
class Activations {
 public:
  Activations(const Multiplication& job, std::span<const Batch> batches, int64_t count)
      : integer_dot(integer_dot_of(job)),
        job_(job),
        length_(job.product.weight.K),
        stride_(padded(length_) + kPadding),
        forms_(job.product.batch_invariant ? 1 : 2),
        memory_(count * forms_ * stride_),
        tokens_(count),
        is_single_(count),
        xs_(count),
        is_counted_(count) {
    const size_t most_singles = has_words(job.product.weight) ? 7 : integer_dot ? 4 : 2;
    int64_t place = 0;
    for (const Batch& batch : batches) {
      for (const int64_t token : batch.tokens) {
        is_single_[place] = batch.tokens.size() <= most_singles && !job.product.batch_invariant;
        tokens_[place++] = token;
      }
    }
    share_among_threads(count, 4 * count * length_, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) prepare(at);
    });
  }

  // Whether its batch is quicker one token at a time.
  bool is_single(int64_t place) const { return is_single_[place]; }
  const float* const* xs(int64_t place) const { return &xs_[place]; }

  // A token that is multiplied alone is also kept as split floats, or else as integers.
  const float* split(int64_t place) const { return xs_[place] + stride_; }
  const std::byte* counted(int64_t place) const {
    return is_counted_[place] ? reinterpret_cast<const std::byte*>(split(place)) : nullptr;
  }

  const IntegerDot* const integer_dot;

 private:
  void prepare(int64_t place) const {
    const DType dtype = job_.product.x.dtype;
    float *const x = &memory_[place * forms_ * stride_], *const other = x + stride_;
    job_.kernels.convert[code_of(dtype)][kFloat32](job_.x_of(tokens_[place]), x, length_);
    std::fill(x + length_, x + stride_, 0);
    xs_[place] = x, is_counted_[place] = false;
    if (!is_single_[place] || has_lines_along_n(job_.product.weight)) return;
    if (integer_dot) {
      is_counted_[place] = integer_dot->prepare(x, length_, reinterpret_cast<std::byte*>(other));
    } else if (job_.product.weight.format->family != Family::gguf) {
      for (int64_t first = 0; first < length_; first += 32) {
        for (int pair = 0; pair < 16; ++pair) {
          other[first + pair] = x[first + 2 * pair];
          other[first + 16 + pair] = x[first + 2 * pair + 1];
        }
      }
    }
  }

  const Multiplication& job_;
  const int64_t length_, stride_, forms_;
  const Scratch<float> memory_;
  const Scratch<int64_t> tokens_;
  const Scratch<bool> is_single_;
  const Scratch<const float*> xs_;
  const Scratch<bool> is_counted_;
};

class Multiplier {
 public:
  Multiplier(const Multiplication& job, const Activations& activations)
      : job_(job),
        weight_(job.product.weight),
        kernels_(job.kernels),
        activations_(activations),
        decoder_(job.by_lines, job.kernels) {}

  // `place` is that of the batch's first token.
  void run(const Batch& batch, int64_t place, int64_t first_row, int64_t end_row) {
    if (batch.matrix >= 0) decoder_.select(batch.matrix);
    const bool is_single = activations_.is_single(place), by_columns = has_lines_along_n(weight_);
    for (int64_t top = first_row, rows; top < end_row; top += rows) {
      const bool by_words = is_single && end_row - top >= kStrip && has_words(weight_);
      rows = by_words ? std::min(kMostLineElements, (end_row - top) / kStrip * kStrip)
                      : std::min(kStrip, end_row - top);
      const size_t together = by_words || (is_single && !by_columns) ? 1 : batch.tokens.size();
      for (size_t at = 0; at < batch.tokens.size(); at += together) {
        const std::span xs(activations_.xs(place + at), together);
        std::fill_n(sums_, (together - 1) * kStrip + std::max(rows, kStrip), 0);
        if (batch.matrix < 0) {
          // The id names no matrix, so the sums stay zero.
        } else if (by_words) {
          add_words(xs[0], top, rows);
        } else if (by_columns) {
          add_column_panels(xs, top, rows);
        } else if (is_single) {
          add_dots(place + at, top, rows);
        } else {
          add_row_panels(xs, top, rows);
        }
        job_.store({batch.matrix, batch.tokens.subspan(at, together)}, top, rows, sums_, kStrip);
      }
    }
  }

 private:
  using Tokens = std::span<const float* const>;

  void add_dots(int64_t place, int64_t top, int64_t rows) {
    for (int64_t row = 0; row < rows; row += kRowUnit) {
      const int64_t count = std::min(kRowUnit, rows - row);
      if (!is_done_in_integers(place, top + row, count, sums_ + row)) {
        dot_in_floats(place, top + row, count, sums_ + row);
      }
    }
  }

  // Multiplies in integers. False if their error may exceed half of the results' own rounding.
  bool is_done_in_integers(int64_t place, int64_t top, int64_t rows, float* sums) const {
    const std::byte* const counted = activations_.counted(place);
    if (!counted) return false;
    const Matrix& codes = decoder_.part(kCodes);
    const BlockRows blocks{codes.data + top * codes.row_stride, codes.row_stride, rows, weight_.K};
    const float squared_error = activations_.integer_dot->multiply(blocks, counted, sums);
    const float tolerance = job_.product.x.dtype == DType::BFloat16 ? 0x1p-10f : 0x1p-13f;
    return squared_error <=
           tolerance * tolerance * std::inner_product(sums, sums + rows, sums, 0.f);
  }

  void dot_in_floats(int64_t place, int64_t top, int64_t rows, float* sums) {
    const float *x = *activations_.xs(place), *split = activations_.split(place);
    std::fill_n(sums, rows, 0);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t first = 0; first < weight_.K; first += kMostLineElements) {
        decoder_.decode(top + row, first, std::min(kMostLineElements, weight_.K - first),
                        {{x + first, split + first}, sums + row});
      }
    }
  }

  void add_row_panels(Tokens xs, int64_t top, int64_t rows) {
    for (int64_t first = 0; first < weight_.K; first += kRowPanelLength) {
      const int64_t length = std::min(kRowPanelLength, weight_.K - first);
      const Panel panel{panel_, kRowPanelLength + kPadding, Panel::kRows, length, first};
      for (int64_t row = 0; row < rows; row += Panel::kRows) {
        for (int64_t line = 0; line < Panel::kRows; ++line) {
          decoder_.prefetch(top + row + line + Panel::kRows, first, length);
          fill_line(panel, line, top + std::min(row + line, rows - 1), first);
        }
        kernels_.products->multiply_rows(panel, xs.data(), xs.size(), sums_ + row);
      }
    }
  }

  void add_column_panels(Tokens xs, int64_t top, int64_t rows) {
    for (int64_t first = 0; first < weight_.K; first += kColumnPanelLines) {
      const int64_t lines = std::min(kColumnPanelLines, weight_.K - first);
      const Panel panel{panel_, kStrip + kPadding, lines, rows, first};
      for (int64_t line = 0; line < lines; ++line) fill_line(panel, line, first + line, top);
      kernels_.products->multiply_columns(panel, xs.data(), xs.size(), sums_);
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

  const Multiplication& job_;
  const Weight& weight_;
  const Kernels& kernels_;
  const Activations& activations_;
  LineDecoder decoder_;
  alignas(64) float panel_[kColumnPanelLines * (kStrip + kPadding)];
  alignas(64) float sums_[kMostFewTokens * kStrip];
  static_assert(sizeof panel_ / 4 >= Panel::kRows * (kRowPanelLength + kPadding));
  static_assert(sizeof panel_ / 4 >= 2 * kMostLineElements);
};

}  // namespace

// Threads share the rows of all the weights at once, in units.
void multiply_few(std::span<const Multiplication> jobs, std::span<const Batch> batches) {
  int64_t tokens = 0, elements = 0, pieces = 16;
  for (const Batch& batch : batches) tokens += batch.tokens.size();
  std::optional<Activations> activations[kLinearMembers];
  int64_t units[kLinearMembers], starts[kLinearMembers + 1] = {};
  for (size_t at = 0; at < jobs.size(); ++at) {
    const Weight& weight = jobs[at].product.weight;
    activations[at].emplace(jobs[at], batches, tokens);
    // Down the columns, a small portion would be read in short stretches.
    units[at] = has_lines_along_n(weight) ? kStrip : kRowUnit;
    if (units[at] == kStrip) pieces = ceil_div(weight.N, 2 * kMostLineElements);
    starts[at + 1] = starts[at] + ceil_div(weight.N, units[at]);
    elements += weight.N * weight.K * std::min(tokens, kMostFewTokens);
  }

  share_in_portions(starts[jobs.size()], elements, pieces, [&](const Portions& portions) {
    const Scratch<Multiplier> multiplier(1);
    size_t current = kLinearMembers;
    portions.for_each([&](int64_t begin, int64_t end) {
      for (size_t at = 0; at < jobs.size(); ++at) {
        const int64_t top = std::max<int64_t>(begin - starts[at], 0) * units[at];
        const int64_t bottom = std::min((end - starts[at]) * units[at], jobs[at].product.weight.N);
        if (top >= bottom) continue;
        if (std::exchange(current, at) != at) {
          new (multiplier.data()) Multiplier(jobs[at], *activations[at]);
        }
        int64_t place = 0;
        for (const Batch& batch : batches) {
          multiplier->run(batch, place, top, bottom);
          place += batch.tokens.size();
        }
      }
    });
  });
}

}  // namespace fusedops::cpu
