// Codes are two's complement, and follow each other from the lowest bit of the first byte up.
// So 8 codes fill `bits` bytes.
#pragma once

namespace zeropp {
inline namespace ZPP_ISA {

// Takes 8 codes, one a byte, to the low `bits` bytes of their 64-bit word.
template <int bits, class Words>
ZPP_INLINE Words squeeze(Words x) {
  if constexpr (bits < 8) {
    constexpr uint64_t kOne = 0x0001000100010001 * ((1 << bits) - 1);
    constexpr uint64_t kTwo = 0x0000000100000001 * ((1 << 2 * bits) - 1);
    constexpr uint64_t kFour = (1 << 4 * bits) - 1;
    x = (x & kOne) | (x >> (8 - bits) & kOne << bits);
    x = (x & kTwo) | (x >> (16 - 2 * bits) & kTwo << 2 * bits);
    x = (x & kFour) | (x >> (32 - 4 * bits) & kFour << 4 * bits);
  }
  return x;
}

// The code at `index` in a 32-bit word.
template <int bits, class Signed, class Unsigned>
ZPP_INLINE Signed code_in(Unsigned word, Unsigned index) {
  return Signed(word << (32 - bits - index * bits)) >> (32 - bits);
}

}  // namespace ZPP_ISA
}  // namespace zeropp
