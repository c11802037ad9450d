#include "cpu/packed_lines.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "cpu/isa.h"
#include "cpu/tiles.h"

namespace fusedops::cpu {
namespace {

constexpr int kFloat32 = code_of(DType::Float32);

// Where each value of eight lies in its word.
constexpr int32_t kLowNibbleFirst[] = {0, 4, 8, 12, 16, 20, 24, 28};
constexpr int32_t kHighNibbleFirst[] = {4, 0, 12, 8, 20, 16, 28, 24};
constexpr int32_t kAwqOrder[] = {0, 16, 4, 20, 8, 24, 12, 28};

constexpr float kE2m1[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
constexpr float kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

template <class T>
T value_at(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

}  // namespace

bool reads_columns(const Weight& weight) {
  const Matrix& codes = weight.parts[kCodes];
  return weight.format->family == Family::stream &&
         (weight.is_indexed() || (weight.N > 1 && codes.row_stride < codes.column_stride));
}

LineDecoder::LineDecoder(const Weight& weight, const Kernels& kernels)
    : weight_(weight), kernels_(kernels), by_columns_(reads_columns(weight)) {
  std::ranges::fill(
      zeros_, weight.format->takes_bits || weight.format->packs_rows ? 1 << (weight.bits - 1) : 0);
  std::ranges::copy(kE2m1, levels_);
  if (const Matrix& code = weight.parts[kTable]; code.dtype == DType::Float32) {
    read_floats(code.data, code.column_stride, DType::Float32, 16, levels_);
  }
  if (const Matrix& table = weight.parts[kScaleTable]; table.data) {
    read_floats(table.data, table.column_stride, table.dtype, 256, scale_table_);
  }
  for (size_t at = 16; at < std::size(levels_); at += 16) std::copy_n(levels_, 16, levels_ + at);
}

void LineDecoder::select(int64_t matrix) {
  if (matrix == matrix_) return;
  matrix_ = matrix;
  parts_ = weight_.parts_of(matrix);
  held_ = {-1, -1};
}

void LineDecoder::prefetch(int64_t line, int64_t first, int64_t count) const {
  const Matrix& codes = parts_[kCodes];
  // Several columns share a word, and only the first of them fetches it.
  if (by_columns_ && line * weight_.bits % 32 >= weight_.bits) return;
  const double per_element = by_columns_ ? codes.row_stride : double(codes.row_stride) / weight_.K;
  const int64_t offset =
      by_columns_ ? line * weight_.bits / 32 * codes.column_stride : line * codes.row_stride;
  const uintptr_t start =
      reinterpret_cast<uintptr_t>(codes.data) + offset + int64_t(first * per_element);
  for (int64_t at = 0, bytes = count * std::min(per_element, 4.0); at < bytes + 64; at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
  }
}

// Strides are in bytes.
const std::byte* LineDecoder::stretch(const std::byte* source, int64_t stride, int width,
                                      int64_t count, int buffer) {
  // A shift, since a division would cost as much as a short line.
  const int64_t elements = stride >> std::countr_zero(unsigned(width));
  return side_by_side(kernels_, source, elements, width, count, staging_[buffer]);
}

const std::byte* LineDecoder::row_of(int part, int64_t row, int64_t first, int64_t count,
                                     int buffer) {
  const Matrix& matrix = parts_[part];
  return stretch(matrix.data + row * matrix.row_stride + first * matrix.column_stride,
                 matrix.column_stride, width_of(matrix.dtype), count, buffer);
}

void LineDecoder::read_floats(const std::byte* source, int64_t stride, DType dtype, int64_t count,
                              float* out) {
  kernels_.convert[code_of(dtype)][kFloat32](stretch(source, stride, width_of(dtype), count), out,
                                             count);
}

// Field `index` of each of `count` streams. Their words lie `along` apart, the streams `across`.
void LineDecoder::read_plane(const std::byte* words, int64_t along, int64_t across, int64_t index,
                             int64_t count, int added, float* out) {
  const int bits = weight_.bits, shift = index * bits % 32;
  words += index * bits / 32 * along;
  const std::byte* low = stretch(words, across, 4, count);
  const std::byte* high = shift + bits > 32 ? stretch(words + along, across, 4, count, 1) : low;
  kernels_.unpack_plane(low, high, out, count, shift, bits, added);
}

float LineDecoder::read_one(int part, int64_t index) const {
  const Matrix& matrix = parts_[part];
  if (!matrix.data) return weight_.constant;
  const std::byte* address = matrix.data + index * matrix.column_stride;
  if (matrix.dtype == DType::Float32) return value_at<float>(address);
  float value;
  kernels_.convert[code_of(matrix.dtype)][kFloat32](address, &value, 1);
  return value;
}

Parameters LineDecoder::in_groups(int64_t first) const {
  return {scales_, zeros_, weight_.group - first % weight_.group, weight_.group};
}

bool LineDecoder::holds_group(int64_t group, int64_t first) {
  return std::exchange(held_, {group, first}) == std::array{group, first};
}

const std::byte* LineDecoder::fetch_nibbles(int64_t row, int64_t first, int64_t count) {
  const Matrix& codes = parts_[kCodes];
  const int64_t group = weight_.group;
  const std::byte* nibbles =
      codes.data + row * codes.row_stride + first / group * weight_.block_stride;
  if (codes.column_stride == 1 && weight_.block_stride == group / 2) return nibbles;
  for (int64_t at = 0; at < count / group; ++at) {
    kernels_.gather[1](nibbles + at * weight_.block_stride, codes.column_stride,
                       staging_[1] + at * group / 2, group / 2);
  }
  return staging_[1];
}

bool LineDecoder::in_one_pass(const NibbleLine& line, int64_t first, const Sink& target) {
  if ((first | line.count | weight_.group) % 16 != 0 || parts_[kResult].dtype != DType::Float32) {
    return false;
  }
  if (target.sum) {
    *target.sum += kernels_.products->dot_nibbles(line, target.token, in_groups(first));
  } else {
    kernels_.scale_nibbles(line, in_groups(first), target.memory);
  }
  return true;
}

void LineDecoder::scale_nibbles(const std::byte* nibbles, bool high_first, int64_t first,
                                int64_t count, const Sink& target) {
  if (in_one_pass({nibbles, count, high_first, levels_}, first, target)) return;
  const int64_t group = weight_.group;
  // A block has only 16 possible results, and rounding those is less work than rounding them all.
  if (width_of(parts_[kResult].dtype) == 2 && group % 32 == 0 && first % group == 0 &&
      count % group == 0) {
    std::byte* tables = reinterpret_cast<std::byte*>(codes_);
    scale(levels_, count / group * 16, {scales_, zeros_, 16, 16}, tables);
    return kernels_.look_up_nibbles(nibbles, target.memory, count, group, high_first, tables);
  }
  kernels_.unpack_nibbles(nibbles, codes_, count, high_first ? kHighNibbleFirst : kLowNibbleFirst,
                          levels_);
  scale(codes_, count, in_groups(first), target);
}

void LineDecoder::decode_bnb4(int64_t row, int64_t first, int64_t count, const Sink& target) {
  // Blocks run on from row to row, and from matrix to matrix.
  const Matrix& codes = weight_.parts[kCodes];
  first += 2 * (parts_[kCodes].data - codes.data + row * codes.row_stride);
  const int64_t begin = first / weight_.group,
                blocks = (first + count - 1) / weight_.group + 1 - begin;
  const std::byte* absmax = row_of(kScales, 0, begin, blocks);
  if (parts_[kOuterScales].data) {
    const float offset = read_one(kZeros);
    for (int64_t at = 0; at < blocks;) {
      const int64_t outer = (begin + at) / 256, end = std::min(blocks, (outer + 1) * 256 - begin);
      const float factor = read_one(kOuterScales, outer);
#pragma GCC unroll 4
      for (; at < end; ++at) scales_[at] = scale_table_[uint8_t(absmax[at])] * factor + offset;
    }
  } else {
    kernels_.convert[code_of(parts_[kScales].dtype)][kFloat32](absmax, scales_, blocks);
  }
  scale_nibbles(codes.data + first / 2, /*high_first=*/true, first, count, target);
}

void LineDecoder::decode_mxfp4(int64_t row, int64_t first, int64_t count, const Sink& target) {
  kernels_.convert[code_of(DType::E8M0)][kFloat32](row_of(kScales, row, first / 32, count / 32),
                                                   scales_, count / 32);
  scale_nibbles(fetch_nibbles(row, first, count), /*high_first=*/false, first, count, target);
}

void LineDecoder::decode_nvfp4(int64_t row, int64_t first, int64_t count, const Sink& target) {
  const int64_t begin = first / 16, blocks = count / 16;
  const std::byte* bytes = staging_[0];
  if (const Matrix& scales = parts_[kScales]; weight_.flags & kSwizzled) {  // in tiles of 128 x 4
    const int64_t start =
        row / 128 * ceil_div(weight_.groups, 4) * 512 + row % 32 * 16 + row / 32 % 4 * 4;
    for (int64_t at = 0; at < blocks; ++at) {
      staging_[0][at] =
          scales.data[(start + (begin + at) / 4 * 512 + (begin + at) % 4) * scales.column_stride];
    }
  } else {
    bytes = row_of(kScales, row, begin, blocks);
  }
  kernels_.convert[code_of(DType::E4M3)][kFloat32](bytes, scales_, blocks);
  const float global = read_one(kOuterScales);
  const bool divides = weight_.flags & kDivide;
  for (int64_t at = 0; at < blocks; ++at)
    scales_[at] = divides ? scales_[at] / global : scales_[at] * global;
  scale_nibbles(fetch_nibbles(row, first, count), weight_.flags & kHighFirst, first, count, target);
}

void LineDecoder::decode_awq(int64_t row, int64_t first, int64_t count, const Sink& target) {
  const int64_t group = row / weight_.group;
  if (!holds_group(group, first)) {
    kernels_.convert[code_of(parts_[kScales].dtype)][kFloat32](row_of(kScales, group, first, count),
                                                               scales_, count);
    if (parts_[kZeros].data) {
      kernels_.unpack_nibbles(row_of(kZeros, group, first / 8, count / 8), zeros_, count, kAwqOrder,
                              kCounting);
    }
  }
  const std::byte* words = row_of(kCodes, row, first / 8, count / 8);
  const Parameters parameters{scales_, zeros_, 1, 1};
  if (target.memory && parts_[kResult].dtype == DType::Float32 && count % 16 == 0) {
    return kernels_.scale_awq_words(words, parameters, target.memory, count);
  }
  kernels_.unpack_nibbles(words, codes_, count, kAwqOrder, kCounting);
  scale(codes_, count, parameters, target);
}

void LineDecoder::decode_stream(int64_t line, int64_t first, int64_t count, const Sink& target) {
  by_columns_ ? decode_stream_column(line, first, count, target)
              : decode_stream_row(line, first, count, target);
}

void LineDecoder::decode_mlx(int64_t row, int64_t first, int64_t count, const Sink& target) {
  const int64_t begin = first / weight_.group,
                groups = (first + count - 1) / weight_.group + 1 - begin;
  for (auto [slot, values] : {std::pair(kScales, scales_), {kZeros, zeros_}}) {
    kernels_.convert[code_of(parts_[slot].dtype)][kFloat32](row_of(slot, row, begin, groups),
                                                            values, groups);
  }
  const int bits = weight_.bits;
  const std::byte* words = row_of(kCodes, row, first * bits / 32, count * bits / 32);
  if (bits == 4 && target.sum) {
    const NibbleLine line{.bytes = words, .count = count, .has_biases = true};
    *target.sum += kernels_.products->dot_nibbles(line, target.token, in_groups(first));
    return;
  }
  kernels_.unpack_stream(words, codes_, count, bits, 0);
  kernels_.scale_and_add(codes_, count, in_groups(first));
  static constexpr float kOne = 1, kZero = 0;
  scale(codes_, count, {&kOne, &kZero, count, count + 1}, target);
}

void LineDecoder::decode_affine(int64_t row, int64_t first, int64_t count, const Sink& target) {
  const int64_t begin = first / weight_.group,
                groups = (first + count - 1) / weight_.group + 1 - begin;
  for (auto [slot, values] : {std::pair(kScales, scales_), {kZeros, zeros_}}) {
    if (const Matrix& part = parts_[slot]; part.data) {
      read_floats(
          part.data + row / weight_.row_group * part.row_stride + begin * part.column_stride,
          part.column_stride, part.dtype, groups, values);
    }
  }
  const Matrix& codes = parts_[kCodes];
  const std::byte* stored = row_of(kCodes, row, first, count);
  if (const auto dot = kernels_.products->dot[code_of(codes.dtype)]; dot && target.sum) {
    *target.sum += dot(stored, target.token.x, count, in_groups(first));
    return;
  }
  kernels_.convert[code_of(codes.dtype)][kFloat32](stored, codes_, count);
  scale(codes_, count, in_groups(first), target);
}

void LineDecoder::decode_stream_row(int64_t row, int64_t first, int64_t count, const Sink& target) {
  const int64_t begin = first / weight_.group,
                groups = (first + count - 1) / weight_.group + 1 - begin;
  kernels_.convert[code_of(parts_[kScales].dtype)][kFloat32](row_of(kScales, row, begin, groups),
                                                             scales_, groups);
  if (const Matrix& zeros = parts_[kZeros]; zeros.data) {
    read_plane(zeros.data + begin * zeros.column_stride, zeros.row_stride, zeros.column_stride, row,
               groups, bool(weight_.flags & kZeroPlusOne), zeros_);
  }
  const int bits = weight_.bits;
  const std::byte* words = row_of(kCodes, row, first * bits / 32, ceil_div(count * bits, 32));
  if (bits == 4 && in_one_pass({words, count, /*high_first=*/false, nullptr}, first, target))
    return;
  kernels_.unpack_stream(words, codes_, count, bits, 0);
  scale(codes_, count, in_groups(first), target);
}

void LineDecoder::decode_stream_column(int64_t column, int64_t first, int64_t count,
                                       const Sink& target) {
  const Matrix &codes = parts_[kCodes], &scales = parts_[kScales], &zeros = parts_[kZeros];
  read_plane(codes.data + first * codes.row_stride, codes.column_stride, codes.row_stride, column,
             count, 0, codes_);
  int64_t group = column / weight_.group;
  if (const Matrix& indices = parts_[kTable]; indices.data) {
    const std::byte* index = indices.data + column * indices.column_stride;
    group = indices.dtype == DType::Int64 ? value_at<int64_t>(index) : value_at<int32_t>(index);
    group = std::clamp<int64_t>(group, 0, weight_.groups - 1);
  }
  if (!holds_group(group, first)) {
    read_floats(scales.data + first * scales.row_stride + group * scales.column_stride,
                scales.row_stride, scales.dtype, count, scales_);
    if (zeros.data) {
      const int bits = weight_.bits;
      const std::byte* words =
          zeros.data + first * bits / 32 * zeros.row_stride + group * zeros.column_stride;
      kernels_.unpack_stream(stretch(words, zeros.row_stride, 4, ceil_div(count * bits, 32)),
                             zeros_, count, bits, bool(weight_.flags & kZeroPlusOne));
    }
  }
  scale(codes_, count, {scales_, zeros_, 1, 1}, target);
}

void LineDecoder::scale(const float* codes, int64_t count, const Parameters& parameters,
                        const Sink& target) {
  if (target.sum) {
    *target.sum += kernels_.products->dot[kFloat32](codes, target.token.x, count, parameters);
    return;
  }
  const int dtype = code_of(parts_[kResult].dtype);
  if (const Affine straight = kernels_.affine[kFloat32][dtype]) {
    return straight(codes, target.memory, count, parameters);
  }
  kernels_.affine[kFloat32][kFloat32](codes, products_, count, parameters);
  kernels_.convert[kFloat32][dtype](products_, target.memory, count);
}

void LineDecoder::decode_gguf(int64_t row, int64_t first, int64_t count, const Sink& target) {
  const Format& format = *weight_.format;
  const int64_t size = format.block_bytes / width_of(parts_[kCodes].dtype);
  const std::byte* blocks = row_of(kCodes, row, first / format.block_elements * size,
                                   count / format.block_elements * size);
  if (target.sum) {
    *target.sum += kernels_.products->dot_blocks[format.number](blocks, target.token.x, count);
    return;
  }
  const int dtype = code_of(parts_[kResult].dtype);
  if (dtype == kFloat32) return kernels_.decode_blocks[format.number](blocks, target.memory, count);
  kernels_.decode_blocks[format.number](blocks, products_, count);
  kernels_.convert[kFloat32][dtype](products_, target.memory, count);
}

void LineDecoder::decode(int64_t line, int64_t first, int64_t count, const Sink& target) {
#define DECODER(family) &LineDecoder::decode_##family,
  static constexpr decltype(&LineDecoder::decode) kDecoders[] = {FUSEDOPS_FOR_EACH_FAMILY(DECODER)};
#undef DECODER
  (this->*kDecoders[int(weight_.format->family)])(line, first, count, target);
}

}  // namespace fusedops::cpu
