// Shares work among torch's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace fusedops::cpu {

// A reference to a lambda, where std::function would allocate a copy.
template <class... Arguments>
class Work {
 public:
  template <class Lambda>
  Work(const Lambda& lambda)
      : lambda_(&lambda), call_([](const void* lambda, Arguments... arguments) {
          (*static_cast<const Lambda*>(lambda))(arguments...);
        }) {}

  void operator()(Arguments... arguments) const { call_(lambda_, arguments...); }

 private:
  const void* lambda_;
  void (*call_)(const void*, Arguments...);
};

int64_t thread_count();

// Calls `work` once per thread with its range of `items`, which hold `elements` in all.
void share_among_threads(int64_t items, int64_t elements, Work<int64_t, int64_t> work);

// A thread's way to the items that no other has taken. It starts with its equal share, in order, so
// that what it prefetches is what it reads next.
struct Portions {
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Share* shares;
  int64_t count, first, size;

  void for_each(auto work) const {
    for (int64_t at = 0; at < count; ++at) {
      Share& share = shares[(first + at) % count];
      for (int64_t begin;
           share.next < share.end && (begin = share.next.fetch_add(size)) < share.end;) {
        work(begin, std::min(begin + size, share.end));
      }
    }
  }
};

// Calls `work` once per thread. Cores differ in speed, as when another program shares one, so each
// equal share is cut into up to `pieces`, and a quicker core takes more of those.
void share_in_portions(int64_t items, int64_t elements, int64_t pieces, Work<const Portions&> work);

// Runs `kernels` on this thread. Meanwhile torch's other threads stay awake, and take what it
// shares: waking them for each small kernel would take longer than the kernel.
void with_threads_awake(Work<> kernels);

}  // namespace fusedops::cpu
