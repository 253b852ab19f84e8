"""Whatever a model does, sharding it changes nothing."""

from functools import partial

import oracle
import pytest
import torch
import user_models as models
from oracle import Stack, config, sgd

MODELS = {
    "named tuples": models.NamedTuples,
    "dict, dataclass and opaque outputs": models.Containers,
    "loss from a stored activation": models.StoredActivation,
    "in-place edit of a returned view": models.EditsViews,
    "a view of a weight as output": models.EscapingWeights,
    "first layers frozen": partial(models.Frozen, ["embed", "blocks.0"]),
    "middle and last layers frozen": partial(models.Frozen, ["blocks.1", "head"]),
    "all but adapters frozen": partial(models.Frozen, ["embed", "head", "norm", "down"]),
    "recompute around frozen": partial(models.Frozen, ["blocks.1", "up"], "plain"),
    "reentrant recompute around frozen": partial(models.Frozen, ["blocks.1", "up"], "reentrant"),
    "recompute inside a block": partial(Stack, block=models.RecomputingBlock),
    "an outside read that some ranks need": models.ReadsForSomeBatches,
    "an outside read, then recompute": partial(models.ReadsForSomeBatches, recompute="reentrant"),
    "recompute of segments": partial(models.RecomputesSegments, False),
    "reentrant recompute of segments": partial(models.RecomputesSegments, True),
    "recompute of units already gathered": models.RecomputesRootLayers,
    "a gradient that is reused in place": models.SharesItsGradient,
    "tied weights": models.Tied,
    "a block called often": models.Repeated,
    "a block recomputed often": partial(models.Repeated, recompute="reentrant"),
    "weights read from outside": models.ReadsWeights,
    "blocks that are never called": models.NeverCallsBlocks,
    "a layer skipped on some steps": models.SkipsSomeSteps,
    "experts that differ by rank": models.Routed,
    "odd, empty and integer tensors": partial(Stack, block=models.TinyBlock),
    "weights edited in forward": partial(Stack, block=models.ClampingBlock),
    "run in reverse of definition": models.DefinedBackwards,
    "a gradient inside forward": models.InnerGradient,
}


def several_forwards(forward, backward, batch):
    backward(forward(batch) + forward(batch.flip(0).roll(1)))


def interleaved_backwards(forward, backward, batch):
    first, second = forward(batch), forward(batch.roll(1))
    backward(first)
    backward(second)


def one_graph_twice(forward, backward, batch):
    loss = forward(batch)
    backward(loss, retain_graph=True)
    backward(loss.square())


def evaluating_in_between(forward, backward, batch):
    with torch.inference_mode():
        forward(batch)
    loss = forward(batch)
    with torch.no_grad():
        forward(batch)
    backward(loss)
    forward(batch)  # a graph that no backward ever uses


def weight_outside_the_model(forward, backward, batch):
    model = getattr(forward, "module", forward)
    logits = models.Project.apply(model.run(model.embed(batch)), model.head.weight)
    penalty = sum(param.square().sum() for param in model.parameters())
    backward(model.loss(logits, batch) + 0.01 * penalty)


LOOPS = [
    several_forwards,
    interleaved_backwards,
    one_graph_twice,
    evaluating_in_between,
    weight_outside_the_model,
]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_model_matches_pytorch(ranks, name, stage):
    oracle.check(ranks, 2, MODELS[name], config(stage), optimizer=sgd)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("loop", LOOPS)
def test_loop_matches_pytorch(ranks, loop, stage):
    oracle.check(ranks, 2, Stack, config(stage, 2), optimizer=sgd, loop=loop, steps=2)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("make", [models.SkipsSomeSteps, models.Routed])
def test_adam_counts_steps_and_decays_only_where_there_was_a_gradient(ranks, make, stage):
    oracle.check(ranks, 2, make, config(stage), steps=4)


@pytest.mark.parametrize(
    "zero", [{"stage3_param_persistence_threshold": 1000}, {"max_live_parameters": 300}]
)
def test_merged_and_split_units_match_pytorch(ranks, zero):
    oracle.check(ranks, 2, models.Tied, config(3, zero=zero), optimizer=sgd)


def two_models(stage):
    """A student and a critic train on one loss, beside a frozen teacher."""
    student, critic, teacher = (oracle.build(Stack, seed).to(oracle.device()) for seed in range(3))
    optimizers = [sgd(student), sgd(critic)]
    batches = [0, 1]
    if stage is not None:
        start = partial(oracle.zeropp.initialize, config=config(stage))
        student, critic = (
            start(model=m, optimizer=o)[0] for m, o in zip((student, critic), optimizers)
        )
        teacher, optimizers = start(model=teacher)[0], [student, critic]
        batches = [student.global_rank]
    for step in range(2):
        for index in batches:
            batch = oracle.draw(student, step, index)
            with torch.no_grad():
                target = teacher(batch)
            loss = (student(batch) * critic(batch) - target).square() * 0.01 / len(batches)
            student.backward(loss) if stage is not None else loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if stage is not None:
        return [oracle.weights(student), oracle.weights(critic)]
    return [{n: p.detach().cpu() for n, p in m.named_parameters()} for m in (student, critic)]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.slow
def test_two_models_train_beside_a_frozen_one(ranks, stage):
    for result in ranks.run(2, two_models, stage):
        torch.testing.assert_close(result, two_models(None), rtol=0, atol=1e-5)


def each_rank_trains_another_engine():
    engines = [oracle.start(Stack, config(2)) for _ in range(2)]
    with pytest.raises(oracle.zeropp.errors.RankError, match="on the same engine"):
        oracle.advance(engines[torch.distributed.get_rank()], range(1))


def test_the_gradients_of_two_engines_of_one_shape_are_never_mixed(ranks):
    ranks.run(2, each_rank_trains_another_engine)
    ranks.stop()


def plain_backward_then_a_collective(make, stage):
    def loop(engine, _, batch):
        loss = engine(batch)
        loss.backward()
        torch.distributed.all_reduce(loss.detach())

    return oracle.train_sharded(make, config(stage), sgd, loop=loop)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("make", [models.Routed, partial(models.Frozen, ["head"], "reentrant")])
def test_a_plain_backward_is_over_when_it_returns(ranks, make, stage):
    results = ranks.run(2, plain_backward_then_a_collective, make, stage)
    oracle.assert_same(results, oracle.train_plain(make, 2, config(stage), sgd))
