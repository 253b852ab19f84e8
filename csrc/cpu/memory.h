// How a CPU thread moves a group between memory and its lanes. A part of cpu/lanes.h.
#pragma once

#include "cpu/packing.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The wire format is little-endian");

namespace zeropp {
inline namespace ZPP_ISA {

struct Fp32 {
  using Stored = Floats;
  static ZPP_INLINE Floats expand(Stored x) { return x; }
  static ZPP_INLINE Floats nearest(Floats x) { return x; }

  static ZPP_INLINE void store_two(char* to, Floats low, Floats high) {
    store(to, low);
    store(to + sizeof(Stored), high);
  }
};

struct Fp16 {
  using Stored = Shorts;
  static ZPP_INLINE Floats expand(Stored x) { return from_fp16(x); }
  static ZPP_INLINE Floats nearest(Floats x) { return from_fp16(to_fp16(x)); }

  static ZPP_INLINE void store_two(char* to, Floats low, Floats high) {
    store(to, to_fp16(low));
    store(to + sizeof(Stored), to_fp16(high));
  }
};

struct Bf16 {
  using Stored = Shorts;
  static ZPP_INLINE Floats expand(Stored x) { return from_bf16(x); }
  static ZPP_INLINE Floats nearest(Floats x) { return Floats(rounded_above(x) & 0xffff0000); }

  static ZPP_INLINE void store_two(char* to, Floats low, Floats high) {
    store_high_halves(to, rounded_above(low), rounded_above(high));
  }

 private:
  // The nearest bfloat16 is in the high half.
  static ZPP_INLINE Bits rounded_above(Floats x) {
    const Bits nearest_even = Bits(x) + 0x7fff + (Bits(x) >> 16 & 1);
    return x == x ? nearest_even : 0x7fc00000;  // NOLINT(misc-redundant-expression): NaN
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

template <class Format>
constexpr int kElement = sizeof(typename Format::Stored) / kLanes;

template <class Format>
ZPP_INLINE char* address_of(const Span& span, int64_t first) {
  return static_cast<char*>(span.data) + first * kElement<Format>;
}

template <class Format, class Take>
ZPP_INLINE void load_group(const char* group, Take take) {
  using Stored = typename Format::Stored;
  prefetch_after(group, kGroup * kElement<Format>);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    take(slot, Format::expand(load<Stored>(group + slot * sizeof(Stored))));
  }
}

template <class Format, class Make>
ZPP_INLINE void store_group(char* group, Make make) {
  prefetch_after(group, kGroup * kElement<Format>);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; slot += 2) {
    const Floats low = make(slot), high = make(slot + 1);
    Format::store_two(group + slot * sizeof(typename Format::Stored), low, high);
  }
}

template <class Format, class Take>
ZPP_INLINE void read_as(const Span& span, int64_t first, Take take) {
  char padded[kGroup * kElement<Format>];
  const bool whole = first + kGroup <= span.size;
  if (!whole) read_tail(padded, span.data, span.size, first, kElement<Format>);
  load_group<Format>(whole ? address_of<Format>(span, first) : padded, take);
}

template <class Format, class Make>
ZPP_INLINE void write_as(const Span& span, int64_t first, Make make) {
  char padded[kGroup * kElement<Format>];
  char* target = address_of<Format>(span, first);
  const bool whole = first + kGroup <= span.size;
  store_group<Format>(whole ? target : padded, make);
  if (!whole) std::memcpy(target, padded, (span.size - first) * kElement<Format>);
}

template <class Format, class Make>
ZPP_INLINE void write_whole_as(const Span& span, uint32_t group, Make make) {
  store_group<Format>(address_of<Format>(span, int64_t{group} * kGroup), make);
}

// One whole group of a span. A CPU has no registers to spare, so it loads each slot when taken.
template <class Format>
class Fetched {
 public:
  Fetched() = default;
  ZPP_INLINE Fetched(const Span& span, uint32_t group)
      : values_(address_of<Format>(span, int64_t{group} * kGroup)) {}

  template <class Take>
  ZPP_INLINE void each(Take take) const {
    load_group<Format>(values_, take);
  }

 private:
  const char* values_;
};

// The same for a group's codes.
template <int bits>
class FetchedCodes {
 public:
  FetchedCodes() = default;
  ZPP_INLINE explicit FetchedCodes(const uint8_t* codes) : codes_(codes) {
    prefetch_after(codes, kGroup / 8 * bits);
  }

  // The codes of four slots, from 4 * index on, each in the low bits of a byte.
  [[nodiscard]] ZPP_INLINE Bits quad(int index) const { return load_quad<bits>(codes_, index); }

  template <class Take>
  ZPP_INLINE void each(Take take) const {
    ZPP_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) take(slot, load_codes<bits>(codes_, slot));
  }

 private:
  const uint8_t* codes_;
};

ZPP_LARGE void clear_codes(uint8_t* codes, int bits) { std::memset(codes, 0, kGroup / 8 * bits); }

template <int bits, class Make>
ZPP_INLINE FetchedCodes<bits> write_codes(uint8_t* codes, Make make) {
  const auto four_slots = [&](int slot) {
    const Ints a = make(slot), b = make(slot + 1), c = make(slot + 2), d = make(slot + 3);
    return pack_bytes(a, b, c, d);
  };
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; slot += 8) {
    const Bits low = four_slots(slot), high = four_slots(slot + 4);
    store_codes<bits>(codes + slot * kLanes / 8 * bits, low, high);
  }
  return FetchedCodes<bits>(codes);
}

ZPP_INLINE void copy_scales(void* to, const void* from, Batch batch) {
  if (batch.count == kBatch) {
    std::memcpy(to, from, kBatch * sizeof(uint16_t));  // of a constant size, it is one move
  } else {
    std::memcpy(to, from, batch.count * sizeof(uint16_t));
  }
}

// The scales of a batch, a lane for each group.
ZPP_INLINE Floats read_scales(const uint16_t* scales, Batch batch) {
  Shorts lanes{};
  copy_scales(&lanes, scales + batch.first, batch);
  return from_bf16(lanes);
}

ZPP_INLINE void write_scales(uint16_t* scales, Batch batch, Bits lanes) {
  const Shorts narrowed = narrow(lanes);
  copy_scales(scales + batch.first, &narrowed, batch);
}

}  // namespace ZPP_ISA
}  // namespace zeropp
