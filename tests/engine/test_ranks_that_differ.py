"""What it costs at stage 3 when ranks take different paths. test_drawn_paths.py checks results."""

import sys
import time
from unittest import mock

import oracle
import paths
import pytest
import torch
import torch.distributed as dist
from paths import of_paths
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeropp
from zeropp.comm import ballots
from zeropp.errors import RankError, UsageError
from zeropp.integrations import lockstep
from zeropp.runtime.sequence_parallel.ulysses_sp import TiledMLP
from zeropp.training import mover, routine, unit

pytestmark = pytest.mark.slow

TRUNK = ["call 0", "call 1", "call 2", "call 3"]
BOTH = ["call 4", "call 5", *TRUNK]


def costs(program):
    """For each micro-batch: the buckets that were pulled, and the bytes sent by collectives."""
    engine, player = paths.start(program)
    rows = []
    for batch in program.batches:
        sent = engine.stats()["bytes_inside_node"]
        with mock.patch.object(unit, "pull_weights", wraps=unit.pull_weights) as pull:
            paths.train(engine, player, [batch])
        rows.append((pull.call_count, engine.stats()["bytes_inside_node"] - sent))
    engine.destroy()
    return rows


def pulls(ranks, program):
    by_rank = ranks.run(program.ranks, costs, program)
    return [sum(row[0] for row in rows) for rows in zip(*by_rank)]


def test_a_path_that_appears_late_is_pulled_once_and_then_joins_the_routine(ranks):
    program = of_paths(
        *[(TRUNK, TRUNK)] * 2, (TRUNK, BOTH), (BOTH, TRUNK), (TRUNK, TRUNK), (BOTH, BOTH)
    )
    paths.check(ranks, {"late": program})
    counts = pulls(ranks, program)
    assert counts[2] > 0 and counts[:2] + counts[3:] == [0] * 5


def read_unsummed_gradient(program):
    engine, player = paths.start(program)
    paths.train(engine, player, program.batches[:-1])
    engine.backward(player.loss(program.batches[-1]))
    grad = zeropp.utils.safe_get_full_grad(player.model.head.bias).cpu()
    dist.barrier()
    engine.destroy()
    return grad


@pytest.mark.parametrize("alike_before", [0, 2])
def test_ranks_part_and_meet_again_in_passes_that_send_nothing(ranks, alike_before):
    """Each rank holds all the weights, so no gather shows a waiting peer that it has gone past."""
    steps = *[(TRUNK[:1], TRUNK[:1])] * alike_before, (TRUNK[:2], TRUNK[:1])
    program = of_paths(*steps, accumulation=4, ours={"ranks_per_node": 1, "shard_size": 1})
    model, _ = paths.build(program)
    players = [paths.Player(rank, model, None) for rank in range(2)]
    for batch in program.batches:
        (sum(player.loss(batch) for player in players) / 2 / 4).backward()
    for grad in ranks.run(2, read_unsummed_gradient, program):
        torch.testing.assert_close(grad, model.head.bias.grad)


def test_layers_that_are_dropped_from_the_first_step_on_are_never_pulled(ranks):
    steps = [(TRUNK[:2], TRUNK[1:]), (TRUNK[::2], TRUNK), ([], TRUNK[3:]), (TRUNK, TRUNK[:1])]
    paths.check(ranks, {"dropped": of_paths(*steps)})
    assert pulls(ranks, of_paths(*steps)) == [0] * 4


def test_ranks_that_change_their_path_alike_neither_pull_nor_gather_a_union(ranks):
    steps = [(path, path) for path in (BOTH, BOTH, TRUNK, TRUNK, TRUNK[::-1], BOTH, BOTH)]
    rows = ranks.run(2, costs, of_paths(*steps))[0]
    assert [row[0] for row in rows] == [0] * 7
    assert rows[3][1] < rows[1][1] == rows[6][1]


def costs_with_quick_reviews(program):
    with mock.patch.object(routine, "_REVIEW_EVERY", 2):
        return costs(program)


def test_a_path_that_no_rank_takes_any_more_leaves_the_routine(ranks):
    steps = [(TRUNK, TRUNK)] * 2 + [(TRUNK, BOTH)] * 2 + [(TRUNK, TRUNK)] * 7
    sent = [row[1] for row in ranks.run(2, costs_with_quick_reviews, of_paths(*steps))[0]]
    assert sent[4] > sent[1] == sent[-1]


def test_a_collective_of_the_script_may_follow_skipped_units(ranks):
    skips, calls = ["meet", "call 3"], ["call 0", "call 1", "call 2", "meet", "call 3"]
    program = of_paths((calls, calls), (skips, calls), (calls, skips), (skips, calls))
    paths.check(ranks, {"meet": program})
    assert pulls(ranks, program) == [0] * 4


def most_waiting_and_warnings(program):
    engine, player = paths.start(program)
    model, waiting = engine._runtime.model, []

    def count(*_):
        waiting.append(sum(bool(each.arrived) for each in model.gradients))

    for number in range(paths.BLOCKS):
        player.model.block(number).register_full_backward_pre_hook(count)
    with mock.patch.object(zeropp.log, "warn_once") as warn:
        paths.train(engine, player, program.batches)
    return max(waiting), {call.args[0] for call in warn.call_args_list}


def test_gradients_off_the_routine_are_bounded_and_the_bound_is_named(ranks):
    steps = (["call 0"], ["call 0"]), (["call 0"], BOTH)
    bounded = of_paths(*steps, zero={"stage3_max_live_parameters": 800})
    paths.check(ranks, {"bounded": bounded})
    most, warnings = ranks.run(2, most_waiting_and_warnings, bounded)[1]
    unbounded, no_warnings = ranks.run(2, most_waiting_and_warnings, of_paths(*steps))[1]
    assert most <= 3 < unbounded
    assert any("stage3_max_live_parameters (800)" in text for text in warnings - no_warnings)


def evaluate_alone_then_together(zero, ours):
    program = of_paths((TRUNK, BOTH), (BOTH, BOTH), zero=zero, ours=ours, frozen=("trunk.1",))
    engine, player = paths.start(program)
    paths.train(engine, player, program.batches)
    x = torch.ones(2, paths.WIDTH, device=engine.device)
    with torch.no_grad():
        alone = engine(x, BOTH).item() if dist.get_rank() == 0 else None
        dist.barrier()
        return alone, engine(x, BOTH).item()


@pytest.mark.parametrize(
    "zero, ours",
    [
        ({"zero_quantized_weights": True, "zero_quantized_nontrainable_weights": True}, {}),
        ({}, {"ranks_per_node": 1, "weight_delta_bits": 4}),
    ],
    ids=["quantized", "deltas"],
)
def test_a_lone_forward_sees_the_same_codes_as_a_gather(ranks, zero, ours):
    alone, together = ranks.run(2, evaluate_alone_then_together, zero, ours)[0]
    assert alone == together


def edit_in_a_lone_forward():
    engine, player = paths.start(of_paths((TRUNK, TRUNK)))
    norm = player.model.trunk[1].norm

    def edit(*_):
        norm.weight.data.add_(1)

    norm.register_forward_hook(edit)
    if dist.get_rank() == 0:
        with torch.no_grad(), pytest.raises(UsageError, match="trunk.1 edits its weights"):
            engine(player.rows(), TRUNK)
    dist.barrier()
    return zeropp.utils.safe_get_full_fp32_param(norm.weight).tolist()


def test_an_edit_in_a_lone_forward_is_refused_and_changes_nothing(ranks):
    assert ranks.run(2, edit_in_a_lone_forward) == [[1.0] * paths.WIDTH] * 2


def train_through_two_engines(steps):
    """The first model's output is the second's input, as with a generator and its critic."""
    models = [paths.build(of_paths(*steps), oracle.device()) for _ in range(2)]
    sharded, ranks = dist.is_initialized(), range(len(steps[0]))
    if sharded:
        config, ranks = oracle.config(3), [dist.get_rank()]
        engines = [zeropp.initialize(model=m, optimizer=o, config=config)[0] for m, o in models]
    x = torch.ones(2, paths.WIDTH, device=oracle.device())
    for step in steps:
        for rank in ranks:
            loss = models[1][0](x * models[0][0](x + rank, step[rank]), step[rank])
            engines[0].backward(loss) if sharded else (loss / len(ranks)).backward()
        for stepped in engines if sharded else [optimizer for _, optimizer in models]:
            stepped.step()
            stepped.zero_grad()
    return [{k: v.cpu().clone() for k, v in model.state_dict().items()} for model, _ in models]


def test_paths_may_differ_in_a_backward_through_two_engines(ranks):
    steps = [(TRUNK, TRUNK), (TRUNK[3:], TRUNK), (BOTH, TRUNK[2:]), (TRUNK, BOTH), ([], BOTH)]
    for weights in ranks.run(2, train_through_two_engines, steps):
        torch.testing.assert_close(weights, train_through_two_engines(steps), rtol=0, atol=2e-5)


def read_in_a_hook_of_rank_0(program):
    engine, player = paths.start(program)
    norms = []
    if dist.get_rank() == 0:
        weight = player.model.trunk[0].up.weight
        weight.register_post_accumulate_grad_hook(lambda param: norms.append(param.norm().item()))
    for batch in program.batches:
        player.loss(batch).backward()
        engine.step()
    return norms, {name: weight.cpu() for name, weight in engine.named_weights()}


def test_one_rank_may_read_a_weight_in_a_hook_that_ends_a_plain_backward(ranks):
    program = of_paths((TRUNK, TRUNK), (TRUNK, TRUNK), ours={"timeout_seconds": 20})
    norms, weights = ranks.run(2, read_in_a_hook_of_rank_0, program)[0]
    assert norms[0] == pytest.approx(paths.build(program)[0].trunk[0].up.weight.norm().item())
    torch.testing.assert_close(weights, paths.play_plainly(program)[1], rtol=0, atol=2e-5)


def train_with_a_barrier_before_the_head(program):
    engine, player = paths.start(program)
    player.model.head.register_forward_pre_hook(lambda *_: dist.barrier())
    paths.train(engine, player, program.batches)
    return {name: weight.cpu() for name, weight in engine.named_weights()}


def test_a_barrier_may_follow_skipped_units(ranks):
    program = of_paths((TRUNK, TRUNK), (TRUNK[:1], TRUNK), ours={"timeout_seconds": 20})
    for weights in ranks.run(2, train_with_a_barrier_before_the_head, program):
        torch.testing.assert_close(weights, paths.play_plainly(program)[1], rtol=0, atol=2e-5)


def pulls_when_rank_1_is_slow():
    """It is slow in a first pass, in one that leaves the routine, and before an evaluation."""
    program = of_paths((BOTH, BOTH), (BOTH[::-1], BOTH[::-1]))
    with mock.patch.object(mover, "_PULLED_PER_SECOND", 1):  # as if the model were huge
        engine, player = paths.start(program)

    def dawdle(*_):
        time.sleep(0.2 * dist.get_rank())

    player.model.first.register_forward_hook(dawdle)
    spy = mock.patch.object(unit, "pull_weights", wraps=unit.pull_weights)
    with mock.patch.object(ballots, "_PATIENCE", 0.01), spy as pull:
        paths.train(engine, player, program.batches)
        dawdle()
        paths.evaluate(player.model, None, player.rows(), [BOTH])
    return pull.call_count


def test_ranks_that_are_alike_wait_for_a_slow_one_rather_than_pull(ranks):
    assert ranks.run(2, pulls_when_rank_1_is_slow) == [0, 0]


def train_with_tiles_outside_the_forward():
    """Both ranks run them in the first step, and only rank 0 in the second."""
    model, optimizer = paths.build(of_paths((TRUNK, TRUNK)), oracle.device())
    sharded = dist.is_initialized()
    if sharded:
        optimizer = zeropp.initialize(model=model, optimizer=optimizer, config=oracle.config(3))[0]
    for step in range(2):
        for rank in [dist.get_rank()] if sharded else range(2):
            x = torch.arange(18.0, device=oracle.device()).view(3, paths.WIDTH).add(rank).sin()
            loss = model(x, TRUNK)
            if not step * rank:
                loss = loss + TiledMLP.apply(lambda up, x: up(x), model.trunk[0].up, x, 2).mean()
            (loss if sharded else loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.cpu().clone() for name, weight in model.state_dict().items()}


def test_tiles_may_run_outside_the_forward_of_the_model(ranks):
    for weights in ranks.run(2, train_with_tiles_outside_the_forward):
        torch.testing.assert_close(
            weights, train_with_tiles_outside_the_forward(), rtol=0, atol=2e-5
        )


def average_while_the_other_group_is_in_its_last_forward():
    ours = {"ranks_per_node": 2, "local_steps": {"every": 5}}
    program = of_paths(*[[TRUNK] * 4] * 2, ours=ours)
    engine, player = paths.start(program)
    paths.train(engine, player, program.batches[:1])
    time.sleep(0.7 * (dist.get_rank() == 0))
    paths.train(engine, player, program.batches[1:])
    return {name: weight.cpu() for name, weight in engine.named_weights()}


@pytest.mark.slow
def test_with_local_steps_a_group_waits_for_a_slower_one(ranks):
    weights = ranks.run(4, average_while_the_other_group_is_in_its_last_forward)
    torch.testing.assert_close(weights[0], weights[3], rtol=0, atol=0)


def edit_alone_what_all_have_read():
    program = of_paths((TRUNK, TRUNK), ours={"timeout_seconds": 20})
    engine, player = paths.start(program)
    weight = player.model.trunk[0].up.weight
    weight.norm()
    with pytest.raises(RankError, match="rank 1: waiting to .*trunk.0.up.weight"):
        if dist.get_rank() == 1:
            weight.data[0].zero_()
        paths.train(engine, player, program.batches)


@pytest.mark.slow
def test_a_lone_edit_through_a_view_of_a_weight_that_all_have_read_is_refused(ranks):
    ranks.run(2, edit_alone_what_all_have_read)
    ranks.stop()


def train_with_backward_inside_the_forward(program):
    engine, player = paths.start(program)
    forward = player.model.forward
    player.model.forward = lambda *inputs: forward(*inputs).backward()
    for batch in program.batches:
        engine(player.rows(), batch.turns[player.rank].forwards[0])
        engine.step()
    return {name: weight.cpu() for name, weight in engine.named_weights()}


def test_paths_may_differ_when_the_backward_is_inside_the_forward(ranks):
    steps = (TRUNK, TRUNK), (TRUNK[2:], TRUNK), (BOTH, TRUNK[:1]), (TRUNK[::-1], BOTH), ([], BOTH)
    for program in of_paths(*steps), of_paths(*steps[2:]):
        for weights in ranks.run(2, train_with_backward_inside_the_forward, program):
            torch.testing.assert_close(weights, paths.play_plainly(program)[1], rtol=0, atol=2e-5)


class Shallower(nn.Module):
    """Rank 1 leaves out the last layers, so it helps to reduce them before it has any gradient."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, rank, reenters=False):
        x = torch.linspace(-1, rank, 8, device=oracle.device(), requires_grad=True)
        x = x.to(self.layers[0].bias.dtype)
        for layer in self.layers[: 4 - 2 * rank]:
            x = checkpoint(layer, x, use_reentrant=True) if reenters else layer(x)
        return x.float().sum()


def gradients_of_the_scripts_own_backward(how):
    settings = oracle.config(3, zero={"stage3_param_persistence_threshold": 0})
    settings["fp16"] = {"enabled": how == "scaled", "loss_scale": 64}
    engine = oracle.start(Shallower, settings, oracle.sgd)
    params = list(engine.parameters())
    for _ in range(1 if how == "scaled" else 3):
        for param in params:
            param.grad = None
        loss = engine(dist.get_rank(), reenters=how == "reentrant")
        engine._runtime.scale(loss).backward(inputs=params if how == "inputs" else None)
    return [zeropp.utils.safe_get_full_grad(param).cpu() for param in params]


@pytest.mark.parametrize("how", ["plain", "inputs", "reentrant", "scaled"])
def test_a_rank_whose_first_gradient_comes_late_keeps_its_peers_earlier_ones(ranks, how):
    model = oracle.build(Shallower, 0).to(oracle.device())
    ((model(0) + model(1)) / 2).backward()
    expected, margin = [p.grad.cpu() for p in model.parameters()], 2e-3 if how == "scaled" else 1e-6
    for found in ranks.run(2, gradients_of_the_scripts_own_backward, how):
        torch.testing.assert_close(found, expected, rtol=0, atol=margin)


@torch.no_grad()
def generate_as_transformers_does(blocks):
    """Return the numbers of forwards and pulls. The first move prefetches two blocks."""
    generation = mock.Mock(is_fsdp_managed_module=lambda _: False)
    with mock.patch.object(mover, "_LEAST_PATIENCE", 100):
        engine, player = paths.start(of_paths((TRUNK, TRUNK)))
    with (
        mock.patch.dict(sys.modules, {"transformers.generation.utils": generation}),
        mock.patch.object(ballots, "_PATIENCE", 100),
        mock.patch.object(unit, "pull_weights", wraps=unit.pull_weights) as pull,
    ):
        tokens = 0
        while lockstep._goes_on(None, player.model, tokens >= 2 + 4 * dist.get_rank(), True, None):
            engine(player.rows(), TRUNK[:blocks])
            tokens += 1
        dist.barrier()
    return tokens, pull.call_count


@pytest.mark.parametrize("blocks", [2, 4])
def test_a_rank_that_has_finished_generating_stays_for_the_gathers(ranks, blocks):
    assert ranks.run(2, generate_as_transformers_does, blocks) == [(2, 0), (6, 0)]
