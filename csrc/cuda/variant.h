// A kernel variant: the fields of triton_kernels/variants.py. Comparing and hashing touch no text.
#pragma once

#include <array>
#include <functional>

#include "core/error.h"

namespace fusedops::cuda {

struct Variant {
  // A string literal, known by its address, or a number. Two addresses of one text only cost a
  // second load of the kernel.
  struct Field {
    Field() : text("") {}
    Field(const char* text) : text(text) {}
    Field(int64_t number) : number(number) {}
    bool operator==(const Field&) const = default;

    const char* text = nullptr;
    int64_t number = 0;
  };

  std::array<Field, 7> fields;

  bool operator==(const Variant&) const = default;

  size_t hash() const {
    size_t hash = 0;
    for (const Field& field : fields)
      hash = 31 * hash + std::hash<const char*>()(field.text) + field.number;
    return hash;
  }

  std::string name() const {
    std::string name;
    for (const Field& field : fields) {
      if (field.text && !*field.text) break;  // unused
      name += concat(name.empty() ? "" : "-", field.text ? field.text : concat(field.number));
    }
    return name;
  }
};

}  // namespace fusedops::cuda
