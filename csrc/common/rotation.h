// The arithmetic of codes below 4 bits. So few levels suit only a bell curve, and fixed sign flips
// followed by a Hadamard transform make one of nearly any group.
#pragma once

#include "common/batch.h"

namespace zeropp {
inline namespace ZPP_ISA {

// What a rotated group's scale is chosen for. Gradients must not shrink on average, and a weight
// difference must never grow.
enum class Fit : uint8_t { unbiased, closest };

constexpr uint32_t kFlipper = 0x9e3779b1;

ZPP_INLINE Bits sign_flips(int slot) {
  const Bits position = position_of(slot);
  return position * position * kFlipper & 0x80000000;
}

// The sum of a group's sign_flips.
constexpr uint32_t kParityOfFlips = [] {
  uint32_t sum = 0;
  for (uint32_t position = 0; position < kGroup; ++position) {
    sum += position * position * kFlipper & 0x80000000;
  }
  return sum;
}();

ZPP_INLINE Floats flip_signs(Floats x, int slot) {
  return bit_cast<Floats>(bit_cast<Bits>(x) ^ sign_flips(slot));
}

ZPP_INLINE Floats add_or_subtract(Floats x, Floats y, Ints subtracts) {
  return add_exact_product(x, y, subtracts != 0 ? -1.0F : 1.0F);
}

template <int count, int distance = 1, class Vector>
ZPP_INLINE void butterflies_across_lanes(Vector* x) {
  ZPP_UNROLL
  for (int slot = 0; slot < count; ++slot) {
    x[slot] = add_or_subtract(swap_lanes<distance>(x[slot]), x[slot], lane_index() & distance);
  }
  if constexpr (2 * distance < kLanes) butterflies_across_lanes<count, 2 * distance>(x);
}

template <int count, int distance = 1, class Vector>
ZPP_INLINE void butterflies_across_slots(Vector* x) {
  if constexpr (distance < count) {
    ZPP_UNROLL
    for (int pair = 0; pair < count / 2; ++pair) {
      const int low = pair + pair / distance * distance;
      const Vector difference = x[low] - x[low + distance];
      x[low] += x[low + distance];
      x[low + distance] = difference;
    }
    butterflies_across_slots<count, 2 * distance>(x);
  }
}

// Note [Pairs]: an encoder rotates in 16-bit integers, so a lane holds a pair of slots, the even
// one in its low half. That halves the work, and every sum is exact, in whatever order a target
// takes it. The values are first rounded to 1/255 of their peak, so that a sum of 128 fits. That
// adds less than a hundredth to the squared error.
constexpr float kPeakInSteps = 255;

// Sets y to the Hadamard transform of x * factor, rounded and with its signs flipped. Not
// normalised: doing it twice multiplies by 128.
template <class Values>
ZPP_INLINE void rotate(Pair (&y)[kPairs], const Values& x, float factor) {
  // Added to 1.5 * 2^23, a number is left in the low bits as the nearest integer. Added to minus
  // that, it is left there negated.
  const auto rounded = [&](int slot, uint32_t sign) {
    const Floats offset = bit_cast<Floats>(sign_flips(slot) ^ sign ^ 0x4b400000);
    return bit_cast<Bits>(add_rounded_product(offset, x[slot], factor));
  };
  Bits words[kPairs];
  ZPP_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    // The first step of the transform: a sum in the low half, and a difference in the high one.
    // The two offsets cancel, but for their signs.
    const Bits even = rounded(2 * pair, 0), minus_odd = rounded(2 * pair + 1, 0x80000000);
    words[pair] = (even - minus_odd) + ((even + minus_odd) << 16);
  }
  // A negative low half would borrow from the high one. The first value is added to every sum.
  words[0] += lane_index() == 0 ? 0x8000U : 0U;
  butterflies_across_slots<kPairs>(words);
#ifdef ZPP_TRANSPOSES_PAIRS
  transpose(words);
  butterflies_across_slots<kPairs>(words);
#else
  butterflies_across_lanes<kPairs>(words);
#endif
  // Every sum now has that 0x8000, and in its top bit the signs of all the offsets.
  constexpr uint32_t kLeftOver = 0x8000 | kParityOfFlips;
  ZPP_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) y[pair] = halves_of(words[pair] ^ kLeftOver);
}

// Writes a group's codes, given by make(pair) as twice their levels, in the order of `rotate`.
template <int bits, class Make>
ZPP_INLINE FetchedCodes<bits> write_levels(uint8_t* codes, Make make) {
#ifdef ZPP_TRANSPOSES_PAIRS
  store_transposed_levels<bits>(codes, make);
  return FetchedCodes<bits>(codes);
#else
  Pair levels{};
  return write_codes<bits>(codes, [&](int slot) {
    if (slot % 2 == 0) levels = make(slot / 2);
    return (slot % 2 == 0 ? low_half(levels) : high_half(levels)) >> 1;
  });
#endif
}

// Calls take(slot, values) on what codes stand for. Their transform is exact in any order, so its
// first five steps work on four slots at once, a byte for each, and its last two widen the bytes.
template <int bits, class Take>
ZPP_INLINE void rotate_back(const FetchedCodes<bits>& codes, float scale, Take take) {
  // With its sign bit flipped, a code counts from 0. Sums of 32 are within 112 of zero, but for
  // the first, which gathers the 32 offsets. Bytes borrow from each other until 128 is added to
  // all.
  constexpr uint32_t kOffsets = 0x01010101U << (bits - 1);
  Bits quads[kSlots / 4];
  ZPP_UNROLL
  for (int quad = 0; quad < kSlots / 4; ++quad) quads[quad] = codes.quad(quad) ^ kOffsets;
  butterflies_across_lanes<kSlots / 4>(quads);
  butterflies_across_slots<kSlots / 4>(quads);
  const auto is_first = lane_index() == 0;
  ZPP_UNROLL
  for (int quad = 0; quad < kSlots / 4; ++quad) {
    const Bits to_128 = 0x80808080 - (is_first ? Bits{} + (quad == 0 ? 32 * kOffsets : 0) : Bits{});
    const Bits bytes = quads[quad] + to_128;
    const auto widen = [&](int row) {
      const int slot = 4 * quad + row;
      Ints sum = signed_sum_of_bytes(bytes, row % 2 != 0, row / 2 != 0);
      if (row == 0) sum -= 4 * 128;
      if (slot == 0) sum += is_first ? kGroup / 2 : 0;  // each level is half above its code
      take(slot, flip_signs(to_floats(sum), slot) * scale);
    };
    widen(0), widen(1), widen(2), widen(3);
  }
}

// A sum of integers over a group.
struct Total : Addition {
  ZPP_INLINE void add(Ints x) { lanes = in_order(lanes + bit_cast<Bits>(x)); }

  Bits lanes{};
};

ZPP_INLINE Floats values_of(const Tallies<Total>& totals) {
  return to_floats(bit_cast<Ints>(totals.combined()));
}

// Finds half-integer levels for some groups, and returns the scales with which rotate_back takes
// them near x. store(index, make) must call make(pair) for every pair, and gets twice its levels.
template <int bits, Fit fit, class Values, class Meanwhile, class Store>
ZPP_INLINE Floats fit_levels(const Values& x, Subset groups, Ints peaks, Meanwhile meanwhile,
                             Store store) {
  const Floats peak = bit_cast<Floats>(peaks);
  const Floats factors = kPeakInSteps / (peak > 0x1p-120F ? peak : 0x1p-120F);  // never Inf
  const PerGroup<float> factor_of(factors);
  Pair rotated[kBatch][kPairs];
  Tallies<Total> magnitudes(groups);
  each_group(groups, [&](uint32_t index) {
    Pair y[kPairs];
    meanwhile(index);
    rotate(y, x[index], factor_of[index]);
    Total magnitude;
    ZPP_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      rotated[index][pair] = y[pair];
      magnitude.add(sum_of_magnitudes(y[pair]));
    }
    magnitudes.set(index, magnitude);
  });

  // The best uniform step for a Gaussian, as a multiple of its mean magnitude.
  constexpr float kStep = bits == 2 ? 1.2421875F : 0.7265625F;
  const Floats inverse = (0x1p17F * kGroup / kStep) / values_of(magnitudes);
  const PerGroup<int32_t> inverse_half_step(nearest_int(inverse < 32767 ? inverse : 32767.0F));
  Tallies<Total> crosses(groups);
  Tallies<Total> squares(groups);
  each_group(groups, [&](uint32_t index) {
    Total cross;
    Total square;
    const int32_t multiplier = inverse_half_step[index];
    store(index, [&](int pair) {
      const Pair exact = rotated[index][pair];
      const Pair levels = nearest_odd<(1 << bits) - 1>(exact, multiplier);
      cross.add(dot(exact, levels));
      square.add(fit == Fit::unbiased ? dot(exact, exact) : dot(levels, levels));
      return levels;
    });
    crosses.set(index, cross);
    squares.set(index, square);
  });
  const Floats cross = values_of(crosses);
  const Floats square = values_of(squares);
  return (fit == Fit::unbiased ? square / cross : cross / square) * (2.0F / kGroup) / factors;
}

}  // namespace ZPP_ISA
}  // namespace zeropp
