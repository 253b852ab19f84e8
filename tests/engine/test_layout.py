"""Properties of the layout, the hops and the choice of units."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Stack, config
from torch import nn
from user_models import Routed, Tied

from zeropp.comm.pool import Pool
from zeropp.config import load_config
from zeropp.errors import ConfigError
from zeropp.formats import QUANT_GROUP
from zeropp.plan.bucket import plan_layout
from zeropp.plan.layout import Slot, cut_pieces
from zeropp.plan.topology import own_range, plan_hops
from zeropp.plan.units import plan_units

quick = settings(max_examples=60, derandomize=True, deadline=None)


@quick
@given(st.lists(st.integers(0, 700), max_size=8), st.integers(1, 4), st.integers(1, 4))
def test_the_ranks_pieces_tile_every_tensor_once(sizes, nodes, per_node):
    size = nodes * per_node
    layout = plan_layout(sizes, size)
    assert all(offset % QUANT_GROUP == 0 for offset in layout.offsets)
    slots = [Slot(str(i), None, torch.Size([n]), layout.offsets[i]) for i, n in enumerate(sizes)]
    covered = {slot: torch.zeros(slot.numel) for slot in slots}
    for rank in range(size):
        shard = own_range(layout.numel, plan_hops(rank, size, per_node))
        node, local = divmod(rank, per_node)
        assert len(shard) % QUANT_GROUP == 0 and shard.start == (local * nodes + node) * len(shard)
        for piece in cut_pieces(slots, shard):
            assert shard.start + piece.offset == piece.slot.offset + piece.start
            covered[piece.slot].view(-1)[piece.start :][: piece.length].add_(1)
    assert all((counts == 1).all() for counts in covered.values())


@quick
@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([1, 2, 4, 8]), st.sampled_from([8, 24]))
def test_members_of_a_hop_agree_on_it_and_know_if_it_crosses_nodes(per_node, hpz, size):
    chains = [plan_hops(rank, size, per_node, hpz) for rank in range(size)]
    for rank, chain in enumerate(chains):
        for depth, hop in enumerate(chain):
            assert hop.ranks[hop.position] == rank
            assert all(chains[member][depth].ranks == hop.ranks for member in hop.ranks)
            assert hop.crosses_nodes == (len({member // per_node for member in hop.ranks}) > 1)


def test_hpz_groups_may_not_straddle_nodes():
    with pytest.raises(ConfigError, match=r"\[1, 3, 6\]"):
        plan_hops(0, 6, 3, 2)


def units(model, **zero):
    plans = plan_units(model, load_config(config(3, zero=zero), 1))
    return {plan.name: sum(param.numel() for param in plan.params) for plan in plans}


def test_units_are_blocks_merged_when_small_and_split_when_large():
    assert units(Stack()) == {
        "the root module": 459,
        "blocks.0": 822,
        "blocks.1": 822,
        "blocks.2": 822,
    }
    merged = units(Stack(), stage3_param_persistence_threshold=1000)
    assert merged == {"the root module": 459, "blocks.0 to blocks.1": 1644, "blocks.2": 822}
    assert units(Stack(1), max_live_parameters=500)["blocks.0.up"] == 406
    assert units(Routed(), max_live_parameters=500)["blocks.0"] == 4 * 822
    assert units(Tied())["the root module"] == 17 * 13 + 17 + 406


def test_a_large_model_with_no_list_is_split_along_its_children():
    model = nn.Module()
    model.first, model.second = (nn.Linear(4000, 4000, device="meta") for _ in range(2))
    assert list(units(model)) == ["the root module", "first", "second"]


def test_the_pool_reuses_a_buffer_only_once_nothing_refers_to_it():
    pool = Pool(torch.device("cpu"))
    view = pool.take(1000, torch.float32)[10:20]
    address = view.untyped_storage().data_ptr()
    other = pool.take(1000, torch.float32)
    assert other.data_ptr() != address
    del view
    assert pool.take(900, torch.float32).data_ptr() == address
