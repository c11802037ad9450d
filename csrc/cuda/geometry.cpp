#include "cuda/geometry.h"

#include <numeric>

namespace fusedops::cuda {
namespace {

// Half of what 31 bits hold: kernels compute indices past the end before they mask them.
constexpr int64_t kMostElements = int64_t{1} << 30;

// Up to here one launch of the strided kernel is quicker than two launches.
constexpr int64_t kSmallProblem = 1 << 17;

int64_t reach_of(const Dim& dim) {
  int64_t reach = 0;
  for (int role = 0; role < kRoleCount; ++role)
    reach = std::max(reach, dim.offset(role, dim.size - 1));
  return reach;
}

int64_t result_vector_count(const Plan& plan, int64_t lanes) {
  const int64_t count = plan.count();
  if (std::ssize(plan.dims) > kVectorRank || (count % lanes != 0 && count <= kSmallProblem))
    return 0;
  return has_vectors(plan, kOut, lanes) ? count / lanes * lanes : 0;
}

}  // namespace

bool fits_32_bits(const Plan& plan) {
  int64_t reach = 0;
  for (const Dim& dim : plan.dims) reach += reach_of(dim);
  return plan.count() <= kMostElements && reach <= INT32_MAX;
}

std::pair<Plan, Plan> split(const Plan& plan) {
  const size_t axis = std::ranges::max_element(plan.dims, {}, reach_of) - plan.dims.begin();
  const Dim& dim = plan.dims[axis];
  // Cut between blocks, and where the second piece stays aligned if there is such a place.
  int64_t step = dim.block * (kVectorBytes / std::gcd(dim.block, kVectorBytes));
  if (step >= dim.size) step = dim.block;
  const int64_t cut = std::max<int64_t>(dim.size / 2 / step, 1) * step;
  return {plan.slice(axis, 0, cut), plan.slice(axis, cut, dim.size - cut)};
}

bool has_vectors(const Plan& plan, Role role, int64_t lanes) {
  const Operand& operand = plan.operands[role];
  if (reinterpret_cast<uintptr_t>(operand.data) % (lanes * width_of(operand.dtype)) != 0)
    return false;
  int64_t contiguous = 1;
  auto dim = plan.dims.begin();
  for (; dim != plan.dims.end() && dim->strides[role] == contiguous &&
         (role < kScale || dim->block == 1);
       ++dim) {
    contiguous *= dim->size;
  }
  if (dim == plan.dims.end()) return true;
  return contiguous % lanes == 0 && std::all_of(dim, plan.dims.end(), [&](const Dim& outer) {
           return outer.strides[role] % lanes == 0;
         });
}

int64_t gathered_count(const Plan& plan, int64_t lanes) {
  const bool has_whole_rows = plan.dims.size() == 1 || plan.dims[0].size % lanes == 0;
  return has_whole_rows ? result_vector_count(plan, lanes) : 0;
}

int64_t vector_count(const Plan& plan, int64_t lanes) {
  return has_vectors(plan, kInput, lanes) ? result_vector_count(plan, lanes) : 0;
}

Space space_of(const Plan& plan, int64_t rank, int64_t begin, int64_t end) {
  Space space{.dims = {}, .begin = begin, .end = end};
  space.dims.reserve(rank);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Dim dim = axis < std::ssize(plan.dims) ? plan.dims[axis] : Dim{};
    space.dims.push_back({.size = divisor(dim.size),
                          .block = divisor(dim.run()),
                          .out = dim.strides[kOut],
                          .x = dim.strides[kInput],
                          .scale = dim.strides[kScale],
                          .zero = dim.strides[kZero]});
  }
  return space;
}

}  // namespace fusedops::cuda
