// A block whose values are `scale * code + offset`, with a scale and an offset per group of codes.
// Its decoder only says where those are, and each instruction set reads them its own quickest way.
#pragma once

#include "cpu/simd/byte_codes.h"

namespace fusedops::cpu {
namespace {

// The whole numbers that the 16 nibbles stand for.
struct Levels {
  constexpr explicit Levels(auto level_of) {
    for (int at = 0; at < 16; ++at) floats[at] = bytes[at] = level_of(at);
  }
  float floats[16];
  int8_t bytes[16];
};
constexpr Levels kCounting([](int nibble) { return nibble; });

// A run of `kRun` bytes holds `kRun` codes in its low nibbles, and the next in its high ones.
template <int kRun>
struct Nibbles {
  Field bytes;
  const Levels& levels = kCounting;

  ByteCodes operator()(int run) const {
    const ByteCodes codes =
        kRun == 16 ? nibbles_of(bytes + 16 * run) : moved(bytes + run / 2 * 32, run % 2 * 4, 15);
    return &levels == &kCounting ? codes : pick(both_halves(levels.bytes), codes);
  }

#ifdef __AVX512F__
  // One instruction looks up 16 floats, and ignores all but a lane's lowest nibble.
  Floats look_up(Floats table, int at) const {
    const Words both = load_widened<uint8_t>(bytes + at / (2 * kRun) * kRun + at % kRun);
    return __builtin_shuffle(table, at / kRun % 2 ? both >> 4 : both);
  }
#endif
};

struct NoOffsets {};
struct TwoOctets {
  Octet first, second;
};

// `codes` is a field of signed bytes, `Nibbles`, or a function that gives signed bytes 32 * run to
// 32 * run + 31. The others are a float, an `Octet` or `TwoOctets`, by the number of groups.
template <class CodeSource, class Scales, class Offsets = NoOffsets>
struct Groups {
  static constexpr int kCount = sizeof(Scales) / sizeof(float);
  static constexpr bool kHasOffsets = !std::is_empty_v<Offsets>;
  static constexpr bool kIsField = std::is_pointer_v<CodeSource>;
  static constexpr bool kLooksUp = requires { &CodeSource::look_up; };

  CodeSource codes;
  Scales scales;
  Offsets offsets = {};

  ByteCodes run(int number) const {
    if constexpr (kIsField) {
      return read<ByteCodes>(codes + 32 * number);
    } else {
      return codes(number);
    }
  }
};

template <class Block, auto kDecode>
concept HasGroups = std::is_invocable_v<decltype(kDecode), const Block&>;

// Widening and broadcasting are part of a load, but take extra steps from a register.
inline void keep_in_memory(auto& array) { asm("" : "+m"(array)); }

template <int kCount>
inline void set_out(float (&array)[kCount], const auto& values) {
  if constexpr (kCount == 16) {
    write(array, values.first), write(array + 8, values.second);
  } else {
    write(array, values);
  }
  if constexpr (kCount > 1) keep_in_memory(array);
}

// Calls `use(at, vector, scale)` for the vector that starts at each element `at`. It has the
// values, or without `kScaled` the bare codes.
template <int kElements, bool kScaled, class Decoded>
inline void for_each_vector(const Decoded& groups, auto use) {
  float scales[Decoded::kCount], offsets[Decoded::kCount];
  set_out(scales, groups.scales);
  if constexpr (Decoded::kHasOffsets) set_out(offsets, groups.offsets);

  alignas(ByteCodes) uint8_t assembled[kElements];
  Field bytes = assembled;
  if constexpr (Decoded::kIsField) {
    bytes = groups.codes;
  } else if constexpr (!Decoded::kLooksUp) {
#pragma GCC unroll 8
    for (int run = 0; run < kElements / 32; ++run) write(assembled + 32 * run, groups.codes(run));
    keep_in_memory(assembled);
  }

#pragma GCC unroll 64
  for (int at = 0; at < kElements; at += kLanes) {
    const int group = at / (kElements / Decoded::kCount);
    const auto scaled = [&](Floats codes) {
      if constexpr (!kScaled) return codes;
      return Decoded::kHasOffsets ? scales[group] * codes + offsets[group] : scales[group] * codes;
    };
    if constexpr (Decoded::kLooksUp) {
      const Floats table = scaled(read<Floats>(groups.codes.levels.floats));
      use(at, groups.codes.look_up(table, at), scales[group]);
    } else {
      const Words codes = load_widened<int8_t>(bytes + at);
      use(at, scaled(__builtin_convertvector(codes, Floats)), scales[group]);
    }
  }
}

}  // namespace
}  // namespace fusedops::cpu
