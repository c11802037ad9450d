#include "cuda/launch.h"

#include "core/boxing.h"
#include "cuda/driver.h"

namespace fusedops::cuda {

// Triton's scratch pointers come last, and stay null.
Launch::Launch(const Kernel& kernel) : kernel(kernel), buffer_(kernel.parameter_bytes) {}

void Launch::fail_mismatch() const {
  fail("parameter ", count_, " of the kernel ", kernel.variant,
       " is not what the library passes; reinstall fusedops");
}

void Launch::start(int device) {
  record(kernel.path, kernel.variant);
  if (kernel.path == Path::Interpreter) {
    call_python("interpret", kernel.variant, programs,
                std::vector<int64_t>(buffer_.begin(), buffer_.end()));
  } else {
    const bool is_lone = kernel.lone_shared_bytes && programs <= multiprocessors_of(device);
    launch_function(device, kernel.function, programs, kernel.threads,
                    is_lone ? kernel.lone_shared_bytes : kernel.shared_bytes, kernel.starts_early,
                    buffer_);
  }
}

Launch* Launches::add(const Variant& variant) {
  const Kernel* kernel = complete_ ? find_kernel(variant, device_) : nullptr;
  complete_ = kernel != nullptr;
  return kernel ? &launches_.emplace_back(*kernel) : nullptr;
}

bool Launches::start() {
  if (!complete_) return false;
  for (Launch& launch : launches_) launch.start(device_);
  return true;
}

}  // namespace fusedops::cuda
