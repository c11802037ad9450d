// Errors. The op wrapper puts the op's name in front; Python sees a RuntimeError.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace fusedops {

using Ints = std::span<const int64_t>;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void append_text(std::string& text, std::string_view part) { text += part; }
inline void append_text(std::string& text, int64_t part) { text += std::to_string(part); }
inline void append_text(std::string& text, Ints part) {
  text += '[';
  for (size_t i = 0; i < part.size(); ++i) text += (i ? ", " : "") + std::to_string(part[i]);
  text += ']';
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  text.reserve(80);
  (append_text(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace fusedops
