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
#ifdef ZPP_ROUNDS_HALVES
    store_nearest_bf16(to, low, high);
#else
    store_high_halves(to, rounded_above(low), rounded_above(high));
#endif
  }

 private:
  // The nearest bfloat16 is in the high half.
  static ZPP_INLINE Bits rounded_above(Floats x) {
    const Bits nearest_even = Bits(x) + 0x7fff + (Bits(x) >> 16 & 1);
    return x == x ? nearest_even : 0x7fc00000;  // NOLINT(misc-redundant-expression): NaN
  }
};

// bfloat16, for values that are already rounded to it.
struct HighHalves : Bf16 {
  static ZPP_INLINE void store_two(char* to, Floats low, Floats high) {
    store_high_halves(to, Bits(low), Bits(high));
  }
};

constexpr int kGroupsAhead = 8;

// The address may lie past the end of the array.
ZPP_INLINE void prefetch(const void* from, int offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(*-int-to-ptr)
}

// A kernel works on one array of a group at a time, which leaves the hardware's prefetcher behind.
// So at each line that it reaches, it asks for the one some groups further on. In a burst, the
// requests would fill the queue of misses and stall the arithmetic.
template <int slot_bytes, int groups_ahead = kGroupsAhead>
ZPP_INLINE void prefetch_after(const void* group, int slot) {
  if (slot * slot_bytes % 64 != 0) return;
  asm volatile("");  // or GCC's scheduler gathers them into a burst
  prefetch(group, (groups_ahead * kSlots + slot) * slot_bytes);
}

// For a loop over several arrays of fp32, which has more lines in flight.
ZPP_INLINE void prefetch_after_slot(const LooseFloats* group, int slot) {
  prefetch_after<sizeof(Floats), 2>(group, slot);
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

// For a pass that reads no memory: asks for the group that is two batches after this one.
template <class Format>
ZPP_INLINE void prefetch_far_after(const Span& span, uint32_t group) {
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    prefetch_after<sizeof(typename Format::Stored), 2 * kBatch>(
        address_of<Format>(span, int64_t{group} * kGroup), slot);
  }
}

template <class Format, class Take>
ZPP_INLINE void load_group(const char* group, Take take) {
  using Stored = typename Format::Stored;
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    prefetch_after<sizeof(Stored)>(group, slot);
    take(slot, Format::expand(load<Stored>(group + slot * sizeof(Stored))));
  }
}

template <class Format, class Make>
ZPP_INLINE void store_group(char* group, Make make) {
  constexpr int kSlotBytes = sizeof(typename Format::Stored);
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; slot += 2) {
    prefetch_after<kSlotBytes>(group, slot);
    prefetch_after<kSlotBytes>(group, slot + 1);
    const Floats low = make(slot), high = make(slot + 1);
    Format::store_two(group + slot * kSlotBytes, low, high);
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

// One group of a span of any type and size. See the same class in cuda/memory.h.
class Pending {
 public:
  ZPP_INLINE Pending(const Span& span, uint32_t group)
      : span_(span), first_(int64_t{group} * kGroup) {}

  [[nodiscard]] ZPP_INLINE DType dtype() const { return span_.dtype; }

  // The group, if it can be worked on where it lies.
  [[nodiscard]] ZPP_INLINE LooseFloats* in_place() const {
    if (span_.dtype != DType::fp32 || first_ + kGroup > span_.size) return nullptr;
    return reinterpret_cast<LooseFloats*>(address_of<Fp32>(span_, first_));
  }

  template <class Format, class Take>
  ZPP_INLINE void each_as(Take take) const {
    read_as<Format>(span_, first_, take);
  }

 private:
  const Span& span_;
  int64_t first_;
};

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

  ZPP_INLINE Floats operator[](int slot) const {
    return Format::expand(
        load<typename Format::Stored>(values_ + slot * sizeof(typename Format::Stored)));
  }

  // For bfloat16: the lanes of a Peak, found two slots at a
  // time.
  [[nodiscard]] ZPP_INLINE Ints largest_high_halves() const {
    using Halves = int16_t __attribute__((vector_size(4 * kLanes)));
    Halves largest{};
    ZPP_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      prefetch_after<sizeof(Shorts)>(values_, 2 * pair);
      const Halves size = load<Halves>(values_ + pair * sizeof(Halves)) & 0x7fff;
      largest = largest > size ? largest : size;
    }
    const Ints low = Ints(Bits(largest) << 16), high = Ints(largest) & ~0xffff;
    return low > high ? low : high;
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
    ZPP_UNROLL
    for (int line = 0; line < kGroup / 8 * bits; line += 64) {
      prefetch(codes, kGroupsAhead * kGroup / 8 * bits + line);
    }
  }

  ZPP_INLINE Ints operator[](int slot) const { return load_codes<bits>(codes_, slot); }

  // The codes of four slots, from 4 * index on, each in the low bits of a byte.
  [[nodiscard]] ZPP_INLINE Bits quad(int index) const { return load_quad<bits>(codes_, index); }

  template <class Take>
  ZPP_INLINE void each(Take take) const {
    ZPP_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) take(slot, (*this)[slot]);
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
