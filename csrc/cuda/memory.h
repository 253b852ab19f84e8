// How a GPU thread moves its part of a group between memory and registers. A part of cuda/lanes.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/bit_stream.h"

namespace zeropp {
inline namespace ZPP_ISA {

struct Fp32 {
  using Stored = float;
  static ZPP_INLINE Floats expand(Stored x) { return x; }
  static ZPP_INLINE Stored round(Floats x) { return x; }
  static ZPP_INLINE Floats nearest(Floats x) { return expand(round(x)); }
};

struct Fp16 {
  using Stored = uint16_t;
  static ZPP_INLINE Floats expand(Stored x) { return __half2float(__ushort_as_half(x)); }
  static ZPP_INLINE Stored round(Floats x) { return __half_as_ushort(__float2half_rn(x)); }
  static ZPP_INLINE Floats nearest(Floats x) { return expand(round(x)); }
};

struct Bf16 {
  using Stored = uint16_t;
  static ZPP_INLINE Floats expand(Stored x) { return bit_cast<float>(uint32_t{x} << 16); }
  static ZPP_INLINE Stored round(Floats x) { return __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
  static ZPP_INLINE Floats nearest(Floats x) { return expand(round(x)); }
};

// bfloat16, for values that are already rounded to it.
struct HighHalves : Bf16 {
  static ZPP_INLINE Stored round(Floats x) { return bit_cast<uint32_t>(x) >> 16; }
};

// Other warps hide a load's wait, so a GPU asks for nothing ahead.
ZPP_INLINE void prefetch_after_slot(const LooseFloats* /*group*/, int /*slot*/) {}

template <class Format>
ZPP_INLINE void prefetch_far_after(const Span& /*span*/, uint32_t /*group*/) {}

// A lane's part of a span: 16 bytes at a time where it is whole and aligned, else value by value.
template <class Stored>
class Share {
 public:
  ZPP_INLINE Share(const Span& span, int64_t first)
      : data_(static_cast<Stored*>(span.data)),
        begin_(first + lane_index() * kSlots),
        left_(span.size - begin_) {}

  static ZPP_INLINE Share of_whole(const Span& span, uint32_t group) {
    Share share(span, int64_t{group} * kGroup);
    share.left_ = kSlots;
    return share;
  }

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
ZPP_INLINE void write_share(const Share<typename Format::Stored>& share, Make make) {
  typename Format::Stored values[kSlots];
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) values[slot] = Format::round(make(slot));
  share.store(values);
}

template <class Format, class Make>
ZPP_INLINE void write_as(const Span& span, int64_t first, Make make) {
  write_share<Format>({span, first}, make);
}

template <class Format, class Make>
ZPP_INLINE void write_whole_as(const Span& span, uint32_t group, Make make) {
  write_share<Format>(Share<typename Format::Stored>::of_whole(span, group), make);
}

// One group of a span of any type and size. A thread stalls at its first use of a load, and
// widening 16 bits is one. So a kernel that reads several spans first makes one of these for each,
// which only starts the loads, and then waits for memory once.
class Pending {
 public:
  ZPP_INLINE Pending(const Span& span, uint32_t group) : dtype_(span.dtype) {
    if (dtype_ == DType::fp32) {
      start<float>(span, group);
    } else {
      start<uint16_t>(span, group);
    }
  }

  [[nodiscard]] ZPP_INLINE DType dtype() const { return dtype_; }

  // Threads hold values in registers, never where they lie.
  [[nodiscard]] ZPP_INLINE LooseFloats* in_place() const { return nullptr; }

  template <class Format, class Take>
  ZPP_INLINE void each_as(Take take) const {
    typename Format::Stored values[kSlots];
    memcpy(values, words_, sizeof values);
    ZPP_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) take(slot, Format::expand(values[slot]));
  }

 private:
  template <class Stored>
  ZPP_INLINE void start(const Span& span, uint32_t group) {
    Stored values[kSlots];
    Share<Stored>(span, int64_t{group} * kGroup).load(values);
    memcpy(words_, values, sizeof values);
  }

  DType dtype_;
  uint32_t words_[kSlots];
};

// One whole group of a span. Making it starts the loads, and nothing waits for them before `each`.
template <class Format>
class Fetched {
 public:
  Fetched() = default;
  ZPP_INLINE Fetched(const Span& span, uint32_t group) {
    Stored values[kSlots];
    Share<Stored>::of_whole(span, group).load(values);
    memcpy(words_, values, sizeof words_);
  }

  template <class Take>
  ZPP_INLINE void each(Take take) const {
    Stored values[kSlots];
    memcpy(values, words_, sizeof values);
    ZPP_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) take(slot, Format::expand(values[slot]));
  }

 private:
  using Stored = typename Format::Stored;

  uint32_t words_[kSlots * sizeof(Stored) / 4];
};

// A lane's 8 codes, aligned so that they move in one instruction where their size allows.
template <int bits>
struct alignas(bits == 3 ? 1 : bits) LaneCodes {
  using Part =
      std::conditional_t<bits >= 4, uint32_t, std::conditional_t<bits == 2, uint16_t, uint8_t>>;
  Part parts[bits / sizeof(Part)];
};

// The same for a group's codes.
template <int bits>
class FetchedCodes {
 public:
  FetchedCodes() = default;
  ZPP_INLINE explicit FetchedCodes(LaneCodes<bits> mine) : mine_(mine) {}
  ZPP_INLINE explicit FetchedCodes(const uint8_t* codes)
      : mine_(reinterpret_cast<const LaneCodes<bits>*>(codes)[lane_index()]) {}

  // The codes of four slots, from 4 * index on, each in the low bits of a byte.
  [[nodiscard]] ZPP_INLINE Bits quad(int index) const {
    const Bits four = word(0) >> 4 * index * bits;
    const Bits twos = (four & ((1 << 2 * bits) - 1)) | four >> 2 * bits << 16;
    constexpr Bits kEvenBytes = 0x00010001 * ((1 << bits) - 1);
    return (twos & kEvenBytes) | (twos >> bits & kEvenBytes) << 8;
  }

  ZPP_INLINE Ints operator[](int slot) const {
    constexpr int kPerWord = 32 / bits;
    return code_in<bits, Ints, Bits>(word(slot / kPerWord), slot % kPerWord);
  }

  template <class Take>
  ZPP_INLINE void each(Take take) const {
    ZPP_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) take(slot, (*this)[slot]);
  }

 private:
  [[nodiscard]] ZPP_INLINE uint32_t word(int index) const {
    uint32_t words[2] = {};
    memcpy(words, &mine_, bits);
    return words[index];
  }

  LaneCodes<bits> mine_;
};

ZPP_INLINE void clear_codes(uint8_t* codes, int bits) {
  if (lane_index() < bits) reinterpret_cast<uint4*>(codes)[lane_index()] = {};
}

template <int bits, class Make>
ZPP_INLINE FetchedCodes<bits> write_codes(uint8_t* codes, Make make) {
  uint64_t word = 0;
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    word |= static_cast<uint64_t>(make(slot) & ((1 << bits) - 1)) << slot * bits;
  }
  LaneCodes<bits> mine;
  memcpy(&mine, &word, bits);
  reinterpret_cast<LaneCodes<bits>*>(codes)[lane_index()] = mine;
  return FetchedCodes<bits>(mine);
}

// The scale of a batch's one group, in every lane.
ZPP_INLINE Floats read_scales(const uint16_t* scales, Batch batch) {
  return Bf16::expand(scales[batch.first]);
}

ZPP_INLINE void write_scales(uint16_t* scales, Batch batch, Bits scale) {
  if (is_leader()) scales[batch.first] = scale;
}

}  // namespace ZPP_ISA
}  // namespace zeropp
