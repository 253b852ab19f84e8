// An optimizer's step in one pass: unscale and clip, update, write the 16-bit copy.
#pragma once

#include "adam/jobs.h"
#include "common/group.h"

namespace zeropp {
inline namespace ZPP_ISA {

ZPP_INLINE void process(const Step& job, uint32_t item) {
  const Segment& segment = locate(job.table, item);
  const Coefficients c = segment.coefficients;
  Held grad(segment.grad, item);
  Held weights(segment.weights, item);
  Held state(segment.state[0], item);
  // direction(slot, gradient) updates the state, and says which way to step against.
  const auto step = [&](auto direction) {
    each_slot([&](int slot) {
      const Floats weight = weights[slot];
      const Floats g = grad[slot] * job.grad_scale + weight * c.l2;
      weights[slot] = weight * c.keep - direction(slot, g) * c.step_size;
    });
  };

  if (job.formula == Formula::adam) {
    Held variance(segment.state[1], item);
    step([&](int slot, Floats g) {
      const Floats m = state[slot] += (g - state[slot]) * c.one_minus_beta1;
      const Floats v = variance[slot] = variance[slot] * c.beta2 + g * c.one_minus_beta2 * g;
      return m / (square_root(v) * c.inverse_root_correction + c.eps);
    });
    variance.commit(segment.state[1], item);
  } else if (job.formula == Formula::lion) {
    step([&](int slot, Floats g) {
      const Floats change = g - state[slot];
      const Floats mixed = state[slot] + change * c.one_minus_beta1;
      state[slot] += change * c.one_minus_beta2;
      return mixed > 0 ? 1.0F : mixed < 0 ? -1.0F : mixed;
    });
  } else {
    step([&](int slot, Floats g) { return g / (square_root(state[slot] += g * g) + c.eps); });
  }
  state.commit(segment.state[0], item);
  weights.commit(segment.weights, item);
  if (segment.copy.size > 0) write(segment.copy, item, [&](int slot) { return weights[slot]; });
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
