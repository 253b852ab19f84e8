// An optimizer's step in one pass: unscale and clip, update, write the 16-bit copy.
#pragma once

#include "adam/compact.h"
#include "adam/jobs.h"
#include "common/group.h"

namespace zeropp {
inline namespace ZPP_ISA {

// Only Adam calls with_variance(use), which must call use(its second state) and then store that.
template <class Job, class Values, class WithVariance>
ZPP_INLINE void update(const Job& job, Coefficients c, Values& grad, Values& weights, Values& state,
                       WithVariance with_variance) {
  // direction(slot, gradient) updates the state, and says which way to step against.
  const auto step = [&](auto direction) {
    each_slot([&](int slot) {
      const Floats weight = weights[slot];
      const Floats g = grad[slot] * job.grad_scale + weight * c.l2;
      weights[slot] = weight * c.keep - direction(slot, g) * c.step_size;
    });
  };

  if (job.formula == Formula::adam) {
    with_variance([&](Values& variance) {
      step([&](int slot, Floats g) {
        const Floats m = state[slot] += (g - state[slot]) * c.one_minus_beta1;
        const Floats v = variance[slot] = variance[slot] * c.beta2 + g * c.one_minus_beta2 * g;
        return m / (square_root(v) * c.inverse_root_correction + c.eps);
      });
    });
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
}

ZPP_INLINE void process(const Step& job, uint32_t item) {
  const Segment& segment = locate(job.table, item);
  Held grad(segment.grad, item);
  Held weights(segment.weights, item);
  Held state(segment.state[0], item);
  update(job, segment.coefficients, grad, weights, state, [&](auto use) {
    Held variance(segment.state[1], item);
    use(variance);
    variance.commit(segment.state[1], item);
  });
  state.commit(segment.state[0], item);
  weights.commit(segment.weights, item);
  if (segment.copy.size > 0) write(segment.copy, item, [&](int slot) { return weights[slot]; });
}

// Adam and Adagrad divide by a root plus eps, so both it and the moment above it need only be
// precise next to that sum. The smallest such sum of a group decides for both.
ZPP_INLINE Reach reach_of_roots(const Group& sums_of_squares, Coefficients c) {
  Least least;
  each_slot([&](int slot) { least(sums_of_squares[slot]); });
  const float root = first_lane(square_root(least.of_group()));
  return {root + c.eps / c.inverse_root_correction, kMostExtraBits};
}

// Lion has no root. A moment that is passing through zero is judged by its gradient's share of it.
// One that gets no gradient decays without end, and must not take all of its group's mantissa.
ZPP_INLINE Reach reach_of_signs(const Group& moments, const Group& grad, float share) {
  Least least;
  each_slot([&](int slot) {
    const Floats moment = magnitude(moments[slot]), added = magnitude(grad[slot] * share);
    least(moment > added ? moment : added);
  });
  return {first_lane(least.of_group()), 2};
}

ZPP_INLINE void process(const CompactStep& job, uint32_t item) {
  const CompactSegment& segment = locate(job.table, item);
  const Segment& floats = segment.floats;
  const auto load = [&](Group& x, int index) {
    const Codes& codes = segment.codes[index];
    if (codes.codes == nullptr) return read_into(x, floats.state[index], item);
    with_codes(codes, [&](auto format) { format.decode(x, codes, item); });
  };
  Reach reach{};
  const auto store = [&](Group& x, int index, auto noise) {
    const Codes& codes = segment.codes[index];
    if (codes.codes == nullptr) return write_dithered(x, floats.state[index], item, noise);
    with_codes(codes, [&](auto format) { format.encode(x, codes, item, reach, noise); });
  };

  Group grad, weights, state;
  Bits noise[kSlots];
  read_into(grad, floats.grad, item);
  read_into(weights, floats.weights, item);
  load(state, 0);
  const Coefficients& c = floats.coefficients;
  const bool coded = segment.codes[0].codes != nullptr || segment.codes[1].codes != nullptr;
  if (coded && job.formula == Formula::lion) {
    reach = reach_of_signs(state, grad, job.grad_scale * c.one_minus_beta2);
  }
  update(job, c, grad, weights, state, [&](auto use) {
    Group variance;
    load(variance, 1);
    use(variance);
    if (coded) reach = reach_of_roots(variance, c);
    store(variance, 1, [&](int slot) { return noise_at(segment.seed, item, slot) & 0xffff; });
  });
  if (coded && job.formula == Formula::adagrad) reach = reach_of_roots(state, c);
  each_slot([&](int slot) { noise[slot] = noise_at(segment.seed, item, slot); });
  write_dithered(weights, floats.weights, item, [&](int slot) { return noise[slot] >> 16; });
  if (floats.copy.size > 0) write_from(weights, floats.copy, item);
  store(state, 0, [&](int slot) { return noise[slot] * 0x2c1b3c6dU >> 16; });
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
template const char* run<kTarget>(const CompactStep&, const Place&);
template const char* run<kTarget>(const Recode&, const Place&);
template const char* run<kTarget>(const SquaredNorm&, const Place&);

}  // namespace zeropp
