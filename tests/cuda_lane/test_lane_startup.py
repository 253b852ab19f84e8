"""What building a model and `initialize` do on the CUDA path."""

import contextlib
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import LOCO, Stack, config
from ranks import Log
from stand_in import counting
from torch import nn

import zeropp
from zeropp.params import init
from zeropp.zero import GatheredParameters, Init

WIDTH, LAYERS = 256, 4
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4


def layers():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for layer in model:
        nn.init.normal_(layer.weight)
    return model


def build_load_and_initialize():
    """As transformers loads a model. Returns the models' worth of bytes over the bus, each way."""
    torch.manual_seed(0)
    with counting() as counts:
        with Init():
            model = layers()
        for layer in model[1:]:
            with GatheredParameters(layer.weight, modifier_rank=0):
                if dist.get_rank() == 0:
                    layer.load_state_dict({"weight": torch.eye(WIDTH)})
        engine = zeropp.initialize(model=model, config=config(3))[0]
    crossings = [round(size / MODEL_BYTES, 2) for size in (counts.to_device, counts.to_host)]
    return crossings, oracle.weights(engine)


def test_only_values_that_count_cross_the_bus(ranks):
    expected = {"0.weight": oracle.build(layers, 0)[0].weight.detach()}
    expected |= {f"{index}.weight": torch.eye(WIDTH) for index in range(1, LAYERS)}
    results = ranks.run(2, build_load_and_initialize)
    for _, weights in results:
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    # Rank 0 uploads what it built, what it initialised again, and the three layers that it loaded.
    assert [crossings for crossings, _ in results] == [[2.75, 0], [0, 0]]


def communicators_made_while_training(zero):
    engine = oracle.start(Stack, config(3, zero=zero, zeropp={"ranks_per_node": 2}))
    with counting() as counts:
        oracle.advance(engine, range(1))
    return counts.communicators, counts.collectives > 0


@pytest.mark.parametrize("zero", [{}, LOCO])
def test_initialize_makes_every_communicator(ranks, zero):
    ranks.stop()  # so that no earlier test has made them
    assert ranks.run(4, communicators_made_while_training, zero) == [(0, True)] * 4


def timeouts_of_nccl_during_steps():
    engines = [oracle.start(Stack, config(2, zeropp={"timeout_seconds": s})) for s in (5000, 70)]
    group = engines[0]._manager.mesh.links[0]._group
    seen = []

    def step(engine):
        oracle.advance(engine, range(1))
        seen.append(group._get_backend(torch.device("cuda")).options._timeout.total_seconds())

    step(engines[0])
    step(engines[1])
    engines[0].set_timeout(9000)
    step(engines[0])
    return seen


def test_nccl_gets_the_timeout_of_the_engine_that_uses_it(ranks):
    """With half a minute more, in which zeropp's own timeout names the cause."""
    assert ranks.run(2, timeouts_of_nccl_during_steps) == [[5030, 100, 9030]] * 2


def where_initialisers_run(ours, outer="cpu"):
    """transformers opens the block itself, with the config, and a second one for a submodel."""
    settings = config(3, zeropp=ours)
    chosen = contextlib.nullcontext() if outer == "cpu" else torch.device(outer)
    always_slow = mock.patch.object(init, "_SLOW_SECONDS", 0)
    with Log() as log, counting() as counts, chosen, always_slow, Init(config=settings):
        with Init(config=settings):
            model = layers()
        inside = torch.empty(1).device.type
    after = torch.empty(1).device.type
    if outer == "cpu":
        weights = oracle.weights(zeropp.initialize(model=model, config=settings)[0])
        assert all(0.95 < weight.std() < 1.05 for weight in weights.values())
    return inside, after, counts.to_device > 0, "Set zeropp.init_on_device" in log.text


def test_initialisers_run_on_the_card_only_if_the_config_asks(ranks):
    asked = {"init_on_device": True}
    assert ranks.run(2, where_initialisers_run, {})[0] == ("cpu", "cpu", True, True)
    assert ranks.run(2, where_initialisers_run, asked) == [("cuda", "cpu", False, False)] * 2
    assert ranks.run(2, where_initialisers_run, asked, "meta")[0] == ("meta", "cpu", False, False)


def threads_of_the_offloaded_step(masks):
    with mock.patch("os.sched_getaffinity", return_value=set(masks[dist.get_rank()])):
        engine = oracle.start(Stack, config(2, zero={"offload_optimizer": {"device": "cpu"}}))
    return engine._stepper._threads


def test_ranks_that_are_bound_to_their_own_cores_step_on_all_of_them(ranks):
    ranks.stop()  # a process counts its cores once
    assert ranks.run(2, threads_of_the_offloaded_step, [range(6), range(6, 10)]) == [6, 4]
    ranks.stop()
