// One token times nibbles of which neighbours share a byte.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/groups.h"

namespace fusedops::cpu {
namespace {

// A nibble names one of the line's levels, counts from its group's zero, or is scaled and biased.
enum class Nibble { Level, FromZero, Biased };

// What nibbles stand for. Only biased ones are scaled here: for others, their sum is.
template <Nibble kKind>
inline auto values_of(auto nibbles, float scale, float zero) {
  if constexpr (kKind == Nibble::Biased) return nibbles * scale + zero;
  return kKind == Nibble::FromZero ? nibbles - zero : nibbles;
}

// Sums `dot(at, scale, zero)` for the runs that start at each element `at`. Groups are multiples of
// kRun.
template <int kRun, Nibble kKind>
inline float sum_of_runs(const NibbleLine& line, const Parameters& parameters, auto dot) {
  const float *scale = static_cast<const float*>(parameters.scales),
              *zero = static_cast<const float*>(parameters.zeros);
  decltype(dot(0, 0, 0)) total{};
  for (int64_t at = 0, end = parameters.first_run; at < line.count; at += kRun) {
    prefetch_ahead(line.bytes + at / 2);
    if (at == end) end += parameters.run, ++scale, ++zero;
    total += dot(at, *scale, *zero) * (kKind == Nibble::Biased ? 1 : *scale);
  }
  return sum_of(total);
}

template <int kRun, Nibble kKind>
[[gnu::flatten]] float dot_by_octets(const NibbleLine& line, const Token& token,
                                     const Parameters& parameters) {
  const Codes shifts = (kLane ^ int(line.high_first)) * 4;
  return sum_of_runs<kRun, kKind>(line, parameters, [&](size_t first, float scale, float zero) {
    const auto term = [&](int at) {
      const Codes codes = shifted(read<uint32_t>(line.bytes + first / 2 + at / 2), shifts) & 15;
      const Octet values = kKind == Nibble::Level ? look_up(line.levels, codes)
                                                  : values_of<kKind>(floats(codes), scale, zero);
      return values * read<Octet>(token.x + first + at);
    };
    Octet part = term(0);
#pragma GCC unroll 8
    for (int at = 8; at < kRun; at += 8) part += term(at);
    return part;
  });
}

#if defined(__AVX512F__)
// The lanes of the sum over 32 nibbles from element `at` on. Lane i has those of byte i.
inline Floats dot_32(const NibbleLine& line, const Token& token, size_t at, Floats table,
                     Floats sum) {
  const Words both = load_widened<uint8_t>(line.bytes + at / 2);
  const float *low = token.split + 16 * line.high_first,
              *high = token.split + 16 * !line.high_first;
  sum += __builtin_shuffle(table, both) * read<Floats>(low + at);
  return sum + __builtin_shuffle(table, both >> 4) * read<Floats>(high + at);
}

template <int kRun, Nibble kKind>
[[gnu::flatten]] float dot_by_runs(const NibbleLine& line, const Token& token,
                                   const Parameters& parameters) {
  const Floats levels = read<Floats>(kKind == Nibble::Level ? line.levels : kCounting.floats);
  return sum_of_runs<kRun, kKind>(line, parameters, [&](size_t first, float scale, float zero) {
    Floats part{};
#pragma GCC unroll 2
    for (int at = 0; at < kRun; at += 32) {
      part = dot_32(line, token, first + at, values_of<kKind>(levels, scale, zero), part);
    }
    return part;
  });
}

// For levels in groups of 16, each of which is half of the lanes.
inline float dot_by_halves(const NibbleLine& line, const Token& token, const float* scale) {
  const Floats levels = read<Floats>(line.levels);
  Floats total{};
  for (int64_t at = 0; at < line.count; at += 32, scale += 2) {
    prefetch_ahead(line.bytes + at / 2);
    total += dot_32(line, token, at, levels, Floats{}) *
             _mm512_mask_mov_ps(broadcast(scale[0]), 0xFF00, broadcast(scale[1]));
  }
  return sum_of(total);
}
#elif defined(__AVX2__)
// Looks up any 16 floats, each of their four bytes apart. As floats, that would cost more than the
// sum.
class LevelPlanes {
 public:
  LevelPlanes(const float* levels, bool high_first)
      : low_mask_(high_first ? 0x0F000F00 : 0x000F000F) {
    const ByteCodes by_byte = ByteCodes(0x0C080400 + Words{0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101);
    const Words first = Words(pick(read<ByteCodes>(levels), by_byte));
    const Words second = Words(pick(read<ByteCodes>(levels + 8), by_byte));
#pragma GCC unroll 4
    for (int at = 0; at < 4; ++at) {
      planes_[at] = ByteCodes(__builtin_shuffle(first, second, kLane % 4 * 4 + at));
    }
  }

  // The lanes of the sum over 32 nibbles, of which neighbours share a byte.
  Octet dot(const std::byte* nibbles, const float* x) const {
    // Each byte twice, in the order that the interleaving below undoes.
    const ByteCodes order = ByteCodes(0x01010000 + Words{0, 4, 8, 12, 2, 6, 10, 14} * 0x01010101);
    const Bits twice = Bits(pick(both_halves(nibbles), order));
    const ByteCodes codes =
        ByteCodes((twice & low_mask_) | (twice >> 4 & (low_mask_ ^ 0x0F0F0F0F)));
    const auto plane = [&](int at) { return __m256i(pick(planes_[at], codes)); };
    const auto sixteen = [](__m256i low, __m256i high, const float* x) {
      return Octet(_mm256_unpacklo_epi16(low, high)) * read<Octet>(x) +
             Octet(_mm256_unpackhi_epi16(low, high)) * read<Octet>(x + 8);
    };
    const __m256i a = plane(0), b = plane(1), c = plane(2), d = plane(3);
    return sixteen(_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d), x) +
           sixteen(_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d), x + 16);
  }

 private:
  ByteCodes planes_[4];
  uint32_t low_mask_;  // where a byte's low nibble goes
};

template <int kRun, Nibble kKind>
[[gnu::flatten]] float dot_by_runs(const NibbleLine& line, const Token& token,
                                   const Parameters& parameters) {
  if constexpr (kKind != Nibble::Level) return dot_by_octets<kRun, kKind>(line, token, parameters);
  const LevelPlanes planes(line.levels, line.high_first);
  return sum_of_runs<32, kKind>(line, parameters, [&](size_t at, float, float) {
    return planes.dot(line.bytes + at / 2, token.x + at);
  });
}
#else
template <int kRun, Nibble kKind>
constexpr auto dot_by_runs = dot_by_octets<kRun, kKind>;
#endif

// The count and the runs are multiples of 16.
float dot_nibbles(const NibbleLine& line, const Token& token, const Parameters& parameters) {
#ifdef __AVX512F__
  if (line.levels && parameters.run == 16 && line.count % 32 == 0) {
    return dot_by_halves(line, token, static_cast<const float*>(parameters.scales));
  }
#endif
  const int64_t sizes = line.count | parameters.first_run | parameters.run;
  const auto by = [&]<Nibble kKind>() {
    return sizes % 64 == 0   ? dot_by_runs<64, kKind>
           : sizes % 32 == 0 ? dot_by_runs<32, kKind>
                             : dot_by_octets<16, kKind>;
  };
  const auto dot = line.levels       ? by.operator()<Nibble::Level>()
                   : line.has_biases ? by.operator()<Nibble::Biased>()
                                     : by.operator()<Nibble::FromZero>();
  return dot(line, token, parameters);
}

}  // namespace
}  // namespace fusedops::cpu
