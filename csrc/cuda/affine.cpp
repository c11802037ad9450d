// Chooses among the kernels of triton_kernels/elementwise/affine.py.
#include "cuda/affine.h"

#include <bit>
#include <numeric>

#include "cuda/geometry.h"
#include "cuda/run.h"

namespace fusedops::cuda {
namespace {

using enum DType;

class AffineLauncher {
 public:
  AffineLauncher(const Plan& plan, const AffineProblem& whole, Launches& launches)
      : plan_(plan),
        limits_(whole.limits),
        launches_(launches),
        widest_(std::max(width_of(dtype(kInput)), width_of(dtype(kOut)))),
        lanes_(kVectorBytes / widest_) {}

  void add_launches() {
    int64_t done = vector_count(plan_, lanes_);
    if (done > 0) {
      if (is_usual()) {
        add_runs({.lanes = lanes_, .scale = "float32", .zero = "int8", .rank = 1}, 0, done);
      } else if (takes_two_vectors()) {
        add_runs(runs(2 * lanes_), 0, done);
      } else if (has_long_runs()) {
        Runs variant = runs(lanes_);
        variant.straddles = straddles();
        add_runs(variant, 0, done);
      } else if (const int64_t lanes = paired_lanes()) {
        done = plan_.count() / lanes * lanes;
        add_paired(lanes, done);
      } else if (const size_t axis = repeating_axis()) {
        add_columns(/*aligned=*/true, axis, done);
      } else {
        done = 0;
      }
    } else if (is_narrow()) {
      done = add_unaligned();
    }
    if (done < plan_.count()) {
      Runs single = runs(1);
      single.rank = strided_rank(plan_);
      add_runs(single, done, plan_.count());
    }
  }

 private:
  DType dtype(Role role) const { return plan_.operands[role].dtype; }
  const char* dtype_field(Role role) const {
    return limits_ ? bits_name(dtype(role)) : name_of(dtype(role));
  }

  // An operand that is a constant has no dtype, so every variant takes it.
  bool is_among(Role role, DTypeSet dtypes) const {
    return dtype(role) == Unsupported || dtypes.contains(dtype(role));
  }

  Runs runs(int64_t lanes) const {
    return {.lanes = lanes,
            .scale = is_among(kScale, dtypes::kCommonScales) ? "common" : name_of(dtype(kScale)),
            .zero = is_among(kZero, dtypes::kCommonZeros) ? "common" : name_of(dtype(kZero))};
  }

  Parameter parameter(Role role) const {
    const Operand& operand = plan_.operands[role];
    return {.address = operand.data, .dtype = code_of(operand.dtype), .value = operand.constant};
  }

  void add_runs(Runs variant, int64_t begin, int64_t end) {
    variant.x = dtype_field(kInput), variant.out = dtype_field(kOut),
    variant.quantizes = bool(limits_);
    if (const auto launch = launches_.add(variant)) {
      launch.fill(ceil_div(end - begin, launch.kernel().tile_elements),
                  {.out = plan_.operands[kOut].data,
                   .x = plan_.operands[kInput].data,
                   .space = space_of(plan_, variant.rank, begin, end),
                   .scale = parameter(kScale),
                   .zero = parameter(kZero),
                   .target = target_of(plan_, limits_.value_or(Limits{}))});
    }
  }

  // Telling dtypes and ranks apart costs a narrow kernel 10% or more, so the wheel has it again for
  // float32 scales and int8 zero points in one dimension.
  bool is_usual() const {
    return is_narrow() && plan_.dims.size() == 1 && !straddles() &&
           is_among(kScale, DTypeSet(Float32)) && is_among(kZero, DTypeSet(Int8));
  }

  // These move the fewest bytes for their arithmetic, so the wheel has more kernels for them.
  bool is_narrow() const {
    if (limits_) return widest_ == 2 && width_of(dtype(kOut)) == 1;
    return dtypes::kBytes.contains(dtype(kInput)) && dtypes::kFloats.contains(dtype(kOut));
  }

  // Returns how many of the plan's elements the added launch covers.
  int64_t add_unaligned() {
    const int64_t count = gathered_count(plan_, lanes_);
    if (count == 0) return 0;
    if (!straddles()) {
      Runs variant = runs(lanes_);
      variant.aligned = false;
      add_runs(variant, 0, count);
    } else if (const size_t axis = repeating_axis()) {
      add_columns(/*aligned=*/false, axis, count);
    } else {
      return 0;
    }
    return count;
  }

  // From 16 bits to 8, finding and inverting a scale for each vector would take too long.
  bool takes_two_vectors() const {
    const Dim& inner = plan_.dims[0];
    return limits_ && is_narrow() && inner.run() % 16 == 0 && inner.size % 16 == 0 &&
           vector_count(plan_, 16) > 0;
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
    if (!dtypes::kFloats.contains(input) || dtype(kOut) != input) return 0;
    if (!DTypeSet(input, Float32).contains(dtype(kScale)) || repeating_axis() != 0) return 0;
    const int64_t lanes = kVectorBytes / std::max(widest_, width_of(dtype(kScale)));
    return has_vectors(plan_, kScale, lanes) ? lanes : 0;
  }

  void add_paired(int64_t lanes, int64_t end) {
    if (const auto launch = launches_.add(
            Paired{.x = dtype_field(kInput), .scale = dtype_field(kScale), .lanes = lanes})) {
      launch.fill(ceil_div(end, launch.kernel().tile_elements),
                  {.out = plan_.operands[kOut].data,
                   .x = plan_.operands[kInput].data,
                   .space = space_of(plan_, kVectorRank, 0, end),
                   .scale = plan_.operands[kScale].data});
    }
  }

  void add_columns(bool aligned, size_t axis, int64_t end) {
    const Runs common = runs(lanes_);
    const auto launch = launches_.add(Columns{.x = dtype_field(kInput),
                                              .out = dtype_field(kOut),
                                              .lanes = lanes_,
                                              .quantizes = bool(limits_),
                                              .aligned = aligned,
                                              .scale = common.scale,
                                              .zero = common.zero});
    if (!launch) return;
    const int64_t tile = launch.kernel().tile_elements, length = row_length(axis);
    // A period takes several rows to become aligned, and more while it leaves tiles half empty.
    int64_t rows = rows_to_align(axis);
    while (rows * length % tile != 0 && rows * length < 8 * tile &&
           fits_band(axis, 2 * rows * launch.kernel().repeats)) {
      rows *= 2;
    }
    int64_t repeats = launch.kernel().repeats;
    // Quantize is slow to prepare its scales, so it loops over more rows if programs abound.
    if (limits_) repeats *= std::bit_floor(std::clamp<size_t>(end / (repeats * tile) / 512, 1, 4));
    while (!fits_band(axis, rows * repeats)) --repeats;

    const int64_t period = rows * length;
    const auto& strides = plan_.dims[axis].strides;
    launch.fill(ceil_div(period, tile) * ceil_div(end, period * repeats),
                {.out = plan_.operands[kOut].data,
                 .x = plan_.operands[kInput].data,
                 .space = space_of(plan_, kVectorRank, 0, end),
                 .scale = parameter(kScale),
                 .zero = parameter(kZero),
                 .target = target_of(plan_, limits_.value_or(Limits{})),
                 .period = period,
                 .repeats = repeats,
                 .out_step = rows * strides[kOut],
                 .x_step = rows * strides[kInput]});
  }

  const Plan& plan_;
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
