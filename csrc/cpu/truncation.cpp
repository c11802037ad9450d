// Top-k and top-p, with the weights of triton_kernels/truncation.py. Scores go into bins by their
// leading bits, and only the bin in which the cut falls is sorted.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/path.h"
#include "cpu/isa.h"
#include "cpu/run.h"
#include "cpu/threads.h"

namespace fusedops::cpu {
namespace {

constexpr int kBinShift = 18;

// In the order of the scores.
uint32_t key_of(float score) {
  const uint32_t size = std::bit_cast<uint32_t>(score) & 0x7FFFFFFF;
  return 0x80000000 + (score < 0 ? -size : size);
}

void truncate_row(const Truncation& problem, std::span<const float> scores, float* result) {
  const float top = problem.count ? 0 : std::ranges::max(scores);
  const auto weight_of = [&](float score) -> int64_t {
    if (problem.count) return 1;
    return score == -INFINITY ? 0 : (score < top ? std::exp(score - top) : 1) * kTruncationHeaviest;
  };
  std::vector<int64_t> bins(size_t{1} << (32 - kBinShift));
  for (float score : scores) bins[key_of(score) >> kBinShift] += weight_of(score);
  const int64_t total = std::reduce(bins.begin(), bins.end());
  int64_t allowed = problem.count
                        ? total - problem.count
                        : std::min<int64_t>(total * double(problem.dropped_share), total - 1);
  uint32_t cut = 0;
  while (bins[cut] <= allowed) allowed -= bins[cut++];

  std::vector<uint32_t> places;
  for (uint32_t at = 0; at < scores.size(); ++at) {
    const uint32_t bin = key_of(scores[at]) >> kBinShift;
    result[at] = bin < cut && !std::isnan(scores[at]) ? -INFINITY : scores[at];
    if (bin == cut && std::isfinite(scores[at])) places.push_back(at);
  }
  std::ranges::stable_sort(places, {}, [&](uint32_t at) { return scores[at]; });
  for (uint32_t at : places) {
    const bool stays = problem.count ? scores[at] == scores[places[allowed]]
                                     : (allowed -= weight_of(scores[at])) < 0;
    if (stays) break;
    result[at] = -INFINITY;
  }
}

}  // namespace

void run(const Truncation& problem) {
  record(chosen_path(), "truncate");
  share_among_threads(problem.rows, problem.rows * problem.length, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      truncate_row(problem, {problem.scores + row * problem.row_stride, size_t(problem.length)},
                   problem.result + row * problem.length);
    }
  });
}

}  // namespace fusedops::cpu
