// Launches triton_kernels/router.py and truncation.py.
#include "cuda/launch.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

// Each token reads the whole weight again. For more, a dense product is quicker.
constexpr int64_t kMostRoutedTokens = 64;

}  // namespace

bool takes(const ExpertChoice& problem, int) {
  return problem.dtype != DType::Float32 && problem.tokens <= kMostRoutedTokens &&
         problem.experts <= kMostExperts && problem.chosen <= kMostChosenExperts &&
         problem.columns % 8 == 0 && problem.columns < INT32_MAX / 2;
}

bool run(const ExpertChoice& problem, int device) {
  Launches launches(device);
  const auto launch = launches.add(ChooseExperts{.dtype = name_of(problem.dtype)});
  if (!launch) return false;
  const int64_t count = problem.tokens * problem.experts;
  const Tensor logits = allocate_workspace(count, problem.dtype, device);
  launch.fill(count, {.scores = problem.scores,
                      .ids = problem.ids,
                      .tokens = problem.x,
                      .weight = problem.weight,
                      .bias = problem.bias,
                      .logits = logits.data,
                      .arrivals = problem.arrivals,
                      .experts = problem.experts,
                      .columns = problem.columns,
                      .chosen = problem.chosen,
                      .takes_softmax = problem.takes_softmax});
  return launches.start();
}

bool run(const Truncation& problem, int device) {
  Launches launches(device);
  const int64_t programs = problem.rows * kTruncationPrograms;
  const Tensor tops = allocate_workspace(programs, DType::Float32, device);
  const Tensor findings =
      allocate_workspace(programs * kTruncationRounds * kTruncationWords, DType::Int64, device);
  for (int64_t round = problem.count > 0; round < kTruncationRounds; ++round) {
    const LaunchOf<Truncate> launch = launches.add(Truncate{});
    if (!launch) return false;
    launch.fill(programs, {.result = problem.result,
                           .scores = problem.scores,
                           .row_stride = problem.row_stride,
                           .length = problem.length,
                           .count = problem.count,
                           .dropped_share = problem.dropped_share,
                           .round = round,
                           .tops = tops.data,
                           .findings = findings.data});
  }
  return launches.start();
}

}  // namespace fusedops::cuda
