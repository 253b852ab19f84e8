// What cpu/instructions.h has special instructions for, in plain arithmetic: for a GPU, and for a
// CPU that lacks them. A part of either lanes.h.
#pragma once

namespace zeropp {
inline namespace ZPP_ISA {

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits. A GPU's conversions are slower.
ZPP_INLINE Ints nearest_int(Floats x) { return bit_cast<Ints>(x + 0x1.8p23F) - 0x4b400000; }

// Negates x where `sign` is negative. Where it is zero, x must be.
ZPP_INLINE Ints with_sign_of(Ints sign, Ints x) { return sign < 0 ? -x : x; }

// Keeps the steps of a running total in their order. GCC would make a tree of them at the end of
// the loop, and hold every term on the stack until then.
template <class Vector>
ZPP_INLINE Vector in_order(Vector total) {
  return total;
}

// Two signed 16-bit numbers in each lane. See Note [Pairs] in common/rotation.h.
struct Pair {
  Ints low;
  Ints high;
};

ZPP_INLINE Pair halves_of(Bits word) {
  return {bit_cast<Ints>(word << 16) >> 16, bit_cast<Ints>(word) >> 16};
}

ZPP_INLINE Ints low_half(Pair x) { return x.low; }
ZPP_INLINE Ints high_half(Pair x) { return x.high; }
ZPP_INLINE Ints dot(Pair a, Pair b) { return a.low * b.low + a.high * b.high; }

ZPP_INLINE Ints sum_of_magnitudes(Pair x) {
  return (x.low < 0 ? -x.low : x.low) + (x.high < 0 ? -x.high : x.high);
}

// The odd numbers from -limit to limit that are nearest to x * multiplier / 2^16.
template <int limit>
ZPP_INLINE Pair nearest_odd(Pair x, int32_t multiplier) {
  const auto round = [&](Ints half) {
    const Ints odd = half * multiplier >> 16 | 1;
    const Ints capped = odd < limit ? odd : limit;
    return capped > -limit ? capped : -limit;
  };
  return {round(x.low), round(x.high)};
}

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
