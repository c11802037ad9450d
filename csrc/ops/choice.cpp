// Private ops that choose among scores: a replayed mixture's router, and top-k or top-p.
#include "core/choice.h"

#include "ops/norm.h"

namespace fusedops {
namespace {

void check_is_matrix(const Tensor& tensor) {
  if (tensor.rank() != 2 || tensor.numel == 0) {
    fail(tensor.name, " has shape ", tensor.sizes, ", but must be a matrix with elements");
  }
}

// `topk` of `linear(x, weight, bias)`, or of its softmax in float32.
void choose_experts(Call& call, Tensor& x, Tensor& weight, OptionalTensor& bias, Tensor& arrivals,
                    int64_t& chosen, bool& takes_softmax) {
  call.input(x, "x", dtypes::kFloats);
  weight.inspect("weight");
  check_is_matrix(x), check_is_matrix(weight);
  const int64_t tokens = x.sizes[0], columns = x.sizes[1], experts = weight.sizes[0];
  if (chosen < 1 || chosen > experts) fail("chosen is ", chosen, ", but must be 1 to ", experts);
  call.input(arrivals, "arrivals", DTypeSet(DType::Int32));
  check_contiguous(arrivals);
  if (arrivals.numel != tokens) fail("arrivals needs an element for each of ", tokens, " tokens");
  const int64_t of_weight[] = {experts, columns}, shape[] = {tokens, chosen};
  ExpertChoice problem{
      .dtype = x.dtype,
      .tokens = tokens,
      .experts = experts,
      .columns = columns,
      .chosen = chosen,
      .x = checked_operand(call, x, "x", x, x.sizes),
      .weight = checked_operand(call, weight, "weight", x, of_weight),
      .bias = bias ? checked_operand(call, *bias, "bias", x, {&experts, 1}) : nullptr,
      .takes_softmax = takes_softmax,
      .arrivals = arrivals.data};
  call.prepare(shape, takes_softmax ? DType::Float32 : x.dtype);
  call.prepare(shape, DType::Int64);
  problem.scores = call.out(0).data, problem.ids = call.out(1).data;
  call.dispatch_to_triton(problem);
  call.require_kernel();
}

void truncate(Call& call, Tensor& scores, int64_t count, double dropped_share) {
  call.input(scores, "scores", DTypeSet(DType::Float32));
  check_is_matrix(scores);
  const int64_t length = scores.sizes[1];
  if (length > kTruncationLongest || (length > 1 && scores.strides[1] != 1)) {
    fail("the rows of scores must be contiguous, and at most 2^24 long");
  }
  if (scores.sizes[0] >= INT32_MAX / kTruncationPrograms) fail("scores has too many rows");
  call.prepare(scores.sizes, DType::Float32);
  call.dispatch(Truncation{.rows = scores.sizes[0],
                           .length = length,
                           .row_stride = scores.strides[0],
                           .scores = reinterpret_cast<const float*>(scores.data),
                           .result = reinterpret_cast<float*>(call.out().data),
                           .count = std::min(count, length),
                           .dropped_share = float(dropped_share)});
  call.require_kernel();
}

// Each row's k largest scores and their ties stay. The others become -inf.
void top_k(Call& call, Tensor& scores, int64_t& k) {
  if (k < 1) fail("k is ", k, ", but must be positive");
  truncate(call, scores, k, 0);
}

// The lowest become -inf, as long as their probabilities add up to no more than 1 - p. One stays.
void top_p(Call& call, Tensor& scores, double& p) {
  if (!(p >= 0 && p <= 1)) fail("p must be from 0 to 1");
  truncate(call, scores, 0, 1 - p);
}

void register_ops(torch::stable::detail::StableLibrary& library) {
  register_without_out<"choose_experts", choose_experts, 2>(library);
  register_without_out<"top_k", top_k>(library);
  register_without_out<"top_p", top_p>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(_fusedops, CPU, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(_fusedops, CUDA, library) { register_ops(library); }

}  // namespace fusedops
