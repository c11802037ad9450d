#include "cuda/driver.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <thread>

#include "core/boxing.h"
#include "core/facts.h"
#include "core/tensor.h"

namespace fusedops::cuda {
namespace {

constexpr int kMultiprocessorsAttribute = 16;
constexpr int kMajorAttribute = 75;
constexpr int kMinorAttribute = 76;
constexpr int kMaxDynamicSharedAttribute = 8;
constexpr int kDefaultSharedLimit = 48 * 1024;
constexpr int kMemoryTypeAttribute = 2, kHostMemory = 1;
constexpr int kRelaxedCapture = 2;
constexpr int kFirstToCaptureEarlyStarts = 12030;  // CUDA 12.3
constexpr int kOutOfMemory = 2;
constexpr size_t kMostDevices = 128;  // torch's device index is a signed byte

// CUlaunchAttribute: the kernel may be set up while the one before it finishes.
struct EarlyStart {
  int id = 6;
  alignas(8) int value[16] = {1};
};

// CUlaunchConfig.
struct LaunchSettings {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const EarlyStart* attributes;
  unsigned attribute_count;
};

// Null where a library or a symbol is missing.
template <class... Parameters>
struct Symbol {
  Symbol(void* library, const char* name)
      : call(library ? reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name)) : nullptr) {}
  int operator()(Parameters... parameters) const { return call(parameters...); }
  int (*call)(Parameters...);
};

struct Driver {
  void* torch = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  void* cuda = torch ? dlopen("libcuda.so.1", RTLD_NOW) : nullptr;

  Symbol<int32_t, void**> current_stream{torch, "aoti_torch_get_current_cuda_stream"};
  Symbol<int, const char**> error_string{cuda, "cuGetErrorString"};
  Symbol<int*, int> get_device{cuda, "cuDeviceGet"};
  Symbol<int*, int, int> device_attribute{cuda, "cuDeviceGetAttribute"};
  Symbol<void**, int> retain_primary_context{cuda, "cuDevicePrimaryCtxRetain"};
  Symbol<void**> current_context{cuda, "cuCtxGetCurrent"};
  Symbol<int*> current_device{cuda, "cuCtxGetDevice"};
  Symbol<void*> push_context{cuda, "cuCtxPushCurrent_v2"};
  Symbol<void**> pop_context{cuda, "cuCtxPopCurrent_v2"};
  Symbol<int*> exchange_capture_mode{cuda, "cuThreadExchangeStreamCaptureMode"};
  Symbol<void**, const void*, void*, void*, unsigned, void*, void*, unsigned> load_library{
      cuda, "cuLibraryLoadData"};
  Symbol<void*> unload_library{cuda, "cuLibraryUnload"};
  Symbol<void**, void*, const char*> get_kernel{cuda, "cuLibraryGetKernel"};
  Symbol<void**, void*> get_function{cuda, "cuKernelGetFunction"};
  Symbol<int, int, void*, int> set_kernel_attribute{cuda, "cuKernelSetAttribute"};
  Symbol<void*, const void*, size_t, void*> upload{cuda, "cuMemcpyHtoDAsync_v2"};
  Symbol<void*> finish_stream{cuda, "cuStreamSynchronize"};
  Symbol<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
         void**>
      launch{cuda, "cuLaunchKernel"};
  Symbol<const LaunchSettings*, void*, void**, void**> launch_with{cuda, "cuLaunchKernelEx"};
  Symbol<void*, int, const void*> pointer_attribute{cuda, "cuPointerGetAttribute"};
  Symbol<int*> get_version{cuda, "cuDriverGetVersion"};
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

std::string describe(int status) {
  const char* text = nullptr;
  driver().error_string(status, &text);
  return concat("CUDA error ", status, ": ", text ? text : "unknown");
}

void check(int status) {
  if (status != 0) fail(describe(status));
}

int handle_of(int device) {
  int handle = 0;
  check(driver().get_device(&handle, device));
  return handle;
}

void* primary_context(int device) {
  static std::array<std::atomic<void*>, kMostDevices> contexts{};
  void* context = contexts.at(device).load(std::memory_order_acquire);
  if (!context) {
    check(driver().retain_primary_context(&context, handle_of(device)));
    contexts[device].store(context, std::memory_order_release);
  }
  return context;
}

// The caller's context, such as a green one, orders its work, so a launch must stay in it. But a
// new thread has none, and the current device may not be the tensor's.
class ContextScope {
 public:
  explicit ContextScope(int device) {
    void* context = nullptr;
    int current = -1;
    driver().current_context(&context);
    pushed_ = !context || driver().current_device(&current) != 0 || current != handle_of(device);
    if (pushed_) check(driver().push_context(primary_context(device)));
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    void* popped = nullptr;
    if (pushed_) driver().pop_context(&popped);
  }

 private:
  bool pushed_;
};

// Loading and uploading allocate, which would otherwise spoil a graph capture in progress.
class CaptureExemption {
 public:
  CaptureExemption() { driver().exchange_capture_mode(&mode_); }
  CaptureExemption(const CaptureExemption&) = delete;
  ~CaptureExemption() { driver().exchange_capture_mode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

// Unlike a module's function, a library's kernel serves every context.
int try_loading(int device, const void* cubin, const std::string& entry, int shared_bytes,
                void*& kernel) {
  void *library = nullptr, *function = nullptr;
  int status = driver().load_library(&library, cubin, nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (status != 0) return status;
  status = driver().get_kernel(&kernel, library, entry.c_str());
  if (status == 0) status = driver().get_function(&function, kernel);  // loading is lazy until here
  if (status == 0 && shared_bytes > kDefaultSharedLimit) {
    status = driver().set_kernel_attribute(kMaxDynamicSharedAttribute, shared_bytes, kernel,
                                           handle_of(device));
  }
  if (status != 0) driver().unload_library(library);
  return status;
}

// It is never freed: a CUDA graph may read it at any time.
void* upload_codebooks(int device) {
  const ContextScope scope(device);
  const CaptureExemption exemption;
  const int64_t size = sizeof(Codebooks), stride = 1;
  Tensor copy = Tensor::allocate({&size, 1}, {&stride, 1}, DType::UInt8, Device::of_index(device));
  void* stream = nullptr;
  check_torch(driver().current_stream(device, &stream));
  check(driver().upload(copy.data, &codebooks(), size, stream));
  check(driver().finish_stream(stream));  // before any other stream's kernel reads it
  copy.release();
  return copy.data;
}

std::atomic<int> pretended_architecture = 0;

}  // namespace

void pretend_architecture(int architecture) { pretended_architecture = architecture; }

int architecture_of(int device) {
  if (const int pretended = pretended_architecture) return pretended;
  if (!driver().load_library.call || !driver().current_stream.call) return 0;
  int major = 0, minor = 0;
  check(driver().device_attribute(&major, kMajorAttribute, handle_of(device)));
  check(driver().device_attribute(&minor, kMinorAttribute, handle_of(device)));
  return 10 * major + minor;
}

int multiprocessors_of(int device) {
  if (device < 0) return 132;
  int count = 0;
  check(driver().device_attribute(&count, kMultiprocessorsAttribute, handle_of(device)));
  return count;
}

bool is_on_host(const void* address, int device) {
  if (device < 0) return true;
  unsigned type = 0;
  return driver().pointer_attribute(&type, kMemoryTypeAttribute, address) == 0 &&
         type == kHostMemory;
}

bool allows_early_start(int device) {
  int version = 0;
  check(driver().get_version(&version));
  // Later GPUs have the feature too, but we have tested it on sm_90 alone.
  return version >= kFirstToCaptureEarlyStarts && architecture_of(device) == 90;
}

void* load_function(int device, const void* cubin, const std::string& entry, int shared_bytes,
                    std::string& reason) {
  const ContextScope scope(device);
  const CaptureExemption exemption;
  void* kernel = nullptr;
  int status = try_loading(device, cubin, entry, shared_bytes, kernel);
  if (status == kOutOfMemory) {
    call_python("release_cached_memory", int64_t{device});
    status = try_loading(device, cubin, entry, shared_bytes, kernel);
  }
  // Memory may be freed later, so this throws. A refusal would be remembered for good.
  if (status == kOutOfMemory) fail("CUDA out of memory. Could not load a kernel on cuda:", device);
  if (status == 0) return kernel;
  reason = "the driver refused its binary (" + describe(status) + ")";
  return nullptr;
}

const void* codebooks_on(int device) {
  static std::array<std::atomic<void*>, kMostDevices> copies{};
  void* copy = copies.at(device).load(std::memory_order_acquire);
  if (copy) return copy;
  // On a new thread, since this one's memory may come from a CUDA graph's pool, which replays
  // reuse.
  std::string failure;
  std::thread([&] {
    try {
      copy = upload_codebooks(device);
    } catch (const Error& error) {
      failure = error.what();
    }
  }).join();
  if (!copy) fail(failure);
  copies[device].store(copy, std::memory_order_release);  // threads that race each keep a copy
  return copy;
}

void launch_function(int device, void* function, uint32_t programs, int threads, int shared_bytes,
                     bool starts_early, std::span<uint8_t> parameters) {
  const ContextScope scope(device);
  void* stream = nullptr;
  check_torch(driver().current_stream(device, &stream));
  // One packed buffer is quicker than a pointer per parameter. 1 and 2 tag the buffer and its size.
  size_t size = parameters.size();
  void* packed[] = {reinterpret_cast<void*>(1), parameters.data(), reinterpret_cast<void*>(2),
                    &size, nullptr};
  if (starts_early) {
    static constexpr EarlyStart kAttribute;
    const LaunchSettings settings{{programs, 1, 1},
                                  {unsigned(threads), 1, 1},
                                  unsigned(shared_bytes),
                                  stream,
                                  &kAttribute,
                                  1};
    return check(driver().launch_with(&settings, function, nullptr, packed));
  }
  check(driver().launch(function, programs, 1, 1, threads, 1, 1, shared_bytes, stream, nullptr,
                        packed));
}

}  // namespace fusedops::cuda
