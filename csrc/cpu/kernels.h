// The inner loops, built once per instruction set. All work on `count` contiguous elements at any
// alignment, and no output may overlap an input.
#pragma once

#include <cstddef>

#include "core/dtype.h"
#include "core/encoding.h"

namespace fusedops::cpu {

using Convert = void (*)(const void* in, void* out, int64_t count);
using Divide = void (*)(const void* in, void* out, int64_t count, int64_t divisor);
using Lookup = void (*)(const void* in, void* out, int64_t count, const void* table);
using Fill = void (*)(const void* value, void* out, int64_t count);
using Gather = void (*)(const void* in, int64_t stride, void* out, int64_t count);

// `count` elements in runs of at least 16. The run from element `at` on lies at `offsets[at]`.
struct Runs {
  const int64_t* offsets;
  int64_t count, length, width;
};
using CopyRuns = void (*)(const std::byte* in, std::byte* out, const Runs& runs);

inline constexpr int kFolded = 64;

// Operands that an operation does not have are ignored.
using Apply = void (*)(const void* a, const void* b, const void* c, void* out, int64_t count);
struct Operation {
  const char* name;
  Apply apply[kDTypeCount];           // by the register type of `a`
  float (*fold)(const void* values);  // of those that reduce: joins `kFolded` float32 by halves
};

// Scales and zeros are in the compute type. The first pair serves `first_run` elements and each
// later one `run`. A run of 1 is a pair per element.
struct Parameters {
  const void* scales;
  const void* zeros;
  int64_t first_run;
  int64_t run;
  float lowest = 0;  // of a quantized result
  float highest = 0;
};
using Affine = void (*)(const void* in, void* out, int64_t count, const Parameters& parameters);

// Runs that would spend most of their time starting, or in a partial vector. They go element by
// element.
static constexpr bool is_short(int64_t run, int lanes) {
  return run <= lanes || (run < 64 && run % lanes != 0);
}

// Repeats each value for its short run. Both arrays have room for 128 more.
using Spread = void (*)(const float* values, float* out, int64_t count, int64_t first_run,
                        int64_t run);

// Raises each run's maximum to the bits of its largest magnitude, as float32. `scratch` has room
// for `count` words and 256 more.
using Measure = void (*)(const void* in, int32_t* maxima, int64_t count, int64_t first_run,
                         int64_t run, int32_t* scratch);

// Decoded lines of a weight: four rows, or some columns. Each is padded with zeros to a multiple
// of 64.
struct Panel {
  static constexpr int64_t kRows = 4;
  static constexpr int64_t kSumsPerToken = 256;

  const float* lines;
  int64_t stride;
  int64_t count, length;
  int64_t first_column;  // of the weight, and so of x
};

// A token's activations, from some multiple of 32 on.
struct Token {
  const float* x;
  const float* split;  // the same, with the even ones of each 32 before the odd ones
};

// Rows of contiguous GGUF blocks. The stride is in bytes, and the length in elements.
struct BlockRows {
  const std::byte* data;
  int64_t stride, count, length;
};

// See simd/integer_dots.h. `prepare` fills `4 * length` bytes, unless it declines the token.
struct IntegerDot {
  bool (*prepare)(const float* x, int64_t length, std::byte* token);
  float (*multiply)(const BlockRows& rows, const std::byte* token, float* dots);
};

// What multiplies a TokenTile: vectors of float32 or of bfloat16 pairs, or AMX on such pairs.
enum class TileUnit { Floats, Pairs, Matrices };

// One or two vectors of tokens, and the words of a panel that they are multiplied by.
struct TokenTile {
  static constexpr int64_t kRows = 48;
  static constexpr int64_t kMostColumns = 64;        // in a panel of those
  static constexpr int64_t kLineStride = 1024 + 16;  // lines fall into other sets of the cache

  const float* weights;
  bool by_columns;
  int64_t rows, depth;  // multiples of kRows and of 16
  const float* x;       // [depth, tokens]
  int64_t tokens;
  float* sums;  // [rows, tokens], which are added to
};

// Neighbouring keys of one head, and their values.
struct KeyBlock {
  static constexpr int64_t kMost = 64;

  const std::byte *keys, *values;
  int64_t count, key_width, value_width;
  float scale, cap;
};

// A query and its softmax so far. Its arrays are padded with zeros to a multiple of 16.
struct Query {
  const float* values;
  float* sums;       // of the values times their weights
  float top, total;  // the largest score, and the sum of the weights, which are relative to it
  uint64_t visible;  // a bit for each key of the block
};

struct NibbleLine {
  const std::byte* bytes;
  int64_t count;
  bool high_first;
  const float* levels;  // 16, or null
  bool has_biases;      // they come in place of zeros, and are added after scaling
};

// Encodes `count` groups from number `first` on. `values` has them in float32, and may be changed.
using Encode = void (*)(const Encoding& encoding, int64_t first, int64_t count, float* values);

struct Products;

// Combinations that no caller needs are null.
struct Kernels {
  int lanes;                                  // float32 values in a vector
  Convert convert[kDTypeCount][kDTypeCount];  // [from][to]; float64 to small floats rounds once
  Divide floor_divide[kDTypeCount];
  Lookup lookup[9];                           // bytes to entries, by the entry's width
  Affine affine[kDTypeCount][kDTypeCount];    // [in][out]; in float64 only from and to float64
  Affine quantize[kDTypeCount][kDTypeCount];  // its zeros have been through `to_offsets`
  Convert to_offsets[2];  // for an integer result, and for FP8; may work in place
  Measure measure[kDTypeCount];
  Fill fill[9];      // by width
  Gather gather[9];  // by width; the stride is in elements
  CopyRuns gather_runs, scatter_runs;
  Spread spread;
  const Operation* operations;
  int operation_count;
  const Products* products;
  const Encode* encoders;  // by their number

  // See simd/gguf.h, simd/unpack.h and simd/transpose.h. Strides are in bytes.
  const Convert* decode_blocks;  // by the format's number: whole blocks to float32
  void (*unpack_nibbles)(const void* in, float* out, int64_t count, const int32_t* shifts,
                         const float* table);
  void (*scale_nibbles)(const NibbleLine& line, const Parameters& parameters, void* out);
  void (*scale_awq_words)(const void* in, const Parameters& parameters, void* out, int64_t count);
  void (*look_up_nibbles)(const void* in, void* out, int64_t count, int64_t run, bool high_first,
                          const void* tables);
  void (*unpack_stream)(const void* in, float* out, int64_t count, int bits, int added);
  void (*scale_and_add)(float* codes, int64_t count, const Parameters& parameters);
  void (*unpack_plane)(const void* low, const void* high, float* out, int64_t count, int shift,
                       int bits, int added);
  void (*transpose[9])(const void* in, int64_t in_stride, void* out, int64_t out_stride,
                       int64_t rows, int64_t columns);
};

// The loops of products and of attention. simd/products.cpp names their files.
struct Products {
  using OfBlocks = float (*)(const void* blocks, const float* x, int64_t count);
  const OfBlocks* dot_blocks;      // by the format's number
  const IntegerDot* integer_dots;  // likewise
  float (*dot[kDTypeCount])(const void* codes, const float* x, int64_t count, const Parameters&);
  float (*dot_nibbles)(const NibbleLine& line, const Token& token, const Parameters&);
  void (*add_words[2])(const std::byte* words, int64_t stride, const float* x, const float* zeros,
                       float* sums, int64_t count);
  void (*multiply_rows)(const Panel& panel, const float* const* xs, int64_t tokens, float* sums);
  void (*multiply_columns)(const Panel& panel, const float* const* xs, int64_t tokens, float* sums);
  void (*multiply_tile[3])(const TokenTile& tile);  // by the TileUnit
  void (*pair_neighbours)(const float* line, int64_t count, float* words);
  void (*pair_lines)(const float* first, const float* second, int64_t count, float* words);
  void (*attend[kDTypeCount])(const KeyBlock& block, Query* queries, int64_t count);
};

#define DECLARE_TABLES(isa)        \
  namespace isa {                  \
  const Kernels& kernels();        \
  extern const Products kProducts; \
  extern const Encode kEncodes[];  \
  }
DECLARE_TABLES(portable)
DECLARE_TABLES(avx2)
DECLARE_TABLES(avx512)
#undef DECLARE_TABLES

}  // namespace fusedops::cpu
