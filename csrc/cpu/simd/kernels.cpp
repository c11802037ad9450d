// The table of kernels for the instruction set FUSEDOPS_ISA.
#include "cpu/kernels.h"

#include <iterator>
#include <utility>

#include "cpu/simd/affine.h"
#include "cpu/simd/blocks.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/divide.h"
#include "cpu/simd/lookup.h"
#include "cpu/simd/operations.h"
#include "cpu/simd/quantize.h"
#include "cpu/simd/rearrange.h"
#include "cpu/simd/transpose.h"
#include "cpu/simd/unpack.h"

namespace fusedops::cpu {
namespace {

// Other inputs are converted to float32 first.
constexpr DTypeSet kFusedInputs{UInt8, Int8, UInt16,  Int16,    Int32,
                                E4M3,  E5M2, Float16, BFloat16, Float32};
constexpr DTypeSet kFloatResults{E4M3, E5M2, Float16, BFloat16, Float32};

constexpr bool is_needed(DType from, DType to) {
  if (to == Float32 || to == Float64) return true;
  if (from == Float32 || from == Float64)
    return kFloatResults.contains(to) || to == Int32 || to == Int64;
  constexpr DTypeSet kIntegers{Bool, UInt8, Int8, UInt16, Int16, Int64};
  return (from == Int32 && kIntegers.contains(to)) || (to == Int32 && kIntegers.contains(from));
}

template <int kFrom, int kTo>
constexpr void add_pair(Kernels& table) {
  constexpr DType kIn = DType(kFrom), kOut = DType(kTo);
  if constexpr (is_needed(kIn, kOut)) table.convert[kFrom][kTo] = convert<kIn, kOut>;
  if constexpr (kFusedInputs.contains(kIn) && kFloatResults.contains(kOut)) {
    table.affine[kFrom][kTo] = affine_float32<kIn, kOut>;
  }
  if constexpr (dtypes::kFloats.contains(kIn) && dtypes::kTargets.contains(kOut)) {
    table.quantize[kFrom][kTo] = quantize<kIn, kOut>;
    table.measure[kFrom] = measure<kIn>;
  }
}

template <class... Word>
constexpr void add_widths(Kernels& table) {
  ((table.lookup[sizeof(Word)] = lookup<Word>), ...);
  ((table.fill[sizeof(Word)] = fill<Word>), ...);
  ((table.gather[sizeof(Word)] = gather<Word>), ...);
  ((table.transpose[sizeof(Word)] = transpose<Word>), ...);
}

template <int... kPair>
constexpr Kernels make_table(std::integer_sequence<int, kPair...>) {
  Kernels table{};
  table.lanes = kLanes;
  (add_pair<kPair / kDTypeCount, kPair % kDTypeCount>(table), ...);
  table.affine[code_of(Float64)][code_of(Float64)] = affine_float64;
  table.floor_divide[code_of(Int32)] = floor_divide_integers<uint32_t>;
  table.floor_divide[code_of(Int64)] = floor_divide_integers<uint64_t>;
  table.floor_divide[code_of(Float32)] = floor_divide_reals<float>;
  table.floor_divide[code_of(Float64)] = floor_divide_reals<double>;
  add_widths<uint8_t, uint16_t, uint32_t, uint64_t>(table);
  table.to_offsets[0] = to_offsets<false>;
  table.to_offsets[1] = to_offsets<true>;
  table.gather_runs = copy_runs<true>;
  table.scatter_runs = copy_runs<false>;
  table.spread = spread;
  table.operations = kOperations;
  table.operation_count = std::size(kOperations);
  table.products = &FUSEDOPS_ISA::kProducts;
  table.encoders = FUSEDOPS_ISA::kEncodes;
  table.decode_blocks = kBlockDecoders;
  table.unpack_nibbles = unpack_nibbles;
  table.scale_nibbles = scale_nibbles;
  table.scale_awq_words = scale_awq_words;
  table.look_up_nibbles = look_up_nibbles;
  table.unpack_stream = unpack_stream;
  table.scale_and_add = scale_and_add;
  table.unpack_plane = unpack_plane;
  return table;
}

constexpr Kernels kTable = make_table(std::make_integer_sequence<int, kDTypeCount * kDTypeCount>());

}  // namespace

const Kernels& FUSEDOPS_ISA::kernels() { return kTable; }

}  // namespace fusedops::cpu
