// Launches triton_kernels/linear/scalar.py.
#include <algorithm>

#include "core/layout.h"
#include "cuda/decoder.h"
#include "cuda/host_experts.h"
#include "cuda/product_arguments.h"
#include "cuda/product_form.h"
#include "cuda/run.h"
#include "cuda/weight.h"

namespace fusedops::cuda {
namespace {

// The aligned decoders count in 32 bits, and here one launch reaches the whole stack.
Decode decoder_for(Weight weight) {
  const bool is_small = std::ranges::all_of(
      weight.parts, [](const Matrix& part) { return part.extent <= kMostOffset; });
  if (weight.format->packs_rows) weight.transpose();
  const bool has_octets =
      weight.format->packs_rows ? has_vectors(weight, kScales, false) : weight.format->decodes_one;
  return is_small && has_octets && has_aligned_inputs(weight) ? aligned_by_row(weight)
                                                              : unaligned_variant(weight);
}

// Neighbouring threads should read neighbouring words. Those of GPTQ run down the columns.
int64_t threads_per_row(const Matrix& codes) {
  return codes.dtype == DType::Int32 && codes.row_stride < codes.column_stride ? 4 : 32;
}

}  // namespace

// Each token decodes its expert anew, where the reference decodes it once but writes and reads it
// in float32. The unaligned decoders take four times as long.
bool takes(const ScalarProduct& problem, int) {
  const Product& product = problem.product;
  const Weight& weight = product.weight;
  const bool is_aligned = decoder_for(weight).aligned;
  if (weight.format->flat && !is_aligned) return false;
  return product.tokens <= (is_aligned ? 8 : 2) * weight.matrices() &&
         weight.N <= kMostCount / std::max(product.tokens, weight.matrices()) &&
         weight.K <= kMostCount / 4;
}

bool run(const ScalarProduct& problem, int device) {
  const Product& product = problem.product;
  const Decode decoder = decoder_for(product.weight);
  Launches launches(device);
  std::vector<Tensor> workspace;
  Weight weight = product.weight;
  if (!add_fetches(product, weight.parts, launches, workspace, device)) return false;

  const bool by_words = weight.format->packs_rows && decoder.aligned;
  if (by_words) weight.transpose();
  const int64_t threads = threads_per_row(weight.parts[kCodes]);
  const auto launch = launches.add(LinearScalar{.decoder = decoder.decoder,
                                                .x = name_of(product.x.dtype),
                                                .threads = threads,
                                                .aligned = decoder.aligned,
                                                .bits = decoder.bits,
                                                .indexed = decoder.indexed,
                                                .nested = decoder.nested});
  if (!launch) return false;
  const int64_t rows = launch.kernel().threads / threads * (by_words ? 8 : 1);
  const int64_t per_token = ceil_div(product.weight.N, rows);
  launch.fill(
      product.tokens * per_token,
      {.out = out_of(product),
       .bias = bias_of(product),
       .tokens = tokens_of(product, 1, nullptr, product.ids),
       .weight = argument_of(weight, weight.parts, weight.stack[0], by_words ? 1 : 8, device),
       .programs_per_token = divisor(per_token)});
  return launches.start();
}

}  // namespace fusedops::cuda
