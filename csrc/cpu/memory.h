// How a CPU thread moves a group between memory and its lanes. A part of cpu/lanes.h.
#pragma once

#include "common/bit_stream.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The wire format is little-endian");

namespace zeropp {
inline namespace ZPP_ISA {

struct Fp32 {
  using Stored = Floats;
  static ZPP_INLINE Floats expand(Stored x) { return x; }
  static ZPP_INLINE Stored round(Floats x) { return x; }
};

struct Fp16 {
  using Stored = Shorts;
  static ZPP_INLINE Floats expand(Stored x) { return from_fp16(x); }
  static ZPP_INLINE Stored round(Floats x) { return to_fp16(x); }
};

struct Bf16 {
  using Stored = Shorts;
  static ZPP_INLINE Floats expand(Stored x) { return from_bf16(x); }
  static ZPP_INLINE Stored round(Floats x) {
    const Bits nearest_even = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16;
    return narrow(x == x ? nearest_even : 0x7fc0);  // NOLINT(misc-redundant-expression): NaN
  }
};

// A kernel works on one array of a group at a time, which leaves the hardware's prefetcher behind.
ZPP_INLINE void prefetch_after(const void* group, int bytes) {
  constexpr int kGroupsAhead = 8;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(group) + uintptr_t{kGroupsAhead} * bytes;
  ZPP_UNROLL
  for (int line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));  // NOLINT(*-int-to-ptr)
  }
}

// The group that starts at `first`, if it can be worked on where it lies.
ZPP_INLINE LooseFloats* in_place(const Span& span, int64_t first) {
  if (span.dtype != DType::fp32 || first + kGroup > span.size) return nullptr;
  return reinterpret_cast<LooseFloats*>(static_cast<float*>(span.data) + first);
}

// Copies what a span has from `first` on, which is less than a group, and fills up with zeros.
ZPP_LARGE void read_tail(void* group, const void* data, int64_t size, int64_t first, int element) {
  std::memset(group, 0, kGroup * element);
  if (first >= size) return;
  std::memcpy(group, static_cast<const char*>(data) + first * element, (size - first) * element);
}

template <class Format, class Take>
ZPP_INLINE void read_as(const Span& span, int64_t first, Take take) {
  using Stored = typename Format::Stored;
  constexpr int kElement = sizeof(Stored) / kLanes;
  Stored padded[kSlots];
  const void* group = padded;
  if (first + kGroup <= span.size) {
    group = static_cast<const char*>(span.data) + first * kElement;
    prefetch_after(group, sizeof padded);
  } else {
    read_tail(padded, span.data, span.size, first, kElement);
  }
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    take(slot,
         Format::expand(load<Stored>(static_cast<const char*>(group) + slot * sizeof(Stored))));
  }
}

template <class Format, class Make>
ZPP_INLINE void write_as(const Span& span, int64_t first, Make make) {
  using Stored = typename Format::Stored;
  constexpr int kElement = sizeof(Stored) / kLanes;
  Stored padded[kSlots];
  char* target = static_cast<char*>(span.data) + first * kElement;
  const bool whole = first + kGroup <= span.size;
  char* group = whole ? target : reinterpret_cast<char*>(padded);
  prefetch_after(target, sizeof padded);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    store(group + slot * sizeof(Stored), Format::round(make(slot)));
  }
  if (!whole) std::memcpy(target, padded, (span.size - first) * kElement);
}

template <int bits, class Take>
ZPP_INLINE void read_codes(const uint8_t* codes, Take take) {
  prefetch_after(codes, kGroup / 8 * bits);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    if constexpr (bits == 8) {
      take(slot, load_bytes(codes + slot * kLanes));
    } else {
      // Each 8 lanes share a word. It may reach 2 bytes past the codes, where the scales are.
      const uint8_t* word = codes + slot * kLanes / 8 * bits;
      Bits words = Bits{} + load<uint32_t>(word);
      if constexpr (kLanes > 8) words = lane_index() < 8 ? words : load<uint32_t>(word + bits);
      take(slot, code_in<bits, Ints>(words, (Bits(lane_index()) + slot * kLanes % 8) % 8));
    }
  }
}

ZPP_LARGE void clear_codes(uint8_t* codes, int bits) { std::memset(codes, 0, kGroup / 8 * bits); }

template <int bits, class Make>
ZPP_INLINE void write_codes(uint8_t* codes, Make make) {
  using Words = uint64_t __attribute__((vector_size(4 * kLanes)));
  prefetch_after(codes, kGroup / 8 * bits);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; slot += 4) {
    const Ints a = make(slot), b = make(slot + 1), c = make(slot + 2), d = make(slot + 3);
    const Bits bytes = pack_bytes(a, b, c, d);
    uint8_t* out = codes + slot * kLanes / 8 * bits;
    if constexpr (bits == 8) {
      store(out, bytes);
    } else if constexpr (bits == 4) {
      store(out, pack_nibbles(bytes));
    } else {
      const Words words = squeeze<bits>(Words(bytes));
      ZPP_UNROLL
      for (int index = 0; index < kLanes / 2; ++index) {
        const uint64_t word = words[index];
        std::memcpy(out + index * bits, &word, bits);
      }
    }
  }
}

}  // namespace ZPP_ISA
}  // namespace zeropp
