// What every op does around its own checks: get the output, pick a back end, talk to the
// dispatcher.
#pragma once

#include <torch/csrc/stable/library.h>

#include <tuple>

#include "core/boxing.h"
#include "core/checks.h"
#include "core/layout.h"
#include "core/path.h"
#include "cpu/run.h"
#include "cuda/run.h"

namespace fusedops {

using OptionalTensor = std::optional<Tensor>;
using OptionalDType = std::optional<DType>;

// The keywords of an `.out` overload.
using OutNames = std::array<const char*, 3>;
inline constexpr OutNames kUsualOuts = {"out", "out_scales", "out_zero_points"};

class Call {
 public:
  // Takes the tensors that an `.out` overload was given.
  Call(const StableIValue* outs, size_t count) {
    for (size_t index = 0; index < count; ++index) outs_[index] = Box<Tensor>::take(outs[index]);
  }

  // Registers a tensor argument. The first one decides the device and leads the result's strides.
  void input(Tensor& tensor, std::string_view name, DTypeSet dtypes);

  // The same for a scale or zero point, which may also be a 0-dim CPU tensor, as in eager.
  void parameter(Tensor& tensor, std::string_view name, DTypeSet dtypes);

  // Declares a write to an argument, once all inputs are registered.
  void writes_to(Tensor& tensor);

  // `out_dtype` if given, else the dtype of `out`, else the fallback. It must be a float.
  DType result_dtype(OptionalDType out_dtype, DType fallback) const;

  // Checks `out` or allocates the result, and fills it. Its strides follow the first `leaders`
  // inputs.
  template <class Problem>
  void run(Problem&& problem, Ints shape, DType dtype, size_t leaders = 1) {
    if (prepare(shape, dtype, leaders)) run_prepared(problem);
  }

  // The first half of `run`, once per result. False if it is empty. With no leaders it is
  // contiguous.
  bool prepare(Ints shape, DType dtype, size_t leaders = 0);

  template <class Problem>
  void run_prepared(Problem& problem) {
    problem.plan.bind(kOut, out());
    problem.plan.bind(kInput, *inputs_[0]);
    problem.plan.simplify();
    dispatch(problem);
  }

  template <class Problem>
  void dispatch(const Problem& problem) {
    const Path path = forced_path();
    if (path == Path::Reference) {
      needs_reference_ = true;
    } else if (out().device.is_cpu() && path != Path::Interpreter) {
      cpu::submit(problem);
    } else {
      needs_reference_ = !cuda::run(problem, out().device.index);
    }
  }

  // Whether the back end that `dispatch` would choose takes the problem.
  bool has_kernel_for(const auto& problem) {
    const Path path = forced_path();
    if (path == Path::Reference) return false;
    return out().device.is_cpu() && path != Path::Interpreter
               ? cpu::takes(problem)
               : cuda::takes(problem, out().device.index);
  }

  bool runs_triton() {
    const Path path = forced_path();
    return out().device.is_cpu() ? path == Path::Interpreter : path != Path::Reference;
  }

  // For a problem that the CPU has no kernel for.
  void dispatch_to_triton(const auto& problem) {
    const int device = out().device.index;
    needs_reference_ =
        !(runs_triton() && cuda::takes(problem, device) && cuda::run(problem, device));
  }

  // Leaves the result to the op's Python side.
  void use_reference() { needs_reference_ = true; }

  // Ends a private op, which has no reference. Its caller has other ways.
  void require_kernel() const {
    if (needs_reference_) fail("no kernel takes this call here");
  }

  void inspect_outs(const OutNames& names);
  bool needs_reference() const { return needs_reference_; }
  bool has_out() const { return outs_[0].has_value(); }
  Tensor& out(size_t index = 0) { return *outs_[index]; }

 private:
  void claim(Tensor& out, Ints shape, DType dtype);

  std::array<std::optional<Tensor>, 3> outs_;
  size_t prepared_ = 0;
  std::array<const Tensor*, kLinearMembers*(kSlotCount + 1) + 5> inputs_{};
  size_t input_count_ = 0;
  bool needs_reference_ = false;
};

template <size_t kLength>
struct OpName {
  constexpr OpName(const char (&name)[kLength]) { std::copy_n(name, kLength, text); }
  char text[kLength];
};

template <size_t... kResult, class... Arguments>
void run_op(const char* name, void (*op)(Call&, Arguments&...), StableIValue* stack,
            const OutNames* outs, std::index_sequence<kResult...>) {
  auto arguments = [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    return std::tuple<Arguments...>{Box<Arguments>::take(stack[kAt])...};
  }(std::index_sequence_for<Arguments...>());
  Call call(stack + sizeof...(Arguments), outs ? sizeof...(kResult) : 0);
  try {
    if (outs) call.inspect_outs(*outs);
    std::apply([&](Arguments&... values) { op(call, values...); }, arguments);
    if (call.needs_reference()) {
      record(Path::Reference, name);
      std::apply([&](Arguments&... values) { call_python(name, values..., call.out(kResult)...); },
                 arguments);
    }
  } catch (const Error& error) {
    throw std::runtime_error(concat(name, ": ", error.what()));
  }
  ((stack[kResult] = Box<AtenTensorHandle>::make(call.out(kResult).release())), ...);
}

// Registers an op whose schema fusedops/_ops defines. One that writes to an argument has no `.out`.
template <OpName kName, auto kOp, size_t kResults = 1>
void register_without_out(torch::stable::detail::StableLibrary& library) {
  library.impl(kName.text, [](StableIValue* stack, uint64_t, uint64_t) {
    run_op(kName.text, kOp, stack, nullptr, std::make_index_sequence<kResults>());
  });
}

// Registers both overloads.
template <OpName kName, auto kOp, size_t kResults = 1, const OutNames& kOuts = kUsualOuts>
void register_op(torch::stable::detail::StableLibrary& library) {
  register_without_out<kName, kOp, kResults>(library);
  library.impl(concat(kName.text, ".out").c_str(), [](StableIValue* stack, uint64_t, uint64_t) {
    run_op(kName.text, kOp, stack, &kOuts, std::make_index_sequence<kResults>());
  });
}

}  // namespace fusedops
