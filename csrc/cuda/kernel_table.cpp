#include "cuda/kernel_table.h"

#include <algorithm>
#include <deque>
#include <fstream>
#include <mutex>
#include <shared_mutex>
#include <sstream>
#include <unordered_map>

#include "core/boxing.h"
#include "cuda/driver.h"

namespace fusedops::cuda {
namespace {

struct Request {
  Variant variant;
  int device;
  Path forced;

  bool operator==(const Request&) const = default;
};

struct RequestHash {
  size_t operator()(const Request& request) const {
    return request.variant.hash() + request.device;
  }
};

struct Table {
  std::shared_mutex mutex;
  std::string folder;
  std::unordered_map<Request, const Kernel*, RequestHash> found;  // null where there is none
  std::deque<Kernel> kernels;  // never freed: a launch or a CUDA graph may still use one
};

Table& table() {
  static Table& instance = *new Table;  // other threads may outlive static destructors
  return instance;
}

std::optional<Kernel> load_image(const std::string& image, const std::string& variant, Path path,
                                 int device, std::string& reason) {
  Kernel kernel{};
  kernel.variant = variant;
  kernel.path = path;
  const size_t line_end = image.find('\n');
  std::istringstream line(image.substr(0, line_end));
  std::string magic, entry;
  size_t size = 0;
  line >> magic >> entry >> kernel.threads >> kernel.shared_bytes >> kernel.tile_elements >>
      kernel.repeats >> kernel.starts_early >> kernel.parameter_widths >> size;
  if (!line || magic != "fusedops" || image.size() - line_end - 1 != size) {
    reason = "its file is damaged";
    return std::nullopt;
  }
  for (char digit : kernel.parameter_widths) {
    kernel.parameter_bytes = place_after(kernel.parameter_bytes, digit - '0');
  }
  if (path == Path::Interpreter) return kernel;
  kernel.starts_early &= allows_early_start(device);
  // Started early, programs go to the first cores that fall free, and two may share one while
  // others stay idle. Asking for over half of sm_90's shared memory keeps the large kernels apart.
  if (kernel.starts_early && kernel.shared_bytes >= 16 * 1024) {
    kernel.lone_shared_bytes = std::max(kernel.shared_bytes, 114 * 1024);
  }
  const std::string cubin = image.substr(line_end + 1);  // a copy is aligned
  kernel.function = load_function(device, cubin.data(), entry,
                                  std::max(kernel.shared_bytes, kernel.lone_shared_bytes), reason);
  return kernel.function ? std::optional(kernel) : std::nullopt;
}

std::optional<Kernel> load_precompiled(const std::string& variant, int device, int architecture,
                                       std::string& reason) {
  std::shared_lock lock(table().mutex);
  const std::string folder = table().folder;
  lock.unlock();
  reason = concat("the wheel does not have it for sm_", architecture);
  // A binary runs on the later chips of its generation: sm_80 on sm_89, sm_100 on sm_103.
  const int built_for = architecture < 80 ? architecture : architecture / 10 * 10;
  std::ifstream file(concat(folder, "/sm_", built_for, "/", variant), std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream image;
  image << file.rdbuf();
  auto kernel = load_image(image.str(), variant, Path::Precompiled, device, reason);
  if (!kernel && forced_path() == Path::Automatic) {
    call_python("warn_of_unusable_binary", variant, reason);
  }
  return kernel;
}

// Python answers with an image, or with "error: " and the reason.
std::optional<Kernel> load_compiled(const std::string& variant, Path path, int device,
                                    int64_t architecture, std::string& reason) {
  const char* op = path == Path::Interpreter ? "interpreter_image" : "compile";
  Tensor bytes = Box<Tensor>::take(call_python(op, variant, architecture));
  bytes.inspect("the compiled kernel");
  const std::string image(reinterpret_cast<const char*>(bytes.data), bytes.numel);
  if (!image.starts_with("error: ")) return load_image(image, variant, path, device, reason);
  reason = image.substr(7);
  return std::nullopt;
}

std::optional<Kernel> obtain(const std::string& variant, int device, Path forced) {
  std::optional<Kernel> kernel;
  std::string reason = "this build of PyTorch does not use NVIDIA's driver";
  if (forced == Path::Interpreter && device < 0) {
    kernel = load_compiled(variant, forced, device, 0, reason);
  } else if (forced >= Path::Avx512) {
    fail("the path is forced to ", name_of(forced), ", which cannot run a CUDA tensor");
  } else if (const int architecture = architecture_of(device)) {
    if (forced != Path::Jit) kernel = load_precompiled(variant, device, architecture, reason);
    if (!kernel && forced != Path::Precompiled) {
      kernel = load_compiled(variant, Path::Jit, device, architecture, reason);
    }
  }
  if (kernel) return kernel;
  if (forced != Path::Automatic) {
    fail("the path is forced to ", name_of(forced), ", which cannot run ", variant, ": ", reason);
  }
  call_python("warn_of_reference", variant, reason);
  return std::nullopt;
}

}  // namespace

const Kernel* find_kernel(const Variant& variant, int device) {
  const Request request{variant, device, forced_path()};
  {
    const std::shared_lock lock(table().mutex);
    if (const auto entry = table().found.find(request); entry != table().found.end())
      return entry->second;
  }
  // No lock is held here: Python needs the GIL, whose holder may be waiting for the table. Threads
  // that race each load a copy, and the first one is kept.
  std::optional<Kernel> kernel = obtain(variant.name(), device, request.forced);
  const std::unique_lock lock(table().mutex);
  const Kernel* loaded = kernel ? &table().kernels.emplace_back(std::move(*kernel)) : nullptr;
  return table().found.try_emplace(request, loaded).first->second;
}

void reset_kernels(const std::string& folder) {
  const std::unique_lock lock(table().mutex);
  table().folder = folder;
  table().found.clear();
}

}  // namespace fusedops::cuda
