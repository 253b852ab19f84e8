// Optimizer state in 8 bits.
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
#include "adam/noise.h"
#include "common/batch.h"

namespace zeropp {
inline namespace ZPP_ISA {

constexpr uint32_t kBinade = 0x00800000;
constexpr uint32_t kMostExtraBits = 4;  // 7 bits of exponent span all that a root can be
// A square that overflowed stops one weight, as in fp32: this root, 2^64, decodes as Inf again.
constexpr uint32_t kLargestRootBits = 0x5f800000;

ZPP_INLINE Bits magnitude_bits(Floats x) { return bit_cast<Bits>(x) & 0x7fffffff; }

// The largest of some magnitudes, which order as their bits do. A NaN of either sign is on top.
struct Highest {
  static ZPP_INLINE Bits combine(Bits a, Bits b) { return a > b ? a : b; }

  ZPP_INLINE void operator()(Bits magnitude) { lanes = in_order(combine(lanes, magnitude)); }

  Bits lanes{};
};

// The smallest, or Inf.
struct Lowest {
  static ZPP_INLINE Bits combine(Bits a, Bits b) { return a < b ? a : b; }

  ZPP_INLINE void operator()(Bits magnitude) { lanes = in_order(combine(lanes, magnitude)); }
  ZPP_INLINE void unless_zero(Bits magnitude) { (*this)(magnitude == 0 ? lanes : magnitude); }

  Bits lanes = Bits{} + kInfinityBits;
};

// The magnitudes that codes can stand for. A level is one of them, counted from zero. Those below
// the scale are subnormal: they have no leading bit. `Word` is uint32_t for one group, or Bits for
// a batch.
template <bool squares, class Word = uint32_t>
struct Levels {
  Word extra_bits;  // of exponent, beyond 3
  Word scale;       // the bits of an fp32

  // With the least scale at which a signed code reaches the peak: 1.9375 * 2^6 with no extra bits.
  static ZPP_INLINE Levels up_to(Word peak_bits, Word extra_bits) {
    const Word top = (peak_bits + ((kBinade / 16 << extra_bits) - 1)) / kBinade;
    const Word binades = (8U << extra_bits) - 2;
    return {extra_bits, (top > binades ? top - binades : 1) * kBinade};
  }

  static ZPP_INLINE Levels unpacked(Word bits) { return {bits & 7, (bits & ~7U) << 16}; }
  [[nodiscard]] ZPP_INLINE Word packed() const { return scale >> 16 | extra_bits; }

  // The bits of an fp32's mantissa that a code lacks.
  [[nodiscard]] ZPP_INLINE Word dropped() const { return (squares ? 18 : 19) + extra_bits; }

  [[nodiscard]] ZPP_INLINE auto miss_a_sixteenth_of(Word magnitude) const {
    // The first level is the scale over 2^(23 - dropped).
    return scale / kBinade + dropped() + 4 > magnitude / kBinade + 23;
  }

  // The bits of the fp32 that code 0 would stand for, if every level had a leading bit. A signed
  // code is a level with a sign, and a root's is 128 below its level.
  [[nodiscard]] ZPP_INLINE uint32_t origin() const {
    return scale - kBinade + (squares ? 128U << dropped() : 0);
  }

  // Moves a subnormal magnitude to where its level would be, if that had a leading bit.
  [[nodiscard]] ZPP_INLINE Bits normalized(Bits magnitude) const {
    const Floats raised = bit_cast<Floats>(magnitude) + bit_cast<float>(scale);
    return Highest::combine(magnitude, bit_cast<Bits>(raised) - kBinade);
  }

  // The same for a root, once it is within the levels. One that became zero would leave its moment
  // to be divided by eps alone.
  [[nodiscard]] ZPP_INLINE Floats normalized_root(Floats root) const {
    const Bits bits = normalized(Lowest::combine(bit_cast<Bits>(root), Bits{} + kLargestRootBits));
    const Bits first_level = Bits{} + (scale - kBinade + (1U << dropped()));
    return bit_cast<Floats>(root == 0 ? bits : Highest::combine(bits, first_level));
  }

  // Takes a moment or a normalized root, and `dropped` bits of noise minus the origin. Rounds away
  // from zero with the odds of the distance.
  [[nodiscard]] ZPP_INLINE Ints code_of(Floats x, Bits noise) const {
    const Bits exact = squares ? bit_cast<Bits>(x) : normalized(magnitude_bits(x));
    const Ints code = bit_cast<Ints>(exact + noise) >> dropped();
    return squares ? code : with_sign_of(bit_cast<Ints>(x), code);
  }
};

// Gives the values of one group's codes.
template <bool squares>
class Decoder {
 public:
  ZPP_INLINE explicit Decoder(Levels<squares> levels) {
    uint32_t dropped = levels.dropped();
    origin_ = levels.origin();
    slope_ = 2;
    intercept_ = bit_cast<float>(levels.scale <= kBinade ? 0 : levels.scale | 0x80000000);
    if (levels.scale == 0) {  // as in new state, whose bytes are all zero
      origin_ += kBinade;
      slope_ = 0;
    } else if (levels.scale >= uint32_t{kInfinityBits}) {  // every level falls among the NaNs
      origin_ = 0x7fd00000;
      dropped = 0;
    }
    dropped_ = in_order(Bits{} + dropped);
  }

  ZPP_INLINE Floats operator()(Ints code) const {
    const Bits level = bit_cast<Bits>(squares ? code : code < 0 ? -code : code);
    const Floats normal = bit_cast<Floats>((level << dropped_) + origin_);
    // Twice that less the scale takes the leading bit away, and is smaller only below the scale.
    const Floats subnormal = add_exact_product(intercept_ - Floats{}, normal, slope_ - Floats{});
    const Bits size = Lowest::combine(bit_cast<Bits>(normal), bit_cast<Bits>(subnormal));
    return bit_cast<Floats>(squares ? size : size | (bit_cast<Bits>(code) & 0x80000000));
  }

 private:
  Bits dropped_;
  uint32_t origin_;
  float slope_;
  float intercept_;
};

constexpr uint32_t kNanLevels = 0x7fc0;

ZPP_INLINE uint8_t* codes_of(const Codes& codes, uint32_t group) {
  return codes.codes + int64_t{group} * kGroup;
}

// One group of coded state, on its way from memory.
template <bool squares>
class FetchedState {
 public:
  ZPP_INLINE FetchedState(const Codes& from, uint32_t group)
      : codes_(codes_of(from, group)), packed_(from.scales[group]) {}

  // Returns a function of the slot.
  [[nodiscard]] ZPP_INLINE auto values() const {
    return [codes = codes_, decode = Decoder(Levels<squares>::unpacked(packed_))](int slot) {
      const Floats value = decode(codes[slot]);
      return squares ? value * value : value;
    };
  }

 private:
  FetchedCodes<8> codes_;
  uint32_t packed_;
};

template <bool squares, class Word>
ZPP_INLINE Word coded_peak(Word peak) {
  return squares ? peak == uint32_t{kInfinityBits} ? kLargestRootBits : peak : peak;
}

// What a step needs of each group's codes.
struct Reach {
  Bits smallest;  // the codes must resolve a sixteenth of this
  uint32_t most_extra_bits;
};

// Of each group's magnitudes. Only roots need the lowest.
struct Extremes {
  Bits lowest;
  Bits highest;
};

// Stores a step's moments or roots, with the fewest extra bits that have the reach.
template <bool squares>
ZPP_INLINE void encode_state(const Codes& to, Batch batch, Groups& x, Extremes extremes,
                             Reach reach, const Noise& noises) {
  const Bits peaks = coded_peak<squares>(extremes.highest);
  auto levels = Levels<squares, Bits>::up_to(peaks, Bits{});
  for (uint32_t extra_bits = 1; extra_bits <= reach.most_extra_bits; ++extra_bits) {
    const auto too_coarse = levels.miss_a_sixteenth_of(reach.smallest);
    if (groups_where(too_coarse, batch).bits == 0) break;
    levels = levels.up_to(peaks, too_coarse ? extra_bits : levels.extra_bits);
  }
  const PerGroup<uint32_t> packed(levels.packed());
  if constexpr (squares) {
    // Most groups' roots are all normal as they are.
    const auto has_outliers = peaks != extremes.highest || extremes.lowest < levels.scale;
    each_group(groups_where(has_outliers, batch), [&](uint32_t index) {
      const auto own = Levels<squares>::unpacked(packed[index]);
      each_slot([&](int slot) { x[index][slot] = own.normalized_root(x[index][slot]); });
    });
  }
  const auto finite = peaks < uint32_t{kInfinityBits};
  each_group(groups_where(finite, batch), [&](uint32_t index) {
    const auto own = Levels<squares>::unpacked(packed[index]);
    // The origin's low bits are zero, so scattering leaves it alone.
    const uint32_t noise = (noises[index] >> (32 - own.dropped())) - own.origin();
    write_codes<8>(codes_of(to, batch.first + index), [&](int slot) {
      return own.code_of(x[index][slot], scatter(noise, own.dropped(), slot));
    });
  });
  each_group(groups_where(!finite, batch),
             [&](uint32_t index) { clear_codes(codes_of(to, batch.first + index), 8); });
  write_scales(to.scales, batch, finite ? levels.packed() : kNanLevels);
}

// For a load: with the least worst relative error, which is none for values that were decoded.
template <bool squares>
ZPP_INLINE void encode_nearest(const Codes& to, uint32_t group, Group& x) {
  const auto highest_of = [](auto magnitude) {
    Highest highest;
    each_slot([&](int slot) { highest(magnitude_bits(magnitude(slot))); });
    return first_lane(across_lanes<Highest>(highest.lanes));
  };
  if constexpr (squares) {
    each_slot([&](int slot) { x[slot] = bit_cast<Floats>(magnitude_bits(square_root(x[slot]))); });
  }
  const uint32_t peak = coded_peak<squares>(highest_of([&](int slot) { return x[slot]; }));
  if (peak >= uint32_t{kInfinityBits}) {
    if (is_leader()) to.scales[group] = kNanLevels;
    return clear_codes(codes_of(to, group), 8);
  }
  const auto nearest = [&](Levels<squares> levels, int slot) {
    const Bits halfway = Bits{} + ((1U << (levels.dropped() - 1)) - levels.origin());
    return levels.code_of(squares ? levels.normalized_root(x[slot]) : x[slot], halfway);
  };
  Levels<squares> best{};
  uint32_t least_error = UINT32_MAX;
  for (uint32_t extra_bits = 0; extra_bits <= kMostExtraBits && least_error > 0; ++extra_bits) {
    const auto levels = Levels<squares>::up_to(peak, extra_bits);
    const Decoder decode(levels);
    const uint32_t error = highest_of([&](int slot) {
      const Floats exact = squares ? x[slot] < 0x1p64F ? x[slot] : 0x1p64F : x[slot];
      return (decode(nearest(levels, slot)) - exact) / (exact != 0 ? exact : 1.0F);
    });
    if (error < least_error) {
      least_error = error;
      best = levels;
    }
  }
  write_codes<8>(codes_of(to, group), [&](int slot) { return nearest(best, slot); });
  if (is_leader()) to.scales[group] = best.packed();
}

template <bool squares>
ZPP_INLINE void recode(const Recode& job, uint32_t group) {
  Group x;
  if (job.encodes) {
    read_into(x, job.values, group);
    encode_nearest<squares>(job.codes, group, x);
  } else {
    const auto stored = FetchedState<squares>(job.codes, group).values();
    each_slot([&](int slot) { x[slot] = stored(slot); });
    write_from(x, job.values, group);
  }
}

ZPP_INLINE void process(const Recode& job, uint32_t item) {
  if (job.codes.squares) return recode<true>(job, item);
  return recode<false>(job, item);
}

}  // namespace ZPP_ISA
}  // namespace zeropp
