// It mirrors fusedops/_formats/checking.py, with the same messages.
#include "ops/weight.h"

#include <algorithm>
#include <utility>

#include "core/path.h"
#include "core/product.h"

namespace fusedops {
namespace {

int64_t times(int64_t size, int64_t factor) {
  int64_t product;
  if (__builtin_mul_overflow(size, factor, &product)) fail("the result is too large");
  return product;
}

}  // namespace

// Each format's row is turned into code that drives this class. That calls `admit` for each part,
// then `find_stack`, then checks the row's rules, and last calls `bind` for each part.
class Binder {
 public:
  struct Part {
    const char* name = nullptr;
    DTypeSet dtypes{};
    std::string_view axes;
    bool optional, shared;
  };

  Binder(Call& call, const Format& format, const WeightTensors& tensors, Ints options)
      : options(options), weight{&format}, call_(call), tensors_(tensors) {}

  bool has(Slot slot) const { return tensors_[slot]; }
  int64_t rank(Slot slot) const { return shapes_[slot].size(); }

  // `dim` counts from the end. A tensor with too few dimensions gives 1.
  int64_t size(Slot slot, int64_t dim) const {
    if (slot == kCodes && dim == -1 && in_blocks_)
      return times(shapes_[slot].back(), weight.format->block_axis);
    return rank(slot) + dim < 0 ? 1 : shapes_[slot][rank(slot) + dim];
  }

  void admit(Slot slot, const Part& part) {
    parts_[slot] = part;
    Tensor* tensor = tensors_[slot];
    if (!tensor && !part.optional) fail(part.name, " must be a tensor, but is None");
    if (!tensor) return;
    const bool may_be_on_host = part.shared && part.axes.empty();
    may_be_on_host ? call_.parameter(*tensor, part.name, part.dtypes)
                   : call_.input(*tensor, part.name, part.dtypes);
    shapes_[slot] = tensor->sizes;
  }

  void find_stack() {
    const Format& format = *weight.format;
    for (int slot = 0; slot < kSlotCount; ++slot) {
      if (tensors_[slot] && !parts_[slot].name) fail(format.name, " has no tensor in place ", slot);
    }
    const Tensor& codes = *tensors_[kCodes];
    itemsize = width_of(codes.dtype);
    if (codes.rank() < format.least_rank) {
      fail(codes.name, " has shape ", codes.sizes, ", but needs at least ", format.least_rank,
           " dimensions");
    }
    in_blocks_ = format.block_axis && codes.rank() > 1 && codes.rank() == rank(kScales) + 1 &&
                 codes.sizes.back() == format.block_axis;
    shapes_[kCodes] = codes.sizes.first(codes.rank() - in_blocks_);
    const Ints shape = format.flat ? flat_shape() : shapes_[kCodes];
    weight.is_row = shape.size() < 2;
    for (int64_t axis = std::ssize(shape) - 3; axis >= 0; --axis)
      weight.stack.push_back({shape[axis]});
  }

  void bind(Slot slot, std::initializer_list<int64_t> sizes) {
    Tensor* tensor = tensors_[slot];
    const Part& part = parts_[slot];
    if (!tensor) return;
    if (part.axes.empty()) return bind_flat(slot, *sizes.begin());
    if (slot == kCodes) return bind_codes();
    const Ints axes = Ints(sizes).subspan(weight.is_row && part.axes.size() > 1);
    const bool is_shared = part.shared && tensor->sizes.size() == axes.size();
    const auto shape = is_shared ? std::vector(axes.begin(), axes.end()) : weight.shape_with(axes);
    if (!std::ranges::equal(tensor->sizes, shape)) {
      const Tensor& codes = *tensors_[kCodes];
      fail(part.name, " has shape ", tensor->sizes, ", but ", codes.name, " (shape ", codes.sizes,
           ") needs ", shape);
    }
    weight.bind(slot, *tensor, part.axes);
  }

  const Ints options;
  Weight weight;
  int64_t itemsize = 1;
  int64_t count = 1;  // of a flat weight's elements

 private:
  Ints flat_shape() {
    const Ints shape = options.subspan(weight.format->options);
    int64_t nonzero = 1;
    for (int64_t size : shape) {
      if (size < 0 || size > kMostPackedElements / nonzero) {
        fail("shape is ", shape, ", but needs sizes from 0 up and at most 2^33 elements");
      }
      count *= size, nonzero *= std::max<int64_t>(size, 1);
    }
    if (shape.size() > 0) weight.K = shape.back();
    if (shape.size() > 1) weight.N = shape[shape.size() - 2];
    return shape;
  }

  void bind_codes() {
    Tensor& codes = *tensors_[kCodes];
    const Ints whole = std::exchange(codes.sizes, shapes_[kCodes]);
    weight.bind(kCodes, codes, parts_[kCodes].axes);
    codes.sizes = whole;
    Matrix& matrix = weight.parts[kCodes];
    weight.block_stride = in_blocks_ ? std::exchange(matrix.column_stride, codes.strides.back())
                                     : std::min(weight.group, weight.K) / 2 * matrix.column_stride;
  }

  // `each` counts the elements for one matrix, or for the whole of a flat weight.
  void bind_flat(Slot slot, int64_t each) {
    const Tensor& tensor = *tensors_[slot];
    const bool is_single = parts_[slot].shared && tensor.numel == 1;
    const bool per_matrix = !weight.format->flat && !is_single;
    const int64_t needed = per_matrix ? times(each, weight.matrices()) : each;
    if (tensor.numel != needed && slot == kCodes) {
      fail(tensor.name, " has ", times(tensor.numel, itemsize), " bytes, but shape ",
           options.subspan(weight.format->options), " needs ", ceil_div(count, 2));
    }
    if (tensor.numel != needed)
      fail(tensor.name, " has ", tensor.numel, " elements, but needs ", needed);
    if (tensor.rank() != 1 || slot == kCodes) check_contiguous(tensor);
    // As a constant it also serves a GPU's weight. A tape has to read it anew.
    if (is_single && tensor.device.is_cpu() && !Tape::current()) {
      weight.constant = cpu::read_scalar(tensor.data, tensor.dtype, false);
      return;
    }
    const int64_t step = (tensor.rank() == 1 ? tensor.strides[0] : 1) * width_of(tensor.dtype);
    weight.parts[slot] = slot == kCodes ? Matrix{tensor.data, DType::UInt8, 0, 1, tensor.extent}
                                        : Matrix{tensor.data, tensor.dtype, 0, step, tensor.extent};
    int64_t stride = per_matrix ? each * step : 0;
    for (StackAxis& axis : weight.stack)
      axis.strides[slot] = std::exchange(stride, stride * axis.size);
  }

  Call& call_;
  const WeightTensors& tensors_;
  std::array<Part, kSlotCount> parts_{};
  std::array<Ints, kSlotCount> shapes_{};  // that of the codes lacks an axis for the block
  bool in_blocks_ = false;
};

namespace {
#include "facts/formats.h"

void check_g_idx(const Weight& weight) {
  const bool is_shared = std::ranges::all_of(
      weight.stack, [](const StackAxis& axis) { return axis.strides[kTable] == 0; });
  const int64_t tables = std::min(weight.matrices(), is_shared ? 1 : INT64_MAX);
  for (int64_t matrix = 0; matrix < tables; ++matrix) {
    const Matrix g_idx = weight.parts_of(matrix)[kTable];
    for (int64_t column = 0; column < weight.K; ++column) {
      const int64_t group = Ids{g_idx.data + column * g_idx.column_stride, g_idx.dtype}[0];
      if (group < 0 || group >= weight.groups) {
        fail("g_idx has the value ", group, ", but the weight has ", weight.groups, " groups");
      }
    }
  }
}
}  // namespace

const Format& find_format(std::string_view argument, std::string_view name, bool only_blocks) {
  const auto counts = [=](const Format& format) { return format.block_bytes || !only_blocks; };
  for (const Format& format : kFormats) {
    if (format.name == name && counts(format)) return format;
  }
  std::string names;
  for (const Format& format : kFormats) {
    if (counts(format)) names += concat(names.empty() ? "" : ", ", format.name);
  }
  fail(argument, " is '", name, "', but must be one of ", names);
}

Weight bind_weight(Call& call, const Format& format, const WeightTensors& tensors, Ints options) {
  if (format.flat ? options.size() < format.options : options.size() != format.options) {
    fail("options is ", options, ", but ", format.name, " takes ", format.options);
  }
  Binder binder(call, format, tensors, options);
  format.bind(binder);
  Weight& weight = binder.weight;
  if (weight.K > 0 && weight.N > kMostPackedElements / weight.K) {
    fail("a matrix of ", weight.N, " x ", weight.K, " is too large; the limit is 2^33 elements");
  }
  weight.group = std::min(weight.group, kMostPackedElements);  // which covers any row
  // A GPU would have to stall for this check, and clamps.
  if (weight.is_indexed() && tensors[kCodes]->device.is_cpu() && forced_path() != Path::Interpreter)
    check_g_idx(weight);
  return std::move(weight);
}

}  // namespace fusedops
