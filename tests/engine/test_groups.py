"""Hybrid sharding and local steps: several groups of ranks that each hold all the state."""

import copy
import math
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import LOCO, Stack, config, sgd
from ranks import Log

from zeropp.comm.control import Control
from zeropp.errors import CheckpointError
from zeropp.utils import safe_get_full_optimizer_state
from zeropp.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


def hybrid(stage, per_node, size="node", zero=None, **top):
    return config(
        stage, 2, 0.5, zero, zeropp={"ranks_per_node": per_node, "shard_size": size}, **top
    )


@pytest.mark.parametrize(("stage", "optimizer"), [(1, sgd), (2, oracle.normed), (3, oracle.adamw)])
@pytest.mark.parametrize(("nodes", "per_node"), [(2, 2), (2, 3), (3, 2)])
@pytest.mark.sample
@pytest.mark.slow
def test_hybrid_sharding_matches_pytorch(ranks, nodes, per_node, stage, optimizer):
    oracle.check(ranks, nodes * per_node, Stack, hybrid(stage, per_node), optimizer=optimizer)


def sent_across(settings):
    engine = oracle.start(Stack, settings)
    oracle.advance(engine, range(2))
    stats, bucket_bytes = engine.stats(), sum(4 * b.numel for b in engine._runtime.model.buckets)
    shares = stats["bytes_across_nodes"] / 2, stats["memory"]["optimizer"] / 2
    return [share / bucket_bytes for share in shares], oracle.digest(
        oracle.weights(engine).values()
    )


@pytest.mark.parametrize(("zero", "sent"), [({}, 0.5), (LOCO, 0.25 + 0.25 * 4.125 / 32)])
def test_only_gradients_cross_and_the_groups_stay_alike(ranks, zero, sent):
    settings = config(3, 2, zero=zero | {"mics_shard_size": 2}, zeropp={"ranks_per_node": 2})
    shares, digests = zip(*ranks.run(4, sent_across, settings))
    assert shares[0] == pytest.approx([sent, 0.5], rel=0.02) and len(set(digests)) == 1


def train_and_save(settings, folder, optimizer=oracle.adamw):
    engine = oracle.start(Stack, settings, optimizer)
    oracle.advance(engine, range(3))
    engine.save_checkpoint(folder)
    return oracle.weights(engine), oracle.advance(engine, range(3, 7)), oracle.weights(engine)


def resume(settings, folder, optimizer=oracle.adamw):
    engine = oracle.start(Stack, settings, optimizer)
    with Log() as log:
        engine.load_checkpoint(folder)
    loaded = oracle.weights(engine)
    return loaded, oracle.advance(engine, range(3, 7)), oracle.weights(engine), log.text


@pytest.mark.parametrize("optimizer", [oracle.adamw, oracle.normed])
@pytest.mark.slow
@pytest.mark.sample("normed")
def test_hybrid_sharding_resumes_on_other_layouts(ranks, tmp_path, optimizer):
    _, *expected = ranks.run(4, train_and_save, hybrid(3, 2), tmp_path, optimizer)[0]
    for size, settings in ((4, hybrid(2, 4, 1)), (4, hybrid(1, 1, 2)), (2, config(3, 4, 0.5))):
        found = ranks.run(size, resume, settings, tmp_path, optimizer)
        oracle.assert_same([each[1:3] for each in found], expected)


def local(stage, per_node, zero=None, ours=None, top=None, **steps):
    ours = {"ranks_per_node": per_node, "local_steps": steps, **(ours or {})}
    return config(stage, 2, 0.5, zero, zeropp=ours, **(top or {}))


def train_plain_groups(groups, per_group, optimizer, steps, delay):
    """Local steps with an exchange after each, and codes that lose nothing."""
    models = [oracle.build(Stack, 0).to(oracle.device()) for _ in range(groups)]
    steppers, anchor, flying = list(map(optimizer, models)), copy.deepcopy(models[0]), []

    @torch.no_grad()
    def land():
        for messages in flying:
            for index, shared in enumerate(anchor.parameters()):
                shared += (mean := sum(each[index] for each in messages) / groups)
                for model, own in zip(models, messages):
                    list(model.parameters())[index].add_(mean - own[index])
        flying.clear()

    for step in range(steps):
        for group, (model, stepper) in enumerate(zip(models, steppers)):
            for index in range(2 * per_group * group, 2 * per_group * (group + 1)):
                (model(oracle.draw(model, step, index)) / (2 * per_group)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            stepper.step()
            stepper.zero_grad()
        land()
        pairs = [zip(model.parameters(), anchor.parameters()) for model in models]
        flying.append([[(own - shared).detach() for own, shared in each] for each in pairs])
        if delay == 0:
            land()
    return [{name: p.detach().cpu() for name, p in model.named_parameters()} for model in models]


def train_locally(settings, optimizer, steps):
    engine = oracle.start(Stack, settings, optimizer)
    oracle.advance(engine, range(steps))
    return oracle.weights(engine)


@pytest.mark.parametrize(
    ("stage", "groups", "per_group", "delay", "optimizer"),
    [(0, 2, 2, 1, sgd), (1, 3, 1, 0, sgd), (2, 2, 2, 0, oracle.normed), (3, 2, 2, 1, sgd)],
)
@pytest.mark.slow
def test_local_steps_follow_the_scheme(ranks, stage, groups, per_group, delay, optimizer):
    settings = local(stage, per_group, every=1, bits=8, delay=delay)
    found = ranks.run(groups * per_group, train_locally, settings, optimizer, 4)
    expected = train_plain_groups(groups, per_group, optimizer, 4, delay)
    for rank, weights in enumerate(found):  # 8 bits lose 1/254 of a step of up to 0.05
        torch.testing.assert_close(weights, expected[rank // per_group], rtol=0, atol=3e-4)


def watch_the_link(settings):
    engine, crossed = oracle.start(Stack, settings), []
    exchanger, post = engine._stepper.exchanger, Control._post

    def noting(control, sends, receives, tag):
        crossed.extend(tag for rank, _ in sends if rank // 2 != dist.get_rank() // 2)
        return post(control, sends, receives, tag)

    def overflowing(engine, backward, batch):
        skips = dist.get_rank() == 0 and engine.global_steps == 2
        backward(engine(batch) * (math.inf if skips else 1))

    with mock.patch.object(Control, "_post", noting):
        oracle.advance(engine, range(6), overflowing)
        exchanger._wait_for_all()
    anchors = oracle.digest(anchor.read() for anchor in exchanger.anchors.values())
    apart = oracle.weights(engine)
    engine.synchronize()
    with torch.no_grad():
        loss = engine(oracle.draw(engine.module, 9, 0)).item()
    return set(crossed), engine.skipped_steps, anchors, apart, oracle.weights(engine), loss


@pytest.mark.parametrize(("stage", "bits"), [(1, 4), (2, 2), (3, 1)])
@pytest.mark.slow
def test_only_messages_cross_and_a_skipped_step_is_the_groups_own(ranks, stage, bits):
    settings = local(stage, 2, top={"bf16": {"enabled": True}}, bits=bits)
    tags, skipped, anchors, apart, together, losses = zip(*ranks.run(4, watch_the_link, settings))
    assert len(set().union(*tags)) == 1 and skipped == (1, 1, 0, 0)
    assert anchors[:2] == anchors[2:] and len(set(losses)) == 1
    assert not torch.equal(apart[0]["head.bias"], apart[2]["head.bias"])
    mean = {name: ((apart[0][name].double() + apart[2][name]) / 2).float() for name in apart[0]}
    torch.testing.assert_close(together, (mean,) * 4, rtol=0, atol=0)


MUON = {"optimizer": {"type": "Muon", "params": {"lr": 0.02}}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        (local(3, 2, OFFLOAD, top={"bf16": {"enabled": True}}), oracle.adamw),
        (local(2, 2, top=MUON, every=3, delay=2), oracle.configured),
        (local(2, 2, LOCO, {"weight_delta_bits": 4}), oracle.adamw),
        (local(0, 2), sgd),
    ],
    ids=["offload", "Muon", "LoCo", "stage 0"],
)
@pytest.mark.slow
def test_local_steps_resume_exactly_or_from_the_mean(ranks, tmp_path, settings, optimizer):
    first = ranks.run(4, train_and_save, settings, tmp_path, optimizer)
    again = ranks.run(4, resume, settings, tmp_path, optimizer)
    torch.testing.assert_close([each[:3] for each in again], first, rtol=0, atol=0)
    assert "mean" not in again[0][3]

    saved = first[0][0], first[2][0]
    mean = {name: ((saved[0][name].double() + saved[1][name]) / 2).float() for name in saved[0]}
    other = copy.deepcopy(settings)
    other["zeropp"]["ranks_per_node"] = 1
    found = ranks.run(2, resume, other, tmp_path, optimizer)
    torch.testing.assert_close([each[0] for each in found], [mean] * 2, rtol=0, atol=0)
    assert "mean of its groups' weights" in found[0][3]
    consolidated = dict(get_fp32_state_dict_from_zero_checkpoint(tmp_path))
    torch.testing.assert_close(consolidated, mean, rtol=0, atol=0)


def resume_in_part(folder):
    """From a model with one block fewer, into groups that have drifted apart."""
    oracle.start(partial(Stack, depth=2), local(2, 1)).save_checkpoint(folder)
    engine = oracle.start(Stack, local(2, 1))
    oracle.advance(engine, range(3))
    engine.load_checkpoint(folder, load_module_strict=False, load_module_only=True)
    return oracle.digest(anchor.read() for anchor in engine._stepper.exchanger.anchors.values())


def test_a_partial_load_leaves_the_anchors_alike(ranks, tmp_path):
    assert len(set(ranks.run(2, resume_in_part, tmp_path))) == 1


def evaluate_after_another_period(folder):
    train_and_save(local(2, 2, ours={"weight_delta_bits": 4}), folder)
    engine = oracle.start(Stack, local(2, 2, ours={"weight_delta_bits": 4}, every=3))
    engine.load_checkpoint(folder)
    return oracle.digest(param.detach() for param in engine.module.parameters())


def test_the_mean_replaces_each_groups_replica(ranks, tmp_path):
    assert len(set(ranks.run(4, evaluate_after_another_period, tmp_path))) == 1


def resume_from_own_disks(folder):
    on_nodes, own = {"checkpoint": {"use_node_local_storage": True}}, folder / str(dist.get_rank())
    first = train_and_save(local(2, 1, top=on_nodes), own)
    torch.testing.assert_close(resume(local(2, 1, top=on_nodes), own)[:3], first, rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="copy every node's files"):
        resume(hybrid(2, 1, **on_nodes), own)


@pytest.mark.slow
def test_groups_never_resume_as_one_job_with_different_optimizers(ranks, tmp_path):
    ranks.run(2, resume_from_own_disks, tmp_path)


def set_weights_by_hand(synchronizes):
    engine = oracle.start(Stack, local(2, 1, top={"bf16": {"enabled": True}}))
    engine.module.load_state_dict(oracle.build(Stack, 5).state_dict())
    if synchronizes:
        engine.synchronize()
    with Log() as log:
        oracle.advance(engine, range(1))
    return "call engine.synchronize()" in log.text


@pytest.mark.parametrize("synchronizes", [False, True])
def test_weights_set_by_hand_ask_for_synchronize(ranks, synchronizes):
    assert ranks.run(2, set_weights_by_hand, synchronizes)[0] != synchronizes


def step_unequally():
    engine = oracle.start(Stack, local(2, 1, every=1))
    oracle.advance(engine, range(2 + dist.get_rank()))
    dist.get_rank() or engine._stepper.exchanger.mean(engine._runtime.model.buckets[0])
    engine._stepper.exchanger._wait_for_all()


def test_groups_that_fall_out_of_step_say_so(ranks):
    with mock.patch("ranks.GRACE_SECONDS", 1):
        failure = ranks.attempt(2, step_unequally)[0]
    assert "every group must call step as often" in failure.message


def read_state(settings):
    engine = oracle.start(Stack, settings, oracle.normed)
    oracle.advance(engine, range(2))
    return safe_get_full_optimizer_state(engine.module.head.weight, "momentum")


def test_an_owners_state_is_read_in_every_group(ranks):
    expected = ranks.run(4, read_state, config(2, 2, 0.5))
    torch.testing.assert_close(ranks.run(4, read_state, hybrid(2, 2)), expected)
