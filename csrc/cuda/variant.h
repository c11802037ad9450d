// A variant of any kernel in triton_kernels/facts/kernels/. Comparing and hashing touch no text.
#pragma once

#include <array>
#include <functional>

#include "core/error.h"

namespace fusedops::cuda {

struct Variant {
  // A string literal, known by its address, or a number. Two addresses of one text only cost a
  // second load of the kernel.
  struct Field {
    Field() = default;
    Field(const char* text) : text(text) {}
    Field(int64_t number) : number(number) {}
    bool operator==(const Field&) const = default;

    const char* text = nullptr;
    int64_t number = 0;
  };

  struct Description {
    const char* name;
    const char* usual;  // the value that a variant's name leaves out
  };

  const char* kernel;
  std::span<const Description> descriptions;
  std::array<Field, 10> fields;

  bool operator==(const Variant& other) const {
    return kernel == other.kernel && fields == other.fields;
  }

  size_t hash() const {
    size_t hash = std::hash<const char*>()(kernel);
    for (const Field& field : fields)
      hash = 31 * hash + std::hash<const char*>()(field.text) + field.number;
    return hash;
  }

  std::string name() const {
    std::string name = kernel;
    for (size_t at = 0; at < descriptions.size(); ++at) {
      const std::string value = fields[at].text ? fields[at].text : concat(fields[at].number);
      if (value != descriptions[at].usual) name += concat("-", descriptions[at].name, "=", value);
    }
    return name;
  }
};

}  // namespace fusedops::cuda
