// The few operations that compilers do not find the right instruction for by themselves.
// A part of cpu/lanes.h.
#pragma once

#ifndef __AVX2__
#include "common/plain_instructions.h"
#endif

namespace zeropp {
inline namespace ZPP_ISA {

#ifdef __AVX512F__

// The masked forms, since GCC 12 warns of an uninitialized variable inside the plain ones.
constexpr __mmask16 kAll = 0xffff;

ZPP_INLINE Ints nearest_int(Floats x) { return Ints(_mm512_maskz_cvtps_epi32(kAll, x)); }
ZPP_INLINE Floats square_root(Floats x) { return _mm512_maskz_sqrt_ps(kAll, x); }
ZPP_INLINE Shorts narrow(Bits x) { return __builtin_convertvector(x, Shorts); }
ZPP_INLINE Floats from_fp16(Shorts x) { return _mm512_maskz_cvtph_ps(kAll, __m256i(x)); }
ZPP_INLINE Shorts to_fp16(Floats x) { return Shorts(_mm512_maskz_cvtps_ph(kAll, x, 0)); }

ZPP_INLINE uint32_t lanes_where(Ints condition) { return _mm512_movepi32_mask(__m512i(condition)); }

ZPP_INLINE Floats from_bf16(Shorts x) {
  constexpr __mmask32 kHighHalves = 0xaaaaaaaa;
  return Floats(_mm512_maskz_permutexvar_epi16(kHighHalves, __m512i(lane_index() << 16),
                                               _mm512_castsi256_si512(__m256i(x))));
}

ZPP_INLINE void store_high_halves(char* to, Bits low, Bits high) {
  const Ints odd_halves = lane_index() * 0x40004 + 0x30001;
  store(to, _mm512_permutex2var_epi16(__m512i(low), __m512i(odd_halves), __m512i(high)));
}

ZPP_INLINE Bits add_or_subtract(Bits x, Bits y, Ints subtracts) {
  return subtracts != 0 ? x - y : x + y;
}

ZPP_INLINE Ints with_sign_of(Ints sign, Ints x) { return sign < 0 ? -x : x; }

ZPP_INLINE Floats add_exact_product(Floats x, Floats a, Floats b) {
  return _mm512_fmadd_ps(a, b, x);
}

ZPP_INLINE Doubles add_squares(Doubles sum, Floats x) {
  const Doubles low = _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(x, 0));
  const Doubles high = _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(x, 1));
  return sum + (low * low + high * high);
}

#elif defined(__AVX2__)

ZPP_INLINE Ints nearest_int(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
ZPP_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
ZPP_INLINE Floats from_fp16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
ZPP_INLINE Shorts to_fp16(Floats x) { return Shorts(_mm256_cvtps_ph(x, 0)); }

ZPP_INLINE Floats from_bf16(Shorts x) {
  const Bits to_high_halves = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return Floats(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(x)), __m256i(to_high_halves)));
}

ZPP_INLINE Shorts narrow(Bits x) {
  const auto both = __m256i(x);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}

ZPP_INLINE uint32_t lanes_where(Ints condition) { return _mm256_movemask_ps(Floats(condition)); }

ZPP_INLINE void store_high_halves(char* to, Bits low, Bits high) {
  store(to, _mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(low >> 16), __m256i(high >> 16)),
                                     0xd8));
}

// Rounds 16 values at a time, in their halves. A NaN must be quiet, as the result of arithmetic is.
#define ZPP_ROUNDS_HALVES
ZPP_INLINE void store_nearest_bf16(char* to, Floats first, Floats second) {
  const auto order = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,  //
                                      0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const auto a = _mm256_shuffle_epi8(__m256i(first), order);
  const auto b = _mm256_shuffle_epi8(__m256i(second), order);
  const auto low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
  const auto one = _mm256_set1_epi16(1);
  const auto rounds_up = _mm256_srli_epi16(_mm256_subs_epu16(low | (high & one), one), 15);
  // A NaN of all ones must not carry, whichever its sign.
  const auto nearest = _mm256_max_epu16(_mm256_adds_epi16(high, rounds_up), high);
  store(to, _mm256_permute4x64_epi64(nearest, 0xd8));
}

ZPP_INLINE Bits add_or_subtract(Bits x, Bits y, Ints subtracts) {
  return x + Bits(_mm256_sign_epi32(__m256i(y), __m256i(subtracts != 0 ? -1 : 1)));
}

ZPP_INLINE Ints with_sign_of(Ints sign, Ints x) {
  return Ints(_mm256_sign_epi32(__m256i(x), __m256i(sign)));
}

ZPP_INLINE Floats add_exact_product(Floats x, Floats a, Floats b) {
  return _mm256_fmadd_ps(a, b, x);
}

ZPP_INLINE Doubles add_squares(Doubles sum, Floats x) {
  const Doubles low = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
  const Doubles high = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
  return sum + (low * low + high * high);
}

#else

ZPP_INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

ZPP_INLINE Floats from_bf16(Shorts x) { return Floats(__builtin_convertvector(x, Bits) << 16); }
ZPP_INLINE Shorts narrow(Bits x) { return __builtin_convertvector(x, Shorts); }

ZPP_INLINE Floats from_fp16(Shorts x) {
  const Bits bits = __builtin_convertvector(x, Bits);
  const Bits magnitude = bits & 0x7fff;
  const Bits normal = (magnitude << 13) + (112 << 23);
  const Bits subnormal = Bits(to_floats(Ints(magnitude)) * 0x1p-24F);
  const Bits large = magnitude >= 0x7c00 ? normal | 0x7f800000 : normal;
  return Floats((magnitude < 0x400 ? subnormal : large) | (bits & 0x8000) << 16);
}

ZPP_INLINE Shorts to_fp16(Floats x) {
  const Bits magnitude = Bits(x) & 0x7fffffff;
  const Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(Floats(magnitude) + 0.5F) & 0x7ff;  // an ulp of 0.5 is 2^-24
  Bits half = magnitude < 113 << 23 ? subnormal : normal;
  half = magnitude >= 143 << 23 ? 0x7c00 : half;
  half = magnitude > 0x7f800000 ? 0x7e00 : half;
  return narrow(half | (Bits(x) >> 16 & 0x8000));
}

ZPP_INLINE uint32_t lanes_where(Ints condition) {
  uint32_t lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= condition[lane] & 1 << lane;
  return lanes;
}

ZPP_INLINE void store_high_halves(char* to, Bits low, Bits high) {
  store(to, narrow(low >> 16));
  store(to + sizeof(Shorts), narrow(high >> 16));
}

ZPP_INLINE Floats add_exact_product(Floats x, Floats a, Floats b) { return x + a * b; }

ZPP_INLINE Doubles add_squares(Doubles sum, Floats x) {
  Doubles sums{};
  for (int lane = 0; lane < kLanes; ++lane) sums[lane % (kLanes / 2)] += double{x[lane]} * x[lane];
  return sum + sums;
}

// For an x between 2^23 and 2^24 in magnitude: what a fused multiply-add gives. The product is
// exact in double precision, and is rounded to an integer there.
ZPP_INLINE Floats add_rounded_product(Floats x, Floats a, float b) {
  using Wide = double __attribute__((vector_size(8 * kLanes)));
  const Wide product = __builtin_convertvector(a, Wide) * double{b};
  return x + __builtin_convertvector(product + 0x1.8p52 - 0x1.8p52, Floats);
}

#endif

#ifdef __AVX2__

ZPP_INLINE Floats add_rounded_product(Floats x, Floats a, float b) {
  return add_exact_product(x, a, b - Floats{});
}

// See common/plain_instructions.h.
template <class Vector>
ZPP_INLINE Vector in_order(Vector total) {
  asm("" : "+v"(total));
  return total;
}

#endif

}  // namespace ZPP_ISA
}  // namespace zeropp
