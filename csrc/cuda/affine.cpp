// Chooses among the kernels of triton_kernels/affine.py.
#include "cuda/affine.h"

#include <bit>
#include <numeric>

#include "cuda/geometry.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

using enum DType;

// The dtypes that one variant tells apart at run time; triton_kernels/signatures.py has the same.
// Unsupported stands for a constant.
constexpr DTypeSet kCommonScales{Float32, Float16, BFloat16, Float64, E8M0, Unsupported};
constexpr DTypeSet kCommonZeros{Int8, UInt8, Int32, Int64, Float32, Float16, BFloat16, Unsupported};

class AffineLauncher {
 public:
  AffineLauncher(const Plan& plan, const AffineProblem& whole, Launches& launches)
      : plan_(plan),
        in_float64_(whole.in_float64()),
        limits_(whole.limits),
        launches_(launches),
        widest_(std::max(width_of(dtype(kInput)), width_of(dtype(kOut)))),
        lanes_(kVectorBytes / widest_) {}

  void add_launches() {
    int64_t done = vector_count(plan_, lanes_);
    if (done > 0) {
      if (limits_ && usual_rank("lean") >= std::ssize(plan_.dims) && !straddles()) {
        add_with_parameters("lean", kVectorRank, 0, done);
      } else if (has_wide_runs()) {
        add_with_parameters(plan_.dims[0].run() < 128 ? "wide_groups" : "wide", kVectorRank, 0,
                            done);
      } else if (has_long_runs()) {
        add_with_parameters(straddles() ? "straddling" : "runs", kVectorRank, 0, done);
      } else if (const int64_t lanes = paired_lanes()) {
        done = plan_.count() / lanes * lanes;
        add_paired(done);
      } else if (const size_t axis = repeating_axis()) {
        add_columns("columns", axis, done);
      } else {
        done = 0;
      }
    } else if (is_narrow()) {
      done = add_gathered();
    }
    if (done < plan_.count())
      add_with_parameters("strided", strided_rank(plan_), done, plan_.count());
  }

 private:
  DType dtype(Role role) const { return plan_.operands[role].dtype; }

  Launch* add(const char* layout, const char* scale, const char* zero, int64_t rank, int64_t begin,
              int64_t end) {
    const auto field = [&](Role role) -> Variant::Field {
      if (limits_) return 8 * width_of(dtype(role));
      return name_of(dtype(role));
    };
    Launch* launch = launches_.add(
        {{limits_ ? "quantize" : "affine", layout, field(kInput), field(kOut), scale, zero, rank}});
    if (launch) add_geometry(*launch, plan_, rank, begin, end);
    return launch;
  }

  Launch* add_with_parameters(const char* layout, int64_t rank, int64_t begin, int64_t end) {
    const char* scale = kCommonScales.contains(dtype(kScale)) ? "common" : name_of(dtype(kScale));
    const char* zero = kCommonZeros.contains(dtype(kZero)) ? "common" : name_of(dtype(kZero));
    if (const int64_t usual = usual_rank(layout); usual >= std::ssize(plan_.dims)) {
      scale = "float32", zero = "int8", rank = usual;
    }
    Launch* launch = add(layout, scale, zero, rank, begin, end);
    if (!launch) return nullptr;
    for (Role role : {kScale, kZero}) {
      const Operand& operand = plan_.operands[role];
      launch->add(operand.data, code_of(operand.dtype));
      in_float64_ ? launch->add(operand.constant)
                  : launch->add(static_cast<float>(operand.constant));
    }
    if (limits_) add_target(*launch, plan_, *limits_);
    return launch;
  }

  // Where telling dtypes and ranks apart costs a kernel 10% or more, the wheel has it again for
  // float32 scales, int8 zero points and this rank. 0 if it does not.
  int64_t usual_rank(std::string_view layout) const {
    if (!is_narrow() || !DTypeSet(Float32, Unsupported).contains(dtype(kScale)) ||
        !DTypeSet(Int8, Unsupported).contains(dtype(kZero))) {
      return 0;
    }
    if (!limits_) return layout == "runs" || layout == "strided";
    return layout == "gathered" ? 2 : layout == "lean" || layout == "straddling";
  }

  // These move the fewest bytes for their arithmetic, so the wheel has more kernels for them.
  bool is_narrow() const {
    if (limits_) return widest_ == 2 && width_of(dtype(kOut)) == 1;
    return DTypeSet(Int8, UInt8, E4M3, E5M2).contains(dtype(kInput)) &&
           DTypeSet::range(Float16, Float32).contains(dtype(kOut));
  }

  // Returns how many elements it takes.
  int64_t add_gathered() {
    const int64_t count = gathered_count(plan_, lanes_);
    if (count == 0) return 0;
    if (!straddles()) {
      add_with_parameters("gathered", kVectorRank, 0, count);
    } else if (const size_t axis = repeating_axis()) {
      add_columns("gathered_columns", axis, count);
    } else {
      return 0;
    }
    return count;
  }

  // From 16 bits to 8, finding and inverting a scale for each vector would take too long.
  bool has_wide_runs() const {
    const Dim& inner = plan_.dims[0];
    return limits_ && widest_ == 2 && width_of(dtype(kOut)) == 1 && inner.run() % 16 == 0 &&
           inner.size % 16 == 0 && vector_count(plan_, 16) > 0;
  }

  // Whether no vector meets more than two runs.
  bool has_long_runs() const {
    const Dim& inner = plan_.dims[0];
    const int64_t last = inner.size % inner.run();
    return inner.run() >= lanes_ && (last == 0 || last >= lanes_ - 1 || plan_.dims.size() == 1);
  }

  // Whether a run can end inside a vector.
  bool straddles() const {
    const Dim& inner = plan_.dims[0];
    return (inner.varies() && inner.block % lanes_ != 0) ||
           (plan_.dims.size() > 1 && inner.size % lanes_ != 0);
  }

  // The dimension along which the same scales recur most often in aligned places. 0 if none does.
  size_t repeating_axis() const {
    size_t best = 0;
    int64_t most = 1;
    for (size_t axis = 1; axis < plan_.dims.size(); ++axis) {
      const int64_t rows = rows_to_align(axis), repeats = rows_sharing(axis) / rows;
      if (repeats > most && fits_band(axis, rows)) best = axis, most = repeats;
    }
    return best;
  }

  int64_t row_length(size_t axis) const {
    int64_t length = 1;
    for (size_t inner = 0; inner < axis; ++inner) length *= plan_.dims[inner].size;
    return length;
  }

  int64_t rows_to_align(size_t axis) const { return lanes_ / std::gcd(row_length(axis), lanes_); }

  // Whether groups of `rows` rows never cross from one band into the next.
  bool fits_band(size_t axis, int64_t rows) const {
    const int64_t band = rows_sharing(axis);
    return band * row_length(axis) == plan_.count() ? rows <= band : band % rows == 0;
  }

  // Rows of `axis` share scales in bands of this many, counted through all outer dimensions.
  int64_t rows_sharing(size_t axis) const {
    const Dim& dim = plan_.dims[axis];
    return axis + 1 == plan_.dims.size() ? dim.run() : std::gcd(dim.run(), dim.size);
  }

  // The lanes of the paired kernel if it suits the problem, else 0. It is for products of floats,
  // in the combinations that the wheel has.
  int64_t paired_lanes() const {
    const DType input = dtype(kInput);
    if (!DTypeSet(Float16, BFloat16, Float32).contains(input) || dtype(kOut) != input) return 0;
    if (!DTypeSet(input, Float32).contains(dtype(kScale)) || repeating_axis() != 0) return 0;
    const int64_t lanes = kVectorBytes / std::max(widest_, width_of(dtype(kScale)));
    return has_vectors(plan_, kScale, lanes) ? lanes : 0;
  }

  void add_paired(int64_t end) {
    if (Launch* launch = add("paired", name_of(dtype(kScale)), "none", kVectorRank, 0, end)) {
      launch->add(plan_.operands[kScale].data);
    }
  }

  void add_columns(const char* layout, size_t axis, int64_t end) {
    Launch* launch = add_with_parameters(layout, kVectorRank, 0, end);
    if (!launch) return;
    const int64_t tile = launch->kernel.tile_elements, length = row_length(axis);
    // A period takes several rows to become aligned, and more while it leaves tiles half empty.
    int64_t rows = rows_to_align(axis);
    while (rows * length % tile != 0 && rows * length < 8 * tile &&
           fits_band(axis, 2 * rows * launch->kernel.repeats)) {
      rows *= 2;
    }
    int64_t repeats = launch->kernel.repeats;
    // Quantize is slow to prepare its scales, so it loops over more rows if programs abound.
    if (limits_) repeats *= std::bit_floor(std::clamp<size_t>(end / (repeats * tile) / 512, 1, 4));
    while (!fits_band(axis, rows * repeats)) --repeats;

    const int64_t period = rows * length;
    const auto& strides = plan_.dims[axis].strides;
    for (int64_t value : {period, repeats, rows * strides[kOut], rows * strides[kInput]}) {
      launch->add(static_cast<int32_t>(value));
    }
    launch->programs = ceil_div(period, tile) * ceil_div(end, period * repeats);
  }

  const Plan& plan_;
  const bool in_float64_;
  const std::optional<Limits> limits_;
  Launches& launches_;
  const int widest_;
  const int64_t lanes_;
};

}  // namespace

void add_launches(const AffineProblem& problem, Launches& launches) {
  for_each_piece(problem.plan, [&](const Plan& piece) {
    AffineLauncher(piece, problem, launches).add_launches();
  });
}

bool run(const AffineProblem& problem, int device) {
  Launches launches(device);
  add_launches(problem, launches);
  return launches.start();
}

}  // namespace fusedops::cuda
