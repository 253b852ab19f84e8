// Stochastic rounding, which loses no small update on average.
#pragma once

#include "common/batch.h"

namespace zeropp {
inline namespace ZPP_ISA {

enum class Rounded : uint8_t { weights, moment, squares };

constexpr uint32_t kGolden = 0x9e3779b1;

// 32 random bits for each group of a batch, which depend only on the seed and the group's place.
class Noise : public PerGroup<uint32_t> {
 public:
  ZPP_INLINE Noise(uint32_t seed, Batch batch, Rounded what)
      : PerGroup(hash(seed + (batch.first + bit_cast<Bits>(lane_index()) % kBatch) * kGroup +
                      static_cast<uint32_t>(what))) {}

 private:
  static ZPP_INLINE Bits hash(Bits bits) {
    bits *= kGolden;
    bits = (bits ^ bits >> 15) * 0x85ebca6bU;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
    return bits ^ bits >> 16;
  }
};

// A slot's noise is its group's, with some of the low `width` bits flipped. So each value's is
// uniform and new in every step, for two instructions, and the golden ratio spreads a group's
// evenly.
ZPP_INLINE Bits scatter(uint32_t noise, uint32_t width, int slot) {
  return noise ^ position_of(slot) * kGolden >> (32 - width);
}

// Stores a group, and leaves in it what was stored. To bf16 it rounds up with the odds of its
// distance.
ZPP_LARGE void commit_dithered(Held& x, const Span& span, uint32_t group, uint32_t noise) {
  if (span.dtype != DType::bf16) return x.commit(span, group);
  write_as<HighHalves>(span, int64_t{group} * kGroup, [&](int slot) {
    const Floats exact = x[slot];
    const Bits rounded = (bit_cast<Bits>(exact) + scatter(noise >> 16, 16, slot)) & 0xffff0000;
    // NOLINTNEXTLINE(misc-redundant-expression): NaN
    return x[slot] = bit_cast<Floats>(exact == exact ? rounded : 0x7fc00000);
  });
}

}  // namespace ZPP_ISA
}  // namespace zeropp
