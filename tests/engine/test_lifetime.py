"""What is left of an engine after `destroy`, or after a newer one has taken its model."""

import gc
import weakref

import oracle
import pytest
from oracle import Stack, adamw, config

import zeropp


def gradients_outlive_their_engine(stage):
    old = oracle.start(Stack, config(stage))
    oracle.advance(old, range(1))
    totals = [weakref.ref(each.total.read()) for each in old._runtime.model.gradients]
    zeropp.initialize(model=old.module, optimizer=adamw(old.module), config=config(stage))
    gc.collect()
    return {total() is not None for total in totals}


@pytest.mark.parametrize("stage", [1, 3])
def test_a_retired_engine_frees_its_gradients(ranks, stage):
    assert ranks.run(2, gradients_outlive_their_engine, stage) == [{False}] * 2


def optimizer_after_destroy():
    engine = oracle.start(Stack, config(2))
    oracle.advance(engine, range(1))
    engine.destroy()
    return engine.optimizer.state_dict()["state"], engine.optimizer.state_tensors


def test_a_destroyed_engines_optimizer_has_an_empty_state(ranks):
    assert ranks.run(2, optimizer_after_destroy) == [({}, [])] * 2


def set_overflow():
    engine = oracle.start(Stack, config(2))
    engine.optimizer.overflow = True
    before = engine.optimizer.overflow
    oracle.advance(engine, range(1))
    return before, engine.optimizer.overflow, engine.was_step_applied()


def test_overflow_can_be_set_and_lasts_until_the_next_step(ranks):
    assert ranks.run(2, set_overflow) == [(True, False, True)] * 2
