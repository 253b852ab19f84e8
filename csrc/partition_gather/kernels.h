// Moving weights and gradients between tensors, flat buffers and messages.
#pragma once

#include "common/codec.h"
#include "common/signs.h"
#include "partition_gather/jobs.h"

namespace zeropp {
inline namespace ZPP_ISA {

ZPP_INLINE void process(const Copy& job, uint32_t item) {
  const Piece& piece = locate(job.table, item);
  Group x;
  read(piece.source, item, [&](int slot, Floats values) { x[slot] = values * job.scale; });
  if (job.add) read(piece.target, item, [&](int slot, Floats old) { x[slot] += old; });
  write(piece.target, item, [&](int slot) { return x[slot]; });
}

ZPP_INLINE void process(const Encode& job, Batch batch) {
  const bool is_delta = job.base.size > 0;
  if (!is_delta && encode_in_place<Fit::closest>(job.out, batch, job.values, batch.first)) return;
  encode<Fit::closest>(job.out, batch, job.values, batch.first, [&](Group& x, uint32_t group) {
    Peak peak;
    if (!is_delta) {
      read_whole(job.values, group, [&](int slot, Floats values) { x[slot] = peak(values); });
      return peak;
    }
    const Pending bases(job.base, group);
    read_whole(job.values, group, [&](int slot, Floats values) { x[slot] = values; });
    // Aim at the nearest value that the replica can hold. What it could never add would otherwise
    // stay in every difference, and set the scale for those that it can.
    with_format(job.base.dtype, [&](auto format) {
      using Format = decltype(format);
      bases.each_as<Format>(
          [&](int slot, Floats base) { x[slot] = peak(Format::nearest(x[slot]) - base); });
    });
    return peak;
  });
}

ZPP_INLINE void process(const Decode& job, Batch batch) {
  const uint32_t groups = job.messages.first.groups;
  each_row(batch, groups, [&](uint32_t row, Batch in_row) {
    const Message message = row_of(job.messages, row);
    each_group(in_row, [&](uint32_t index) {
      const uint32_t group = in_row.first + index;
      Group x;
      with_codec(message.bits, [&](auto codec) {
        FetchedGroup<decltype(codec)>(message, group).each([&](int slot, Floats values) {
          x[slot] = values;
        });
      });
      const uint32_t item = row * groups + group;
      if (job.add) read_whole(job.out, item, [&](int slot, Floats old) { x[slot] += old; });
      write_whole(job.out, item, [&](int slot) { return x[slot]; });
    });
  });
}

ZPP_INLINE void process(const EncodeSigns& job, uint32_t item) {
  Group x;
  Peak peak;
  read_into(x, job.values, item);
  read(job.base, item, [&](int slot, Floats base) { x[slot] = peak(x[slot] - base); });
  encode_signs(job.out, item, x, peak);
}

// Every rank adds the messages in the same order, so all anchors get the same bits.
ZPP_INLINE void process(const Land& job, uint32_t item) {
  Group mean = {};
  Group own = {};
  for (int row = 0; row < job.messages.count; ++row) {
    const Message message = row_of(job.messages, row);
    Group x;
    if (message.bits == 1) {
      decode_signs(x, message, item);
    } else {
      with_codec(message.bits, [&](auto codec) {
        FetchedGroup<decltype(codec)>(message, item).each([&](int slot, Floats values) {
          x[slot] = values;
        });
      });
    }
    each_slot([&](int slot) {
      mean[slot] += x[slot];
      if (row == job.own) own[slot] = x[slot];
    });
  }
  const auto count = static_cast<float>(job.messages.count);
  each_slot([&](int slot) { own[slot] = (mean[slot] /= count) - own[slot]; });
  read_whole(job.anchor, item, [&](int slot, Floats anchor) { mean[slot] += anchor; });
  write_from(mean, job.anchor, item);
  read_whole(job.weights, item, [&](int slot, Floats weights) { own[slot] += weights; });
  write_from(own, job.weights, item);
  if (job.copy.size > 0) write_from(own, job.copy, item);
}

// Each step can be undone, so a change to one value always changes the sum.
ZPP_INLINE void process(const Fingerprint& job, uint32_t item) {
  constexpr uint32_t kOdd = 0x9e3779b1;
  const Bits lane_key = (position_of(0) * 2 + 1) * kOdd;
  Bits sum{};
  read(job.values, item, [&](int slot, Floats values) {
    Bits hash = bit_cast<Bits>(values);
    hash = (hash ^ hash >> 16) * (lane_key + slot * (2 * kSlotStride * kOdd));
    sum += hash ^ hash >> 15;
  });
  const uint32_t total = first_lane(across_lanes<Addition>(sum));
  if (is_leader()) job.out[item] = bit_cast<int32_t>(total);
}

}  // namespace ZPP_ISA

template const char* run<kTarget>(const Copy&, const Place&);
template const char* run<kTarget>(const Encode&, const Place&);
template const char* run<kTarget>(const Decode&, const Place&);
template const char* run<kTarget>(const EncodeSigns&, const Place&);
template const char* run<kTarget>(const Land&, const Place&);
template const char* run<kTarget>(const Fingerprint&, const Place&);

}  // namespace zeropp
