// Gradient reduction: sum what arrived, then quantize it for the next hop or keep it.
#pragma once

#include "common/codec.h"
#include "loco_quant/jobs.h"

namespace zeropp {
inline namespace ZPP_ISA {

// Adds one group of each row to x, in the order of the rows. A GPU thread stalls at its first use
// of a load, so it starts those of several rows before it adds any.
template <class Source, class Row>
ZPP_INLINE void add_rows(Group& x, const Rows<Row>& rows, uint32_t group) {
  constexpr int kFit = kBytesInFlight / sizeof(Source);
  constexpr int kFetchedTogether = kFit < 1 ? 1 : kFit > 4 ? 4 : kFit;
  for (int first = 0; first < rows.count; first += kFetchedTogether) {
    Source fetched[kFetchedTogether] = {};
    const auto each_present = [&](auto body) {
      ZPP_UNROLL
      for (int index = 0; index < kFetchedTogether; ++index) {
        if (first + index < rows.count) body(index);
      }
    };
    each_present([&](int index) { fetched[index] = Source(row_of(rows, first + index), group); });
    each_present([&](int index) {
      fetched[index].each([&](int slot, Floats values) { x[slot] += values; });
    });
  }
}

ZPP_INLINE void add_up(Group& x, const Sum& sum, uint32_t group) {
  read_whole(sum.own, group, [&](int slot, Floats values) { x[slot] = values; });
  if (sum.exact.count > 0) {
    with_format(sum.exact.first.dtype,
                [&](auto format) { add_rows<Fetched<decltype(format)>>(x, sum.exact, group); });
  }
  if (sum.coded.count > 0) {
    with_codec(sum.coded.first.bits,
               [&](auto codec) { add_rows<FetchedGroup<decltype(codec)>>(x, sum.coded, group); });
  }
}

ZPP_INLINE bool has_nonzero(const Group& x) {
  if (kTarget != Target::cuda && first_lane(x[0]) != 0) return true;  // nearly always
  Peak peak;
  each_slot([&](int slot) { peak(x[slot]); });
  return first_lane(across_lanes<Peak>(peak.lanes)) != 0;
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
    const Sum& sum = job.sum;
    const Message out = row_of(job.out, row);
    const bool is_alone = kTarget != Target::cuda && sum.exact.count + sum.coded.count == 0;
    if (is_alone && encode_in_place<Fit::unbiased>(out, groups, sum.own, source + groups.first))
      return;
    encode<Fit::unbiased>(
        out, groups, sum.own, source + groups.first, [&](Group& x, uint32_t group) {
          Peak peak;
          const auto take = [&](int slot, Floats values) { x[slot] = peak(values); };
          if (is_alone) {  // which spares a CPU a pass through its stack
            read_whole(sum.own, source + group, take);
          } else {
            Group total;
            add_up(total, sum, source + group);
            each_slot([&](int slot) { take(slot, total[slot]); });
          }
          return peak;
        });
  });
}

ZPP_INLINE void send_with_feedback(const Compensate& job, uint32_t row, Batch batch) {
  const uint32_t source = source_of(job, row) + batch.first;
  const Message errors = row_of(job.error, row);
  Groups x;
  Groups error;

  Tallies<Peak> peaks(batch);
  each_group(batch, [&](uint32_t index) {
    const FetchedGroup<Uniform<8>> stored(errors, batch.first + index);
    Group gradient;
    add_up(gradient, job.sum, source + index);
    const bool has_gradient = has_nonzero(gradient);
    Peak peak;
    stored.each_times(job.gain, [&](int slot, Floats old) {
      error[index][slot] = old * job.beta;
      x[index][slot] = peak(gradient[slot] + old);
    });
    peaks.set(index, has_gradient ? peak : Peak{});
  });

  const Ints sent_peaks = peaks.combined();
  encode<Fit::unbiased>(row_of(job.out, row), batch, x, sent_peaks, job.sum.own, source,
                        [&](uint32_t index, auto decode) {
                          Peak peak;
                          decode([&](int slot, Floats sent) {
                            const Floats missed = x[index][slot] - sent;
                            error[index][slot] =
                                peak(error[index][slot] + missed * job.one_minus_beta);
                          });
                          peaks.set(index, peak);
                        });

  // Where nothing was sent, the error stays as it was, at the new loss scale. One that a huge group
  // overflowed is dropped.
  const auto unsent = is_blank(sent_peaks);
  const Ints error_peaks = unsent ? 0 : peaks.combined();
  const Floats old_scales = read_scales(scales_of(errors), batch) * job.gain;
  const Bits kept = old_scales < 0x1p120F ? nearest_scale(old_scales) : 0;
  const Bits fresh = Uniform<8>::encode<Fit::closest>(errors, batch, error, error_peaks, Discard{},
                                                      [](uint32_t /*index*/) {});
  clear(errors, batch, groups_where(!unsent && is_blank(error_peaks), batch));
  wait_for_lanes();  // all have read the scale that the leader is about to replace
  write_scales(scales_of(errors), batch, unsent ? kept : is_blank(error_peaks) ? 0 : fresh);
}

ZPP_INLINE void process(const Compensate& job, Batch batch) {
  each_row(batch, job.out.first.groups,
           [&](uint32_t row, Batch groups) { send_with_feedback(job, row, groups); });
}

ZPP_INLINE void process(const Accumulate& job, uint32_t item) {
  Group x;
  add_up(x, job.sum, job.first_group + item);
  if (!job.add) return write_whole(job.out, item, [&](int slot) { return x[slot] * job.scale; });
  read_whole(job.out, item, [&](int slot, Floats old) { x[slot] = old + x[slot] * job.scale; });
  write_whole(job.out, item, [&](int slot) { return x[slot]; });
}

}  // namespace ZPP_ISA

template const char* run<kTarget>(const Quantize&, const Place&);
template const char* run<kTarget>(const Compensate&, const Place&);
template const char* run<kTarget>(const Accumulate&, const Place&);

}  // namespace zeropp
