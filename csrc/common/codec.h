// A group's values to codes and a scale, and back. docs/kernels.md gives the formulas.
//
// Every target must produce the same bytes, so only correctly rounded operations are used, sums
// across lanes are of integers, and the compilers are told not to fuse a multiply with an add.
#pragma once

#include <type_traits>

#include "common/rotation.h"

namespace zeropp {
inline namespace ZPP_ISA {

constexpr uint32_t kSmallestScale = kSmallestNormalBits >> 16;  // so that its inverse is finite
constexpr uint32_t kNanScale = 0x7fc0;

// Scales are bfloat16, which has the range of fp32.
ZPP_INLINE Bits nearest_scale(Floats x) { return (bit_cast<Bits>(x) + 0x8000) >> 16; }
ZPP_INLINE Floats scale_value(Bits scale) { return bit_cast<Floats>(scale << 16); }

// A blank group decodes as all zeros, or as all NaN if its peak is not finite.
ZPP_INLINE Bits unless_blank(Bits scales, Ints peaks) {
  return peaks < kSmallestNormalBits ? 0 : peaks < kInfinityBits ? scales : kNanScale;
}

ZPP_INLINE uint16_t* scales_of(const Message& message) {
  return reinterpret_cast<uint16_t*>(message.data +
                                     int64_t{message.groups} * (kGroup / 8) * message.bits);
}

template <int bits>
ZPP_INLINE uint8_t* codes_of(const Message& message, uint32_t group) {
  return message.data + int64_t{group} * (kGroup / 8 * bits);
}

// Whoever writes a message's last group zeroes what follows it.
ZPP_INLINE void pad(const Message& message, Batch written) {
  if (written.first + written.count != message.groups || !is_leader()) return;
  for (uint32_t index = message.groups; 2 * index % kMessageAlignment != 0; ++index) {
    scales_of(message)[index] = 0;
  }
}

// For a caller of `encode` with no use for the decoded values.
struct Discard {
  template <class Decode>
  ZPP_INLINE void operator()(uint32_t /*index*/, Decode decode) const {
    decode([](int /*slot*/, Floats /*decoded*/) {});
  }
};

// The two codecs below have the same members:
//   decode(codes, scale, take) calls take(slot, values).
//   encode<fit>(out, batch, x, peaks, use, meanwhile) stores the codes of each group that is not
//     blank, and returns the scales. For each it calls use(index, decode), which must call
//     decode(take). If it computes for long, it calls meanwhile(index) to keep memory busy.

// 8 and 4 bits: equal steps from minus the peak to the peak.
template <int bits>
struct Uniform {
  static constexpr int kBits = bits;

  template <class Take>
  static ZPP_INLINE void decode(const FetchedCodes<bits>& codes, float scale, Take take) {
    codes.each([&](int slot, Ints code) { take(slot, to_floats(code) * scale); });
  }

  template <Fit, class Values, class Use, class Meanwhile>
  static ZPP_INLINE Bits encode(const Message& out, Batch batch, const Values& x, Ints peaks,
                                Use use, Meanwhile /*meanwhile*/) {
    const Bits nearest = nearest_scale(bit_cast<Floats>(peaks) * (1.0F / ((1 << (bits - 1)) - 1)));
    const Bits scales = nearest < kSmallestScale ? kSmallestScale : nearest;
    const PerGroup<float> steps(scale_value(scales));
    const PerGroup<float> inverses(1 / scale_value(scales));
    each_group(groups_where(!is_blank(peaks), batch), [&](uint32_t index) {
      use(index, [&, step = steps[index], inverse = inverses[index]](auto take) {
        const auto& values = x[index];
        write_codes<bits>(codes_of<bits>(out, batch.first + index), [&](int slot) {
          const Ints codes = nearest_int(values[slot] * inverse);
          take(slot, to_floats(codes) * step);
          return codes;
        });
      });
    });
    return scales;
  }
};

// 3 and 2 bits: half-integer levels of the rotated group.
template <int bits>
struct Rotated {
  static constexpr int kBits = bits;

  template <class Take>
  static ZPP_INLINE void decode(const FetchedCodes<bits>& codes, float scale, Take take) {
    rotate_back(codes, scale, take);
  }

  template <Fit fit, class Values, class Use, class Meanwhile>
  static ZPP_INLINE Bits encode(const Message& out, Batch batch, const Values& x, Ints peaks,
                                Use use, Meanwhile meanwhile) {
    const Subset groups = groups_where(!is_blank(peaks), batch);
    if (groups.bits == 0) return Bits{};
    FetchedCodes<bits> written[kBatch];
    const Bits scales = nearest_scale(
        fit_levels<bits, fit>(x, groups, peaks, meanwhile, [&](uint32_t index, auto make) {
          written[index] = write_levels<bits>(codes_of<bits>(out, batch.first + index), make);
        }));
    if constexpr (!std::is_same_v<Use, Discard>) {
      const PerGroup<float> scale(scale_value(scales));
      each_group(groups, [&](uint32_t index) {
        use(index, [&](auto take) { decode(written[index], scale[index], take); });
      });
    }
    return scales;
  }
};

template <class Body>
ZPP_INLINE void with_codec(int bits, Body body) {
  if (bits == 8) return body(Uniform<8>{});
  if (bits == 4) return body(Uniform<4>{});
  if (bits == 3) return body(Rotated<3>{});
  return body(Rotated<2>{});
}

ZPP_INLINE void clear(const Message& message, Batch batch, Subset groups) {
  each_group(groups, [&](uint32_t index) {
    clear_codes(message.data + int64_t{batch.first + index} * (kGroup / 8) * message.bits,
                message.bits);
  });
}

// Writes a batch of groups to a message. They came from `source`, from its group `first` on, so the
// next batches will come from further on in it.
template <Fit fit, class Values, class Use>
ZPP_INLINE void encode(const Message& out, Batch batch, const Values& x, Ints peaks,
                       const Span& source, uint32_t first, Use use) {
  with_codec(out.bits, [&](auto codec) {
    const Bits scales = codec.template encode<fit>(out, batch, x, peaks, use, [&](uint32_t index) {
      with_format(source.dtype, [&](auto format) {
        prefetch_far_after<decltype(format)>(source, first + index);
      });
    });
    write_scales(scales_of(out), batch, unless_blank(scales, peaks));
  });
  clear(out, batch, groups_where(is_blank(peaks), batch));
  pad(out, batch);
}

// The same for groups that gather(x, group) fills, returning their Peak.
template <Fit fit, class Gather>
ZPP_INLINE void encode(const Message& out, Batch batch, const Span& source, uint32_t first,
                       Gather gather) {
  Groups x;
  Tallies<Peak> peaks(batch);
  each_group(batch,
             [&](uint32_t index) { peaks.set(index, gather(x[index], batch.first + index)); });
  encode<fit>(out, batch, x, peaks.combined(), source, first, Discard{});
}

// A batch of a span's groups, to be read where they lie.
template <class Format>
struct InPlace {
  const Span& span;
  uint32_t first;

  ZPP_INLINE Fetched<Format> operator[](uint32_t index) const { return {span, first + index}; }
};

// Encodes groups of bfloat16 straight from a span, and says whether it did. They have too few bytes
// for a CPU to hide a copy to its stack beneath its wait for memory.
template <Fit fit, class Format = Bf16>
ZPP_INLINE bool encode_in_place(const Message& out, Batch batch, const Span& source,
                                uint32_t first) {
  if constexpr (kTarget != Target::cuda) {
    if (source.dtype == DType::bf16) {
      const InPlace<Format> x{source, first};
      Tallies<Peak> peaks(batch);
      each_group(batch,
                 [&](uint32_t index) { peaks.set(index, {x[index].largest_high_halves()}); });
      encode<fit>(out, batch, x, peaks.combined(), source, first, Discard{});
      return true;
    }
  }
  return false;
}

// One group of a message, on its way from memory.
template <class Codec>
class FetchedGroup {
 public:
  FetchedGroup() = default;
  ZPP_INLINE FetchedGroup(const Message& message, uint32_t group)
      : codes_(codes_of<Codec::kBits>(message, group)), scale_(scales_of(message)[group]) {}

  // Calls take(slot, values).
  template <class Take>
  ZPP_INLINE void each(Take take) const {
    Codec::decode(codes_, bit_cast<float>(scale_ << 16), take);
  }

  // The same with the scale multiplied first.
  template <class Take>
  ZPP_INLINE void each_times(float factor, Take take) const {
    Codec::decode(codes_, bit_cast<float>(scale_ << 16) * factor, take);
  }

 private:
  FetchedCodes<Codec::kBits> codes_;
  uint32_t scale_;
};

}  // namespace ZPP_ISA
}  // namespace zeropp
