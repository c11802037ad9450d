// How a plan maps onto the index space that every kernel shares (triton_kernels/indexing.py).
#pragma once

#include <algorithm>

#include "core/layout.h"
#include "cuda/launch.h"

namespace fusedops::cuda {

inline constexpr int64_t kVectorRank = 3;
inline constexpr int64_t kVectorBytes = 16;

// The rank of the variant with one lane for a plan. The wheel has rank 4.
inline int64_t strided_rank(const Plan& plan) { return std::max<int64_t>(4, plan.dims.size()); }

bool fits_32_bits(const Plan& plan);
std::pair<Plan, Plan> split(const Plan& plan);

// Calls `body` on pieces of the plan that 32-bit indices can address.
template <class Body>
void for_each_piece(const Plan& plan, const Body& body) {
  if (fits_32_bits(plan)) return body(plan);
  const auto [first, second] = split(plan);
  for_each_piece(first, body);
  for_each_piece(second, body);
}

// Whether every `lanes` elements, counted from the first, are neighbours at an aligned address.
bool has_vectors(const Plan& plan, Role role, int64_t lanes);

// How many leading elements a vector kernel should take. One lane at a time takes the rest.
int64_t vector_count(const Plan& plan, int64_t lanes);

// The same for a kernel that reads the input one element at a time.
int64_t gathered_count(const Plan& plan, int64_t lanes);

// The elements from `begin` to `end`, for a kernel that was compiled for this rank.
Space space_of(const Plan& plan, int64_t rank, int64_t begin, int64_t end);

}  // namespace fusedops::cuda
