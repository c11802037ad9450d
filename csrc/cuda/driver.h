// The CUDA driver, found at run time: the library links nothing from CUDA.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace fusedops::cuda {

// Major and minor as one number, such as 90. Zero where the device is not NVIDIA's (ROCm).
int architecture_of(int device);

// For tests, which so run on one GPU what an older one would choose. 0 ends it.
void pretend_architecture(int architecture);

// The interpreter, whose device is negative, has an H100's.
int multiprocessors_of(int device);

// Whether a GPU's tensor lies in the host's pinned memory. For the interpreter, all do.
bool is_on_host(const void* address, int device);

// Whether a kernel that waits for the one before it may start early (programmatic dependent
// launch).
bool allows_early_start(int device);

// A function of a binary, loaded for good on one device. Null, with the reason, if it is refused.
// Throws if the device is out of memory.
void* load_function(int device, const void* cubin, const std::string& entry, int shared_bytes,
                    std::string& reason);

// The device's copy of the IQ codebooks, made at the first call.
const void* codebooks_on(int device);

// Launches on torch's current stream.
void launch_function(int device, void* function, uint32_t programs, int threads, int shared_bytes,
                     bool starts_early, std::span<uint8_t> parameters);

}  // namespace fusedops::cuda
