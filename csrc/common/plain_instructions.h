// What cpu/instructions.h has special instructions for, in plain arithmetic: for a GPU, and for a
// CPU that lacks them. A part of either lanes.h.
#pragma once

namespace zeropp {
inline namespace ZPP_ISA {

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits. A GPU's conversions are slower.
ZPP_INLINE Ints nearest_int(Floats x) { return bit_cast<Ints>(x + 0x1.8p23F) - 0x4b400000; }

// Limits the magnitude of x, which is not NaN.
ZPP_INLINE Floats within(Floats x, float limit) {
  x = x < limit ? x : limit;
  return x > -limit ? x : -limit;
}

// What a code of at most 3 bits stands for.
ZPP_INLINE Floats level_of(Ints codes) { return to_floats(codes) + 0.5F; }

ZPP_INLINE Bits add_or_subtract(Bits x, Bits y, Ints subtracts) {
  return x + (subtracts != 0 ? -y : y);
}

// Adds up each lane's four unsigned bytes, negating those at odd places, in the high half, or both.
ZPP_INLINE Ints signed_sum_of_bytes(Bits quad, bool odd, bool high) {
  const auto byte = [&](int index) { return bit_cast<Ints>(quad >> 8 * index & 0xff); };
  const Ints low_pair = odd ? byte(0) - byte(1) : byte(0) + byte(1);
  const Ints high_pair = odd ? byte(2) - byte(3) : byte(2) + byte(3);
  return high ? low_pair - high_pair : low_pair + high_pair;
}

}  // namespace ZPP_ISA
}  // namespace zeropp
