"""Offload. On a machine with no GPU, host buffers are forced apart so that the copies run."""

import oracle
import pytest
import torch
from oracle import Stack, config, sgd
from staging import CPU, separate_host_memory

import zeropp
from zeropp.ops.adam import DeepSpeedCPUAdam
from zeropp.runtime.zero.utils import ZeRORuntimeException


def train_offloaded(settings, optimizer):
    with separate_host_memory():
        engine = oracle.start(Stack, settings, optimizer)
    policy, zero = engine._runtime.model.policy, settings["zero_optimization"]
    assert policy.optimizer_place.offloaded == ("offload_optimizer" in zero)
    assert policy.weights_place.offloaded == ("offload_param" in zero)
    return oracle.advance(engine, range(3)), oracle.weights(engine)


PLACES = [
    (1, {"offload_optimizer": CPU}),
    (2, {"offload_optimizer": CPU}),
    (3, {"offload_optimizer": CPU}),
    (3, {"offload_param": CPU}),
    (3, {"offload_optimizer": CPU, "offload_param": CPU}),
]


@pytest.mark.parametrize(("stage", "zero"), [(0, {"offload_optimizer": CPU}), *PLACES])
@pytest.mark.parametrize("optimizer", [oracle.adamw, sgd])
def test_offload_matches_pytorch(ranks, stage, zero, optimizer):
    settings = config(stage, 2, clip=0.5, zero=zero)
    expected = oracle.train_plain(Stack, 2, settings, optimizer)
    oracle.assert_same(ranks.run(2, train_offloaded, settings, optimizer), expected)


@pytest.mark.parametrize(("stage", "zero"), PLACES)
@pytest.mark.parametrize("deltas", [None, 4])
@pytest.mark.slow
def test_offload_changes_no_bit_in_bf16(ranks, stage, zero, deltas):
    top = {"bf16": {"enabled": True}, "zeropp": {"weight_delta_bits": deltas, "ranks_per_node": 1}}
    common = oracle.LOCO if deltas else {}
    on = ranks.run(2, train_offloaded, config(stage, 2, 0.5, common | zero, **top), oracle.adamw)
    off = ranks.run(2, train_offloaded, config(stage, 2, 0.5, common, **top), oracle.adamw)
    oracle.assert_same(on, off[0], tolerance=0)


def park_between_steps(stage):
    engine = oracle.start(Stack, config(stage))
    norms = []
    for step in range(3):
        norms += oracle.advance(engine, [step])
        with separate_host_memory():
            engine.offload_states()
        parked = [store.read() for store in engine._stepper.state_stores()]
        assert not any(tensor.untyped_storage().nbytes() for tensor in parked)
        if step == 0:
            engine.reload_states()
    return norms, oracle.weights(engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_parked_state_comes_back_when_asked_for_or_needed(ranks, stage):
    oracle.assert_same(
        ranks.run(2, park_between_steps, stage), oracle.train_plain(Stack, 2, config(stage))
    )


def guarded():
    settings = config(3, zero={"offload_optimizer": CPU}, zero_force_ds_cpu_optimizer=True)
    model = Stack()
    with pytest.raises(zeropp.ZeRORuntimeException) as caught:
        zeropp.initialize(model=model, optimizer=oracle.adamw(model), config=settings)
    assert caught.type is ZeRORuntimeException and model.head.weight.shape == (17, 13)
    with pytest.raises(zeropp.ZeroppError, match="LBFGS"):
        zeropp.initialize(
            model=model, optimizer=torch.optim.LBFGS(model.parameters()), config=config(3)
        )
    zeropp.initialize(model=model, optimizer=DeepSpeedCPUAdam(model.parameters()), config=settings)
    return str(caught.value)


def test_guards_refuse_before_the_model_is_touched(ranks):
    message = ranks.run(2, guarded)[0]
    assert "DeepSpeedCPUAdam" in message and '"zero_force_ds_cpu_optimizer": false' in message
