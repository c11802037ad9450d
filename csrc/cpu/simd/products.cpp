// The loops of products and of attention, for the instruction set FUSEDOPS_ISA.
#include "cpu/simd/amx.h"
#include "cpu/simd/attention.h"
#include "cpu/simd/dots.h"
#include "cpu/simd/integer_dots.h"
#include "cpu/simd/nibble_dots.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/token_tiles.h"

namespace fusedops::cpu {
namespace {

#define BLOCK(Type, decode) dot_blocks<Type, decode>,
#define FLOAT(dtype) dot_floats<dtype>,
constexpr Products::OfBlocks kBlockDots[] = {FUSEDOPS_FOR_EACH_BLOCK(BLOCK, FLOAT)};
#undef BLOCK
#undef FLOAT

#define BLOCK(Type, decode) integer_dot<Type, decode>(),
#define FLOAT(dtype) {},
constexpr IntegerDot kIntegerDots[] = {FUSEDOPS_FOR_EACH_BLOCK(BLOCK, FLOAT)};
#undef BLOCK
#undef FLOAT

template <DType... kCodes>
constexpr Products make_table() {
  Products table{};
  table.dot_blocks = kBlockDots;
  table.integer_dots = kIntegerDots;
  ((table.dot[code_of(kCodes)] = dot<kCodes>), ...);
  table.dot_nibbles = dot_nibbles;
  table.add_words[false] = add_words_along_k;
  table.add_words[true] = add_words_along_n;
  table.multiply_rows = multiply_rows;
  table.multiply_columns = multiply_columns;
  table.multiply_tile[int(TileUnit::Floats)] = multiply_tile<OfFloats>;
#ifdef __AVX512F__
  table.multiply_tile[int(TileUnit::Pairs)] = multiply_tile<OfPairs>;
  table.multiply_tile[int(TileUnit::Matrices)] = multiply_matrices;
  table.pair_neighbours = pair_neighbours;
  table.pair_lines = pair_lines;
#endif
  table.attend[code_of(Float16)] = attend_block<Float16>;
  table.attend[code_of(BFloat16)] = attend_block<BFloat16>;
  table.attend[code_of(Float32)] = attend_block<Float32>;
  return table;
}

}  // namespace

constinit const Products FUSEDOPS_ISA::kProducts = make_table<Int8, UInt8, E4M3, E5M2, Float32>();

}  // namespace fusedops::cpu
