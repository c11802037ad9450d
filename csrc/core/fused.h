// A call of a fused function. fusedops/fuser/_running/bytecode.py writes its bytecode, as a
// sequence of words.
#pragma once

#include <vector>

#include "core/facts.h"
#include "core/tensor.h"

namespace fusedops {

class WordReader {
 public:
  explicit WordReader(Ints words) : words_(words) {}

  Ints take(size_t count) {
    if (count > words_.size())
      fail("the bytecode is not what the library reads; reinstall fusedops");
    const Ints taken = words_.first(count);
    words_ = words_.subspan(count);
    return taken;
  }

  bool done() const { return words_.empty(); }
  int64_t word() { return take(1)[0]; }
  DType dtype() { return static_cast<DType>(word()); }

  // A count, then that many records of `width` words.
  Ints list(size_t width = 1) { return take(width * word()); }

 private:
  Ints words_;
};

struct FusedProblem {
  std::vector<std::byte*> tensors;  // the inputs, then the outputs
  std::vector<uint64_t> scalars;    // the bits of each, in its register type
  WordReader bytecode;              // at the part for the back end
};

// Reads the bytecode's scalars, and converts the numbers of this call to them.
std::vector<uint64_t> read_scalars(WordReader& bytecode, Ints integers,
                                   std::span<const double> reals);

}  // namespace fusedops
