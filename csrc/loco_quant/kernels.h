// Gradient reduction: sum what arrived, then quantize it for the next hop or keep it.
#pragma once

#include "common/codec.h"
#include "loco_quant/jobs.h"

namespace zeropp {
inline namespace ZPP_ISA {

// Returns the peak of the sum.
ZPP_INLINE Peak add_up(Group& x, const Sum& sum, uint32_t group) {
  Peak peak;
  read(sum.own, group, [&](int slot, Floats values) { x[slot] = peak(values); });
  const auto add_rows = [&](const auto& rows) {
    for (int peer = 0; peer < rows.count; ++peer) {
      peak = {};
      read(row_of(rows, peer), group,
           [&](int slot, Floats values) { x[slot] = peak(x[slot] + values); });
    }
  };
  add_rows(sum.exact);
  add_rows(sum.coded);
  return peak;
}

// Where an item is written, and the group of the sum that it encodes.
struct Swizzled {
  uint32_t row;
  uint32_t group;
  uint32_t source;
};

ZPP_INLINE Swizzled swizzle(const Quantize& job, uint32_t item) {
  const uint32_t groups = job.out.first.groups;
  const uint32_t row = item / groups;
  const uint32_t group = item - row * groups;
  const auto chunk = static_cast<uint32_t>(job.order[row]);
  if (chunk >= job.chunks) give_up();  // the host cannot check an order on a GPU without waiting
  return {row, group, chunk * groups + group};
}

ZPP_INLINE void process(const Quantize& job, uint32_t item) {
  const Swizzled at = swizzle(job, item);
  Group x;
  const Peak peak = add_up(x, job.sum, at.source);
  encode(row_of(job.out, at.row), at.group, x, peak.bits(), Fit::unbiased);
}

ZPP_INLINE void process(const Compensate& job, uint32_t item) {
  const Swizzled at = swizzle(job, item);
  const Coded<8> stored(row_of(job.error, at.row), at.group);
  const float error_scale = stored.scale() * job.gain;
  Group x;
  Group error;
  Peak compensated;
  const bool has_gradient = add_up(x, job.sum, at.source).bits() != 0;
  stored.decode(error_scale, [&](int slot, Floats values) {
    error[slot] = values;
    x[slot] = compensated(x[slot] + values);
  });
  const int32_t peak = has_gradient ? compensated.bits() : 0;
  wait_for_lanes();  // all have read the scale that the leader is about to replace

  with_bits(job.out.first.bits, [&](auto bits) {
    const Coded<bits.kValue> out(row_of(job.out, at.row), at.group);
    if (is_blank(peak)) {
      // Nothing is sent, so the error stays as it was, at the new loss scale.
      out.encode_blank(peak);
      stored.set_scale(error_scale < 0x1p120F ? nearest_scale(error_scale) : 0);
      return;
    }
    Peak error_peak;
    out.encode(x, peak, Fit::unbiased, [&](int slot, Floats sent) {
      error[slot] = error_peak(error[slot] * job.beta + (x[slot] - sent) * job.one_minus_beta);
    });
    const int32_t left = error_peak.bits();
    if (is_blank(left)) return stored.encode_blank(0);  // even if a huge group overflowed it
    stored.encode(error, left, Fit::closest, Discard{});
  });
}

ZPP_INLINE void process(const Accumulate& job, uint32_t item) {
  Group x;
  add_up(x, job.sum, job.first_group + item);
  if (!job.add) return write(job.out, item, [&](int slot) { return x[slot] * job.scale; });
  read(job.out, item, [&](int slot, Floats old) { x[slot] = old + x[slot] * job.scale; });
  write(job.out, item, [&](int slot) { return x[slot]; });
}

}  // namespace ZPP_ISA

template const char* run<kTarget>(const Quantize&, const Place&);
template const char* run<kTarget>(const Compensate&, const Place&);
template const char* run<kTarget>(const Accumulate&, const Place&);

}  // namespace zeropp
