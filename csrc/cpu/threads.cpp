#include "cpu/threads.h"

#include <sched.h>
#include <torch/csrc/stable/c/shim.h>

#include <exception>
#include <utility>

#include "core/layout.h"
#include "cpu/scratch.h"

namespace fusedops::cpu {
namespace {

constexpr int64_t kElementsPerThread = 32768;   // fewer do not repay waking a thread
constexpr int64_t kElementsPerPiece = 1 << 16;  // fewer do not repay asking for the next piece
constexpr int kSpinsPerYield = 256;

using RangeWork = Work<int64_t, int64_t>;

void in_torch_threads(int64_t items, int64_t least, RangeWork work) {
  const auto call = [](int64_t begin, int64_t end, void* work) {
    (*static_cast<RangeWork*>(work))(begin, end);
  };
  check_torch(torch_parallel_for(0, items, least, call, &work));
}

// It yields now and then, as the thread that it waits for may need this core.
void spin_until(auto is_ready) {
  for (unsigned spins = 1; !is_ready(); ++spins) {
    if (spins % kSpinsPerYield == 0) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// One thread leads. It waits only for the shares that others have claimed, so a helper that is
// late, or never comes, holds nothing up.
class Team {
 public:
  explicit Team(int64_t size) : size_(size) {}

  void share(int64_t items, int64_t least, RangeWork work) {
    work_ = &work, items_ = items, share_ = std::max(least, ceil_div(items, size_));
    unfinished_ = ceil_div(items, share_);
    unclaimed_ = ceil_div(items, share_);
    take_shares();
    spin_until([&] { return unfinished_ == 0; });
    if (has_failed_.exchange(false)) fail(error_);
  }

  void help() {
    spin_until([&] {
      take_shares();
      return is_dismissed_.load();
    });
  }

  void dismiss() { is_dismissed_ = true; }

 private:
  void take_shares() {
    for (int64_t share; unclaimed_ > 0 && (share = --unclaimed_) >= 0; --unfinished_) {
      try {
        (*work_)(share* share_, std::min((share + 1) * share_, items_));
      } catch (const std::exception& error) {
        if (!has_failed_.exchange(true)) error_ = error.what();
      }
    }
  }

  const int64_t size_;
  const RangeWork* work_ = nullptr;
  int64_t items_ = 0, share_ = 0;
  std::string error_;  // an exception_ptr would need a newer libstdc++ than torch does
  std::atomic<bool> has_failed_ = false, is_dismissed_ = false;
  alignas(64) std::atomic<int64_t> unclaimed_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
};

thread_local Team* led_team = nullptr;

// Sets the team that this thread leads, for a scope.
struct Leading {
  explicit Leading(Team* team) : before(std::exchange(led_team, team)) {}
  ~Leading() { led_team = before; }
  Team* const before;
};

}  // namespace

int64_t thread_count() {
  uint32_t count = 1;
  check_torch(torch_get_num_threads(&count));
  return count;
}

void share_among_threads(int64_t items, int64_t elements, RangeWork work) {
  if (elements <= kElementsPerThread || items == 1) return work(0, items);
  const int64_t least = ceil_div(kElementsPerThread, elements / items);
  const Leading none(nullptr);  // work is not shared a second time
  none.before ? none.before->share(items, least, work) : in_torch_threads(items, least, work);
}

void share_in_portions(int64_t items, int64_t elements, int64_t pieces,
                       Work<const Portions&> work) {
  const int64_t worthwhile = std::min(items, elements / kElementsPerThread);
  const int64_t count = worthwhile > 1 ? std::min(worthwhile, thread_count()) : 1;
  const Scratch<Portions::Share> shares(count);
  for (int64_t at = 0; at < count; ++at) {
    new (&shares[at]) Portions::Share{items * at / count, items * (at + 1) / count};
  }
  pieces = std::min(pieces, elements / count / kElementsPerPiece + 1);
  const int64_t size = count > 1 ? ceil_div(items, count * pieces) : items;
  share_among_threads(count, elements,
                      [&](int64_t first, int64_t) { work({shares.data(), count, first, size}); });
}

void with_threads_awake(Work<> kernels) {
  const int64_t size = thread_count();
  Team team(size);
  std::string error;  // torch would drop its text
  in_torch_threads(size, 1, [&](int64_t begin, int64_t) {
    if (begin > 0) return team.help();
    try {
      const Leading leading(&team);
      kernels();
    } catch (const std::exception& thrown) {
      error = thrown.what();
    }
    team.dismiss();
  });
  if (!error.empty()) fail(error);
}

}  // namespace fusedops::cpu
