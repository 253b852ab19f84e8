"""Optimizers that need whole tensors, against one plain process. See Note [Owners]."""

import copy
import math
from functools import partial
from importlib.util import find_spec

import oracle
import pytest
import torch
import torch.distributed as dist
import whole_optimizers as whole
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import LOCO, Stack, config
from staging import CPU
from whole_optimizers import Shadow, Wide, shadowed, start, uncompiled

import zeropp
from zeropp import utils
from zeropp.comm.routes import plan_route
from zeropp.errors import CheckpointError, UsageError
from zeropp.plan.bucket import plan_layout
from zeropp.plan.owners import Span, assign_owners, values_crossing
from zeropp.plan.topology import owners, plan_hops


def of_library(optimizer):
    missing = find_spec(optimizer.__name__) is None
    return pytest.param(optimizer, marks=pytest.mark.skipif(missing, reason="not installed"))


SMOOTH = [whole.adafactor, whole.lamb, whole.lookahead]
ALL = [whole.muon, *SMOOTH, whole.odd_state, *map(of_library, [whole.bitsandbytes, whole.torchao])]


def nodes_of(ranks, **ours):
    return {"zeropp": {"ranks_per_node": ranks, **ours}}


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("optimizer", ALL)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.slow
@pytest.mark.sample
def test_each_step_is_that_of_one_process(ranks, size, optimizer, stage):
    top = nodes_of(2) if size == 4 else {}
    ranks.run(size, shadowed, optimizer, config(stage, 2, clip=0.1, **top))


@pytest.mark.parametrize("optimizer", SMOOTH)
@pytest.mark.slow
def test_a_run_ends_where_one_process_does(ranks, optimizer):
    oracle.check(ranks, 3, Stack, config(3, 2, clip=0.1), optimizer=optimizer, steps=4)


BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 8}}
MODES = {
    "offload": config(2, zero={"offload_optimizer": CPU}, **BF16),
    "offload both": config(3, 2, zero={"offload_optimizer": CPU, "offload_param": CPU}),
    "loss scaling": config(3, clip=0.1, **FP16),
    "bf16 sums": config(1, data_types={"grad_accum_dtype": "bf16"}, **BF16),
    "bf16 at stage 0": config(0, **BF16),
    "LoCo and deltas": config(2, zero=LOCO, **nodes_of(2, weight_delta_bits=4)),
    "three hops": config(3, zero=LOCO | {"zero_hpz_partition_size": 2}, **nodes_of(4), **BF16),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
@pytest.mark.sample("LoCo and deltas", "loss scaling", "offload both", "three hops")
def test_owners_combine_with_the_other_settings(ranks, mode):
    ranks.run(8 if mode == "three hops" else 4, shadowed, whole.muon, MODES[mode], exact=False)


class Skipping(Stack):
    def run(self, x):
        return self.blocks[0](x) if self.step_number == 2 else super().run(x)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.slow
def test_a_tensor_without_a_gradient_moves_only_if_the_optimizer_moves_it(ranks, stage):
    ranks.run(3, shadowed, whole.lookahead, config(stage), make=Skipping)


def skip_an_overflow():
    engine, shadow = start(whole.lamb, config(2, **FP16)), Shadow(whole.lamb)
    shadow.follow(engine, range(1), exact=False)
    engine.backward(engine(oracle.draw(engine, 0, 0)) * (math.inf if dist.get_rank() else 1))
    engine.step()
    assert engine.skipped_steps == 1
    shadow.follow(engine, range(1, 3), exact=False)


def test_an_overflow_never_reaches_the_owners(ranks):
    ranks.run(2, skip_an_overflow)


def edit_between_steps(settings):
    engine, shadow = start(whole.lamb, settings), Shadow(whole.lamb)
    ours, theirs = shadow.model.blocks[0].up.weight, engine.module.blocks[0].up.weight

    def through_data():
        with zeropp.zero.GatheredParameters(theirs):
            theirs.data.fill_(0.75)
        ours.data.fill_(0.75)

    def one_master():
        ours.data[-1, -1] += 1
        utils.safe_set_full_fp32_param(theirs, ours)

    def state():
        moment = utils.safe_get_full_optimizer_state(theirs, "m")
        torch.testing.assert_close(moment, shadow.optimizer.state[ours]["m"])
        utils.safe_set_full_optimizer_state(theirs, shadow.optimizer.state[ours]["m"].neg_(), "m")
        assert utils.safe_get_full_optimizer_state(theirs, "absent") is None

    def plain_state_dict():
        shadow.optimizer.state[ours]["v"] *= 9
        engine.optimizer.load_state_dict(copy.deepcopy(shadow.optimizer.state_dict()))

    def own_state_dict():
        saved = copy.deepcopy(engine.optimizer.state_dict())
        engine.optimizer.state.clear()
        engine.optimizer.load_state_dict(saved)

    edits = [through_data, one_master, state, plain_state_dict, own_state_dict]
    for step, edit in enumerate([*edits, engine.offload_states]):
        shadow.follow(engine, [step], exact=False)
        edit()
    shadow.follow(engine, [9], exact=False)


@pytest.mark.parametrize(
    "settings",
    [
        config(1),
        config(3, **BF16),
        config(2, zero={"offload_optimizer": CPU}),
        config(3, zero={"offload_param": CPU}),
    ],
    ids=["fp32", "bf16", "offloaded masters", "offloaded weights"],
)
@pytest.mark.slow
def test_edits_of_weights_and_state_reach_the_owners(ranks, settings):
    ranks.run(4, edit_between_steps, settings)


class Impatient(whole.PaperLamb):
    """It counts in its group, and fails if that is empty."""

    def step(self):
        (group,) = self.param_groups
        group["steps"] = group.get("steps", 0) + bool(group["params"][0].numel())
        super().step()


def step_one_tensor():
    def of_the_head(model):
        model.requires_grad_(False).head.weight.requires_grad_()
        return Impatient([model.head.weight])

    engine = start(of_the_head, config(2))
    Shadow(of_the_head).follow(engine, range(2))
    return engine.optimizer.param_groups[0].get("steps")


def test_ranks_may_own_nothing_but_the_first_owns_something(ranks):
    assert ranks.run(3, step_one_tensor) == [2, None, None]


def frozen_by_position(model):
    optimizer = whole.bitsandbytes(model)
    optimizer.mng.index2config[0, 3] = {"lr": 0.0}
    return optimizer


@pytest.mark.slow
def test_bitsandbytes_settings_by_position_reach_their_own_tensor(ranks):
    pytest.importorskip("bitsandbytes")
    ranks.run(2, shadowed, frozen_by_position, config(2))


def eager_lookahead(model):
    """As pytorch-optimizer's: defaults that no group has, and state from the start."""
    optimizer = whole.lookahead(model)
    optimizer.defaults = {"lookahead_k": 3}
    optimizer.state.update({p: {"slow": p.detach().clone()} for p in model.parameters()})
    return optimizer


def resume_eager_lookahead(folder):
    with pytest.raises(UsageError, match="holds copies of the weights, which differ between"):
        start(eager_lookahead, config(2))
    engine, shadow = start(eager_lookahead, config(2), same_seed), Shadow(eager_lookahead)
    shadow.follow(engine, range(2))
    engine.save_checkpoint(folder)
    engine = start(eager_lookahead, config(3), same_seed)
    engine.load_checkpoint(folder)
    shadow.follow(engine, range(2, 4))


def same_seed():
    return oracle.build(Wide, 0)


@pytest.mark.slow
def test_a_wrapper_with_state_and_defaults_of_its_own_resumes(ranks, tmp_path):
    ranks.run(2, resume_eager_lookahead, tmp_path)


def load_another_division(folder):
    def by_name(use_muon):
        model = oracle.build(Stack, 0)
        model.blocks[0].up.weight.use_muon = use_muon
        return zeropp.initialize(model=model, config=config(2, optimizer={"type": "Muon"}))[0]

    engine = by_name(False)
    oracle.advance(engine, range(1))
    engine.save_checkpoint(folder)
    with pytest.raises(CheckpointError, match=r"another optimizer stepped blocks\.0\.up\.weight"):
        by_name(True).load_checkpoint(folder)


def test_a_matrix_that_has_changed_optimizer_is_refused_on_loading(ranks, tmp_path):
    ranks.run(2, load_another_division, tmp_path)


# Checkpoints


def train_and_save(optimizer, folder):
    with uncompiled():
        engine, shadow = start(optimizer, config(2, clip=0.1)), Shadow(optimizer)
        shadow.follow(engine, range(2))
    engine.save_checkpoint(folder, async_save=True)
    engine.wait_for_save()
    if dist.get_rank() == 0:
        torch.save(shadow.history, folder / "gradients.pt")


def resume(optimizer, folder):
    for stage in (0, 3):
        engine, shadow = start(optimizer, config(stage, clip=0.1)), Shadow(optimizer)
        engine.load_checkpoint(folder)
        with uncompiled():
            for grads in torch.load(folder / "gradients.pt", oracle.device()):
                shadow.step(grads)
            shadow.follow(engine, range(2, 5))


@pytest.mark.parametrize("optimizer", ALL)
@pytest.mark.slow
@pytest.mark.sample("adafactor", "bitsandbytes", "muon", "odd_state")
def test_state_resumes_on_other_ranks_and_stages(ranks, tmp_path, optimizer):
    ranks.run(2, train_and_save, optimizer, tmp_path)
    ranks.run(3, resume, optimizer, tmp_path)


def load_a_class_that_is_not_allowed(folder):
    engine = start(whole.torchao, config(2))
    with uncompiled():
        oracle.advance(engine, range(1))
    engine.save_checkpoint(folder)
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with pytest.raises(CheckpointError, match=r"holds a torchao.*8bit\. Import the library"):
            engine.load_checkpoint(folder)
        with pytest.raises(CheckpointError, match="loading this OptimState8bit would run its code"):
            engine.save_checkpoint(folder)
    finally:
        torch.serialization.add_safe_globals(allowed)


def test_only_tensor_subclasses_that_torch_calls_safe_are_stored(ranks, tmp_path):
    pytest.importorskip("torchao")
    ranks.run(2, load_a_class_that_is_not_allowed, tmp_path)


# Memory


def state_bytes(optimizer, stage):
    engine = start(optimizer, config(stage), partial(Wide.func, 8, *Wide.args[1:]))
    with uncompiled():
        oracle.advance(engine, range(1))
    return engine.stats()["memory"]["optimizer"]


@pytest.mark.parametrize(
    ("optimizer", "bytes_a_value"), [(whole.muon, 4), (whole.lamb, 8), (whole.torchao, 2)]
)
@pytest.mark.slow
def test_a_rank_holds_its_share_of_the_state_and_at_most_one_tensor_more(
    ranks, optimizer, bytes_a_value
):
    if optimizer is whole.torchao:
        pytest.importorskip("torchao")
    matrices, held = 16 * 13 * 512 * bytes_a_value, ranks.run(4, state_bytes, optimizer, 1)
    assert matrices < sum(held) < 1.4 * matrices  # the vectors, and scales and tables
    assert max(held) <= sum(held) / 4 + matrices / 16


# The plan


@st.composite
def clusters(draw):
    per_node, nodes = draw(st.sampled_from([1, 2, 4])), draw(st.integers(1, 3))
    size, hpz = per_node * nodes, draw(st.sampled_from([1, min(2, per_node)]))
    spans = []
    for sizes in draw(st.lists(st.lists(st.integers(1, 3000), min_size=1), min_size=1, max_size=4)):
        offsets, numel = plan_layout(sizes, size)
        spans += [Span(offset, length, numel) for offset, length in zip(offsets, sizes)]
    return spans, [plan_hops(rank, size, per_node, hpz) for rank in range(size)]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(clusters())
def test_owners_are_balanced_and_every_message_has_its_two_ends(cluster):
    spans, chains = cluster
    assigned = assign_owners(spans, chains[0])
    assert assigned == assign_owners(spans, chains[-1])
    loads, sent = [0] * len(chains), dict.fromkeys(range(len(chains[0])), 0)
    for span, (shard, _) in zip(spans, assigned):
        loads[shard] += span.numel
        routes = [plan_route(span, shard, hops) for hops in chains]
        assert routes[owners(chains[0])[shard]].reach == range(span.numel)
        assert sum(len(route.piece) for route in routes) == span.numel
        sends, receives = set(), set()
        for rank, (route, hops) in enumerate(zip(routes, chains)):
            for depth, hop in enumerate(hops):
                sends |= {
                    (rank, hop.ranks[to], part) for to, part in route.passes_on.get(depth, ())
                }
                receives |= {
                    (hop.ranks[of], rank, part) for of, part in route.collects.get(depth, ())
                }
                sent[depth] += sum(len(part) for _, part in route.passes_on.get(depth, ()))
        assert sends == receives
    assert loads[0] > 0
    assert max(loads) <= sum(loads) / len(loads) + max(span.numel for span in spans)
    assert sent == dict(values_crossing(spans, assigned, chains[0]))


def test_a_tensor_stays_where_it_lies_if_there_is_room():
    hops = plan_hops(0, 4, 2)
    in_shards = [Span(128 * shard, 128, 512) for shard in (2, 0, 3, 1)]
    assert [owner.shard for owner in assign_owners(in_shards, hops)] == [2, 0, 3, 1]
    # Shards 1 and 3 are one node's. Twice the same tensor goes to both, and never crosses nodes.
    twice = [Span(128, 128, 512), Span(0, 128, 512)] * 2
    assert values_crossing(twice, assign_owners(twice, hops), hops) == {0: 256, 1: 0}


# Several optimizers


def with_schedulers(model):
    parts = whole.muon(model).optimizers
    return parts, [
        torch.optim.lr_scheduler.StepLR(each, 1, 0.5 + 0.2 * n) for n, each in enumerate(parts)
    ]


def train_with_lists(folder):
    def begin():
        model = oracle.build(Wide, 0)
        optimizers, schedulers = with_schedulers(model)
        given = {"optimizer": optimizers, "lr_scheduler": schedulers}
        return zeropp.initialize(model=model, config=config(3), **given)[0], optimizers

    (engine, optimizers), shadow, calls = begin(), Shadow(whole.muon), []
    optimizers[0].register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
    for step in range(4):
        shadow.follow(engine, [step])
        for group, decay in zip(shadow.optimizer.param_groups, (0.5, 0.7)):
            group["lr"] *= decay
        if step == 1:
            engine.save_checkpoint(folder)
            engine, _ = begin()
            engine.load_checkpoint(folder)
        elif step == 2:
            engine.optimizer.state.clear()
            engine.optimizer.load_state_dict(copy.deepcopy(shadow.optimizer.state_dict()))
    assert calls == optimizers[:1] * 2
    assert engine.lr_scheduler.get_last_lr() == pytest.approx([0.02 * 0.5**4, 0.01 * 0.7**4])
    engine.backward(engine(oracle.draw(engine.module, 0, 0)))
    for each in engine.optimizer.optimizer.optimizers:  # as a script with two optimizers does
        each.step()
    assert engine.global_steps == 5


@pytest.mark.slow
def test_lists_of_optimizers_and_schedulers_act_as_one(ranks, tmp_path):
    ranks.run(2, train_with_lists, tmp_path)


def test_optimizers_in_a_list_may_not_share_parameters():
    model = Stack()
    with pytest.raises(UsageError, match="Optimizers 0 and 1 of the list share 2 parameters"):
        zeropp.CombinedOptimizer([oracle.sgd(model), oracle.sgd(model.head)])
    with pytest.raises(UsageError, match=r"must hold torch optimizers, not \['Parameter'"):
        zeropp.CombinedOptimizer(model.parameters())
