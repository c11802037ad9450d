// attend, and the form of it that a replayed step calls. fusedops/_ops/attention.py has the same
// checks for other devices.
#include "core/attention.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "ops/norm.h"

namespace fusedops {
namespace {

using OptionalReal = std::optional<double>;
using OptionalInt = std::optional<int64_t>;

void check_rank(const Tensor& tensor, int64_t rank, const char* axes) {
  if (tensor.rank() != rank) fail(tensor.name, " has shape ", tensor.sizes, ", but must be ", axes);
}

void check_shape(const Tensor& tensor, std::initializer_list<int64_t> needed) {
  if (!std::ranges::equal(tensor.sizes, needed)) {
    fail(tensor.name, " has shape ", tensor.sizes, ", but needs ", Ints(needed));
  }
}

void admit_heads(Call& call, Tensor& tensor, std::string_view name, const Tensor& q) {
  call.input(tensor, name, dtypes::kFloats);
  check_rank(tensor, 4, "[batch, heads, tokens, width]");
  if (tensor.dtype != q.dtype)
    fail(name, " is ", name_of(tensor.dtype), ", but q is ", name_of(q.dtype));
}

bool is_contiguous(const Tensor& tensor) {
  int64_t stride = 1;
  for (int64_t axis = tensor.rank() - 1; axis >= 0; stride *= tensor.sizes[axis--]) {
    if (tensor.sizes[axis] > 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

// A call's problem, and contiguous copies of the inputs that kernels cannot read as they are.
class Operands {
 public:
  Operands(Call& call, Tensor& q, Tensor& k, Tensor& v, Tensor& length, OptionalTensor& sinks)
      : call_(call), q_(q), k_(k), v_(v), sinks_(sinks) {
    admit_heads(call, q, "q", q);
    admit_heads(call, k, "k", q);
    admit_heads(call, v, "v", q);
    const int64_t batch = q.sizes[0], heads = q.sizes[1], key_heads = k.sizes[1];
    check_shape(k, {batch, key_heads, q.sizes[2], q.sizes[3]});
    check_shape(v, {batch, key_heads, q.sizes[2], v.sizes[3]});
    if (key_heads == 0 || heads < key_heads || heads % key_heads != 0) {
      fail("q has ", heads, " heads, but needs a multiple of the ", key_heads, " of k");
    }
    if (q.sizes[3] == 0 || v.sizes[3] == 0) fail("the heads of q, k and v must not be empty");
    call.input(length, "length", DTypeSet(DType::Int64));
    if (length.rank() != 0) check_shape(length, {batch});
    if (sinks) {
      call.input(*sinks, "sinks", dtypes::kFloats);
      check_shape(*sinks, {heads});
    }
    problem = {.dtype = q.dtype,
               .batch = batch,
               .key_heads = key_heads,
               .group = heads / key_heads,
               .tokens = q.sizes[2],
               .key_width = q.sizes[3],
               .value_width = v.sizes[3],
               .lengths = reinterpret_cast<const int64_t*>(length.data),
               .length_stride = length.rank() ? length.strides[0] : 0};
  }

  void set_scoring(OptionalReal scale, OptionalInt window, OptionalReal softcap) {
    if (window && *window < 1) fail("window is ", *window, ", but must be positive");
    if (softcap && !(std::isnormal(float(*softcap)) && *softcap > 0)) {
      fail("softcap must be positive and finite");
    }
    problem.scale = scale.value_or(1 / std::sqrt(problem.key_width));
    problem.cap = softcap.value_or(0);
    problem.window = std::min(window.value_or(kAttendLongest), kAttendLongest);
  }

  // The angles are [batch or 1, tokens, half or twice that].
  void set_rotation(Tensor& cosines, Tensor& sines, int64_t half) {
    cosines.inspect("cosines");
    check_rank(cosines, 3, "[batch, tokens, angles]");
    if (half <= 0 || half % 8 != 0 || half > problem.key_width / 2) {
      fail("half is ", half, ", but must be a multiple of 8 within half a head");
    }
    const int64_t angles = cosines.sizes[2] == half ? half : 2 * half;
    const int64_t shape[] = {cosines.sizes[0] == 1 ? 1 : problem.batch, problem.tokens, angles};
    const int64_t row_bytes = angles * width_of(problem.dtype);
    problem.rotation = {.cosines = checked_operand(call_, cosines, "cosines", q_, shape),
                        .sines = checked_operand(call_, sines, "sines", q_, shape),
                        .batch_stride = shape[0] == 1 ? 0 : problem.tokens * row_bytes,
                        .token_stride = row_bytes,
                        .half = half,
                        .angles = angles};
  }

  // Allocates the result. False if it is empty.
  bool prepare() {
    shape_ = {problem.batch, problem.tokens, q_.sizes[1], problem.value_width};
    if (!call_.prepare(shape_, problem.dtype)) return false;
    problem.result = heads_of(call_.out());
    std::swap(problem.result.head_stride, problem.result.token_stride);
    problem.q = in_vectors(q_), problem.k = in_vectors(k_), problem.v = in_vectors(v_);
    if (sinks_) problem.sinks = contiguous(*sinks_).data, problem.sinks_dtype = sinks_->dtype;
    return true;
  }

  const Tensor& contiguous(const Tensor& tensor) {
    return is_contiguous(tensor) ? tensor : copy_of(tensor);
  }

  Attention problem;

 private:
  static Heads heads_of(const Tensor& tensor) {
    const auto stride = [&](int axis) {
      return tensor.sizes[axis] > 1 ? tensor.strides[axis] * width_of(tensor.dtype) : 0;
    };
    return {tensor.data, stride(0), stride(1), stride(2)};
  }

  Heads in_vectors(const Tensor& tensor) {
    const Heads heads = heads_of(tensor);
    const intptr_t offsets = reinterpret_cast<intptr_t>(heads.data) | heads.batch_stride |
                             heads.head_stride | heads.token_stride;
    return tensor.strides[3] == 1 && offsets % 16 == 0 ? heads : heads_of(copy_of(tensor));
  }

  const Tensor& copy_of(const Tensor& tensor) {
    Tensor& copy = copies_.emplace_back(allocate_like(tensor));
    copy.copy_from(tensor);
    return copy;
  }

  Call& call_;
  const Tensor &q_, &k_, &v_;
  const OptionalTensor& sinks_;
  std::array<int64_t, 4> shape_;
  std::deque<Tensor> copies_;
};

void attend(Call& call, Tensor& q, Tensor& k, Tensor& v, Tensor& keys, Tensor& values,
            Tensor& length, OptionalTensor& mask, OptionalTensor& sinks, OptionalReal& scale,
            OptionalInt& window, OptionalReal& softcap) {
  Operands operands(call, q, k, v, length, sinks);
  Attention& problem = operands.problem;
  admit_heads(call, keys, "keys", q);
  admit_heads(call, values, "values", q);
  const int64_t room = keys.sizes[2];
  check_shape(keys, {problem.batch, problem.key_heads, room, problem.key_width});
  check_shape(values, {problem.batch, problem.key_heads, room, problem.value_width});
  if (room < problem.tokens || room > kAttendLongest) {
    fail("keys has room for ", room, " tokens, but needs ", problem.tokens, " to 2^30");
  }
  if (mask) {
    call.input(*mask, "mask", DTypeSet(DType::Bool));
    check_rank(*mask, 2, "[batch, positions]");
    check_shape(*mask, {problem.batch, std::min(mask->sizes[1], kAttendLongest)});
  }
  operands.set_scoring(scale, window, softcap);
  call.writes_to(keys);
  call.writes_to(values);
  if (!operands.prepare()) return;

  problem.ring = {.keys = keys.data, .values = values.data, .room = room};
  if (mask)
    problem.ring.mask = operands.contiguous(*mask).data, problem.ring.mask_length = mask->sizes[1];
  const bool has_kernel =
      is_contiguous(keys) && is_contiguous(values) && call.has_kernel_for(problem);
  has_kernel ? call.dispatch(problem) : call.use_reference();
}

// The cache is named by a `place`, so a CUDA graph of this call follows it when it grows or is
// exchanged. The caller answers for the addresses in it. On a GPU it can also put q and k through
// a norm and RoPE.
void attend_at(Call& call, Tensor& q, Tensor& k, Tensor& v, Tensor& place, Tensor& arrivals,
               Tensor& length, OptionalTensor& sinks, OptionalReal& scale, OptionalInt& window,
               OptionalReal& softcap, OptionalTensor& cosines, OptionalTensor& sines, int64_t& half,
               OptionalTensor& query_weight, OptionalTensor& key_weight, double& epsilon,
               double& added, bool& rounds_first) {
  Operands operands(call, q, k, v, length, sinks);
  Attention& problem = operands.problem;
  if (cosines && sines) {
    operands.set_rotation(*cosines, *sines, half);
    problem.query_norm = checked_norm(call, q, query_weight, epsilon, added, rounds_first);
    problem.key_norm = checked_norm(call, k, key_weight, epsilon, added, rounds_first);
  } else if (cosines || sines || query_weight || key_weight) {
    fail("a rotation needs both cosines and sines, and a norm needs a rotation");
  }
  call.input(place, "place", DTypeSet(DType::Int64));
  call.input(arrivals, "arrivals", DTypeSet(DType::Int32));
  check_shape(place, {sizeof(Ring) / sizeof(int64_t)});
  check_shape(arrivals, {problem.batch, q.sizes[1], problem.tokens});
  check_contiguous(place), check_contiguous(arrivals);
  operands.set_scoring(scale, window, softcap);
  if (!operands.prepare()) return;

  problem.place = place.data, problem.arrivals = arrivals.data;
  const bool has_kernel = call.has_kernel_for(problem);
  if (has_kernel) call.dispatch(problem);
  if (!has_kernel || call.needs_reference()) {
    fail("no kernel takes ", name_of(q.dtype), " heads of ", problem.key_width, " here");
  }
}

void register_ops(torch::stable::detail::StableLibrary& library) {
  register_without_out<"attend", attend>(library);
}

void register_private_ops(torch::stable::detail::StableLibrary& library) {
  register_without_out<"attend_at", attend_at>(library);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { register_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(_fusedops, CPU, library) { register_private_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(_fusedops, CUDA, library) { register_private_ops(library); }

}  // namespace fusedops
