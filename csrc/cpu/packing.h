// Codes between a CPU's lanes and the bit stream. A part of cpu/lanes.h.
//
// For each instruction set:
//   load_codes<bits>(codes, slot) gives one slot of a group's codes.
//   load_quad<bits>(codes, index) gives four, from slot 4 * index on, in the bytes of each lane.
//   pack_bytes(a, b, c, d) narrows four slots to a byte for each code, in an order of its own.
//   store_codes<bits>(to, low, high) writes the eight slots of two such vectors.
// A load may reach 16 bytes past the codes. A message has that much of scales and padding there.
#pragma once

#include "common/bit_stream.h"

namespace zeropp {
inline namespace ZPP_ISA {

#ifdef __AVX2__

#ifdef __AVX512F__

#define ZPP_X86(name, a, b) Bits(_mm512_##name(__m512i(a), __m512i(b)))

ZPP_INLINE Bits repeat_16_bytes(const void* from) {
  return Bits(_mm512_maskz_broadcast_i32x4(kAll, load<__m128i>(from)));
}

ZPP_INLINE Ints widen_bytes(const uint8_t* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(kAll, load<__m128i>(from)));
}

ZPP_INLINE Bits permute(Bits x, Ints order) {
  return Bits(_mm512_maskz_permutexvar_epi32(kAll, __m512i(order), __m512i(x)));
}

// Takes a 16-bit word from each 16 bytes in turn.
ZPP_INLINE Bits interleave_shorts(Bits x) {
  const Ints order = (lane_index() % 2 * 16 + lane_index() / 2) * 0x10001 + 0x80000;
  return Bits(_mm512_permutexvar_epi16(__m512i(order), __m512i(x)));
}

ZPP_INLINE Shorts shorts_to_bytes(Bits x) {
  return Shorts(_mm512_maskz_cvtepi16_epi8(~__mmask32{0}, __m512i(x)));
}

// A memcpy of part of a register would go through the stack.
ZPP_INLINE void store_three_quarters(uint8_t* to, Bits x) {
  store(to, _mm512_maskz_extracti64x4_epi64(0xf, __m512i(x), 0));
  store(to + 32, _mm512_maskz_extracti32x4_epi32(0xf, __m512i(x), 2));
}

#else

#define ZPP_X86(name, a, b) Bits(_mm256_##name(__m256i(a), __m256i(b)))

ZPP_INLINE Bits repeat_16_bytes(const void* from) {
  return Bits(_mm256_broadcastsi128_si256(load<__m128i>(from)));
}

ZPP_INLINE Ints widen_bytes(const uint8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

ZPP_INLINE Bits permute(Bits x, Ints order) { return ZPP_X86(permutevar8x32_epi32, x, order); }

ZPP_INLINE Bits interleave_shorts(Bits x) {
  const Ints order = lane_index() % 4 * 0x02020202 + 0x09080100;
  return ZPP_X86(shuffle_epi8, _mm256_permute4x64_epi64(__m256i(x), 0xd8), order);
}

ZPP_INLINE Shorts shorts_to_bytes(Bits x) {
  const auto both = __m256i(x);
  return Shorts(_mm_packus_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}

ZPP_INLINE void store_three_quarters(uint8_t* to, Bits x) {
  store(to, _mm256_castsi256_si128(__m256i(x)));
  store(to + 16, _mm256_extract_epi64(__m256i(x), 2));
}

#endif

// Byte i of the result is byte order[i] of the 16 that it lies in.
ZPP_INLINE Bits shuffle_bytes(Bits x, Bits order) { return ZPP_X86(shuffle_epi8, x, order); }

// Each two unsigned bytes, or signed 16-bit words, times their signed weights, are summed into one
// number of twice the width.
ZPP_INLINE Bits weigh_bytes(Bits x, Bits weights) { return ZPP_X86(maddubs_epi16, x, weights); }
ZPP_INLINE Bits weigh_shorts(Bits x, Bits weights) { return ZPP_X86(madd_epi16, x, weights); }

template <int bits>
ZPP_INLINE Ints load_codes(const uint8_t* codes, int slot) {
  const uint8_t* from = codes + slot * kLanes / 8 * bits;
  const Bits lane = Bits(lane_index());
  if constexpr (bits == 8) {
    return widen_bytes(from);
  } else if constexpr (kLanes * bits <= 32) {
    return code_in<bits, Ints>(Bits{} + load<uint32_t>(from), lane);
  } else {
    const Bits word_of_lane = lane / 8 * (0x01010101 * bits) + 0x03020100;
    return code_in<bits, Ints>(shuffle_bytes(repeat_16_bytes(from), word_of_lane), lane % 8);
  }
}

template <int bits>
ZPP_INLINE Bits load_quad(const uint8_t* codes, int index) {
  constexpr int kSlotBytes = kLanes / 8 * bits;
  const uint8_t* from = codes + 4 * index * kSlotBytes;
  const Bits byte = Bits(lane_index()) * bits / 8;
  const Bits shift = Bits(lane_index()) * bits % 8;
  if constexpr (bits == 2) {
    const Bits order = byte * 0x01010101 + kSlotBytes * 0x03020100;
    return shuffle_bytes(repeat_16_bytes(from), order) >> shift & 0x03030303;
  } else {
    // A code may straddle two bytes, so a lane has room for two slots at a time.
    const Bits order = byte * 0x01010101 + kSlotBytes * 0x01010000 + 0x01000100;
    const Bits low = shuffle_bytes(repeat_16_bytes(from), order) >> shift;
    const Bits high = shuffle_bytes(repeat_16_bytes(from + 2 * kSlotBytes), order) << (8 - shift);
    const Bits mixed = (low & 0x00070007) | (high & 0x07000700);
    return shuffle_bytes(mixed, Bits(lane_index()) % 4 * 0x04040404 + 0x03010200);
  }
}

ZPP_INLINE Ints signed_sum_of_bytes(Bits quad, bool odd, bool high) {
  const Bits pairs = weigh_bytes(quad, Bits{} + (odd ? 0xff01ff01 : 0x01010101));
  return Ints(weigh_shorts(pairs, Bits{} + (high ? 0xffff0001 : 0x00010001)));
}

// See Note [Pairs] in common/rotation.h, and common/plain_instructions.h for what these compute.
using Pair = int16_t __attribute__((vector_size(4 * kLanes)));

ZPP_INLINE Pair halves_of(Bits word) { return Pair(word); }
ZPP_INLINE Ints low_half(Pair x) { return Ints(Bits(x) << 16) >> 16; }
ZPP_INLINE Ints high_half(Pair x) { return Ints(x) >> 16; }
ZPP_INLINE Ints dot(Pair a, Pair b) { return Ints(weigh_shorts(Bits(a), Bits(b))); }
ZPP_INLINE Ints sum_of_magnitudes(Pair x) { return dot(x < 0 ? -x : x, Pair{} + 1); }

template <int limit>
ZPP_INLINE Pair nearest_odd(Pair x, int32_t multiplier) {
  const Bits odd = ZPP_X86(mulhi_epi16, x, Pair{} + static_cast<int16_t>(multiplier)) | 0x10001;
  const Bits capped = ZPP_X86(min_epi16, odd, Pair{} + int16_t{limit});
  return Pair(ZPP_X86(max_epi16, capped, Pair{} - int16_t{limit}));
}

// Stores the low three bytes of each lane.
ZPP_INLINE void store_triples(uint8_t* to, Bits x) {
  constexpr uint32_t kThreeBytesOfFour[4] = {0x04020100, 0x09080605, 0x0e0d0c0a, 0};
  const Bits dense = shuffle_bytes(x, repeat_16_bytes(kThreeBytesOfFour));
  store_three_quarters(to, permute(dense, lane_index() + lane_index() / 3));
}

#ifndef __AVX512F__

// AVX2 holds a group's pairs as 8 vectors of 8 lanes. Transposing them takes a third of the
// instructions that butterflies across the lanes do, and leaves each lane with 16 neighbours.
#define ZPP_TRANSPOSES_PAIRS

ZPP_INLINE void transpose(Bits (&x)[8]) {
  Bits twos[8];
  Bits fours[8];
  ZPP_UNROLL
  for (int row = 0; row < 8; row += 2) {
    twos[row] = ZPP_X86(unpacklo_epi32, x[row], x[row + 1]);
    twos[row + 1] = ZPP_X86(unpackhi_epi32, x[row], x[row + 1]);
  }
  ZPP_UNROLL
  for (int row = 0; row < 8; row += 2) {
    const int from = row / 4 * 4 + row % 4 / 2;
    fours[row] = ZPP_X86(unpacklo_epi64, twos[from], twos[from + 2]);
    fours[row + 1] = ZPP_X86(unpackhi_epi64, twos[from], twos[from + 2]);
  }
  ZPP_UNROLL
  for (int row = 0; row < 4; ++row) {
    x[row] = Bits(_mm256_permute2x128_si256(__m256i(fours[row]), __m256i(fours[row + 4]), 0x20));
    x[row + 4] =
        Bits(_mm256_permute2x128_si256(__m256i(fours[row]), __m256i(fours[row + 4]), 0x31));
  }
}

// Writes a group from its transposed pairs: half h of make(i) is twice the level at 8 * h + i.
template <int bits, class Make>
ZPP_INLINE void store_transposed_levels(uint8_t* to, Make make) {
  using Unsigned = uint16_t __attribute__((vector_size(32)));
  // Twice a level, plus its limit, is twice its code with the sign bit flipped.
  const auto four_codes = [&](int first) {
    constexpr int kOnes = ((1 << 4 * bits) - 1) / ((1 << bits) - 1);
    Unsigned sum = Unsigned{} + uint16_t{(1 << 4 * bits) - 1};
    ZPP_UNROLL
    for (int index = 0; index < 4; ++index) sum += Unsigned(make(first + index)) << index * bits;
    return sum >> 1 ^ uint16_t { kOnes << (bits - 1) };
  };
  const Unsigned low = four_codes(0), high = four_codes(4);
  if constexpr (bits == 2) {
    store(to, low | high << 8);
  } else {
    const Bits join = Bits{} + 0x10000001;
    const auto a = __m256i(weigh_shorts(ZPP_X86(unpacklo_epi16, low, high), join));
    const auto b = __m256i(weigh_shorts(ZPP_X86(unpackhi_epi16, low, high), join));
    store_triples(to, Bits(_mm256_permute2x128_si256(a, b, 0x20)));
    store_triples(to + 24, Bits(_mm256_permute2x128_si256(a, b, 0x31)));
  }
}

#endif

// Each 16 bytes hold four codes of a, then of b, c and d.
ZPP_INLINE Bits pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  return ZPP_X86(packs_epi16, ZPP_X86(packs_epi32, a, b), ZPP_X86(packs_epi32, c, d));
}

template <int bits>
ZPP_INLINE void store_codes(uint8_t* to, Bits low, Bits high) {
  const Ints lane = lane_index();
  if constexpr (bits == 8) {
    const Ints order = lane % (kLanes / 4) * 4 + lane / (kLanes / 4);
    store(to, permute(low, order));
    store(to + sizeof low, permute(high, order));
  } else {
    const auto join_pairs = [](Bits bytes, int width) {
      return weigh_bytes(bytes, Bits{} + (0x00010001U + (0x01000100U << width)));
    };
    constexpr uint32_t kCodeBits = 0x01010101 * ((1 << bits) - 1);
    const Bits twos = ZPP_X86(packus_epi16, join_pairs(low & kCodeBits, bits),
                              join_pairs(high & kCodeBits, bits));
    const Bits fours = interleave_shorts(bits == 4 ? twos : join_pairs(twos, 2 * bits));
    if constexpr (bits == 4) {
      store(to, fours);
    } else if constexpr (bits == 2) {
      store(to, shorts_to_bytes(fours));
    } else {
      store_triples(to, weigh_shorts(fours, Bits{} + 0x10000001));
    }
  }
}

#undef ZPP_X86

#else

template <int bits>
ZPP_INLINE Ints load_codes(const uint8_t* codes, int slot) {
  if constexpr (bits == 8) {
    return __builtin_convertvector(load<Bytes>(codes + slot * kLanes), Ints);
  } else {
    // Each 8 lanes share a word.
    const uint8_t* word = codes + slot * kLanes / 8 * bits;
    Bits words = Bits{} + load<uint32_t>(word);
    if constexpr (kLanes > 8) words = lane_index() < 8 ? words : load<uint32_t>(word + bits);
    return code_in<bits, Ints>(words, (Bits(lane_index()) + slot * kLanes % 8) % 8);
  }
}

template <int bits>
ZPP_INLINE Bits load_quad(const uint8_t* codes, int index) {
  Bits quad{};
  _Pragma("GCC unroll 4") for (int byte = 0; byte < 4; ++byte) {
    quad |= (Bits(load_codes<bits>(codes, 4 * index + byte)) & ((1 << bits) - 1)) << 8 * byte;
  }
  return quad;
}

ZPP_INLINE Bits pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const Ints parts[4] = {a, b, c, d};
  int32_t wide[4 * kLanes];
  int8_t bytes[4 * kLanes];
  std::memcpy(wide, parts, sizeof wide);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = static_cast<int8_t>(wide[i]);
  return bit_cast<Bits>(bytes);
}

template <int bits>
ZPP_INLINE void store_four_slots(uint8_t* to, Bits bytes) {
  if constexpr (bits == 8) {
    store(to, bytes);
  } else if constexpr (bits == 4) {
    store(to, narrow((bytes & 0xf) | (bytes >> 4 & 0xf0) | (bytes >> 8 & 0xf00) |
                     (bytes >> 12 & 0xf000)));
  } else {
    using Words = uint64_t __attribute__((vector_size(4 * kLanes)));
    const Words words = squeeze<bits>(Words(bytes));
    for (int index = 0; index < kLanes / 2; ++index) {
      const uint64_t word = words[index];
      std::memcpy(to + index * bits, &word, bits);
    }
  }
}

template <int bits>
ZPP_INLINE void store_codes(uint8_t* to, Bits low, Bits high) {
  store_four_slots<bits>(to, low);
  store_four_slots<bits>(to + kLanes / 2 * bits, high);
}

#endif

}  // namespace ZPP_ISA
}  // namespace zeropp
