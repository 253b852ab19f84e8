"""Quantized gradients and weights, hpZ and weight deltas, on several topologies."""

from functools import partial

import codec_model
import oracle
import pytest
import torch
import user_models
from oracle import LOCO, Stack, config, distance, sgd
from staging import CPU, separate_host_memory
from torch import nn
from weight_edits import edit_by_loading, edit_by_setter, edit_in_place, edit_on_one_rank

import zeropp

PLAIN_4_BIT = {"zero_quantized_gradients": True}


class Probe(nn.Module):
    """Its gradient is its input."""

    def __init__(self, numel=5003):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(numel))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def heavy_tailed(rank):
    torch.manual_seed(rank)
    return torch.distributions.StudentT(3.0).sample((5003,))


def descend(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def drift(settings, steps):
    """How far the sum of the gradients applied is from the sum of the true ones."""
    engine = oracle.start(Probe, settings, descend)
    gradient = heavy_tailed(engine.global_rank).to(engine.device, engine.module.weight.dtype)
    for _ in range(steps):
        engine.backward(engine(gradient))
        engine.step()
    true = torch.stack([heavy_tailed(rank).to(gradient.dtype) for rank in range(engine.world_size)])
    return (oracle.weights(engine)["weight"] + steps * true.float().mean(0)).norm().item()


@pytest.mark.parametrize("inner", [8, 4])
@pytest.mark.slow
def test_loco_drifts_at_least_8_times_less_than_plain_rounding(ranks, inner):
    ours = {"ranks_per_node": 2, "intra_node_bits": inner}
    loco = ranks.run(4, drift, config(2, zero=LOCO, zeropp=ours), 200)[0]
    # Plain rounding makes the same error every step.
    plain = 200 * ranks.run(4, drift, config(2, zero=PLAIN_4_BIT, zeropp=ours), 1)[0]
    print(f"plain / LoCo drift with {inner} bits inside the node: {plain / loco:.1f}")
    assert plain > 8 * loco


def test_errors_restart_every_reset_T_steps(ranks):
    every_step = LOCO | {"zeropp_loco_param": {"err_beta": 0.8, "reset_T": 1}}
    plain = ranks.run(2, drift, config(2, zero=PLAIN_4_BIT), 5)[0]
    assert ranks.run(2, drift, config(2, zero=every_step), 5)[0] == plain
    assert ranks.run(2, drift, config(2, zero=LOCO), 5)[0] < 0.8 * plain


def test_errors_follow_the_loss_scale(ranks):
    def run(**fp16):
        return ranks.run(2, drift, config(2, zero=LOCO, fp16={"enabled": True, **fp16}), 6)[0]

    assert run(initial_scale_power=2, loss_scale_window=1) == run(loss_scale=4)


def train(make, settings, steps=2, between=None):
    with separate_host_memory():
        engine = oracle.start(make, settings, sgd)
    before = engine.stats()
    norms = oracle.advance(engine, range(steps), between=between)
    engine.empty_partition_cache()
    sent = {
        key: engine.stats()[key] - before[key]
        for key in ("bytes_inside_node", "bytes_across_nodes")
    }
    with torch.no_grad():
        loss = engine(oracle.draw(engine, 99, 0)).item()
    return norms, oracle.weights(engine), loss, sent


def modes(ranks_per_node):
    loco = LOCO | {"zeropp_loco_param": {"err_beta": 0.8, "reset_T": 2}}
    qwz, frozen = {"zero_quantized_weights": True}, {"zero_quantized_nontrainable_weights": True}
    all_of_zeropp = loco | qwz | {"zero_hpz_partition_size": ranks_per_node}
    offload = {"offload_optimizer": CPU, "offload_param": CPU}
    fp32, bf16 = {}, {"bf16": {"enabled": True}}
    return [
        (1, loco, {"intra_node_bits": "exact", "weight_delta_bits": 4}, fp32),
        (2, loco | qwz, {"intra_node_bits": 4}, bf16),
        (3, PLAIN_4_BIT | qwz, {}, fp32),
        (3, all_of_zeropp | frozen, {"cross_node_every": "step"}, bf16),
        (3, all_of_zeropp | offload, {"weight_delta_bits": 4, "cross_node_every": "step"}, bf16),
        (3, loco, {"gradient_bits": 3, "weight_delta_bits": 3}, fp32),
        (2, loco, {"gradient_bits": 2, "weight_delta_bits": 2}, bf16),
        (2, loco, {"gradient_bits": 8, "weight_delta_bits": 8}, fp32),
    ]


def train_portable(settings, steps):
    with separate_host_memory():
        make = partial(oracle.Portable, recompute="plain")
        engine = oracle.start(make, settings, oracle.portable_sgd)
    oracle.advance(engine, range(steps))
    with torch.no_grad():
        engine(oracle.draw(engine, 99, 0))
    trained = [name for name, param in engine.module.named_parameters() if param.requires_grad]
    masters = oracle.weights(engine)
    return {name: masters[name] for name in trained}, [each.cpu() for each in engine.module.seen]


@pytest.mark.parametrize(("nodes", "per_node"), [(1, 4), (4, 1), (2, 2), (2, 3), (3, 2)])
@pytest.mark.slow
@pytest.mark.sample("1-4", "2-3")
def test_every_mode_matches_a_model_of_its_codecs_on_every_topology(ranks, nodes, per_node):
    for stage, zero, ours, precision in modes(per_node):
        ours = ours | {"ranks_per_node": per_node}
        settings = config(stage, 2, zero=zero, zeropp=ours, **precision)
        expected = codec_model.train(nodes, per_node, settings, steps=3)
        for result in ranks.run(nodes * per_node, train_portable, settings, steps=3):
            # NCCL may add exact terms in another order. One wrong code moves a weight far more.
            torch.testing.assert_close(
                result, expected, rtol=0, atol=2e-7, msg=f"{settings}\n".__add__
            )


@pytest.mark.parametrize(("per_node", "hpz"), [(2, 2), (4, 2), (2, 4)])
@pytest.mark.slow
def test_hpz_alone_changes_no_bit(ranks, per_node, hpz):
    ours = {"ranks_per_node": per_node}
    with_hpz = ranks.run(
        4, train, Stack, config(3, zero={"zero_hpz_partition_size": hpz}, zeropp=ours)
    )
    # Sums round by the order of their terms, so both runs take the same hops.
    without = ranks.run(4, train, Stack, config(3, zeropp={"ranks_per_node": 2}))
    assert with_hpz[0][0] == without[0][0] and with_hpz[0][2] == without[0][2]


@pytest.mark.parametrize("edit", [edit_in_place, edit_on_one_rank, edit_by_setter, edit_by_loading])
def test_an_hpz_copy_is_never_stale(ranks, edit):
    settings = config(3, zero={"zero_hpz_partition_size": 2}, zeropp={"ranks_per_node": 2})
    oracle.check(ranks, 4, Stack, settings, optimizer=sgd, between=edit, steps=2)


def resized(model):
    with zeropp.zero.GatheredParameters(model.embed.weight):
        rows = model.embed.weight.detach()
    model.embed = nn.Embedding.from_pretrained(torch.cat([rows * 2, rows[:3]]), freeze=False)
    return model


def resize_then_initialize_again():
    settings = config(3, zero={"zero_hpz_partition_size": 2})
    engine = oracle.start(Stack, settings, sgd)
    model = resized(engine.module)
    with pytest.raises(zeropp.ZeroppError, match="embed.weight was added or replaced"):
        oracle.advance(engine, range(1))
    engine = zeropp.initialize(model=model, optimizer=sgd(model), config=settings)[0]
    return oracle.advance(engine, range(2)), oracle.weights(engine)


def test_a_resized_embedding_is_refused_until_it_is_adopted(ranks):
    expected = oracle.train_plain(lambda: resized(Stack()), 4, config(3), sgd, steps=2)
    oracle.assert_same(ranks.run(4, resize_then_initialize_again), expected)


@pytest.mark.slow
def test_crossing_once_a_step_sends_what_one_micro_batch_would(ranks):
    def across(accumulation, every):
        ours = {"ranks_per_node": 2, "cross_node_every": every}
        settings = config(3, accumulation, zero={"zero_hpz_partition_size": 2}, zeropp=ours)
        norms, final, _, sent = ranks.run(4, train, Stack, settings, 1)[0]
        oracle.assert_same([(norms, final)], oracle.train_plain(Stack, 4, settings, sgd, steps=1))
        return sent["bytes_across_nodes"]

    assert across(3, "step") == across(1, "micro_batch") == across(3, "micro_batch") / 2


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("edit", [edit_in_place, edit_on_one_rank])
def test_edits_reach_delta_replicas_and_their_masters(ranks, stage, edit):
    settings = config(stage, zeropp={"ranks_per_node": 1, "weight_delta_bits": 8})
    expected = oracle.train_plain(Stack, 2, settings, sgd, between=edit)[1]
    results = ranks.run(2, train, Stack, settings, 3, edit)
    assert distance(results[0][1], expected) < 0.003 and results[0][2] == results[1][2]


def frozen_in_8_bits(zero):
    make = partial(user_models.Frozen, ["blocks"])
    with separate_host_memory():
        engine = oracle.start(make, config(3, zero=zero), sgd)
    norms = oracle.advance(engine, range(2))
    trainable = oracle.start(partial(Stack, depth=0), config(3, zero=zero), sgd)
    held = [each.stats()["memory"]["weights"] for each in (engine, trainable)]
    return norms, oracle.weights(engine), held[0] - held[1]


@pytest.mark.parametrize("zero", [{}, {"zero_hpz_partition_size": 2, "offload_param": CPU}])
@pytest.mark.slow
def test_frozen_weights_are_held_in_8_bits(ranks, zero):
    exact = ranks.run(4, frozen_in_8_bits, zero)[0]
    coded = ranks.run(4, frozen_in_8_bits, zero | {"zero_quantized_nontrainable_weights": True})[0]
    assert coded[2] < 0.27 * exact[2]
    assert coded[0] != exact[0] and coded[0] == pytest.approx(exact[0], rel=0.01)
    torch.testing.assert_close(coded[1], exact[1], rtol=0, atol=1 / 254)
