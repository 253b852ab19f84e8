"""Every stage, on any number of ranks, against one plain PyTorch process."""

import os
from functools import partial

import oracle
import pytest
import torch
from oracle import Stack, adamw, check, config, sgd

import zeropp
from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.comm.nccl import NcclGroup, NcclLink
from zeropp.comm.transfer import alone
from zeropp.comm.world import current_world
from zeropp.plan.topology import Hop
from zeropp.state.gradients import Sums
from zeropp.training.unit import UnitState
from zeropp.zero import ZeroParamStatus


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_exact_stages_match_pytorch(ranks, size, stage):
    recompute = [None, "reentrant", "plain"][(size + stage) % 3]
    model = partial(Stack, depth=12, recompute=recompute)
    check(ranks, size, model, config(stage, accumulation=2, clip=0.5), optimizer=adamw, steps=4)
    check(ranks, size, partial(Stack, depth=12, recompute="plain"), config(stage), optimizer=sgd)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_two_hops_match_pytorch(ranks, stage):
    check(ranks, 4, Stack, config(stage, 2, zeropp={"ranks_per_node": 2}), optimizer=sgd)


def gathered_during_training(settings):
    engine = oracle.start(partial(Stack, depth=8), settings)
    blocks, counts, prefetched = engine.module.blocks, [], []
    fetched = (UnitState.FETCHING, UnitState.FETCHED)

    def look(*_):
        counts.append(
            sum(block.up.weight.ds_status is ZeroParamStatus.AVAILABLE for block in blocks)
        )
        prefetched.append(sum(unit.state in fetched for unit in engine._runtime.model.units))

    def look_both_ways(module, args, output):
        look()
        output.register_hook(look)

    for block in blocks:
        block.down.register_forward_hook(look_both_ways)
    oracle.advance(engine, range(2))
    released = [
        (p.untyped_storage().nbytes(), p.data.numel(), p.ds_numel, p.ds_shape)
        for p in blocks[0].up.parameters()
    ]
    return max(counts), max(prefetched), released, engine.stats()["memory"]["weights"]


def test_stage_3_frees_weights_and_prefetches(ranks):
    for most, ahead, released, kept in ranks.run(2, gathered_during_training, config(3)):
        assert (most, ahead) == (1, 2)
        assert released == [(0, 377, 377, (29, 13)), (0, 29, 29, (29,))]
        assert kept == (8 * 1280 + 768) * 4 // 2
    no_budget = config(3, zero={"stage3_prefetch_bucket_size": 0})
    assert ranks.run(2, gathered_during_training, no_budget)[0][1] == 0


def reductions_started_before_the_first_block(stage):
    engine = oracle.start(partial(Stack, depth=6), config(stage))
    model, seen = engine._runtime.model, []

    def look(grad):
        model.mesh.drain()
        seen.append(sum(Sums.TOTAL in gradients.state for gradients in model.gradients))

    engine.module.blocks[0].up.register_forward_hook(
        lambda *call: call[2].register_hook(look) and None
    )
    oracle.advance(engine, range(2))
    return seen


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_reduction_overlaps_backward(ranks, stage):
    assert ranks.run(2, reductions_started_before_the_first_block, stage) == [[5, 5]] * 2


def lone_rank():
    torch.distributed.destroy_process_group()
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    model = oracle.build(Stack, 0)
    engine, optimizer, loader, scheduler = zeropp.initialize(
        model=model, optimizer=adamw(model), config=config(3)
    )
    assert (optimizer, loader, scheduler) == (engine.optimizer, None, None)
    return oracle.advance(engine, range(3)), oracle.weights(engine)


def test_one_rank_needs_no_launcher(ranks):
    results = ranks.run(1, lone_rank)
    ranks.stop()
    oracle.assert_same(results, oracle.train_plain(Stack, 1, config(3)))


def call_each_collective_alone():
    """One GPU has no hops, so this is the only way for it to reach NCCL's collectives."""
    mesh, hop = Mesh.of_hosts(current_world()), Hop(range(1), 0, crosses_nodes=False)
    link = NcclLink(
        hop, range(1), mesh.control, mesh.world.pool, NcclGroup.of_hop(hop, mesh.grid, 60)
    )
    values = torch.arange(8.0, device=mesh.world.device)

    def job():
        alone(link.all_gather(values, values.chunk(link.hop.size)[link.hop.position]))
        link.broadcast(values, 0)
        return alone(link.reduce_scatter(values))[0]

    return mesh.run(Action.START(), job).tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="NCCL needs a GPU")
def test_the_backend_accepts_each_collective_on_one_rank(ranks):
    assert ranks.run(1, call_each_collective_alone) == [list(range(8))]
