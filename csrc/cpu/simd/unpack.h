// Packed codes to float32, for the formats whose scales lie in other tensors. Outputs have room to
// be filled up to a multiple of eight; inputs are never read past their last code.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/groups.h"

namespace fusedops::cpu {
namespace {

// Calls `decode` on the `size` bytes of each octet, in the low end of a word.
template <class Decode>
[[gnu::always_inline]] inline void for_each_octet(const void* source, int size, float* out,
                                                  int64_t count, Decode decode) {
  const char* in = static_cast<const char*>(source);
  int64_t left = (count * size + 7) / 8;
  for (; left >= 8; left -= size, in += size, out += 8) write(out, decode(read<uint64_t>(in)));
  uint64_t rest = 0;
  std::memcpy(&rest, in, left);
  for (; left > 0; left -= size, rest = rest >> 4 * size >> 4 * size, out += 8)
    write(out, decode(rest));
}

// Value i of each eight is entry `word >> shifts[i] & 15` of the table.
void unpack_nibbles(const void* in, float* out, int64_t count, const int32_t* shifts,
                    const float* table) {
  const Codes amounts = read<Codes>(shifts);
  float entries[16];
  std::memcpy(entries, table, sizeof entries);
  for_each_octet(in, 4, out, count,
                 [&](uint64_t word) { return look_up(entries, shifted(word, amounts) & 15); });
}

// Float32 results straight from AWQ's words, with a scale and a zero for each. The count is a
// multiple of 16.
void scale_awq_words(const void* source, const Parameters& parameters, void* target,
                     int64_t count) {
#ifdef __AVX2__
  constexpr uint32_t kShifts[] = {0, 16, 4, 20, 8, 24, 12, 28, 0, 16, 4, 20, 8, 24, 12, 28};
#else
  constexpr uint32_t kShifts[] = {0, 16, 4, 20};  // the second half of a word is 8 further
#endif
  const char* in = static_cast<const char*>(source);
  const float *scales = static_cast<const float*>(parameters.scales),
              *zeros = static_cast<const float*>(parameters.zeros);
  for (int64_t at = 0; at < count; at += kLanes) {
    Bits words = Bits{} + (read<uint32_t>(in + at / 8 * 4) >> (kLanes == 4 ? at % 8 * 2 : 0));
#ifdef __AVX512F__
    words = Bits(_mm512_mask_set1_epi32(__m512i(words), 0xFF00, read<int>(in + at / 2 + 4)));
#endif
    const Floats codes = __builtin_convertvector(Words(words >> read<Bits>(kShifts) & 15), Floats);
    write(static_cast<char*>(target) + 4 * at,
          (codes - read<Floats>(zeros + at)) * read<Floats>(scales + at));
  }
}

// Float32 results straight from nibbles. The count and the runs are multiples of 16.
void scale_nibbles(const NibbleLine& line, const Parameters& parameters, void* target) {
  const float *scale = static_cast<const float*>(parameters.scales),
              *zero = static_cast<const float*>(parameters.zeros);
  const float* levels = line.levels ? line.levels : kCounting.floats;
  const std::byte* in = line.bytes;
  char* out = static_cast<char*>(target);
  const Codes shifts = (kLane ^ int(line.high_first)) * 4;
  for (int64_t left = line.count, run = parameters.first_run; left > 0; run = parameters.run) {
    run = run < left ? run : left;
    float table[16];
    for (int at = 0; at < 16; at += kLanes) {
      write(table + at, (read<Floats>(levels + at) - *zero) * *scale);
    }
    left -= run, ++scale, ++zero;
    for (; run > 0; run -= 16, in += 8, out += sizeof table) {
      prefetch_ahead(out);
#ifdef __AVX512F__
      const auto words =
          _mm512_mask_set1_epi32(_mm512_set1_epi32(read<int>(in)), 0xFF00, read<int>(in + 4));
      const Words codes = Words(words) >> Words(_mm512_broadcast_i32x8(__m256i(shifts)));
      write(out, __builtin_shuffle(read<Floats>(table), codes));
#else
      write(out, look_up(table, shifted(read<uint32_t>(in), shifts) & 15));
      write(out + sizeof(Octet), look_up(table, shifted(read<uint32_t>(in + 4), shifts) & 15));
#endif
    }
  }
}

// 16-bit results straight from nibbles. Each run of `run` values, a multiple of 16, has its table.
void look_up_nibbles(const void* source, void* target, int64_t count, int64_t run, bool high_first,
                     const void* tables) {
  using Sixteen [[gnu::vector_size(32)]] = uint16_t;
  const char *in = static_cast<const char*>(source), *next_table = static_cast<const char*>(tables);
  char* out = static_cast<char*>(target);
  const int first = high_first ? 4 : 0, second = high_first ? 16 : 12;
  for (; count > 0; count -= run, next_table += sizeof(Sixteen)) {
    const Sixteen table = read<Sixteen>(next_table);
    for (int64_t left = run; left > 0; left -= 16, in += 8, out += sizeof table) {
      prefetch_ahead(out);
      const Codes bytes = load_bytes(in);
      write(out, __builtin_shuffle(table, Sixteen(bytes >> first | bytes << second)));  // modulo 16
    }
  }
}

void unpack_stream(const void* in, float* out, int64_t count, int bits, int added) {
  const Codes amounts = (kLane & 3) * bits;
  for_each_octet(in, bits, out, count, [=](uint64_t word) {
    const Codes halves = kLane < 4 ? shifted(word, amounts) : shifted(word >> 4 * bits, amounts);
    return floats((halves + added) & ((1 << bits) - 1));
  });
}

// In place. The parameters' zeros are biases, and the count and the runs multiples of 32.
void scale_and_add(float* codes, int64_t count, const Parameters& parameters) {
  const float *scale = static_cast<const float*>(parameters.scales),
              *bias = static_cast<const float*>(parameters.zeros);
  for (int64_t at = 0, end = parameters.first_run; at < count; at += kLanes) {
    if (at == end) end += parameters.run, ++scale, ++bias;
    write(codes + at, read<Floats>(codes + at) * *scale + *bias);
  }
}

// One field from each word of `low`, continued in `high` if it does not end there.
void unpack_plane(const void* low, const void* high, float* __restrict out, int64_t count,
                  int shift, int bits, int added) {
  const char *first = static_cast<const char*>(low), *second = static_cast<const char*>(high);
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t field = read<uint32_t>(first + 4 * i) >> shift | read<uint32_t>(second + 4 * i)
                                                                        << 1 << (31 - shift);
    out[i] = int32_t((field + added) & ((1 << bits) - 1));
  }
}

}  // namespace
}  // namespace fusedops::cpu
