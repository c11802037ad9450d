// Whole GGUF blocks to float32.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/gguf.h"

namespace fusedops::cpu {
namespace {

// Unrolling turns the index arithmetic into constants, and shares each scale among its octets. For
// that the compiler must know that stores leave the block alone, which only parameters tell it.
template <class Block, auto kDecode>
[[gnu::flatten, gnu::noinline]] void decode_apart(const Block* __restrict block,
                                                  char* __restrict out, int64_t count,
                                                  const Codebooks& __restrict books) {
  for (; count > 0; count -= Block::kElements, ++block, out += 4 * Block::kElements) {
    const auto store = [&]<class Values>(int at, Values values) {
      using Unaligned [[gnu::vector_size(sizeof values), gnu::aligned(1)]] = float;
      if (at % 16 == 0) prefetch_ahead(out + 4 * at);
      *reinterpret_cast<Unaligned*>(out + 4 * at) = values;
    };
    if constexpr (HasGroups<Block, kDecode>) {
      for_each_vector<Block::kElements, /*kScaled=*/true>(
          kDecode(*block), [&](int at, Floats values, float) { store(at, values); });
    } else {
#ifdef __AVX2__
#pragma GCC unroll 32
#endif
      for (int o = 0; o < Block::kElements / 8; ++o) store(8 * o, kDecode(*block, o, books));
    }
  }
}

template <class Block, auto kDecode>
void decode_blocks(const void* source, void* target, int64_t count) {
  decode_apart<Block, kDecode>(static_cast<const Block*>(source), static_cast<char*>(target), count,
                               codebooks());
}

#define BLOCK(Type, decode) decode_blocks<Type, decode>,
#define FLOAT(dtype) convert<dtype, Float32>,
constexpr Convert kBlockDecoders[] = {FUSEDOPS_FOR_EACH_BLOCK(BLOCK, FLOAT)};
#undef BLOCK
#undef FLOAT

}  // namespace
}  // namespace fusedops::cpu
