// The update rules, written once for every way of storing weights and state.
#pragma once

#include "adam/jobs.h"
#include "common/group.h"

namespace zeropp {
inline namespace ZPP_ISA {

// One slot of an optimizer's state. A rule that has both stores the moment first.
struct State {
  Floats moment;
  Floats squares;
};

// A rule's advance(coefficients, gradient, state) updates the state, and says which way to step
// against. If it has squares, that is then divided by their root plus eps.
struct Adam {
  static constexpr bool kHasMoment = true;
  static constexpr bool kHasSquares = true;

  static ZPP_INLINE Floats advance(const Coefficients& c, Floats g, State& state) {
    state.squares = state.squares * c.beta2 + g * c.one_minus_beta2 * g;
    return state.moment += (g - state.moment) * c.one_minus_beta1;
  }
};

struct Lion {
  static constexpr bool kHasMoment = true;
  static constexpr bool kHasSquares = false;

  static ZPP_INLINE Floats advance(const Coefficients& c, Floats g, State& state) {
    const Floats change = g - state.moment;
    const Floats mixed = state.moment + change * c.one_minus_beta1;
    state.moment += change * c.one_minus_beta2;
    return mixed > 0 ? 1.0F : mixed < 0 ? -1.0F : mixed;
  }
};

struct Adagrad {
  static constexpr bool kHasMoment = false;
  static constexpr bool kHasSquares = true;

  static ZPP_INLINE Floats advance(const Coefficients& /*c*/, Floats g, State& state) {
    state.squares += g * g;
    return g;
  }
};

// Where a rule's squares are among its state. For one that has none it is still a valid place.
template <class Rule>
constexpr int kLastState = Rule::kHasMoment && Rule::kHasSquares ? 1 : 0;

template <class Body>
ZPP_INLINE void with_rule(Formula formula, Body body) {
  if (formula == Formula::adam) return body(Adam{});
  if (formula == Formula::lion) return body(Lion{});
  return body(Adagrad{});
}

// Steps a group's weights. load(slot) gives the old State, and store(slot, state) and
// store_root(slot, root) get the new one.
//
// A slot is a chain of 60 cycles through a root and a division, and a CPU looks too few
// instructions ahead to overlap several. So where the loop is unrolled, each turn takes four
// different slots one stage further. A GPU has other warps to run meanwhile.
template <class Rule, class Load, class Store, class StoreRoot>
ZPP_INLINE void update(const Coefficients& c, float grad_scale, Held& grad, Held& weights,
                       Load load, Store store, StoreRoot store_root) {
  constexpr int kLag = kTarget == Target::avx2 || kTarget == Target::avx512 ? 1 : 0;
  State states[kSlots];
  Group directions;
  Group roots;
  const auto take_turn = [&](int turn) {
    const auto stage = [&](int lag, auto body) {
      if (turn >= lag && turn - lag < kSlots) body(turn - lag);
    };
    stage(0, [&](int slot) {
      const State state = load(slot);
      states[slot] = {in_order(state.moment), in_order(state.squares)};
    });
    stage(kLag, [&](int slot) {
      const Floats g = grad.take(slot) * grad_scale + weights.take(slot) * c.l2;
      directions[slot] = Rule::advance(c, g, states[slot]);
      store(slot, states[slot]);
      if constexpr (Rule::kHasSquares) roots[slot] = in_order(square_root(states[slot].squares));
    });
    if constexpr (Rule::kHasSquares) {
      stage(3 * kLag, [&](int slot) {
        store_root(slot, roots[slot]);
        const Floats divisor = roots[slot] * c.inverse_root_correction + c.eps;
        directions[slot] = in_order(directions[slot] / divisor);
      });
    }
    stage(4 * kLag, [&](int slot) {
      weights[slot] = weights[slot] * c.keep - directions[slot] * c.step_size;
    });
  };
  each_slot(take_turn);
  ZPP_UNROLL
  for (int turn = kSlots; turn < kSlots + 4 * kLag; ++turn) take_turn(turn);
}

}  // namespace ZPP_ISA
}  // namespace zeropp
