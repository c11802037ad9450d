// Chooses a layout of triton_kernels/packed/kernel.py, and passes it the problem.
#include <algorithm>

#include "core/codebooks.h"
#include "core/divider.h"
#include "core/layout.h"
#include "cpu/run.h"
#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

using enum DType;

constexpr int64_t kWarp = 32;
constexpr int64_t kNarrowestPatch = 4;
constexpr int64_t kMostCells = (int64_t{1} << 31) - (1 << 20);
constexpr int64_t kMostOffset = UINT32_MAX;

enum Layout { kRows, kBands, kColumns, kGeneral };
constexpr const char* kLayoutNames[] = {"rows", "bands", "columns", "general"};

class PackedLauncher {
 public:
  explicit PackedLauncher(const PackedProblem& problem) : problem_(problem) { choose_layout(); }

  bool run(int device) const {
    const DType result = problem_.parts[kResult].dtype;
    const char* results =
        DTypeSet(Float16, BFloat16, Float32).contains(result) ? "common" : name_of(result);
    const Variant variant{{"packed", kLayoutNames[layout_], decoder(), results}};

    // A launch takes the innermost axis of the stack, or as much of it as 32 bits can count.
    Launches launches(device);
    const StackAxis inner = problem_.stack.empty() ? StackAxis{} : problem_.stack[0];
    for (int64_t outer = 0; outer < problem_.matrices() / inner.size; ++outer) {
      for (int64_t first = 0; first < inner.size;) {
        Launch* launch = launches.add(variant);
        if (!launch) return false;
        first += fill(*launch, problem_.parts_of(outer, 1), inner, first, device);
      }
    }
    return launches.start();
  }

 private:
  // Whether every row, or every column, starts at a multiple of `bytes`.
  bool is_aligned(Part part, int64_t bytes, bool columns = false) const {
    const Matrix& matrix = problem_.parts[part];
    uintptr_t bits = reinterpret_cast<uintptr_t>(matrix.data);
    if (columns || problem_.rows > 1) bits |= columns ? matrix.column_stride : matrix.row_stride;
    for (const StackAxis& axis : problem_.stack) bits |= axis.strides[part];
    return bits % bytes == 0;
  }

  // Whether eight neighbours are one aligned vector.
  bool has_vectors(Part part, bool columns) const {
    const Matrix& matrix = problem_.parts[part];
    const int width = width_of(matrix.dtype);
    return (columns ? matrix.row_stride : matrix.column_stride) == width &&
           (columns ? problem_.rows : problem_.columns) % 8 == 0 &&
           is_aligned(part, std::min(16, 8 * width), columns);
  }

  int64_t matrix_extent(int part) const {
    int64_t extent = problem_.parts[part].extent;
    for (const StackAxis& axis : problem_.stack) extent -= axis.strides[part] * (axis.size - 1);
    return extent;
  }

  // Every layout but the general one counts the inputs' bytes, and a stream's bits, in 32 bits.
  bool has_small_inputs() const {
    for (int part = kCodes; part < kPartCount; ++part) {
      if (matrix_extent(part) > kMostOffset) return false;
    }
    return !problem_.has_integer_codes() ||
           std::max(problem_.rows, problem_.columns) <= kMostOffset / 8;
  }

  bool has_fast_codes() const {
    const Matrix& codes = problem_.parts[kCodes];
    if (problem_.columns % 8 != 0) return false;
    if (problem_.has_integer_codes()) return problem_.group % 8 == 0 && is_aligned(kCodes, 4);
    if (codes.column_stride != width_of(codes.dtype)) return false;
    if (problem_.family != Family::Gguf) {
      return is_aligned(kCodes, 4) && problem_.block_stride % 4 == 0;
    }
    const cpu::GgufType& type = cpu::gguf_types()[problem_.format];
    return is_aligned(kCodes, type.elements == 1 ? 16 : std::min(8, type.bytes & -type.bytes));
  }

  void choose_layout() {
    if (!has_fast_codes() || !has_small_inputs()) return;
    const Family family = problem_.family;
    if (family == Family::Bnb4 && problem_.parts[kTable].column_stride != 4) return;
    if (is_indexed() && problem_.parts[kScales].dtype != Float16) return;
    const bool along_rows = has_vectors(kResult, false);
    if (!along_rows && !has_vectors(kResult, true)) return;
    // Whether the decoder can take eight rows at once.
    const bool tall = family == Family::Awq ? problem_.rows % 8 == 0 && has_vectors(kScales, false)
                      : family == Family::Stream
                          ? has_vectors(kCodes, true) && has_vectors(kScales, true)
                          : family == Family::Mxfp4 && !along_rows;
    if (tall) {
      layout_ = along_rows ? kBands : kColumns;
    } else if (along_rows && family != Family::Awq && !is_indexed()) {
      layout_ = kRows;
    }
  }

  bool is_indexed() const {
    return problem_.family == Family::Stream && problem_.parts[kTable].data;
  }

  const char* decoder() const {
    if (problem_.family == Family::Bnb4 && problem_.parts[kOuterScales].data) return "nested";
    if (problem_.family != Family::Stream) return cpu::format_name(problem_);
    const bool four = problem_.bits == 4 && layout_ != kGeneral;
    if (is_indexed()) return four ? "indexed4" : "indexed";
    return four ? "stream4" : "stream";
  }

  // Only the IQ types have them. The interpreter runs on the host.
  const void* codebooks_for(int device) const {
    if (cpu::format_name(problem_)[0] != 'I') return nullptr;
    return device < 0 ? &codebooks() : codebooks_on(device);
  }

  // Returns how many matrices the launch takes.
  int64_t fill(Launch& launch, const std::array<Matrix, kPartCount>& parts, const StackAxis& stack,
               int64_t first, int device) const {
    int64_t matrices = stack.size - first;
    for (int part = 0; part < kPartCount; ++part) {
      const Matrix& matrix = parts[part];
      const int64_t stride = stack.strides[part];
      launch.add(matrix.data ? matrix.data + first * stride : nullptr);
      if (part == kResult || layout_ == kGeneral) {
        launch.add(stride, matrix.row_stride, matrix.column_stride, code_of(matrix.dtype));
      } else {
        launch.add(uint32_t(stride), uint32_t(matrix.row_stride), uint32_t(matrix.column_stride),
                   code_of(matrix.dtype));
        if (stride > 0)
          matrices = std::min(matrices, 1 + (kMostOffset - matrix_extent(part)) / stride);
      }
    }
    // A cell is an octet, or those of eight rows. The minor axis is the result's contiguous one.
    const int64_t octets = ceil_div(problem_.columns, 8);
    const int64_t lines =
        layout_ == kBands || layout_ == kColumns ? problem_.rows / 8 : problem_.rows;
    const auto [minor, major] =
        layout_ == kColumns ? std::pair(lines, octets) : std::pair(octets, lines);
    const int64_t height = launch.kernel.repeats,
                  width = height > 1 ? std::max(kWarp / height, kNarrowestPatch) : 1;
    const int64_t per_row = ceil_div(minor, width), per_column = ceil_div(major, height);
    const int64_t cells = per_row * per_column * width * height;
    if (cells > kMostCells || problem_.rows > kMostCells) {
      fail("a matrix of ", problem_.rows, " x ", problem_.columns, " is too narrow for its size");
    }
    matrices = std::min(matrices, kMostCells / cells);
    launch.add(int32_t(cells * matrices), int32_t(minor), int32_t(major));
    launch.add_divisor(per_row);
    launch.add_divisor(per_column);

    // Groups are counted in octets, unless they may end inside one or are of rows.
    const bool whole_octets = problem_.group % 8 == 0 && problem_.family != Family::Awq;
    const Divider<uint64_t> by_element(layout_ == kGeneral ? problem_.group : 1);
    launch.add_divisor(
        std::min(whole_octets ? problem_.group / 8 : problem_.group, int64_t{INT32_MAX}));
    launch.add(by_element.multiplier, int64_t{by_element.shift}, problem_.columns);
    launch.add_low_bytes(problem_.block_stride);
    launch.add(codebooks_for(device), int32_t(std::min<int64_t>(problem_.groups, INT32_MAX)),
               problem_.bits, problem_.flags, problem_.constant);
    launch.programs = ceil_div(cells * matrices, launch.kernel.tile_elements);
    return matrices;
  }

  const PackedProblem& problem_;
  Layout layout_ = kGeneral;
};

}  // namespace

bool run(const PackedProblem& problem, int device) { return PackedLauncher(problem).run(device); }

}  // namespace fusedops::cuda
