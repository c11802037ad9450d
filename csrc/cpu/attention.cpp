// Attention in float32. A thread takes a head of keys with all the queries that share it, and goes
// through the keys in blocks that stay in the cache.
#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/isa.h"
#include "cpu/run.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

constexpr int kFloat32 = code_of(DType::Float32);
constexpr int64_t kBlock = 32;
constexpr float kLowest = std::numeric_limits<float>::lowest();

int64_t length_of(const Attention& problem, int64_t batch) {
  return std::clamp<int64_t>(problem.lengths[batch * problem.length_stride], 0, kAttendLongest);
}

// A softmax so far: its largest score, and the sum of the weights relative to that.
struct Softmax {
  float top = kLowest, total = 0;
};

class HeadAttention {
 public:
  HeadAttention(const Attention& problem, const Ring& ring, const Kernels& kernels)
      : problem_(problem),
        ring_(ring),
        kernels_(kernels),
        size_(width_of(problem.dtype)),
        softmaxes_(problem.group * problem.tokens),
        queries_(softmaxes_.size() * problem.key_width),
        sums_(softmaxes_.size() * problem.value_width),
        staged_keys_(kBlock * problem.key_width),
        staged_values_(kBlock * problem.value_width) {}

  void run(int64_t batch, int64_t key_head) {
    batch_ = batch, key_head_ = key_head, length_ = length_of(problem_, batch);
    write_new_tokens();
    start_queries();
    const int64_t end = length_ + problem_.tokens;
    int64_t first = std::max<int64_t>({length_ - problem_.window + 1, end - ring_.room, 0});
    for (int64_t count; first < end; first += count) {
      count = std::min({kBlock, end - first, ring_.room - first % ring_.room});
      add_block(first, count);
    }
    finish_queries();
  }

 private:
  std::byte* slot_of(std::byte* cache, int64_t width, int64_t position) const {
    const int64_t head = batch_ * problem_.key_heads + key_head_;
    return cache + (head * ring_.room + position % ring_.room) * width * size_;
  }

  int64_t head_of(size_t query) const {
    return key_head_ * problem_.group + query % problem_.group;
  }
  int64_t token_of(size_t query) const { return query / problem_.group; }

  void write_new_tokens() const {
    for (int64_t token = 0; token < problem_.tokens; ++token) {
      std::memcpy(slot_of(ring_.keys, problem_.key_width, length_ + token),
                  problem_.k.row(batch_, key_head_, token), problem_.key_width * size_);
      std::memcpy(slot_of(ring_.values, problem_.value_width, length_ + token),
                  problem_.v.row(batch_, key_head_, token), problem_.value_width * size_);
    }
  }

  void start_queries() {
    std::ranges::fill(sums_, 0);
    for (size_t query = 0; query < softmaxes_.size(); ++query) {
      kernels_.convert[code_of(problem_.dtype)][kFloat32](
          problem_.q.row(batch_, head_of(query), token_of(query)),
          &queries_[query * problem_.key_width], problem_.key_width);
      softmaxes_[query] = {};
      if (problem_.sinks) {
        const std::byte* sink = problem_.sinks + head_of(query) * width_of(problem_.sinks_dtype);
        softmaxes_[query] = {
            std::max<float>(read_scalar(sink, problem_.sinks_dtype, false), kLowest), 1};
      }
    }
  }

  FloatRows as_floats(std::byte* cache, int64_t width, int64_t first, int64_t count,
                      float* staging) {
    const std::byte* stored = slot_of(cache, width, first);
    if (problem_.dtype == DType::Float32)
      return {reinterpret_cast<const float*>(stored), count, width};
    kernels_.convert[code_of(problem_.dtype)][kFloat32](stored, staging, count * width);
    return {staging, count, width};
  }

  bool sees(size_t query, int64_t position) const {
    const int64_t age = length_ + token_of(query) - position;
    const bool is_padding = position < ring_.mask_length &&
                            ring_.mask[batch_ * ring_.mask_length + position] == std::byte{0};
    return age >= 0 && age < problem_.window && !is_padding;
  }

  void add_block(int64_t first, int64_t count) {
    const FloatRows keys =
        as_floats(ring_.keys, problem_.key_width, first, count, staged_keys_.data());
    const FloatRows values =
        as_floats(ring_.values, problem_.value_width, first, count, staged_values_.data());
    for (size_t query = 0; query < softmaxes_.size(); ++query) {
      Softmax& softmax = softmaxes_[query];
      float scores[kBlock], top = softmax.top;
      kernels_.products->dot_rows(keys, &queries_[query * problem_.key_width], scores);
      for (int64_t at = 0; at < count; ++at) {
        float score = scores[at] * problem_.scale;
        if (problem_.cap > 0) score = problem_.cap * std::tanh(score / problem_.cap);
        scores[at] = sees(query, first + at) ? score : -INFINITY;
        top = std::max(top, scores[at]);
      }
      const float shrink = std::exp(softmax.top - top);
      softmax = {top, softmax.total * shrink};
      for (int64_t at = 0; at < count; ++at)
        softmax.total += scores[at] = std::exp(scores[at] - top);
      kernels_.products->add_rows(values, scores, shrink, &sums_[query * problem_.value_width]);
    }
  }

  void finish_queries() {
    for (size_t query = 0; query < softmaxes_.size(); ++query) {
      const std::span sums(&sums_[query * problem_.value_width], problem_.value_width);
      const float total = softmaxes_[query].total;
      for (float& sum : sums) sum /= total == 0 ? 1 : total;
      kernels_.convert[kFloat32][code_of(problem_.dtype)](
          sums.data(), problem_.result.row(batch_, head_of(query), token_of(query)), sums.size());
    }
  }

  const Attention& problem_;
  const Ring& ring_;
  const Kernels& kernels_;
  const int size_;  // of an element
  std::vector<Softmax> softmaxes_;
  std::vector<float> queries_, sums_, staged_keys_, staged_values_;
  int64_t batch_ = 0, key_head_ = 0, length_ = 0;
};

}  // namespace

void run(const Attention& problem) {
  const Path path = chosen_path();
  record(path, "attend");
  const Ring& ring = problem.place ? *reinterpret_cast<const Ring*>(problem.place) : problem.ring;
  const int64_t heads = problem.batch * problem.key_heads;
  const int64_t seen =
      std::min({length_of(problem, 0) + problem.tokens, problem.window, ring.room});
  const int64_t per_key =
      problem.group * problem.tokens * (problem.key_width + problem.value_width);
  share_among_threads(heads, heads * seen * per_key, [&](int64_t begin, int64_t end) {
    HeadAttention attention(problem, ring, kernels_of(path));
    for (int64_t head = begin; head < end; ++head) {
      attention.run(head / problem.key_heads, head % problem.key_heads);
    }
  });
}

}  // namespace fusedops::cpu
