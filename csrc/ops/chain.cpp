// cast_floordiv.
#include "core/chain.h"

#include "ops/call.h"

namespace fusedops {
namespace {

DType parse_dtype(const std::string& name, size_t step) {
  for (int code = 0; code < kDTypeCount; ++code) {
    if (dtypes::kChain.contains(DType(code)) && name == name_of(DType(code))) return DType(code);
  }
  fail("dtypes[", step, "] is ", name, ", but must be one of ", names_of(dtypes::kChain));
}

void cast_floordiv(Call& call, Tensor& x, std::vector<int64_t>& divisors,
                   std::vector<std::string>& names) {
  call.input(x, "x", dtypes::kChain);
  if (divisors.empty() || divisors.size() != names.size()) {
    fail("divisors has ", divisors.size(), " entries and dtypes has ", names.size(),
         ", but each step needs one of both, and there must be a step");
  }
  std::vector<DType> dtypes(names.size());
  for (size_t step = 0; step < names.size(); ++step) dtypes[step] = parse_dtype(names[step], step);
  call.run(ChainProblem{Plan(x.sizes), compile_chain(x.dtype, divisors, dtypes)}, x.sizes,
           dtypes.back());
}

void register_ops(torch::stable::detail::StableLibrary& library) {
  register_op<"cast_floordiv", cast_floordiv>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { register_ops(library); }

}  // namespace fusedops
