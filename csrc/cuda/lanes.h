// The GPU's lanes: half a warp holds a group, each thread 8 neighbouring values, which is one
// 16-byte load of a 16-bit type. See Note [Lanes] in common/group.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "common/job.h"

#define ZPP_ISA gpu
#define ZPP_INLINE __device__ __forceinline__
#define ZPP_LARGE ZPP_INLINE
#define ZPP_UNROLL _Pragma("unroll")

#include "common/bit_stream.h"

namespace zeropp {
inline namespace ZPP_ISA {

constexpr Target kTarget = Target::cuda;
constexpr int kLanes = 16;
constexpr int kSlots = kGroup / kLanes;
constexpr int kLaneStride = kSlots;
constexpr int kSlotStride = 1;
constexpr int kBatch = 1;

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
// Threads hold values in registers, never where they lie.
ZPP_INLINE LooseFloats* in_place(const Span& /*span*/, int64_t /*first*/) { return nullptr; }
ZPP_INLINE void give_up() { __trap(); }
ZPP_INLINE Floats to_floats(Ints ints) { return static_cast<Floats>(ints); }
// Adding 1.5 * 2^23 leaves the nearest integer in the low bits, and conversions are slower.
ZPP_INLINE Ints nearest_int(Floats x) { return bit_cast<Ints>(x + 0x1.8p23F) - 0x4b400000; }
ZPP_INLINE Floats square_root(Floats x) { return sqrtf(x); }
ZPP_INLINE Doubles squares(Floats x) { return double{x} * x; }

template <int distance = kLanes / 2>
ZPP_INLINE double total_of(Doubles sum) {
  sum += swap_lanes<distance>(sum);
  if constexpr (distance > 1) sum = total_of<distance / 2>(sum);
  return sum;
}

struct Fp32 {
  using Stored = float;
  static ZPP_INLINE Floats expand(Stored x) { return x; }
  static ZPP_INLINE Stored round(Floats x) { return x; }
};

struct Fp16 {
  using Stored = uint16_t;
  static ZPP_INLINE Floats expand(Stored x) { return __half2float(__ushort_as_half(x)); }
  static ZPP_INLINE Stored round(Floats x) { return __half_as_ushort(__float2half_rn(x)); }
};

struct Bf16 {
  using Stored = uint16_t;
  static ZPP_INLINE Floats expand(Stored x) { return bit_cast<float>(uint32_t{x} << 16); }
  static ZPP_INLINE Stored round(Floats x) { return __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
};

// A lane's part of a span: 16 bytes at a time where it is whole and aligned, else value by value.
template <class Stored>
class Share {
 public:
  ZPP_INLINE Share(const Span& span, int64_t first)
      : data_(static_cast<Stored*>(span.data)),
        begin_(first + lane_index() * kSlots),
        left_(span.size - begin_) {}

  ZPP_INLINE void load(Stored (&values)[kSlots]) const {
    if (is_wide()) {
      ZPP_UNROLL
      for (int slot = 0; slot < kSlots; slot += kPerWord) {
        const uint4 word = *reinterpret_cast<const uint4*>(data_ + begin_ + slot);
        memcpy(values + slot, &word, sizeof word);
      }
    } else {
      ZPP_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        values[slot] = slot < left_ ? data_[begin_ + slot] : Stored{};
      }
    }
  }

  ZPP_INLINE void store(const Stored (&values)[kSlots]) const {
    if (is_wide()) {
      ZPP_UNROLL
      for (int slot = 0; slot < kSlots; slot += kPerWord) {
        uint4 word;
        memcpy(&word, values + slot, sizeof word);
        *reinterpret_cast<uint4*>(data_ + begin_ + slot) = word;
      }
    } else {
      ZPP_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (slot < left_) data_[begin_ + slot] = values[slot];
      }
    }
  }

 private:
  static constexpr int kPerWord = sizeof(uint4) / sizeof(Stored);

  [[nodiscard]] ZPP_INLINE bool is_wide() const {
    return left_ >= kSlots && reinterpret_cast<uintptr_t>(data_) % sizeof(uint4) == 0;
  }

  Stored* data_;
  int64_t begin_;
  int64_t left_;
};

template <class Format, class Take>
ZPP_INLINE void read_as(const Span& span, int64_t first, Take take) {
  typename Format::Stored values[kSlots];
  Share<typename Format::Stored>(span, first).load(values);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) take(slot, Format::expand(values[slot]));
}

template <class Format, class Make>
ZPP_INLINE void write_as(const Span& span, int64_t first, Make make) {
  typename Format::Stored values[kSlots];
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) values[slot] = Format::round(make(slot));
  Share<typename Format::Stored>(span, first).store(values);
}

// A lane's 8 codes, aligned so that they move in one instruction where their size allows.
template <int bits>
struct alignas(bits == 3 ? 1 : bits) LaneCodes {
  uint8_t bytes[bits];
};

template <int bits, class Take>
ZPP_INLINE void read_codes(const uint8_t* codes, Take take) {
  const auto mine = reinterpret_cast<const LaneCodes<bits>*>(codes)[lane_index()];
  uint32_t words[2] = {};
  memcpy(words, &mine, bits);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    constexpr int kPerWord = 32 / bits;
    take(slot, code_in<bits, Ints, Bits>(words[slot / kPerWord], slot % kPerWord));
  }
}

ZPP_INLINE void clear_codes(uint8_t* codes, int bits) {
  if (lane_index() < bits) reinterpret_cast<uint4*>(codes)[lane_index()] = {};
}

template <int bits, class Make>
ZPP_INLINE void write_codes(uint8_t* codes, Make make) {
  uint64_t word = 0;
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    word |= static_cast<uint64_t>(make(slot) & ((1 << bits) - 1)) << slot * bits;
  }
  LaneCodes<bits> mine;
  memcpy(&mine, &word, bits);
  reinterpret_cast<LaneCodes<bits>*>(codes)[lane_index()] = mine;
}

}  // namespace ZPP_ISA
}  // namespace zeropp
