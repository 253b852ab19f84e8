// The 1-bit code: the signs of a rotated group, with the scale that brings them closest to it.
// Bit i of a group's 16 bytes is set if rotated value i is negative.
#pragma once

#include "common/codec.h"

namespace zeropp {
inline namespace ZPP_ISA {

constexpr int kSignWords = kGroup / 32;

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

// Sums a group of numbers in [0, 2^15) in steps of 2^-8, so that the order does not matter.
struct FixedPointTotal {
  static constexpr float kOffset = 0x1p15F;
  static constexpr uint32_t kOffsetBits = 0x47000000;

  ZPP_INLINE void add(Floats x) { lanes += bit_cast<Bits>(x + kOffset) - kOffsetBits; }

  Bits lanes{};
};

ZPP_INLINE uint32_t* signs_of(const Message& message, uint32_t group) {
  return reinterpret_cast<uint32_t*>(codes_of<1>(message, group));
}

ZPP_INLINE void encode_signs(const Message& out, uint32_t group, const Group& x, Peak peak) {
  const Ints top = across_lanes<Peak>(peak.lanes);
  // In units of the peak nothing below can overflow or vanish.
  const Floats size = bit_cast<Floats>(top) < 0x1p126F ? bit_cast<Floats>(top) : 0x1p126F;
  const Floats unit = is_blank(top) ? 1.0F : size;
  const Floats inverse = 1 / unit;
  Group y;
  hadamard(y, [&](int slot) { return flip_signs(is_blank(top) ? 0 : x[slot] * inverse, slot); });

  FixedPointTotal magnitude;
  Bits words[kSignWords] = {};
  each_slot([&](int slot) {
    magnitude.add(bit_cast<Floats>(bit_cast<Ints>(y[slot]) & 0x7fffffff));
    const Bits position = position_of(slot);
    const Bits bit = y[slot] < 0 ? (Bits{} + 1) << (position & 31) : Bits{};
    for (uint32_t word = 0; word < kSignWords; ++word)
      words[word] += position >> 5 == word ? bit : 0;
  });
  for (int word = 0; word < kSignWords; ++word) {
    const uint32_t signs = first_lane(across_lanes<Addition>(words[word]));
    if (is_leader()) signs_of(out, group)[word] = signs;
  }
  const Floats total = to_floats(bit_cast<Ints>(across_lanes<Addition>(magnitude.lanes))) / 256;
  const Bits scale = unless_blank(nearest_scale(total / (kGroup * kGroup) * unit), top);
  if (is_leader()) scales_of(out)[group] = first_lane(scale);
  pad(out, Batch{group, 1});
}

ZPP_INLINE void decode_signs(Group& x, const Message& message, uint32_t group) {
  const uint32_t* words = signs_of(message, group);
  const uint32_t a = words[0], b = words[1], c = words[2], d = words[3];
  hadamard(x, [&](int slot) {
    const Bits position = position_of(slot);
    const Bits low = position < 32 ? Bits{} + a : Bits{} + b;
    const Bits high = position < 96 ? Bits{} + c : Bits{} + d;
    const Bits negative = (position < 64 ? low : high) >> (position & 31) << 31;
    return bit_cast<Floats>(negative | 0x3f800000);
  });
  const auto scale = bit_cast<float>(uint32_t{scales_of(message)[group]} << 16);
  each_slot([&](int slot) { x[slot] = flip_signs(x[slot], slot) * scale; });
}

}  // namespace ZPP_ISA
}  // namespace zeropp
