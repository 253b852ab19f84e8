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

ZPP_INLINE bool has_nonzero(const Group& x) {
  if (kTarget != Target::cuda && first_lane(x[0]) != 0) return true;  // nearly always
  Peak peak;
  each_slot([&](int slot) { peak(x[slot]); });
  return peak.bits() != 0;
}

// The swizzle: the first group of the chunk that a row encodes.
ZPP_INLINE uint32_t source_of(const Quantize& job, uint32_t row) {
  const auto chunk = static_cast<uint32_t>(job.order[row]);
  if (chunk >= job.chunks) give_up();  // the host cannot check an order on a GPU without waiting
  return chunk * job.out.first.groups;
}

ZPP_INLINE void process(const Quantize& job, Batch batch) {
  each_row(batch, job.out.first.groups, [&](uint32_t row, Batch groups) {
    const uint32_t source = source_of(job, row);
    encode(row_of(job.out, row), groups, Fit::unbiased,
           [&](Group& x, uint32_t group) { return add_up(x, job.sum, source + group); });
  });
}

ZPP_INLINE void send_with_feedback(const Compensate& job, uint32_t row, Batch groups) {
  struct State {
    Group x;
    Group error;
    Plan plan;
    Plan error_plan;
    float old_scale;
  };
  const uint32_t source = source_of(job, row);
  const Message out = row_of(job.out, row);
  const Message errors = row_of(job.error, row);

  const auto compensate = [&](State& state, uint32_t group) {
    add_up(state.x, job.sum, source + group);
    const bool has_gradient = has_nonzero(state.x);
    const Uniform<8> stored(errors, group);
    Peak peak;
    state.old_scale = stored.scale() * job.gain;
    stored.decode(state.old_scale, [&](int slot, Floats error) {
      state.error[slot] = error;
      state.x[slot] = peak(state.x[slot] + error);
    });
    state.plan = plan_for(has_gradient ? peak.bits() : 0, out.bits);
  };

  const auto send = [&](State& state, uint32_t group) {
    Peak peak;
    with_codec(out, group, [&](auto coded) {
      if (is_blank(state.plan.peak)) return coded.encode_blank(state.plan.peak);
      coded.encode(state.x, state.plan, Fit::unbiased, [&](int slot, Floats sent) {
        const Floats missed = state.x[slot] - sent;
        state.error[slot] = peak(state.error[slot] * job.beta + missed * job.one_minus_beta);
      });
    });
    state.error_plan = plan_for(peak.bits(), 8);
  };

  const auto remember = [&](State& state, uint32_t group) {
    const Uniform<8> stored(errors, group);
    wait_for_lanes();  // all have read the scale that the leader is about to replace
    if (is_blank(state.plan.peak)) {
      // Nothing was sent, so the error stays as it was, at the new loss scale.
      stored.set_scale(state.old_scale < 0x1p120F ? nearest_scale(state.old_scale) : 0);
    } else if (is_blank(state.error_plan.peak)) {
      stored.encode_blank(0);  // even if a huge group overflowed it
    } else {
      stored.encode(state.error, state.error_plan, Fit::closest, Discard{});
    }
  };

  in_stages<State>(groups, compensate, send, remember);
  pad(out, groups);
}

ZPP_INLINE void process(const Compensate& job, Batch batch) {
  each_row(batch, job.out.first.groups,
           [&](uint32_t row, Batch groups) { send_with_feedback(job, row, groups); });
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
