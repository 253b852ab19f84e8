// The arithmetic of codes below 4 bits. So few levels suit only a bell curve, and fixed sign flips
// followed by a Hadamard transform make one of nearly any group.
#pragma once

#include "common/batch.h"

namespace zeropp {
inline namespace ZPP_ISA {

// What a rotated group's scale is chosen for. Gradients must not shrink on average, and a weight
// difference must never grow.
enum class Fit : uint8_t { unbiased, closest };

ZPP_INLINE Floats flip_signs(Floats x, int slot) {
  const Bits position = position_of(slot);
  return bit_cast<Floats>(bit_cast<Bits>(x) ^ (position * position * 0x9e3779b1 & 0x80000000));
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

// Sets y to the Hadamard transform of make(slot). Not normalised: doing it twice multiplies by 128.
// Neighbours go first on every target, since the order decides the rounding.
template <class Make>
ZPP_INLINE void hadamard(Group& y, Make make) {
  constexpr int kPart = 8;  // slots: AVX2's registers do not hold a whole group
  ZPP_UNROLL
  for (int first = 0; first < kSlots; first += kPart) {
    ZPP_UNROLL
    for (int slot = first; slot < first + kPart; ++slot) y[slot] = make(slot);
    if constexpr (kSlotStride == 1) butterflies_across_slots<kPart>(y + first);
    butterflies_across_lanes<kPart>(y + first);
    if constexpr (kSlotStride != 1) butterflies_across_slots<kPart>(y + first);
  }
  butterflies_across_slots<kSlots, kPart>(y);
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

// Sums a group of numbers in [0, 2^15) in steps of 2^-8, so that the order does not matter.
struct Total : Addition {
  static constexpr float kOffset = 0x1p15F;
  static constexpr uint32_t kOffsetBits = 0x47000000;

  ZPP_INLINE void add(Floats x) { lanes += bit_cast<Bits>(x + kOffset) - kOffsetBits; }

  Bits lanes{};
};

ZPP_INLINE Floats values_of(const Tallies<Total>& totals) {
  return to_floats(bit_cast<Ints>(totals.combined())) / 256;
}

// Finds half-integer levels for some groups, and returns the scales with which rotate_back takes
// them near x. store(index, make) must call make(slot) for the codes of every slot.
template <int bits, Fit fit, class Store>
ZPP_INLINE Floats fit_levels(const Groups& x, Subset groups, Ints peaks, Store store) {
  // In units of the peak nothing below can overflow or vanish.
  const Floats unit = bit_cast<Floats>(peaks) < 0x1p126F ? bit_cast<Floats>(peaks) : 0x1p126F;
  const PerGroup<float> inverse_unit(1 / unit);
  Groups rotated;
  Tallies<Total> magnitudes(groups);
  each_group(groups, [&](uint32_t index) {
    Group y;
    const float factor = inverse_unit[index];
    hadamard(y, [&](int slot) { return flip_signs(x[index][slot] * factor, slot); });
    Total magnitude;
    each_slot([&](int slot) {
      rotated[index][slot] = y[slot];
      magnitude.add(bit_cast<Floats>(bit_cast<Ints>(y[slot]) & 0x7fffffff));
    });
    magnitudes.set(index, magnitude);
  });

  // The best uniform step for a Gaussian, as a multiple of its mean magnitude.
  const Floats step = values_of(magnitudes) * ((bits == 2 ? 1.25F : 0.734375F) / kGroup);
  const PerGroup<float> inverse_step(1 / step);
  constexpr float kTopLevel = (1 << (bits - 1)) - 0.5F;
  Tallies<Total> crosses(groups);
  Tallies<Total> squares(groups);
  each_group(groups, [&](uint32_t index) {
    Total cross;
    Total square;
    Floats squared_levels{};  // quarters, whose sum needs no rounding
    const float factor = inverse_step[index];
    store(index, [&](int slot) {
      const Floats exact = rotated[index][slot] * factor;
      const Ints codes = nearest_int(within(exact, kTopLevel) - 0.5F);
      const Floats level = level_of(codes);
      cross.add(exact * level);
      if constexpr (fit == Fit::unbiased) {
        square.add(exact * exact);
      } else {
        squared_levels = add_exact_product(squared_levels, level, level);
      }
      return codes;
    });
    if constexpr (fit == Fit::closest) square.add(squared_levels);
    crosses.set(index, cross);
    squares.set(index, square);
  });
  const Floats cross = values_of(crosses);
  const Floats square = values_of(squares);
  return step * (fit == Fit::unbiased ? square / cross : cross / square) / kGroup * unit;
}

}  // namespace ZPP_ISA
}  // namespace zeropp
