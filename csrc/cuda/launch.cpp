#include "cuda/launch.h"

#include "core/boxing.h"
#include "cuda/driver.h"

namespace fusedops::cuda {

Launch::Launch(const Kernel& kernel) : kernel(kernel) {
  slots_.reserve(kernel.parameter_widths.size());
}

void Launch::fail_mismatch() const {
  fail("parameter ", slots_.size(), " of the kernel ", kernel.variant,
       " is not what the library passes; reinstall fusedops");
}

void Launch::start(int device) {
  record(kernel.path, kernel.variant);
  if (kernel.path == Path::Interpreter) {
    call_python("interpret", kernel.variant, programs, slots_);
    return;
  }
  slots_.resize(kernel.parameter_widths.size());  // Triton's scratch pointers, which stay null
  std::vector<void*> parameters(slots_.size());
  for (size_t index = 0; index < slots_.size(); ++index) parameters[index] = &slots_[index];
  launch_function(device, kernel.function, programs, kernel.threads, kernel.shared_bytes,
                  parameters.data());
}

Launch* Launches::add(const std::string& variant) {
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
