// Runs the bytecode of a fused function: allocates its results and hands over to a back end.
#include "core/fused.h"

#include <algorithm>

#include "cpu/huge_pages.h"
#include "ops/call.h"

namespace fusedops {
namespace {

struct Layout {
  explicit Layout(WordReader& bytecode)
      : dtype(bytecode.dtype()), sizes(bytecode.list()), strides(bytecode.take(sizes.size())) {}

  bool describes(const Tensor& tensor) const {
    return tensor.dtype == dtype && std::ranges::equal(tensor.sizes, sizes) &&
           std::ranges::equal(tensor.strides, strides);
  }

  DType dtype;
  Ints sizes;
  Ints strides;
};

// No results mean that no kernel could run, and that Python has to.
std::vector<Tensor> run_bytecode(Tensor& words, std::vector<Tensor>& inputs, Ints integers,
                                 std::span<const double> reals) {
  words.inspect("the bytecode");
  if (words.dtype != DType::Int64 || !words.device.is_cpu() ||
      words.extent != words.numel * width_of(words.dtype)) {
    fail("the bytecode must be a dense int64 tensor on the CPU");
  }
  FusedProblem problem{.bytecode = WordReader({reinterpret_cast<int64_t*>(words.data),
                                               static_cast<size_t>(words.numel)})};
  WordReader& bytecode = problem.bytecode;
  const bool for_triton = bytecode.word();
  if (bytecode.word() != std::ssize(inputs) || inputs.empty())
    fail("the bytecode is for other inputs");
  problem.tensors.reserve(2 * inputs.size() + 2);
  for (Tensor& input : inputs) {
    input.inspect("an input");
    check_same_device(input, inputs[0]);
    if (!Layout(bytecode).describes(input)) fail("an input has another layout than its bytecode");
    problem.tensors.push_back(input.data);
  }
  problem.scalars = read_scalars(bytecode, integers, reals);

  const Device device = inputs[0].device;
  const Path path = forced_path();
  if (path == Path::Reference || for_triton != (!device.is_cpu() || path == Path::Interpreter)) {
    return {};
  }
  std::vector<Tensor> results;
  bool all_empty = true;
  for (int64_t left = bytecode.word(); left > 0; --left) {
    const Layout layout(bytecode);
    const Tensor& result =
        results.emplace_back(Tensor::allocate(layout.sizes, layout.strides, layout.dtype, device));
    if (device.is_cpu()) cpu::prefer_huge_pages(result.data, result.extent);
    problem.tensors.push_back(result.data);
    all_empty &= result.numel == 0;
  }
  if (all_empty) return results;
  if (!for_triton) {
    cpu::submit(problem);
  } else if (!cuda::run(problem, device.index)) {
    results.clear();
  }
  return results;
}

void run_boxed(StableIValue* stack, uint64_t, uint64_t) {
  Tensor words = Box<Tensor>::take(stack[0]);
  auto inputs = Box<std::vector<Tensor>>::take(stack[1]);
  const auto integers = Box<std::optional<std::vector<int64_t>>>::take(stack[2]);
  const auto reals = Box<std::optional<std::vector<double>>>::take(stack[3]);
  try {
    stack[0] = Box<std::vector<Tensor>>::make(run_bytecode(
        words, inputs, integers ? *integers : Ints(), reals ? *reals : std::span<const double>()));
  } catch (const Error& error) {
    throw std::runtime_error(concat("fuse: ", error.what()));
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(_fusedops, CPU, library) { library.impl("run_bytecode", run_boxed); }
STABLE_TORCH_LIBRARY_IMPL(_fusedops, CUDA, library) { library.impl("run_bytecode", run_boxed); }

}  // namespace fusedops
