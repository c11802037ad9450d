// Which implementation serves a call: the user's override, and the record behind `explain`.
#pragma once

#include <string>
#include <string_view>

namespace fusedops {

enum class Path { Automatic, Reference, Precompiled, Jit, Avx512, Avx2, Portable, Interpreter };

const char* name_of(Path path);

Path forced_path();
bool force_path(std::string_view name);  // false for an unknown name

// Recording is per thread. Each kernel of a call adds a line: its path, a space and its variant.
bool is_recording();
void record(Path path, std::string_view variant);
void start_recording();
const std::string& stop_recording();

}  // namespace fusedops
