// The few operations that compilers do not find the right instruction for by themselves.
// A part of cpu/lanes.h.
#pragma once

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

ZPP_INLINE Floats from_bf16(Shorts x) {
  return Floats(Bits(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(x))) << 16);
}

ZPP_INLINE Ints load_bytes(const uint8_t* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(kAll, load<__m128i>(from)));
}

ZPP_INLINE Bits pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m512i mixed = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(a), __m512i(b)),
                                           _mm512_packs_epi32(__m512i(c), __m512i(d)));
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Bits(_mm512_maskz_permutexvar_epi32(kAll, __m512i(order), mixed));
}

ZPP_INLINE Shorts pack_nibbles(Bits bytes) {
  const __m512i pairs =
      _mm512_maddubs_epi16(__m512i(bytes & 0x0f0f0f0f), _mm512_set1_epi16(0x1001));
  return Shorts(_mm512_maskz_cvtepi16_epi8(~__mmask32{0}, pairs));
}

ZPP_INLINE Doubles squares(Floats x) {
  const Doubles low = _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(x, 0));
  const Doubles high = _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(x, 1));
  return low * low + high * high;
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

ZPP_INLINE Ints load_bytes(const uint8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

ZPP_INLINE Bits pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(a), __m256i(b)),
                                           _mm256_packs_epi32(__m256i(c), __m256i(d)));
  return Bits(_mm256_permutevar8x32_epi32(mixed, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

ZPP_INLINE Shorts pack_nibbles(Bits bytes) {
  const __m256i pairs =
      _mm256_maddubs_epi16(__m256i(bytes & 0x0f0f0f0f), _mm256_set1_epi16(0x1001));
  return Shorts(
      _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
}

ZPP_INLINE Doubles squares(Floats x) {
  const Doubles low = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
  const Doubles high = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
  return low * low + high * high;
}

#else

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
ZPP_INLINE Ints nearest_int(Floats x) { return Ints(x + 0x1.8p23F) - 0x4b400000; }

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

ZPP_INLINE Ints load_bytes(const uint8_t* from) {
  return __builtin_convertvector(load<Bytes>(from), Ints);
}

ZPP_INLINE Bits pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const Ints parts[4] = {a, b, c, d};
  int32_t wide[4 * kLanes];
  int8_t bytes[4 * kLanes];
  std::memcpy(wide, parts, sizeof wide);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = static_cast<int8_t>(wide[i]);
  return bit_cast<Bits>(bytes);
}

ZPP_INLINE Shorts pack_nibbles(Bits bytes) {
  return narrow((bytes & 0xf) | (bytes >> 4 & 0xf0) | (bytes >> 8 & 0xf00) |
                (bytes >> 12 & 0xf000));
}

ZPP_INLINE Doubles squares(Floats x) {
  Doubles sums{};
  for (int lane = 0; lane < kLanes; ++lane) sums[lane % (kLanes / 2)] += double{x[lane]} * x[lane];
  return sums;
}

#endif

}  // namespace ZPP_ISA
}  // namespace zeropp
