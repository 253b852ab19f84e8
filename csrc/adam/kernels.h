// An optimizer's step in one pass: unscale and clip, update, write the 16-bit copy.
#pragma once

#include "adam/compact.h"
#include "adam/jobs.h"
#include "adam/noise.h"
#include "adam/rules.h"
#include "common/batch.h"

namespace zeropp {
inline namespace ZPP_ISA {

ZPP_INLINE void write_copy(const Segment& segment, uint32_t group, Held& weights) {
  if (segment.copy.size > 0) write(segment.copy, group, [&](int slot) { return weights[slot]; });
}

// Steps one group whose state is in floats. commit(values, span, what) must store them.
template <class Rule, class Commit>
ZPP_INLINE void step_floats(const Segment& segment, uint32_t group, float grad_scale,
                            Commit commit) {
  const Coefficients c = segment.coefficients;
  const Span& squares_span = segment.state[kLastState<Rule>];
  const Pending pending[] = {{segment.grad, group},
                             {segment.weights, group},
                             {segment.state[0], group},
                             {squares_span, group}};
  Held grad;
  Held weights;
  Held moment;
  Held squares;
  grad.hold(pending[0]);
  weights.hold(pending[1]);
  if constexpr (Rule::kHasMoment) moment.hold(pending[2]);
  if constexpr (Rule::kHasSquares) squares.hold(pending[3]);
  const auto load = [&](int slot) {
    return State{Rule::kHasMoment ? moment.take(slot) : Floats{},
                 Rule::kHasSquares ? squares.take(slot) : Floats{}};
  };
  const auto store = [&](int slot, State state) {
    if constexpr (Rule::kHasMoment) moment[slot] = state.moment;
    if constexpr (Rule::kHasSquares) squares[slot] = state.squares;
  };
  update<Rule>(c, grad_scale, grad, weights, load, store, [](int /*slot*/, Floats /*root*/) {});
  if constexpr (Rule::kHasMoment) commit(moment, segment.state[0], Rounded::moment);
  if constexpr (Rule::kHasSquares) commit(squares, squares_span, Rounded::squares);
  commit(weights, segment.weights, Rounded::weights);
  write_copy(segment, group, weights);
}

ZPP_INLINE void process(const Step& job, Batch items) {
  each_entry(job.table, items, [&](const Segment& segment, Batch batch) {
    with_rule(job.formula, [&](auto rule) {
      each_group(batch, [&](uint32_t index) {
        const uint32_t group = batch.first + index;
        step_floats<decltype(rule)>(
            segment, group, job.grad_scale,
            [&](Held& x, const Span& span, Rounded /*what*/) { x.commit(span, group); });
      });
    });
  });
}

template <class Rule>
ZPP_INLINE void step_dithered(const CompactSegment& segment, Batch batch, float grad_scale) {
  const auto noise = [&](Rounded what) { return Noise(segment.seed, batch, what); };
  const Noise noises[] = {noise(Rounded::weights), noise(Rounded::moment), noise(Rounded::squares)};
  each_group(batch, [&](uint32_t index) {
    const uint32_t group = batch.first + index;
    step_floats<Rule>(segment.floats, group, grad_scale,
                      [&](Held& x, const Span& span, Rounded what) {
                        commit_dithered(x, span, group, noises[static_cast<int>(what)][index]);
                      });
  });
}

// Adam and Adagrad divide by a root plus eps, so both it and the moment above it need only be
// precise next to that sum. The smallest such sum of a group decides for both.
//
// Lion has no root. A moment that is passing through zero is judged by its gradient's share of it.
// One that gets no gradient decays without end, and must not take all of its group's mantissa.
template <class Rule>
ZPP_INLINE Reach reach_of(Bits least, const Coefficients& c) {
  if constexpr (!Rule::kHasSquares) return {least, 2};
  return {bit_cast<Bits>(bit_cast<Floats>(least) + c.eps / c.inverse_root_correction),
          kMostExtraBits};
}

// See Note [Codes of state] and Note [Batches].
template <class Rule>
ZPP_INLINE void step_coded(const CompactSegment& segment, Batch batch, float grad_scale) {
  const Segment& floats = segment.floats;
  const Coefficients c = floats.coefficients;
  const Codes& moment_codes = segment.codes[0];
  const Codes& root_codes = segment.codes[kLastState<Rule>];
  const Noise weight_noise(segment.seed, batch, Rounded::weights);
  Groups moments;
  Groups roots;
  Tallies<Highest> moment_peaks(batch);
  Tallies<Highest> root_peaks(batch);
  Tallies<Lowest> lowests(batch);
  each_group(batch, [&](uint32_t index) {
    const uint32_t group = batch.first + index;
    const FetchedState<false> fetched_moment(moment_codes, group);
    const FetchedState<true> fetched_squares(root_codes, group);
    const Pending pending[] = {{floats.grad, group}, {floats.weights, group}};
    Held grad;
    Held weights;
    grad.hold(pending[0]);
    weights.hold(pending[1]);
    const auto old_moment = fetched_moment.values();
    const auto old_squares = fetched_squares.values();
    Highest moment_peak;
    Highest root_peak;
    Lowest lowest;
    const auto load = [&](int slot) {
      const State state{Rule::kHasMoment ? old_moment(slot) : Floats{},
                        Rule::kHasSquares ? old_squares(slot) : Floats{}};
      if constexpr (!Rule::kHasSquares) {
        const Floats added = grad[slot] * (grad_scale * c.one_minus_beta2);
        lowest.unless_zero(Highest::combine(magnitude_bits(state.moment), magnitude_bits(added)));
      }
      return state;
    };
    const auto store = [&](int slot, State state) {
      if constexpr (Rule::kHasMoment) {
        moments[index][slot] = state.moment;
        moment_peak(magnitude_bits(state.moment));
      }
    };
    update<Rule>(c, grad_scale, grad, weights, load, store, [&](int slot, Floats root) {
      roots[index][slot] = root;
      root_peak(bit_cast<Bits>(root));
      lowest(bit_cast<Bits>(root));
    });
    moment_peaks.set(index, moment_peak);
    root_peaks.set(index, root_peak);
    lowests.set(index, lowest);
    commit_dithered(weights, floats.weights, group, weight_noise[index]);
    write_copy(floats, group, weights);
  });
  // A root is zero if its weight has had no gradient, and so it needs no reach.
  const Bits lowest = lowests.combined();
  const Subset with_zeros = Rule::kHasSquares ? groups_where(lowest == 0, batch) : Subset{};
  each_group(with_zeros, [&](uint32_t index) {
    Lowest nonzero;
    each_slot([&](int slot) { nonzero.unless_zero(bit_cast<Bits>(roots[index][slot])); });
    lowests.set(index, nonzero);
  });
  const Reach reach = reach_of<Rule>(with_zeros.bits == 0 ? lowest : lowests.combined(), c);
  if constexpr (Rule::kHasMoment) {
    encode_state<false>(moment_codes, batch, moments, {lowest, moment_peaks.combined()}, reach,
                        Noise(segment.seed, batch, Rounded::moment));
  }
  if constexpr (Rule::kHasSquares) {
    encode_state<true>(root_codes, batch, roots, {lowest, root_peaks.combined()}, reach,
                       Noise(segment.seed, batch, Rounded::squares));
  }
}

ZPP_INLINE void process(const CompactStep& job, Batch items) {
  each_entry(job.table, items, [&](const CompactSegment& segment, Batch batch) {
    with_rule(job.formula, [&](auto rule) {
      using Rule = decltype(rule);
      const bool is_coded = segment.codes[0].codes != nullptr;
      if (is_coded) return step_coded<Rule>(segment, batch, job.grad_scale);
      return step_dithered<Rule>(segment, batch, job.grad_scale);
    });
  });
}

// In double precision, so that only an Inf or a NaN makes the sum non-finite.
ZPP_INLINE void process(const SquaredNorm& job, uint32_t item) {
  Doubles sum{};
  for (uint32_t index = 0; index < job.groups_each; ++index) {
    read(job.values, item * job.groups_each + index,
         [&](int /*slot*/, Floats values) { sum = add_squares(sum, values); });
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
