// A product's result, bias and tokens as its kernels take them.
#pragma once

#include "core/product.h"
#include "cuda/launch.h"

namespace fusedops::cuda {

inline Dense dense(const void* address, int64_t stack, int64_t row, int64_t column) {
  return {.address = address,
          .stack_stride = stack,
          .row_stride = row,
          .column_stride = column,
          .dtype = 0};
}

inline Dense out_of(const Product& product) {
  return dense(product.out.data, 0, product.out.row_stride, product.out.column_stride);
}

inline Dense bias_of(const Product& product) {
  return dense(product.bias.data, product.bias.row_stride, product.bias.column_stride, 0);
}

// `experts` has each bundle's matrix. Without an `order`, the tokens fill the bundles in turn.
inline Tokens tokens_of(const Product& product, int64_t per_bundle, const std::byte* order,
                        Ids experts) {
  return {.x = product.x.data,
          .x_stride = product.x.row_stride,
          .per_row = divisor(product.per_row),
          .count = product.tokens,
          .per_bundle = per_bundle,
          .order = order,
          .experts = experts.data,
          .experts_dtype = code_of(experts.dtype),
          .matrices = product.weight.matrices()};
}

}  // namespace fusedops::cuda
