// What every kernel is written in.
//
// Note [Lanes]: a group of 128 values is spread over kLanes lanes of kSlots slots each, and value
// lane * kLaneStride + slot * kSlotStride is in that lane and slot. On a CPU the lanes are those of
// a vector register and `Floats` is a vector. On a GPU they are threads and `Floats` is a float.
// Either way `for (slot...) x[slot] = x[slot] * 2` doubles the group, so the arithmetic is written
// once, and cpu/lanes.h or cuda/lanes.h, included first, gives it loads, stores and lane swaps.
// These take a callback for each slot, which fuses the arithmetic into their loop.
#pragma once

namespace zeropp {
inline namespace ZPP_ISA {

using Group = Floats[kSlots];

template <class Body>
ZPP_INLINE void each_slot(Body body) {
  ZPP_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) body(slot);
}

// Most kernels take one item at a time.
template <class Job>
ZPP_INLINE void process(const Job& job, Batch batch) {
  for (uint32_t index = 0; index < batch.count; ++index) process(job, batch.first + index);
}

template <class Body>
ZPP_INLINE void with_format(DType dtype, Body body) {
  if (dtype == DType::fp32) return body(Fp32{});
  if (dtype == DType::bf16) return body(Bf16{});
  return body(Fp16{});
}

// Calls take(slot, values) on one group of a span.
template <class Take>
ZPP_INLINE void read(const Span& span, uint32_t group, Take take) {
  with_format(span.dtype,
              [&](auto format) { read_as<decltype(format)>(span, int64_t{group} * kGroup, take); });
}

// Stores make(slot) in one group of a span, rounding to nearest even.
template <class Make>
ZPP_INLINE void write(const Span& span, uint32_t group, Make make) {
  with_format(span.dtype, [&](auto format) {
    write_as<decltype(format)>(span, int64_t{group} * kGroup, make);
  });
}

// The same two for a group that the span is known to hold whole.
template <class Take>
ZPP_INLINE void read_whole(const Span& span, uint32_t group, Take take) {
  with_format(span.dtype, [&](auto format) { Fetched<decltype(format)>(span, group).each(take); });
}

template <class Make>
ZPP_INLINE void write_whole(const Span& span, uint32_t group, Make make) {
  with_format(span.dtype,
              [&](auto format) { write_whole_as<decltype(format)>(span, group, make); });
}

ZPP_LARGE void write_from(const Group& x, const Span& span, uint32_t group) {
  write(span, group, [&](int slot) { return x[slot]; });
}

ZPP_LARGE void read_into(Group& x, const Span& span, uint32_t group) {
  read(span, group, [&](int slot, Floats values) { x[slot] = values; });
}

// Calls take(slot, values) on a group whose loads have been started.
template <class Take>
ZPP_INLINE void read(const Pending& pending, Take take) {
  with_format(pending.dtype(), [&](auto format) { pending.each_as<decltype(format)>(take); });
}

// One group of a span as fp32, for a loop that changes several spans at once. A CPU works on fp32
// where it lies. Anything else is a copy until `commit`.
class Held {
 public:
  ZPP_INLINE void hold(const Pending& pending) {
    LooseFloats* in_place = pending.in_place();
    is_copy_ = in_place == nullptr;
    if (is_copy_) widen(copy_, pending);
    // A GPU keeps the copy in registers, which have no address.
    values_ = is_copy_ && kTarget != Target::cuda ? copy_ : in_place;
  }

  ZPP_INLINE LooseFloats& operator[](int slot) {
    LooseFloats* values = values_;
    if (kTarget == Target::cuda) values = copy_;
    return values[slot];
  }

  // For the loop's first read of a slot.
  ZPP_INLINE Floats take(int slot) {
    prefetch_after_slot(values_, slot);
    return (*this)[slot];
  }

  ZPP_INLINE void commit(const Span& span, uint32_t group) {
    if (is_copy_) write_from(copy_, span, group);
  }

 private:
  static ZPP_LARGE void widen(Group& x, const Pending& pending) {
    read(pending, [&](int slot, Floats values) { x[slot] = values; });
  }

  LooseFloats* values_;
  bool is_copy_;
  Group copy_;
};

// Combines by Rule::combine the values of all lanes that are a multiple of `distance` apart. Each
// of them gets the result.
template <class Rule, int distance = 1, class Vector>
ZPP_INLINE Vector across_lanes(Vector vector) {
  if constexpr (distance == kLanes) {
    return vector;
  } else {
    return across_lanes<Rule, 2 * distance>(Rule::combine(vector, swap_lanes<distance>(vector)));
  }
}

struct Addition {
  static ZPP_INLINE Bits combine(Bits a, Bits b) { return a + b; }
};

// Where in its group the value in a slot of each lane lies.
ZPP_INLINE Bits position_of(int slot) {
  return bit_cast<Bits>(lane_index()) * kLaneStride + slot * kSlotStride;
}

// The largest magnitude seen. Magnitudes order as their bits do, with NaN on top.
struct Peak {
  static ZPP_INLINE Ints combine(Ints a, Ints b) { return a > b ? a : b; }

  ZPP_INLINE Floats operator()(Floats x) {
    lanes = in_order(combine(lanes, bit_cast<Ints>(x) & 0x7fffffff));
    return x;
  }

  Ints lanes{};
};

constexpr int32_t kSmallestNormalBits = 0x00800000;
constexpr int32_t kInfinityBits = 0x7f800000;

// Whether a group with this peak has no codes: it is zero or denormal throughout, or not finite.
ZPP_INLINE auto is_blank(Ints peak) { return peak < kSmallestNormalBits || peak >= kInfinityBits; }

template <class Row>
ZPP_INLINE Row row_of(const Rows<Row>& rows, uint32_t index) {
  Row row = rows.first;
  row.data = static_cast<uint8_t*>(row.data) + index * rows.stride;
  return row;
}

// Finds the entry that an item belongs to, and turns the item into a group of that entry.
template <class Entry>
ZPP_INLINE const Entry& locate(const Table<Entry>& table, uint32_t& item) {
  int low = 0;
  for (int high = table.count - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (item < table.ends[middle]) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  if (low > 0) item -= table.ends[low - 1];
  return table.entries[low];
}

}  // namespace ZPP_ISA
}  // namespace zeropp
