// An optimizer's step in one pass: unscale and clip, update, write the 16-bit copy.
#pragma once

#include "adam/jobs.h"
#include "common/group.h"

namespace zeropp {
inline namespace ZPP_ISA {

// Replaces each value of a state with change(slot, value). `fresh` gets it before any rounding.
template <class Change>
ZPP_INLINE void update(const Span& state, uint32_t group, Group& fresh, Change change) {
  read(state, group, [&](int slot, Floats old) { fresh[slot] = change(slot, old); });
  write(state, group, [&](int slot) { return fresh[slot]; });
}

// Each of the three updates its state, and turns the gradient into the direction to step against.

ZPP_INLINE void adam(Group& g, const Segment& segment, const Coefficients& c, uint32_t group) {
  Group m;
  Group v;
  update(segment.state[0], group, m,
         [&](int slot, Floats old) { return old + (g[slot] - old) * c.one_minus_beta1; });
  update(segment.state[1], group, v, [&](int slot, Floats old) {
    return old * c.beta2 + g[slot] * c.one_minus_beta2 * g[slot];
  });
  each_slot([&](int slot) {
    g[slot] = m[slot] / (square_root(v[slot]) * c.inverse_root_correction + c.eps);
  });
}

ZPP_INLINE void lion(Group& g, const Segment& segment, const Coefficients& c, uint32_t group) {
  Group m;
  update(segment.state[0], group, m, [&](int slot, Floats old) {
    const Floats change = g[slot] - old;
    const Floats mixed = old + change * c.one_minus_beta1;
    g[slot] = mixed > 0 ? 1.0F : mixed < 0 ? -1.0F : mixed;
    return old + change * c.one_minus_beta2;
  });
}

ZPP_INLINE void adagrad(Group& g, const Segment& segment, const Coefficients& c, uint32_t group) {
  Group sum;
  update(segment.state[0], group, sum,
         [&](int slot, Floats old) { return old + g[slot] * g[slot]; });
  each_slot([&](int slot) { g[slot] /= square_root(sum[slot]) + c.eps; });
}

ZPP_INLINE void process(const Step& job, uint32_t item) {
  const Segment& segment = locate(job.table, item);
  const Coefficients c = segment.coefficients;
  Group w;
  Group g;
  read_into(w, segment.weights, item);
  read(segment.grad, item,
       [&](int slot, Floats grad) { g[slot] = grad * job.grad_scale + w[slot] * c.l2; });
  if (job.formula == Formula::adam) adam(g, segment, c, item);
  if (job.formula == Formula::lion) lion(g, segment, c, item);
  if (job.formula == Formula::adagrad) adagrad(g, segment, c, item);
  write(segment.weights, item,
        [&](int slot) { return w[slot] = w[slot] * c.keep - g[slot] * c.step_size; });
  if (segment.copy.size > 0) write(segment.copy, item, [&](int slot) { return w[slot]; });
}

// In double precision, so that only an Inf or a NaN makes the sum non-finite.
ZPP_INLINE void process(const SquaredNorm& job, uint32_t item) {
  Doubles sum{};
  for (uint32_t index = 0; index < job.groups_each; ++index) {
    read(job.values, item * job.groups_each + index,
         [&](int /*slot*/, Floats values) { sum += squares(values); });
  }
  const double total = total_of(sum);
  if (is_leader()) job.partials[item] = total;
}

}  // namespace ZPP_ISA

template const char* run<kTarget>(const Step&, const Place&);
template const char* run<kTarget>(const SquaredNorm&, const Place&);

}  // namespace zeropp
