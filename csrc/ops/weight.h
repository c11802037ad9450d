// Checks the tensors of any format against its row, and makes a Weight of them.
#pragma once

#include "core/weight.h"
#include "ops/call.h"

namespace fusedops {

using WeightTensors = std::array<Tensor*, kSlotCount>;  // by slot; null where there is none

inline Tensor* given(OptionalTensor& tensor) { return tensor ? &*tensor : nullptr; }

// `argument` is what an error calls the name.
const Format& find_format(std::string_view argument, std::string_view name,
                          bool only_blocks = false);

Weight bind_weight(Call& call, const Format& format, const WeightTensors& tensors, Ints options);

// The arguments by which an op takes a weight of any format.
#define FUSEDOPS_WEIGHT_ARGUMENTS                                                      \
  Tensor &codes, OptionalTensor &scales, OptionalTensor &zeros, OptionalTensor &table, \
      OptionalTensor &outer_scales, OptionalTensor &scale_table, std::string &format,  \
      std::optional<std::vector<int64_t>>&options

#define FUSEDOPS_BIND_WEIGHT(call)                                                     \
  bind_weight(call, find_format("format", format),                                     \
              {&codes, given(scales), given(zeros), given(table), given(outer_scales), \
               given(scale_table)},                                                    \
              options ? Ints(*options) : Ints())

}  // namespace fusedops
