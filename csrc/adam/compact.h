// Optimizer state in 8 bits, and rounding that loses no small update on average.
//
// Note [Codes of state]: a value is a tiny float, times its group's scale. A signed one has 7 bits
// for exponent and mantissa. A sum of squares is stored as its root, with 8. Scales are powers of
// two, so a value that was decoded encodes to itself as the scale moves. That keeps rounding noise
// out of slow averages, and lets checkpoints hold the values in fp32.
//
// 3 bits of exponent suit most groups. But Adam divides each value by its own root, so a value far
// below its group's peak matters as much as the peak does, and Adam remembers a gradient spike for
// thousands of steps. So each group moves as many bits from mantissa to exponent as its smallest
// value needs. That number is kept in the low bits of the scale, which a power of two leaves free.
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

// The smallest magnitude seen that is not zero, or Inf.
struct Least {
  static ZPP_INLINE Ints combine(Ints a, Ints b) { return a < b ? a : b; }

  ZPP_INLINE void operator()(Floats x) {
    const Ints bits = bit_cast<Ints>(x) & 0x7fffffff;
    lanes = combine(lanes, bits == 0 ? lanes : bits);
  }

  [[nodiscard]] ZPP_INLINE Floats of_group() const {
    return bit_cast<Floats>(across_lanes<Least>(lanes));
  }

  Ints lanes = Ints{} + kInfinityBits;
};

ZPP_INLINE Floats magnitude(Floats x) { return bit_cast<Floats>(bit_cast<Ints>(x) & 0x7fffffff); }

ZPP_INLINE uint32_t bits_of_group(const Peak& peak) {
  return static_cast<uint32_t>(first_lane(across_lanes<Peak>(peak.lanes)));
}

constexpr uint32_t kMostExtraBits = 4;  // 7 bits of exponent span all that a root can be

// What a step needs of a group's codes.
struct Reach {
  float smallest;  // the codes must resolve a sixteenth of this
  uint32_t most_extra_bits;
};

// The magnitudes that one group's codes can stand for. A level is one of them, counted from zero.
template <bool squares>
struct Levels {
  uint32_t extra_bits;  // of exponent, beyond 3
  uint32_t scale;       // the bits of an fp32

  // With the least scale at which a signed code reaches the peak: 1.9375 * 2^6 with no extra bits.
  static ZPP_INLINE Levels up_to(uint32_t peak_bits, uint32_t extra_bits) {
    const uint32_t top = (peak_bits + ((kBinade / 16 << extra_bits) - 1)) / kBinade;
    const uint32_t binades = (8U << extra_bits) - 2;
    return {extra_bits, (top > binades ? top - binades : 1) * kBinade};
  }

  static ZPP_INLINE Levels unpacked(uint32_t bits) { return {bits & 7, (bits & ~7U) << 16}; }
  [[nodiscard]] ZPP_INLINE uint32_t packed() const { return scale >> 16 | extra_bits; }

  // The bits of an fp32's mantissa that a code lacks.
  [[nodiscard]] ZPP_INLINE uint32_t dropped() const { return (squares ? 18 : 19) + extra_bits; }

  [[nodiscard]] ZPP_INLINE bool resolves_a_sixteenth_of(float value) const {
    // The first level is the scale over 2^(23 - dropped).
    return scale / kBinade + dropped() + 4 <= bit_cast<uint32_t>(value) / kBinade + 23;
  }

  [[nodiscard]] ZPP_INLINE Floats value_of(Ints level) const {
    const Ints bits = level << dropped();
    const Floats size = bits < int32_t{kBinade}
                            ? bit_cast<Floats>(bits + int32_t{kOneBits}) - 1
                            : bit_cast<Floats>(bits + int32_t{kOneBits - kBinade});
    return size * bit_cast<float>(scale);
  }

  // Rounds up with the odds of the distance, by 16 bits of noise.
  [[nodiscard]] ZPP_INLINE Ints level_of(Floats x, Bits noise) const {
    const Floats size = magnitude(x) * bit_cast<float>(2 * kOneBits - scale);
    const Bits bits = size < 1 ? bit_cast<Bits>(size + 1) - kOneBits
                               : bit_cast<Bits>(size) - (kOneBits - kBinade);
    const Ints level = bit_cast<Ints>((bits + (noise << (dropped() - 16))) >> dropped());
    // A root that became zero would leave its moment to be divided by eps alone.
    if constexpr (squares) return level == 0 && x > 0 ? 1 : level;
    if constexpr (!squares) return level;
  }
};

template <bool squares>
struct TinyFloats {
  using Ours = Levels<squares>;
  static constexpr uint32_t kNanScale = 0x7fc0;

  static ZPP_INLINE void decode(Group& x, const Codes& from, uint32_t group) {
    const Ours levels = Ours::unpacked(from.scales[group]);
    FetchedCodes<8>(from.codes + int64_t{group} * kGroup).each([&](int slot, Ints code) {
      const Floats value = levels.value_of(squares ? code + 128 : code < 0 ? -code : code);
      x[slot] = squares ? value * value : code < 0 ? -value : value;
    });
  }

  // For a step: with the fewest extra bits that have the reach.
  template <class Noise>
  static ZPP_INLINE void encode(Group& x, const Codes& to, uint32_t group, Reach reach,
                                Noise noise) {
    const uint32_t peak = prepare(x);
    Ours levels = Ours::up_to(peak, 0);
    while (levels.extra_bits < reach.most_extra_bits &&
           !levels.resolves_a_sixteenth_of(reach.smallest)) {
      levels = Ours::up_to(peak, levels.extra_bits + 1);
    }
    write(x, to, group, levels, peak, noise);
  }

  // For a load: with the least worst relative error, which is none for values that were decoded.
  static ZPP_INLINE void encode_nearest(Group& x, const Codes& to, uint32_t group) {
    const uint32_t peak = prepare(x);
    const Bits halfway = Bits{} + kHalfway;
    Ours best{};
    uint32_t least_error = UINT32_MAX;
    for (uint32_t extra_bits = 0; extra_bits <= kMostExtraBits && least_error > 0; ++extra_bits) {
      const Ours levels = Ours::up_to(peak, extra_bits);
      Peak worst;
      each_slot([&](int slot) {
        const Floats size = magnitude(x[slot]);
        const Ints level = levels.level_of(size, halfway) & (squares ? 255 : 127);
        worst((levels.value_of(level) - size) / (size > 0 ? size : 1.0F));
      });
      if (const uint32_t error = bits_of_group(worst); error < least_error) {
        least_error = error;
        best = levels;
      }
    }
    write(x, to, group, best, peak, [&](int /*slot*/) { return halfway; });
  }

 private:
  // Turns squares into roots, and returns the bits of the peak.
  static ZPP_INLINE uint32_t prepare(Group& x) {
    Peak peak;
    each_slot([&](int slot) {
      if constexpr (squares) {
        // A square that overflowed stops one weight, as in fp32: 2^64 decodes as Inf again.
        const Floats root = square_root(x[slot]);
        x[slot] = root > 0x1p64F ? 0x1p64F : root;
      }
      peak(x[slot]);
    });
    return bits_of_group(peak);
  }

  template <class Noise>
  static ZPP_INLINE void write(const Group& x, const Codes& to, uint32_t group, Ours levels,
                               uint32_t peak, Noise noise) {
    write_codes<8>(to.codes + int64_t{group} * kGroup, [&](int slot) {
      const Ints level = levels.level_of(x[slot], noise(slot));
      if constexpr (squares) return (level & 255) - 128;
      if constexpr (!squares) return x[slot] < 0 ? -(level & 127) : level & 127;
    });
    if (is_leader())
      to.scales[group] = peak < uint32_t{kInfinityBits} ? levels.packed() : kNanScale;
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
      format.encode_nearest(x, job.codes, item);
    } else {
      format.decode(x, job.codes, item);
      write_from(x, job.values, item);
    }
  });
}

}  // namespace ZPP_ISA
}  // namespace zeropp
