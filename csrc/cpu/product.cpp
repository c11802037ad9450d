// Sorts a product's tokens into batches, and gives each to the quicker way for its size.
#include "cpu/product.h"

#include <algorithm>
#include <numeric>

#include "cpu/isa.h"
#include "cpu/packed_lines.h"
#include "cpu/run.h"
#include "cpu/scratch.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

constexpr int kFloat32 = code_of(DType::Float32);

// Above this, torch's product on a dense copy is quicker than vectors of pairs.
constexpr int64_t kMostPairedTokens = 64;

// The fewest tokens for many_tokens.cpp, which wastes each lane that no token fills.
int64_t least_many(const Multiplication& job) {
  if (job.unit == TileUnit::Matrices) return 4;
  return std::max(8, job.has_pairs() ? 0 : job.kernels.lanes * 3 / 4);
}

Multiplication job_of(const Product& product, Weight& by_lines) {
  const Path path = chosen_path();
  if (is_recording()) record(path, concat("linear-", product.weight.format->decoder));
  by_lines = product.weight;
  by_lines.parts[kResult].dtype = DType::Float32;
  if (by_lines.format->packs_rows) by_lines.transpose();
  return {product, by_lines, kernels_of(path), tile_unit(path, product.x.dtype)};
}

// The products must have the same x, ids and number of matrices.
void run_together(std::span<const Product> products) {
  thread_local Weight by_lines[kLinearMembers];  // so that their stacks keep their memory
  const Scratch<Multiplication> memory(products.size());
  for (size_t at = 0; at < products.size(); ++at) {
    new (&memory[at]) Multiplication(job_of(products[at], by_lines[at]));
  }
  const std::span<const Multiplication> jobs(memory.data(), products.size());

  const Product& product = products[0];
  const int64_t matrices = product.weight.matrices();
  const auto matrix_of = [&](int64_t token) {
    const int64_t id = product.ids.data ? product.ids[token] : 0;
    return id >= 0 && id < matrices ? id : -1;
  };
  const Scratch<int64_t> order(product.tokens);
  const std::span tokens(order.data(), product.tokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  if (product.ids.data) {
    std::ranges::sort(tokens, {},
                      [&](int64_t token) { return std::pair(matrix_of(token), token); });
  }

  const Scratch<Batch> few(product.tokens);
  size_t few_count = 0;
  for (Ints left = tokens; !left.empty();) {
    const int64_t matrix = matrix_of(left[0]);
    const auto shares_it = [&](int64_t token) { return matrix_of(token) == matrix; };
    const int64_t count = std::ranges::partition_point(left, shares_it) - left.begin();
    const bool is_many = count >= least_many(jobs[0]) && matrix >= 0 && !product.batch_invariant;
    const int64_t batches = ceil_div(count, is_many ? kMostManyTokens : kMostFewTokens);
    const Batch batch{matrix, left.first(ceil_div(count, batches))};
    if (is_many) {
      for (const Multiplication& job : jobs) multiply_many(job, batch);
    } else {
      few[few_count++] = batch;
    }
    left = left.subspan(batch.tokens.size());
  }
  if (few_count) multiply_few(jobs, {few.data(), few_count});
}

}  // namespace

void Multiplication::store(const Batch& batch, int64_t top, int64_t rows, float* sums,
                           int64_t stride) const {
  const Matrix &bias = product.bias, &out = product.out;
  const int dtype = code_of(out.dtype), width = width_of(out.dtype);
  const Scratch<float> added(rows);
  const Scratch<std::byte> staging(rows * width);
  const bool has_bias = bias.data && batch.matrix >= 0;
  if (has_bias) {
    const std::byte* first = bias.data + batch.matrix * bias.row_stride + top * bias.column_stride;
    kernels.convert[dtype][kFloat32](
        side_by_side(kernels, first, bias.column_stride / width, width, rows, staging.data()),
        added.data(), rows);
  }
  for (const int64_t token : batch.tokens) {
    if (has_bias) std::transform(sums, sums + rows, added.data(), sums, std::plus());
    kernels.convert[kFloat32][dtype](sums, staging.data(), rows);
    scatter(staging.data(), out.data + token * out.row_stride + top * out.column_stride,
            out.column_stride, width, rows);
    sums += stride;
  }
}

bool takes(const Product& product) {
  if (product.has_neighbours()) return false;
  return product.tokens <= kMostPairedTokens || product.needs_fusion() ||
         tile_unit(chosen_path(), product.x.dtype) != TileUnit::Pairs;
}

void run(const Product& product) { run_together({&product, 1}); }

void run(const ProductGroup& group) {
  const auto is_alike = [&](const Product& product) {
    return product.weight.matrices() == group[0].weight.matrices();
  };
  if (std::ranges::all_of(group, is_alike)) return run_together(group);
  for (const Product& product : group) run(product);
}

}  // namespace fusedops::cpu
