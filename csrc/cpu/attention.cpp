// Attention in float32. A thread takes a stretch of one head's keys with all the queries that share
// them. The stretches depend on the length alone, so the bits do not depend on the threads.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/isa.h"
#include "cpu/run.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace fusedops::cpu {
namespace {

constexpr int kFloat32 = code_of(DType::Float32);
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int64_t kShortestStretch = 128;
constexpr int64_t kMostStretches = 16;
constexpr int64_t kMostPartialSums = 1024;  // more queries than this have work for all threads

int64_t length_of(const Attention& problem, int64_t batch) {
  return std::clamp<int64_t>(problem.lengths[batch * problem.length_stride], 0, kAttendLongest);
}

int64_t most_seen(const Attention& problem, const Ring& ring) {
  int64_t longest = 0;
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    longest = std::max(longest, length_of(problem, batch));
  }
  return std::min({longest + problem.tokens, problem.window + problem.tokens, ring.room});
}

int64_t in_vectors(int64_t width) { return ceil_div(width, 16) * 16; }

// One head of keys, in one row of the batch.
class Head {
 public:
  Head(const Attention& problem, const Ring& ring, const Kernels& kernels, int64_t number)
      : problem_(problem),
        ring_(ring),
        kernels_(kernels),
        size_(width_of(problem.dtype)),
        count_(problem.group * problem.tokens),
        number_(number),
        batch_(number / problem.key_heads),
        key_head_(number % problem.key_heads),
        length_(length_of(problem, batch_)) {}

  void write_new_tokens() const {
    for (int64_t token = 0; token < problem_.tokens; ++token) {
      std::memcpy(entry_of(ring_.keys, problem_.key_width, length_ + token),
                  problem_.k.row(batch_, key_head_, token), problem_.key_width * size_);
      std::memcpy(entry_of(ring_.values, problem_.value_width, length_ + token),
                  problem_.v.row(batch_, key_head_, token), problem_.value_width * size_);
    }
  }

  // Fills a Query for each of the head's, and `sums` with what those point to.
  void attend(int64_t stretch, int64_t stretches, Query* queries, float* sums) const {
    const int64_t key_width = in_vectors(problem_.key_width);
    const int64_t value_width = in_vectors(problem_.value_width);
    const Scratch<float> values(count_ * key_width);
    std::fill_n(values.data(), count_ * key_width, 0);
    std::fill_n(sums, count_ * value_width, 0);
    for (int64_t at = 0; at < count_; ++at) {
      kernels_.convert[code_of(problem_.dtype)][kFloat32](
          problem_.q.row(batch_, head_of(at), token_of(at)), &values[at * key_width],
          problem_.key_width);
      queries[at] = {&values[at * key_width], sums + at * value_width, kLowest, 0};
      if (problem_.sinks && stretch == 0) {
        const std::byte* sink = problem_.sinks + head_of(at) * width_of(problem_.sinks_dtype);
        queries[at].top = std::max<float>(read_scalar(sink, problem_.sinks_dtype, false), kLowest);
        queries[at].total = 1;
      }
    }

    const int64_t last = length_ + problem_.tokens;
    const int64_t start = std::max<int64_t>({length_ - problem_.window + 1, last - ring_.room, 0});
    const int64_t end = start + (last - start) * (stretch + 1) / stretches;
    for (int64_t first = start + (last - start) * stretch / stretches, count; first < end;
         first += count) {
      count = std::min({KeyBlock::kMost, end - first, ring_.room - first % ring_.room});
      add_block(first, count, queries);
    }
  }

  // `queries` has those of each stretch in turn.
  void finish(int64_t stretches, Query* queries) const {
    const int64_t width = problem_.value_width;
    for (int64_t at = 0; at < count_; ++at) {
      Query& whole = queries[at];
      for (int64_t stretch = 1; stretch < stretches; ++stretch) {
        const Query& part = queries[stretch * count_ + at];
        const float top = std::max(whole.top, part.top);
        const float shrink = std::exp(whole.top - top), weight = std::exp(part.top - top);
        whole.top = top, whole.total = whole.total * shrink + part.total * weight;
        for (int64_t i = 0; i < width; ++i) {
          whole.sums[i] = whole.sums[i] * shrink + part.sums[i] * weight;
        }
      }
      const float total = whole.total == 0 ? 1 : whole.total;
      for (int64_t i = 0; i < width; ++i) whole.sums[i] /= total;
      kernels_.convert[kFloat32][code_of(problem_.dtype)](
          whole.sums, problem_.result.row(batch_, head_of(at), token_of(at)), width);
    }
  }

 private:
  std::byte* entry_of(std::byte* cache, int64_t width, int64_t position) const {
    return cache + (number_ * ring_.room + position % ring_.room) * width * size_;
  }

  int64_t head_of(int64_t query) const {
    return key_head_ * problem_.group + query % problem_.group;
  }
  int64_t token_of(int64_t query) const { return query / problem_.group; }

  void add_block(int64_t first, int64_t count, Query* queries) const {
    const auto before = [&](int64_t position) {  // a bit for each such key
      const int64_t keys = std::clamp<int64_t>(position - first, 0, count);
      return keys == 64 ? ~uint64_t{0} : (uint64_t{1} << keys) - 1;
    };
    uint64_t padding = 0;
    for (int64_t at = 0; at < std::min(count, ring_.mask_length - first); ++at) {
      padding |= uint64_t{ring_.mask[batch_ * ring_.mask_length + first + at] == std::byte{0}}
                 << at;
    }
    for (int64_t at = 0; at < count_; ++at) {
      const int64_t end = length_ + token_of(at) + 1;
      queries[at].visible = before(end) & ~before(end - problem_.window) & ~padding;
    }
    const KeyBlock block{entry_of(ring_.keys, problem_.key_width, first),
                         entry_of(ring_.values, problem_.value_width, first),
                         count,
                         problem_.key_width,
                         problem_.value_width,
                         problem_.scale,
                         problem_.cap};
    kernels_.products->attend[code_of(problem_.dtype)](block, queries, count_);
  }

  const Attention& problem_;
  const Ring& ring_;
  const Kernels& kernels_;
  const int size_;       // of an element
  const int64_t count_;  // of queries
  const int64_t number_, batch_, key_head_, length_;
};

}  // namespace

void run(const Attention& problem) {
  const Path path = chosen_path();
  record(path, "attend");
  const Ring& ring = problem.place ? *reinterpret_cast<const Ring*>(problem.place) : problem.ring;
  const auto head = [&](int64_t number) { return Head(problem, ring, kernels_of(path), number); };
  const int64_t heads = problem.batch * problem.key_heads, seen = most_seen(problem, ring);
  const int64_t per_head = problem.group * problem.tokens, width = in_vectors(problem.value_width);
  const int64_t work = heads * seen * per_head * (problem.key_width + problem.value_width);
  const int64_t stretches =
      std::min({seen / kShortestStretch, kMostStretches, kMostPartialSums / (heads * per_head)});

  if (stretches <= 1) {
    return share_among_threads(heads, work, [&](int64_t begin, int64_t end) {
      const Scratch<Query> queries(per_head);
      const Scratch<float> sums(per_head * width);
      for (int64_t number = begin; number < end; ++number) {
        const Head whole = head(number);
        whole.write_new_tokens();
        whole.attend(0, 1, queries.data(), sums.data());
        whole.finish(1, queries.data());
      }
    });
  }

  const Scratch<Query> queries(heads * stretches * per_head);
  const Scratch<float> sums(heads * stretches * per_head * width);
  for (int64_t number = 0; number < heads; ++number) head(number).write_new_tokens();
  share_in_portions(heads * stretches, work, 4, [&](const Portions& portions) {
    portions.for_each([&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) {
        head(at / stretches)
            .attend(at % stretches, stretches, &queries[at * per_head],
                    &sums[at * per_head * width]);
      }
    });
  });
  share_among_threads(heads, heads * stretches * per_head * width, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      head(number).finish(stretches, &queries[number * stretches * per_head]);
    }
  });
}

}  // namespace fusedops::cpu
