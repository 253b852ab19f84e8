// Working on several groups at once.
//
// Note [Batches]: a scale takes a sum or a maximum across the lanes and then a division, a long
// chain of instructions that each wait for the last. So a CPU takes as many groups as it has lanes
// through one pass after another, and between passes finds all their scales together, that of group
// i in lane i. A GPU has other warps to run meanwhile: its batch is one group, whose scale is in
// every lane.
#pragma once

#include "common/group.h"

namespace zeropp {
inline namespace ZPP_ISA {

using Groups = Group[kBatch];

template <class Body>
ZPP_INLINE void each_group(Batch batch, Body body) {
  for (uint32_t index = 0; index < batch.count; ++index) body(index);
}

// Some of a batch's groups, a bit for each.
struct Subset {
  uint32_t bits;
};

// The groups in whose lane a condition holds.
template <class Condition>
ZPP_INLINE Subset groups_where(Condition condition, Batch batch) {
  return {lanes_where(condition) & ((1U << batch.count) - 1)};
}

template <class Body>
ZPP_INLINE void each_group(Subset groups, Body body) {
  if constexpr (kBatch == 1) {
    if (groups.bits != 0) body(0);
  } else {
    for (uint32_t left = groups.bits; left != 0; left &= left - 1) body(__builtin_ctz(left));
  }
}

// For items that count through rows of `groups` groups, calls body(row, the batch's groups in it).
template <class Body>
ZPP_INLINE void each_row(Batch batch, uint32_t groups, Body body) {
  uint32_t row = batch.first / groups;
  uint32_t first = batch.first - row * groups;
  for (uint32_t left = batch.count; left > 0; ++row, first = 0) {
    const uint32_t count = kBatch == 1 || left < groups - first ? left : groups - first;
    body(row, Batch{first, count});
    left -= count;
  }
}

// For items that count through a table, calls body(entry, the batch's groups in it).
template <class Entry, class Body>
ZPP_INLINE void each_entry(const Table<Entry>& table, Batch batch, Body body) {
  for (uint32_t done = 0; done < batch.count;) {
    uint32_t first = batch.first + done;
    const Entry& entry = locate(table, first);
    const uint32_t left = table.ends[&entry - table.entries] - (batch.first + done);
    const uint32_t count = kBatch == 1 || batch.count - done < left ? batch.count - done : left;
    body(entry, Batch{first, count});
    done += count;
  }
}

// Hands each group its number, out of lanes that hold one for each.
template <class Number>
class PerGroup {
 public:
  template <class Vector>
  ZPP_INLINE explicit PerGroup(Vector lanes) {
    memcpy(numbers_, &lanes, sizeof numbers_);
  }

  ZPP_INLINE Number operator[](uint32_t index) const { return numbers_[index]; }

 private:
  Number numbers_[kBatch];
};

// A Peak or a Total for each group of a batch.
template <class Tally>
class Tallies {
 public:
  using Vector = decltype(Tally::lanes);

  // The caller sets these groups, and the others count as empty.
  ZPP_INLINE explicit Tallies(Subset groups) {
    each_group(Subset{groups.bits ^ ((1U << kBatch) - 1)}, [&](uint32_t index) { set(index, {}); });
  }

  ZPP_INLINE explicit Tallies(Batch batch) : Tallies(Subset{(1U << batch.count) - 1}) {}

  ZPP_INLINE void set(uint32_t index, Tally tally) { lanes_[index] = tally.lanes; }

  // Combines each group's lanes into the one lane of that group.
  [[nodiscard]] ZPP_INLINE Vector combined() const {
    return across_lanes<Tally, kBatch>(merged<1>(0));
  }

 private:
  // Covers the groups first, first + stride and so on, with `stride` lanes left for each.
  template <int stride>
  [[nodiscard]] ZPP_INLINE Vector merged(int first) const {
    if constexpr (stride == kBatch) {
      return lanes_[first];
    } else {
      const Vector a = merged<2 * stride>(first);
      const Vector b = merged<2 * stride>(first + stride);
      const auto for_b = (lane_index() & stride) != 0;
      return Tally::combine(for_b ? b : a, swap_lanes<stride>(for_b ? a : b));
    }
  }

  Vector lanes_[kBatch];
};

}  // namespace ZPP_ISA
}  // namespace zeropp
