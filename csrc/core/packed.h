// A stack of matrices in a packed checkpoint format. Values are packed along a row.
#pragma once

#include <array>
#include <vector>

#include "core/tensor.h"

namespace fusedops {

enum class Family {
  Gguf,   // self-contained blocks
  Bnb4,   // nibbles through a table, in one long row
  Mxfp4,  // E2M1 nibbles
  Nvfp4,
  Stream,  // GPTQ and pack-quantized: groups along a row, and zeros packed down the columns
  Awq,     // groups of rows, and zeros packed along a row
};

// The order is that of triton_kernels/packed/operands.py.
enum Part {
  kResult,
  kCodes,
  kScales,
  kZeros,        // or bnb's nested offset
  kTable,        // bnb's code, or g_idx
  kOuterScales,  // bnb's nested absmax, or NVFP4's global scale
  kScaleTable,   // bnb's nested code
  kPartCount,
};

// Strides are in bytes.
struct Matrix {
  std::byte* data = nullptr;  // null if the tensor is absent or travels as `constant`
  DType dtype = DType::Unsupported;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t extent = 0;  // of the whole stack
};

struct StackAxis {
  int64_t size = 1;
  std::array<int64_t, kPartCount> strides{};
};

// The bits are those of triton_kernels/packed/operands.py.
enum Flag { kDivide = 1, kHighFirst = 2, kSwizzled = 4, kZeroPlusOne = 8 };

struct PackedProblem {
  Family family;
  int64_t rows = 1;
  int64_t columns = 1;
  int format = 0;            // of GGUF, by its place in the CPU's table
  int bits = 4;              // per code
  int64_t group = 1;         // elements per scale
  int64_t groups = 1;        // along the axis that has them
  int64_t block_stride = 0;  // between blocks of E2M1 codes
  int flags = 0;
  float constant = 0;  // a global scale or nested offset that was on the host
  std::array<Matrix, kPartCount> parts{};
  std::vector<StackAxis> stack;

  // Its last `matrix_rank` dimensions are the matrix, and those before it the stack.
  void bind(Part part, const Tensor& tensor, int matrix_rank = 2);

  // Drops and merges axes of the stack.
  void simplify();

  int64_t matrices() const;

  // Whether a value is `(code - zero) * scale`, with the codes packed in 32-bit words.
  bool has_integer_codes() const { return family == Family::Stream || family == Family::Awq; }

  // The parts of one matrix, counted over the stack without its `skipped` innermost axes.
  std::array<Matrix, kPartCount> parts_of(int64_t index, size_t skipped = 0) const;
};

// Kernels count groups of eight in 32 bits.
inline constexpr int64_t kMostPackedElements = int64_t{1} << 33;

}  // namespace fusedops
