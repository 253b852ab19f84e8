// The CPU's lanes: one thread holds a whole group, in vectors as wide as the instruction set has.
// See Note [Lanes] in common/group.h.
#pragma once

#include <cstring>

#include "common/job.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// `flatten` in cpu/run.h inlines a whole kernel. GCC's stops at a function marked always_inline,
// and leaves the lambdas inside it as calls.
#ifdef __clang__
#define ZPP_INLINE inline __attribute__((always_inline))
#else
#define ZPP_INLINE inline
#endif
#define ZPP_LARGE inline __attribute__((noinline, flatten))
#ifndef ZPP_UNROLL  // a build with sanitizers does without, to compile faster
#define ZPP_UNROLL _Pragma("GCC unroll kUnroll")
#endif

namespace zeropp {
inline namespace ZPP_ISA {

constexpr Target kTarget = Target::ZPP_ISA;
constexpr int kLanes = kTarget == Target::avx512 ? 16 : kTarget == Target::avx2 ? 8 : 4;
constexpr int kSlots = kGroup / kLanes;
constexpr int kPairs = kSlots / 2;
constexpr int kLaneStride = 1;
constexpr int kSlotStride = kLanes;
constexpr int kUnroll = kTarget == Target::portable ? 1 : kSlots;
constexpr int kBatch = kLanes < 8 ? kLanes : 8;  // 16 would crowd the L1 cache
constexpr int kBytesInFlight = 0;                // a CPU runs ahead of its loads by itself

using Floats = float __attribute__((vector_size(4 * kLanes)));
// At any address that a float may have.
using LooseFloats = float __attribute__((vector_size(4 * kLanes), aligned(4)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

template <class To, class From>
ZPP_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
ZPP_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
ZPP_INLINE void store(void* to, const T& value) {
  std::memcpy(to, &value, sizeof value);
}

ZPP_INLINE Ints lane_index() {
  constexpr int32_t kCounting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kCounting);
}

template <int distance, class Vector>
ZPP_INLINE Vector swap_lanes(Vector vector) {
#ifdef __clang__
  Vector swapped = vector;
  for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = vector[lane ^ distance];
  return swapped;
#else
  return __builtin_shuffle(vector, lane_index() ^ distance);
#endif
}

template <class Vector>
ZPP_INLINE auto first_lane(Vector vector) {
  return vector[0];
}

ZPP_INLINE bool is_leader() { return true; }
ZPP_INLINE void wait_for_lanes() {}
ZPP_INLINE void give_up() { __builtin_trap(); }
ZPP_INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }

ZPP_INLINE double total_of(Doubles sums) {
  double total = 0;
  for (int lane = 0; lane < kLanes / 2; ++lane) total += sums[lane];
  return total;
}

}  // namespace ZPP_ISA
}  // namespace zeropp

#include "cpu/instructions.h"
#include "cpu/memory.h"
