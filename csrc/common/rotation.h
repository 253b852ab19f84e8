// The arithmetic of codes below 4 bits. So few levels suit only a bell curve, and fixed sign flips
// followed by a Hadamard transform make one of nearly any group.
#pragma once

#include "common/group.h"

namespace zeropp {
inline namespace ZPP_ISA {

// What a rotated group's scale is chosen for. Gradients must not shrink on average, and a weight
// difference must never grow.
enum class Fit : uint8_t { unbiased, closest };

ZPP_INLINE Floats flip_signs(Floats x, int slot) {
  const Bits position = position_of(slot);
  return bit_cast<Floats>(bit_cast<Bits>(x) ^ (position * position * 0x9e3779b1 & 0x80000000));
}

// Not normalised: doing it twice multiplies by 128.
template <int stride = 1>
ZPP_INLINE void hadamard(Group& x) {
  if constexpr (stride >= kLaneStride && stride < kLaneStride * kLanes) {
    constexpr int kDistance = stride / kLaneStride;
    const Floats sign = (lane_index() & kDistance) != 0 ? -1.0F : 1.0F;
    ZPP_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      x[slot] = swap_lanes<kDistance>(x[slot]) + x[slot] * sign;
    }
  } else {
    constexpr int kDistance = stride / kSlotStride;
    ZPP_UNROLL
    for (int pair = 0; pair < kSlots / 2; ++pair) {
      const int low = pair + pair / kDistance * kDistance;
      const Floats difference = x[low] - x[low + kDistance];
      x[low] += x[low + kDistance];
      x[low + kDistance] = difference;
    }
  }
  if constexpr (2 * stride < kGroup) hadamard<2 * stride>(x);
}

ZPP_LARGE void rotate_back(Group& x) {
  hadamard(x);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) x[slot] = flip_signs(x[slot], slot);
}

// Sums a group of numbers in [0, 2^15) in steps of 2^-8, so that the order does not matter.
class Total {
 public:
  ZPP_INLINE void add(Floats x) { lanes_ += bit_cast<Bits>(x + kOffset); }

  [[nodiscard]] ZPP_INLINE float value() const {
    return static_cast<float>(sum_across_lanes(lanes_) - kGroup * kOffsetBits) / 256;
  }

 private:
  static constexpr float kOffset = 0x1p15F;
  static constexpr uint32_t kOffsetBits = 0x47000000;

  Bits lanes_{};
};

// Finds half-integer levels, and returns the scale, for which x is near rotate_back(levels) *
// scale.
ZPP_LARGE float fit_levels(Group& levels, const Group& x, int32_t peak, int bits, Fit fit) {
  // In units of the peak nothing below can overflow or vanish.
  const float unit = bit_cast<float>(peak) < 0x1p126F ? bit_cast<float>(peak) : 0x1p126F;
  const float inverse_unit = 1 / unit;
  Group y;
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) y[slot] = flip_signs(x[slot] * inverse_unit, slot);
  hadamard(y);
  Total magnitude;
  each_slot(
      [&](int slot) { magnitude.add(bit_cast<Floats>(bit_cast<Ints>(y[slot]) & 0x7fffffff)); });

  // The best uniform step for a Gaussian, as a multiple of its mean magnitude.
  const float step = magnitude.value() * ((bits == 2 ? 1.25F : 0.734375F) / kGroup);
  const float inverse_step = 1 / step;
  const Ints top = Ints{} + ((1 << (bits - 1)) - 1);
  Total cross;
  Total square;
  each_slot([&](int slot) {
    const Floats exact = y[slot] * inverse_step;
    Ints codes = nearest_int(exact - 0.5F);
    codes = codes < top ? codes : top;
    codes = codes > ~top ? codes : ~top;
    const Floats level = levels[slot] = to_floats(codes) + 0.5F;
    cross.add(exact * level);
    square.add(fit == Fit::unbiased ? exact * exact : level * level);
  });
  const float ratio =
      fit == Fit::unbiased ? square.value() / cross.value() : cross.value() / square.value();
  return step * ratio / kGroup * unit;
}

}  // namespace ZPP_ISA
}  // namespace zeropp
