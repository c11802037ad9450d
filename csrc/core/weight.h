// A packed weight: a stack of N x K matrices in one of the formats of
// triton_kernels/facts/formats.py.
#pragma once

#include <array>
#include <vector>

#include "core/facts.h"
#include "core/tensor.h"

namespace fusedops {

#define ENUMERATOR(name) name,
enum class Family { FUSEDOPS_FOR_EACH_FAMILY(ENUMERATOR) };
#undef ENUMERATOR

class Binder;

// A row of the table. triton_kernels/facts/rows.py explains the fields.
struct Format {
  struct Product {
    int group, bits;
    bool down, nested, fp8, indexed, is_common;
  };

  const char* name;
  const char* decoder;
  Family family;
  int number;  // its place in the table, where the GGUF types come first
  void (*bind)(Binder&);
  size_t options;
  bool takes_bits;
  int least_rank;
  bool flat;
  int block_axis;
  bool packs_rows;
  int alignment;
  bool decodes_one, decodes_across, decodes_down;
  unsigned read_by_eight;  // a bit per slot
  std::span<const Product> products;
  int block_elements, block_bytes;
  bool has_codebook;

  // If not, its codes are whole elements, and the elementwise kernels dequantize it.
  bool has_cells() const { return decodes_one || decodes_across; }
};

// One matrix of a stack. Strides are in bytes.
struct Matrix {
  std::byte* data = nullptr;  // null if the tensor is absent or travels as `constant`
  DType dtype = DType::Unsupported;
  int64_t row_stride = 0;     // along N
  int64_t column_stride = 0;  // along K
  int64_t extent = 0;         // of the whole stack

  void transpose() { std::swap(row_stride, column_stride); }
};

// An op that writes a matrix for each of the weight's keeps it after the weight's own.
inline constexpr int kResult = kSlotCount;
inline constexpr int kPartCount = kSlotCount + 1;
using Parts = std::array<Matrix, kPartCount>;

struct StackAxis {
  int64_t size = 1;
  std::array<int64_t, kPartCount> strides{};
};

struct Weight {
  const Format* format = nullptr;
  int64_t N = 1, K = 1;
  int64_t bits = 4;          // per code, in the formats where that varies
  int64_t group = 1;         // columns per scale
  int64_t row_group = 1;     // rows per scale
  int64_t groups = 1;        // scales in a row
  int64_t block_stride = 0;  // between groups of codes, which a last axis may keep apart
  int64_t flags = 0;
  float constant = 1;  // a single value that was on the CPU, or else absent
  Parts parts{};
  std::vector<StackAxis> stack;  // innermost first
  bool is_row = false;           // the tensors have no dimension for N

  // The stack's sizes, and then these.
  std::vector<int64_t> shape_with(Ints last) const;

  // `axes` says what the tensor's last dimensions run along, such as "KN".
  void bind(int slot, const Tensor& tensor, std::string_view axes);

  // Drops and merges axes of the stack.
  void simplify();

  // Swaps N and K. Groups then count rows.
  void transpose();

  // Gives the codes of a flat weight a stride per row and per matrix. K must be even.
  void find_rows();

  int64_t matrices() const;

  // Whether a table gives each column's group.
  bool is_indexed() const { return parts[kTable].data && !is_float(parts[kTable].dtype); }

  // The parts of one matrix, counted over the whole stack.
  Parts parts_of(int64_t index) const;
};

}  // namespace fusedops
