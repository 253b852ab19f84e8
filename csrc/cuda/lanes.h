// The GPU's lanes: half a warp holds a group, each thread 8 neighbouring values, which is one
// 16-byte load of a 16-bit type. See Note [Lanes] in common/group.h.
#pragma once

#include <cmath>
#include <cstring>

#include "common/job.h"

#define ZPP_ISA gpu
#define ZPP_INLINE __device__ __forceinline__
#define ZPP_LARGE ZPP_INLINE
#define ZPP_UNROLL _Pragma("unroll")

namespace zeropp {
inline namespace ZPP_ISA {

constexpr Target kTarget = Target::cuda;
constexpr int kLanes = 16;
constexpr int kSlots = kGroup / kLanes;
constexpr int kPairs = kSlots / 2;
constexpr int kLaneStride = kSlots;
constexpr int kSlotStride = 1;
constexpr int kBatch = 1;
constexpr int kBytesInFlight = 64;  // for each thread, since they wait in its registers

using Floats = float;
using LooseFloats = float;
using Ints = int32_t;
using Bits = uint32_t;
using Doubles = double;

template <class To, class From>
ZPP_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ZPP_INLINE Ints lane_index() { return static_cast<Ints>(threadIdx.x % kLanes); }

// The two halves of a warp have different groups, and may branch apart.
ZPP_INLINE uint32_t lane_mask() { return 0xffffU << (threadIdx.x & kLanes); }

template <int distance, class Value>
ZPP_INLINE Value swap_lanes(Value value) {
  return __shfl_xor_sync(lane_mask(), value, distance);
}

template <class Value>
ZPP_INLINE Value first_lane(Value value) {
  return value;
}

ZPP_INLINE bool is_leader() { return lane_index() == 0; }
ZPP_INLINE void wait_for_lanes() { __syncwarp(lane_mask()); }
ZPP_INLINE void give_up() { __trap(); }
ZPP_INLINE Floats to_floats(Ints ints) { return static_cast<Floats>(ints); }
ZPP_INLINE uint32_t lanes_where(bool condition) { return condition ? 1 : 0; }
ZPP_INLINE Floats add_exact_product(Floats x, Floats a, Floats b) { return fmaf(a, b, x); }
ZPP_INLINE Floats add_rounded_product(Floats x, Floats a, float b) { return fmaf(a, b, x); }
ZPP_INLINE Floats square_root(Floats x) { return sqrtf(x); }
// One instruction for two, since most cards are slow at doubles. The square is exact either way.
ZPP_INLINE Doubles add_squares(Doubles sum, Floats x) { return fma(double{x}, double{x}, sum); }

template <int distance = kLanes / 2>
ZPP_INLINE double total_of(Doubles sum) {
  sum += swap_lanes<distance>(sum);
  if constexpr (distance > 1) sum = total_of<distance / 2>(sum);
  return sum;
}

}  // namespace ZPP_ISA
}  // namespace zeropp

#include "common/plain_instructions.h"
#include "cuda/memory.h"
