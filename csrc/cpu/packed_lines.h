// Decodes stretches of one line of a packed matrix: a row, or a column if words are dense that way.
// A weight whose words hold neighbours along N comes transposed.
#pragma once

#include "core/weight.h"
#include "cpu/kernels.h"

namespace fusedops::cpu {

inline constexpr int64_t kMostLineElements = 2048;

// Whether lines run down the columns.
bool reads_columns(const Weight& weight);

// Whether a line holds neighbours along N: the weight came transposed, or lines are its columns.
inline bool has_lines_along_n(const Weight& weight) {
  return weight.format->packs_rows || reads_columns(weight);
}

// Where decoded elements go: to memory, in the result's dtype; or times a token into a sum.
struct Sink {
  Sink(void* memory) : memory(static_cast<std::byte*>(memory)) {}
  Sink(Token token, float* sum) : token(token), sum(sum) {}

  std::byte* memory = nullptr;
  Token token{};
  float* sum = nullptr;
};

class LineDecoder {
 public:
  LineDecoder(const Weight& weight, const Kernels& kernels);

  void select(int64_t matrix);
  const Matrix& part(int part) const { return parts_[part]; }

  // `first` is a multiple of 256; of 32 will do for a column.
  void decode(int64_t line, int64_t first, int64_t count, const Sink& target);

  // A processor does not foresee the jump to the next line's stretch. `line` may be past the end.
  void prefetch(int64_t line, int64_t first, int64_t count) const;

  // The scale and the zero of each element of the column that was decoded last.
  const float* scales() const { return scales_; }
  const float* zeros() const { return zeros_; }

 private:
  const std::byte* stretch(const std::byte* source, int64_t stride, int width, int64_t count,
                           int buffer = 0);
  const std::byte* row_of(int part, int64_t row, int64_t first, int64_t count, int buffer = 0);
  void read_floats(const std::byte* source, int64_t stride, DType dtype, int64_t count, float* out);
  void read_plane(const std::byte* words, int64_t along, int64_t across, int64_t index,
                  int64_t count, int added, float* out);
  float read_one(int part, int64_t index = 0) const;

#define DECLARE(family) \
  void decode_##family(int64_t line, int64_t first, int64_t count, const Sink& target);
  FUSEDOPS_FOR_EACH_FAMILY(DECLARE)
#undef DECLARE

  void scale(const float* codes, int64_t count, const Parameters& parameters, const Sink& target);

  // Contiguous nibbles, and what they come to with `scales_`.
  const std::byte* fetch_nibbles(int64_t row, int64_t first, int64_t count);
  void scale_nibbles(const std::byte* nibbles, bool high_first, int64_t first, int64_t count,
                     const Sink& target);

  // Decodes straight into the sink. False unless the nibbles are whole vectors and it wants
  // float32.
  bool in_one_pass(const NibbleLine& line, int64_t first, const Sink& target);

  void decode_stream_row(int64_t row, int64_t first, int64_t count, const Sink& target);
  void decode_stream_column(int64_t column, int64_t first, int64_t count, const Sink& target);

  Parameters in_groups(int64_t first) const;
  bool holds_group(int64_t group, int64_t first);

  const Weight& weight_;
  const Kernels& kernels_;
  const bool by_columns_;
  Parts parts_;
  int64_t matrix_ = -1;
  std::array<int64_t, 2> held_;  // the group and the stretch that `scales_` and `zeros_` are for

  float scale_table_[256];
  alignas(64) float codes_[kMostLineElements];
  alignas(64) float levels_[kMostLineElements / 2];  // what the 16 nibbles mean, over and over
  alignas(64) float products_[kMostLineElements];
  alignas(64) float scales_[kMostLineElements + 8];
  alignas(64) float zeros_[kMostLineElements + 8];
  alignas(64) std::byte staging_[2][8 * kMostLineElements + 32];
};

}  // namespace fusedops::cpu
