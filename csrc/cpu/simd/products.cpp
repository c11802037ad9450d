// The loops of a product, for the instruction set FUSEDOPS_ISA.
#include "cpu/simd/dots.h"
#include "cpu/simd/nibble_dots.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/rows.h"

namespace fusedops::cpu {
namespace {

#define BLOCK(Type, decode) dot_blocks<Type, decode>,
#define FLOAT(dtype) dot_floats<dtype>,
constexpr Products::OfBlocks kBlockDots[] = {FUSEDOPS_FOR_EACH_BLOCK(BLOCK, FLOAT)};
#undef BLOCK
#undef FLOAT

template <DType... kCodes>
constexpr Products make_table() {
  Products table{};
  table.dot_blocks = kBlockDots;
  ((table.dot[code_of(kCodes)] = dot<kCodes>), ...);
  table.dot_nibbles = dot_nibbles;
  table.add_words[false] = add_words_along_k;
  table.add_words[true] = add_words_along_n;
  table.multiply_rows = multiply_rows;
  table.multiply_columns = multiply_columns;
  table.dot_rows = dot_rows;
  table.add_rows = add_rows;
  return table;
}

}  // namespace

constinit const Products FUSEDOPS_ISA::kProducts = make_table<Int8, UInt8, E4M3, E5M2, Float32>();

}  // namespace fusedops::cpu
