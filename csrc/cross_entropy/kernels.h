// The cross-entropy of rows of logits, and its gradient in their place.
#pragma once

#include "common/group.h"
#include "cross_entropy/jobs.h"

namespace zeropp {
inline namespace ZPP_ISA {

constexpr float kLowest = -0x1.fffffep127F;
constexpr float kLog2High = 0.693359375F;  // few enough bits that small multiples are exact
constexpr float kLog2Low = -2.12194440e-4F;

// exp(x) for x <= 0, within 3e-7 of its value, and zero below e^-60. The libraries' own differ
// between targets. Smaller results would become denormal when scaled, which slows a CPU down.
ZPP_INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const Floats rounded = x * 1.44269504F + kRounder;
  const Floats twos = rounded - kRounder;
  const Floats r = x - twos * kLog2High - twos * kLog2Low;
  const Floats low = r * 0.49999232F + 1.0F;
  const Floats high = (r * 0.0083125248F + 0.041890115F) * r + 0.16667114F;
  const Floats near_one = (high * (r * r) + low) * r + 1.0F;
  const Floats power = bit_cast<Floats>((bit_cast<Bits>(rounded) << 23) + 0x3f800000);
  return x < -60.0F ? 0.0F : near_one * power;
}

// log(x) for x >= 1, or NaN.
ZPP_INLINE float logarithm(float x) {
  constexpr uint32_t kRootOfHalfBits = 0x3f3504f3;
  const uint32_t twos = (bit_cast<uint32_t>(x) - kRootOfHalfBits) >> 23;
  const auto rest = bit_cast<float>(bit_cast<uint32_t>(x) - (twos << 23));
  const float z = (rest - 1) / (rest + 1), zz = z * z;
  const float series = (((zz / 9 + 1.0F / 7) * zz + 0.2F) * zz + 1.0F / 3) * zz + 1;
  const auto count = static_cast<float>(twos);
  return count * kLog2High + (count * kLog2Low + 2 * z * series) + x * 0;  // for NaN
}

struct Largest {
  static ZPP_INLINE Floats combine(Floats a, Floats b) { return b > a ? b : a; }
};

ZPP_INLINE Ints column_of(uint32_t group, int slot) {
  return bit_cast<Ints>(position_of(slot) + group * kGroup);
}

// Calls take(slot, logits) on each group of one part of a row, which is padded with -inf.
template <class Take>
ZPP_INLINE void read_part(const Span& row, uint32_t part, Take take) {
  const auto whole = static_cast<uint32_t>(row.size / kGroup);
  const uint32_t end = (part + 1) * kPartGroups;
  for (uint32_t group = part * kPartGroups; group < end && group < whole; ++group) {
    read_whole(row, group, take);
  }
  if (whole >= end || row.size % kGroup == 0) return;
  read(row, whole, [&](int slot, Floats x) {
    const auto inside = column_of(whole, slot) < static_cast<int32_t>(row.size);
    take(slot, inside ? x : bit_cast<float>(0xff800000U));
  });
}

// The sum of a group of values from 0 to kPartGroups. Targets add lanes in different orders, so
// each value is cut into two integers, whose sums do not depend on the order.
ZPP_INLINE float sum_of(const Group& x) {
  Bits high{}, low{};
  Peak peak;
  each_slot([&](int slot) {
    const Floats scaled = peak(x[slot]) * 0x1p16F;
    const Ints whole = nearest_int(scaled);
    high += bit_cast<Bits>(whole);
    low += bit_cast<Bits>(nearest_int((scaled - to_floats(whole)) * 0x1p20F));
  });
  const auto total = [](Bits lanes) {
    return to_floats(bit_cast<Ints>(across_lanes<Addition>(lanes)));
  };
  const float sum = first_lane((total(high) + total(low) * 0x1p-20F) * 0x1p-16F);
  const bool finite = first_lane(across_lanes<Peak>(peak.lanes)) < kInfinityBits;
  return finite ? sum : bit_cast<float>(0x7fc00000U);
}

ZPP_INLINE Exponentials* sums_of_row(const Tile& tile, uint32_t row) {
  return tile.sums + int64_t{row} * (tile.parts + 1);
}

ZPP_INLINE void process(const SumParts& job, uint32_t item) {
  const Tile& tile = job.tile;
  const uint32_t row = item / tile.parts, part = item % tile.parts;
  if (tile.labels[row] == tile.ignore_index) return;
  const Span logits = row_of(tile.logits, row);

  Floats largest[2] = {Floats{} + kLowest, Floats{} + kLowest};  // never -inf: it is subtracted
  read_part(logits, part, [&](int slot, Floats x) {
    largest[slot % 2] = Largest::combine(largest[slot % 2], x);
  });
  // Adding zero makes the two zeros one.
  const float top =
      first_lane(across_lanes<Largest>(Largest::combine(largest[0], largest[1]))) + 0.0F;

  Group sums{};
  read_part(logits, part, [&](int slot, Floats x) { sums[slot] += exponential(x - top); });
  const float sum = sum_of(sums);
  if (is_leader()) sums_of_row(tile, row)[part] = {top, sum};
}

ZPP_INLINE float logit_at(const Span& row, int32_t column) {
  const auto group = static_cast<uint32_t>(column / kGroup);
  Bits found{};
  read(row, group, [&](int slot, Floats x) {
    found += column_of(group, slot) == column ? bit_cast<Bits>(x) : 0;
  });
  return first_lane(bit_cast<Floats>(across_lanes<Addition>(found)));
}

ZPP_INLINE void process(const FindLosses& job, uint32_t row) {
  const Tile& tile = job.tile;
  const int64_t label = tile.labels[row];
  if (label == tile.ignore_index) {
    if (is_leader()) job.losses[row] = 0;
    return;
  }
  const Span logits = row_of(tile.logits, row);
  if (label < 0 || label >= logits.size) return give_up();

  Exponentials* sums = sums_of_row(tile, row);
  Exponentials all{kLowest, 0};
  for (uint32_t part = 0; part < tile.parts; ++part) {
    if (sums[part].largest > all.largest) all.largest = sums[part].largest;
  }
  for (uint32_t part = 0; part < tile.parts; ++part) {
    const Floats below = Floats{} + (sums[part].largest - all.largest);
    all.sum += sums[part].sum * first_lane(exponential(below));
  }
  if (all.sum == 0) all.sum = bit_cast<float>(0x7fc00000U);  // every logit is -inf
  const float chosen = logit_at(logits, static_cast<int32_t>(label));
  if (!is_leader()) return;
  sums[tile.parts] = all;
  job.losses[row] = (all.largest - chosen) + logarithm(all.sum);
}

ZPP_INLINE void process(const WriteGradient& job, uint32_t item) {
  const Tile& tile = job.tile;
  const uint32_t row = item / tile.parts, first = item % tile.parts * kPartGroups;
  const Span logits = row_of(tile.logits, row);
  const auto groups = static_cast<uint32_t>((logits.size + kGroup - 1) / kGroup);
  const uint32_t end = first + kPartGroups < groups ? first + kPartGroups : groups;
  if (tile.labels[row] == tile.ignore_index) {
    for (uint32_t group = first; group < end; ++group) {
      write(logits, group, [](int /*slot*/) { return Floats{}; });
    }
    return;
  }

  const auto label = static_cast<int32_t>(tile.labels[row]);
  const Exponentials all = sums_of_row(tile, row)[tile.parts];
  const float weight = job.weights[row], factor = weight / all.sum;
  for (uint32_t group = first; group < end; ++group) {
    Group gradient;
    read(logits, group,
         [&](int slot, Floats x) { gradient[slot] = exponential(x - all.largest) * factor; });
    if (group == static_cast<uint32_t>(label / kGroup)) {
      each_slot([&](int slot) {
        gradient[slot] = column_of(group, slot) == label ? gradient[slot] - weight : gradient[slot];
      });
    }
    write(logits, group, [&](int slot) { return gradient[slot]; });
  }
}

}  // namespace ZPP_ISA

template const char* run<kTarget>(const SumParts&, const Place&);
template const char* run<kTarget>(const FindLosses&, const Place&);
template const char* run<kTarget>(const WriteGradient&, const Place&);

}  // namespace zeropp
