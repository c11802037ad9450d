#include "core/tape.h"

namespace fusedops {

void Tape::begin_call(std::span<const Place> results) {
  current_ = this, places_ = results, is_spoiled_ = false;
}

void Tape::end_call(bool is_wanted) {
  current_ = nullptr;
  if (is_wanted && !is_spoiled_) {
    kept_kernels_ = kernels_.size(), kept_temporaries_ = temporaries_.size();
  }
  kernels_.resize(kept_kernels_);
  temporaries_.erase(temporaries_.begin() + kept_temporaries_, temporaries_.end());
}

std::byte* Tape::take_place(int64_t bytes) {
  if (places_.empty() || places_[0].bytes != bytes) return nullptr;
  std::byte* const data = places_[0].data;
  places_ = places_.subspan(1);
  return data;
}

}  // namespace fusedops
