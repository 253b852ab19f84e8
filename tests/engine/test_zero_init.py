"""Building under `zero.Init`."""

import copy
import gc
import pickle
import re
from pathlib import Path

import oracle
import pytest
import torch
from oracle import Stack, config, sgd
from staging import separate_host_memory
from torch import nn

import zeropp
from zeropp.state.parameter import mark_sharded
from zeropp.zero import GatheredParameters, Init


class Initialised(Stack):
    """A parent that initialises its children again, in all the usual ways."""

    def __init__(self):
        super().__init__()
        self.copied = nn.Transformer(8, 2, 2, 1, 16, batch_first=True).requires_grad_(False)
        self.head.weight = self.embed.weight
        held = [block.down.bias.data for block in self.blocks]
        for block in self.blocks:
            nn.init.trunc_normal_(block.up.weight, std=block.up.weight.shape[1] ** -0.5)
            block.down.weight.data.normal_(0, 0.1)
            block.norm.bias.data = torch.randn(13)
        with torch.no_grad():
            self.blocks[2].up.bias.copy_(self.blocks[0].up.bias)
        for bias in held:
            bias.fill_(0.5)


def with_adapter(model):
    torch.manual_seed(5)
    model.head = nn.Sequential(model.head, nn.Linear(17, 17))
    return model


def build_and_train(stage, existing):
    torch.manual_seed(torch.distributed.get_rank())
    if existing:
        model = Initialised()
        Init(module=model)
    else:
        with Init(config_dict_or_path={"train_batch_size": "auto", "bf16": {"enabled": "auto"}}):
            model = Initialised()
    assert all(p.untyped_storage().nbytes() == 0 < p.numel() for p in model.parameters())
    model = with_adapter(model)
    engine = zeropp.initialize(model=model, optimizer=sgd(model), config=config(stage))[0]
    return oracle.weights(engine), oracle.advance(engine, range(2)), oracle.weights(engine)


@pytest.mark.parametrize(("stage", "existing"), [(3, False), (3, True), (2, False)])
@pytest.mark.slow
def test_values_are_those_of_a_plain_build_and_adapters_are_adopted(ranks, stage, existing):
    def make():
        return with_adapter(Initialised())

    for initial, *trained in ranks.run(2, build_and_train, stage, existing):
        torch.testing.assert_close(
            initial, dict(oracle.build(make, 0).named_parameters()), rtol=0, atol=0
        )
        oracle.assert_same([trained], oracle.train_plain(make, 2, config(stage), sgd, steps=2))


def load_on_one_rank():
    for _ in range(torch.distributed.get_rank()):  # as a build that failed on one rank does
        mark_sharded(nn.Parameter(), torch.Size())
    torch.manual_seed(0)
    with Init(dtype=torch.bfloat16):
        model = Stack()
    model.head.weight._is_hf_initialized = True
    with GatheredParameters(model.head.parameters(), modifier_rank=1):
        if torch.distributed.get_rank() == 1:
            model.head.weight.data.fill_(2.0)
            model.embed.weight.data.fill_(3.0)  # which was not gathered
    assert (
        model.head.weight._is_hf_initialized
        and model.embed.weight.ds_status.name == "NOT_AVAILABLE"
    )
    engine = zeropp.initialize(model=model, config=config(3))[0]
    with torch.no_grad():
        return engine(oracle.draw(model, 0, 0)).item(), oracle.weights(engine)


def test_one_rank_loads_weights_into_an_engine_for_inference(ranks):
    model = oracle.build(Stack, 0).to(oracle.device(), torch.bfloat16)
    model.head.weight.data.fill_(2.0)
    model.embed.weight.data.fill_(3.0)
    for loss, weights in ranks.run(2, load_on_one_rank):
        assert loss == model(oracle.draw(model, 0, 0)).item()
        torch.testing.assert_close(
            weights, {n: p.float().cpu() for n, p in model.named_parameters()}
        )


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_of_building_a_gigabyte():
    with Init():
        nn.Linear(2, 2)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    with Init():
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(16)))
    assert sum(p.ds_numel for p in model.parameters()) * 4 > 2**30
    return megabytes("VmHWM") - before


@pytest.mark.slow
def test_a_gigabyte_on_4_ranks_adds_under_450_mb_to_each(ranks):
    peaks = ranks.run(4, peak_of_building_a_gigabyte)
    print(f"peak MB added a rank: {peaks}")
    assert max(peaks) < 450


class KeptInGarbage(nn.Module):
    """Leaves a view of one weight, and a whole layer, in a cycle that only one rank collects."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        cycle = [self.first.weight.data, nn.Linear(3, 3)]
        cycle.append(cycle)
        del cycle
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
            gc.collect()
        self.rest = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def build_beside_garbage():
    torch.manual_seed(0)
    gc.disable()
    try:
        with Init():
            model = KeptInGarbage()
    finally:
        gc.enable()
    return oracle.weights(zeropp.initialize(model=model, config=config(3))[0])


def test_the_garbage_collector_does_not_decide_the_order_of_collectives(ranks):
    expected = dict(oracle.build(KeptInGarbage, 0).named_parameters())
    for weights in ranks.run(2, build_beside_garbage):
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def edit_as_a_loader_does(model, rank):
    torch.manual_seed(1)
    block = model.blocks[0]
    with GatheredParameters(block.parameters(), modifier_rank=1), torch.no_grad():
        assert block.up.weight.shape == (29, 13)
        if rank == 1:
            nn.init.xavier_uniform_(block.up.weight)
            block.up.bias.add_(pickle.loads(pickle.dumps(block.down.bias)).sum())
            with pytest.raises(RuntimeError, match="must match"):
                block.down.weight.copy_(torch.ones(2, 2))
    return model


def edit_values_that_wait_on_the_device():
    torch.manual_seed(0)
    with separate_host_memory():
        with Init():
            model = Stack()
        edit_as_a_loader_does(model, torch.distributed.get_rank())
    return oracle.weights(zeropp.initialize(model=model, config=config(3))[0])


def test_a_modifier_sees_whole_parameters_that_it_has_not_fetched_yet(ranks):
    expected = dict(edit_as_a_loader_does(oracle.build(Stack, 0), rank=1).named_parameters())
    for weights in ranks.run(2, edit_values_that_wait_on_the_device):
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def with_dtensors(by_fsdp):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial

    mesh = torch.distributed.init_device_mesh(oracle.device().type, (2,))
    with zeropp.zero.Init(enabled=not by_fsdp):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if by_fsdp:
            fully_shard(model[1], mesh=mesh)
        else:
            model[1].weight = nn.Parameter(DTensor.from_local(torch.ones(4, 4), mesh, [Partial()]))
    fix = "Leave out fully_shard" if by_fsdp else "Only Shard"
    with pytest.raises(zeropp.ZeroppError, match=f"1.weight is a DTensor.*{fix}"):
        zeropp.initialize(model=model, optimizer=oracle.adamw(model), config=oracle.config(3))


@pytest.mark.parametrize("by_fsdp", [False, True])
def test_dtensors_that_are_no_tensor_parallelism_are_refused_as_such(ranks, by_fsdp):
    ranks.run(2, with_dtensors, by_fsdp)


def build_and_copy():
    with zeropp.zero.Init():
        model = nn.LayerNorm(4)
    return copy.deepcopy(model).weight.tolist()


def test_ranks_may_have_built_different_models_in_an_earlier_process_group(ranks):
    ranks.run(1, build_and_copy)
    assert ranks.run(2, build_and_copy) == [[1.0] * 4] * 2
