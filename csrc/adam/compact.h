// Optimizer state in 8 bits, and rounding that loses no small update on average.
//
// Note [Codes of state]: a value is a tiny float with 3 bits of exponent, times its group's scale.
// A signed one has 4 bits of mantissa. A sum of squares is stored as its root, with 5. Scales are
// powers of two, so a value that was decoded encodes to itself whatever its neighbours do. That
// keeps rounding noise out of slow averages, and lets checkpoints hold the values in fp32.
#pragma once

#include "adam/jobs.h"
#include "common/group.h"

namespace zeropp {
inline namespace ZPP_ISA {

constexpr uint32_t kOneBits = 0x3f800000;
constexpr uint32_t kBinade = 0x00800000;
constexpr uint32_t kHalfway = 0x8000;  // as 16 bits of noise, it rounds to nearest

// 32 random bits for each value, which depend only on the seed and the value's place.
ZPP_INLINE Bits noise_at(uint32_t seed, uint32_t group, int slot) {
  Bits bits = (position_of(slot) + (seed + group * kGroup)) * 0x9e3779b1U;
  bits = (bits ^ bits >> 15) * 0x85ebca6bU;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
  return bits ^ bits >> 16;
}

// Stores a group. To bf16 it rounds up with the odds of its distance, by 16 bits of noise(slot).
template <class Noise>
ZPP_INLINE void write_dithered(Group& x, const Span& span, uint32_t group, Noise noise) {
  if (span.dtype == DType::bf16) {
    each_slot([&](int slot) {
      const Floats rounded = bit_cast<Floats>((bit_cast<Bits>(x[slot]) + noise(slot)) & 0xffff0000);
      x[slot] = x[slot] == x[slot] ? rounded : x[slot];  // NOLINT(misc-redundant-expression): NaN
    });
  }
  write_from(x, span, group);
}

template <bool squares>
struct TinyFloats {
  static constexpr int kDropped = squares ? 18 : 19;  // of an fp32's mantissa

  static ZPP_INLINE void decode(Group& x, const Codes& from, uint32_t group) {
    const auto scale = bit_cast<float>(uint32_t{from.scales[group]} << 16);
    FetchedCodes<8>(from.codes + int64_t{group} * kGroup).each([&](int slot, Ints code) {
      const Ints level = squares ? code + 128 : code < 0 ? -code : code;
      const Ints bits = level << kDropped;
      const Floats size = bits < int32_t{kBinade}
                              ? bit_cast<Floats>(bits + int32_t{kOneBits}) - 1
                              : bit_cast<Floats>(bits + int32_t{kOneBits - kBinade});
      const Floats value = size * scale;
      x[slot] = squares ? value * value : code < 0 ? -value : value;
    });
  }

  template <class Noise>
  static ZPP_INLINE void encode(Group& x, const Codes& to, uint32_t group, Noise noise) {
    Peak peak;
    each_slot([&](int slot) { x[slot] = peak(squares ? square_root(x[slot]) : x[slot]); });
    const auto top = static_cast<uint32_t>(first_lane(across_lanes<Peak>(peak.lanes)));
    // The least power of two that brings the peak down to 124, which is 1.9375 * 2^6.
    const uint32_t exponent = (top + (kBinade / 16 - 1)) / kBinade;
    const uint32_t scale = (exponent > 7 ? exponent - 6 : 1) * kBinade;
    const auto inverse = bit_cast<float>(2 * kOneBits - scale);
    const bool finite = top < uint32_t{kInfinityBits};

    write_codes<8>(to.codes + int64_t{group} * kGroup, [&](int slot) {
      const Floats size = bit_cast<Floats>(bit_cast<Ints>(x[slot]) & 0x7fffffff) * inverse;
      const Bits bits = size < 1 ? bit_cast<Bits>(size + 1) - kOneBits
                                 : bit_cast<Bits>(size) - (kOneBits - kBinade);
      const Ints level = bit_cast<Ints>((bits + (noise(slot) << (kDropped - 16))) >> kDropped);
      // A root that became zero would leave its moment to be divided by eps alone.
      if constexpr (squares) return ((level == 0 && size > 0 ? 1 : level) & 255) - 128;
      if constexpr (!squares) return x[slot] < 0 ? -(level & 127) : level & 127;
    });
    if (is_leader()) to.scales[group] = finite ? scale >> 16 : 0x7fc0;
  }
};

template <class Body>
ZPP_INLINE void with_codes(const Codes& codes, Body body) {
  if (codes.squares) return body(TinyFloats<true>{});
  return body(TinyFloats<false>{});
}

ZPP_INLINE void process(const Recode& job, uint32_t item) {
  Group x;
  with_codes(job.codes, [&](auto format) {
    if (job.encodes) {
      read_into(x, job.values, item);
      format.encode(x, job.codes, item, [](int /*slot*/) { return Bits{} + kHalfway; });
    } else {
      format.decode(x, job.codes, item);
      write_from(x, job.values, item);
    }
  });
}

}  // namespace ZPP_ISA
}  // namespace zeropp
