#include "core/facts.h"

namespace fusedops {
namespace {

struct Grid {
  int8_t levels[8];
  const char* digits;
};

constexpr Grid kGrids[] = {
#include "core/codebooks.inc"
};

Codebooks expand() {
  Codebooks books{};
  int8_t* value = reinterpret_cast<int8_t*>(&books);
  for (const Grid& grid : kGrids) {
    for (const char* digit = grid.digits; *digit; ++digit) *value++ = grid.levels[*digit - '0'];
  }
  return books;
}

}  // namespace

const Codebooks& codebooks() {
  static const Codebooks books = expand();
  return books;
}

}  // namespace fusedops
