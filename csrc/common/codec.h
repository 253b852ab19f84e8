// A group's values to codes and a scale, and back. docs/kernels.md gives the formulas.
//
// Every target must produce the same bytes, so only correctly rounded operations are used, sums
// across lanes are of integers, and the compilers are told not to fuse a multiply with an add.
#pragma once

#include <type_traits>

#include "common/rotation.h"

namespace zeropp {
inline namespace ZPP_ISA {

constexpr int32_t kInfinityBits = 0x7f800000;
constexpr uint16_t kSmallestScale = 0x0080;  // 2^-126, so that its inverse is finite
constexpr uint16_t kNanScale = 0x7fc0;

// Scales are bfloat16, which has the range of fp32.
ZPP_INLINE uint16_t nearest_scale(float x) { return (bit_cast<uint32_t>(x) + 0x8000) >> 16; }
ZPP_INLINE float scale_value(uint16_t scale) { return bit_cast<float>(uint32_t{scale} << 16); }

// What encoding a group needs to know first. Rotated codes use only the peak.
struct Plan {
  int32_t peak;
  uint16_t scale;
  float inverse;
};

ZPP_INLINE Plan plan_for(int32_t peak, int bits) {
  const float inverse_top_code = bits == 8 ? 1.0F / 127 : 1.0F / 7;
  const uint16_t nearest = nearest_scale(bit_cast<float>(peak) * inverse_top_code);
  const uint16_t scale = nearest < kSmallestScale ? kSmallestScale : nearest;
  return {peak, scale, 1 / scale_value(scale)};
}

// For a caller with no use for the decoded values.
struct Discard {
  ZPP_INLINE void operator()(int /*slot*/, Floats /*decoded*/) const {}
};

ZPP_INLINE uint16_t* scales_of(const Message& message) {
  return reinterpret_cast<uint16_t*>(message.data +
                                     int64_t{message.groups} * (kGroup / 8) * message.bits);
}

// Whoever writes a message's last group zeroes what follows it.
ZPP_INLINE void pad(const Message& message, Batch written) {
  if (written.first + written.count != message.groups || !is_leader()) return;
  for (uint32_t index = message.groups; 2 * index % kMessageAlignment != 0; ++index) {
    scales_of(message)[index] = 0;
  }
}

// One group's place in a message. The two codecs below add these:
//   decode(scale, take) calls take(slot, values).
//   encode(x, plan, fit, take) stores x, which is not blank, and calls take(slot, decoded values).
class Coded {
 public:
  ZPP_INLINE Coded(const Message& message, uint32_t group, int bits)
      : codes_(message.data + int64_t{group} * (kGroup / 8) * bits),
        scale_(scales_of(message) + group),
        bits_(bits) {}

  [[nodiscard]] ZPP_INLINE float scale() const { return scale_value(*scale_); }

  ZPP_INLINE void set_scale(uint16_t scale) const {
    if (is_leader()) *scale_ = scale;
  }

  // Stores a group that decodes as all zeros, or as all NaN if its peak is not finite.
  ZPP_INLINE void encode_blank(int32_t peak) const {
    clear_codes(codes_, bits_);
    set_scale(peak < kInfinityBits ? 0 : kNanScale);
  }

 protected:
  uint8_t* codes_;
  uint16_t* scale_;
  int bits_;
};

// 8 and 4 bits: equal steps from minus the peak to the peak.
template <int bits>
class Uniform : public Coded {
 public:
  ZPP_INLINE Uniform(const Message& message, uint32_t group) : Coded(message, group, bits) {}

  template <class Take>
  ZPP_INLINE void decode(float scale, Take take) const {
    read_codes<bits>(codes_, [&](int slot, Ints codes) { take(slot, to_floats(codes) * scale); });
  }

  template <class Take>
  ZPP_INLINE void encode(const Group& x, Plan plan, Fit /*fit*/, Take take) const {
    const float step = scale_value(plan.scale);
    write_codes<bits>(codes_, [&](int slot) {
      const Ints codes = nearest_int(x[slot] * plan.inverse);
      take(slot, to_floats(codes) * step);
      return codes;
    });
    set_scale(plan.scale);
  }
};

// 3 and 2 bits: half-integer levels of the rotated group.
class Rotated : public Coded {
 public:
  ZPP_INLINE Rotated(const Message& message, uint32_t group)
      : Coded(message, group, message.bits) {}

  template <class Take>
  ZPP_INLINE void decode(float scale, Take take) const {
    Group levels;
    load(levels, codes_, bits_);
    expand(levels, scale, take);
  }

  template <class Take>
  ZPP_INLINE void encode(const Group& x, Plan plan, Fit fit, Take take) const {
    Group levels;
    const uint16_t scale = nearest_scale(fit_levels(levels, x, plan.peak, bits_, fit));
    store(levels, codes_, bits_);
    set_scale(scale);
    if constexpr (!std::is_same_v<Take, Discard>) expand(levels, scale_value(scale), take);
  }

 private:
  static ZPP_LARGE void load(Group& levels, const uint8_t* codes, int bits) {
    const auto take = [&](int slot, Ints code) { levels[slot] = to_floats(code) + 0.5F; };
    bits == 3 ? read_codes<3>(codes, take) : read_codes<2>(codes, take);
  }

  static ZPP_LARGE void store(const Group& levels, uint8_t* codes, int bits) {
    const auto make = [&](int slot) { return nearest_int(levels[slot] - 0.5F); };
    bits == 3 ? write_codes<3>(codes, make) : write_codes<2>(codes, make);
  }

  template <class Take>
  static ZPP_INLINE void expand(Group& levels, float scale, Take take) {
    rotate_back(levels);
    each_slot([&](int slot) { take(slot, levels[slot] * scale); });
  }
};

template <class Body>
ZPP_INLINE void with_codec(const Message& message, uint32_t group, Body body) {
  if (message.bits == 8) return body(Uniform<8>(message, group));
  if (message.bits == 4) return body(Uniform<4>(message, group));
  return body(Rotated(message, group));
}

// Whether a group with this peak has no codes: it is zero or denormal throughout, or not finite.
ZPP_INLINE bool is_blank(int32_t peak) {
  return peak < kSmallestScale << 16 || peak >= kInfinityBits;
}

// Encodes a batch of groups. gather(x, group) fills x and returns its Peak.
template <class Gather>
ZPP_INLINE void encode(const Message& out, Batch groups, Fit fit, Gather gather) {
  struct State {
    Group x;
    Plan plan;
  };
  const auto prepare = [&](State& state, uint32_t group) {
    state.plan = plan_for(gather(state.x, group).bits(), out.bits);
  };
  const auto store = [&](State& state, uint32_t group) {
    with_codec(out, group, [&](auto coded) {
      if (is_blank(state.plan.peak)) return coded.encode_blank(state.plan.peak);
      coded.encode(state.x, state.plan, fit, Discard{});
    });
  };
  in_stages<State>(groups, prepare, store);
  pad(out, groups);
}

// Calls take(slot, values) on one group of a message.
template <class Take>
ZPP_INLINE void read(const Message& message, uint32_t group, Take take) {
  with_codec(message, group, [&](auto coded) { coded.decode(coded.scale(), take); });
}

}  // namespace ZPP_ISA
}  // namespace zeropp
