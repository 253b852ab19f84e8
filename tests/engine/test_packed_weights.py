"""Frozen weights of bitsandbytes, torchao and odd dtypes: sharded as bytes, and never changed."""

import copy
import gc
import weakref
from functools import partial

import oracle
import packed_models as models
import pytest
import torch
from oracle import LOCO, config
from packed_models import Model, base_bits, four_bit
from ranks import Log
from staging import separate_host_memory
from torch import nn

import zeropp
from zeropp.errors import UsageError

pytest.importorskip("bitsandbytes")

CPU = {"device": "cpu"}
LOSSY = LOCO | {"zero_quantized_weights": True, "zero_quantized_nontrainable_weights": True}


def train(make, settings):
    with separate_host_memory():
        engine = oracle.start(make, settings, oracle.sgd)
    norms = oracle.advance(engine, range(2))
    return norms, models.trained_weights(engine), base_bits(engine.module)


def check(ranks, size, make, settings, plain=None):
    """Each rank builds other weights, and must train with rank 0's codes and scales."""
    plain = plain or make
    norms, weights = oracle.train_plain(plain, size, settings, oracle.sgd, steps=2)
    for found in ranks.run(size, train, make, settings):
        oracle.assert_same([found[:2]], (norms, {name: weights[name] for name in found[1]}))
        assert found[2] == base_bits(oracle.build(plain, 0))


@pytest.mark.parametrize(
    ("size", "recompute", "settings"),
    [
        (2, None, config(0)),
        (2, None, config(2)),
        (2, None, config(3, 2)),
        (2, "reentrant", config(3, zero={"offload_param": CPU, "offload_optimizer": CPU})),
        (3, "plain", config(3)),
        (4, None, config(3, zero={"zero_hpz_partition_size": 2})),
        (1, None, config(3)),
    ],
)
@pytest.mark.slow
def test_training_matches_pytorch(ranks, size, recompute, settings):
    check(ranks, size, partial(Model, recompute=recompute), settings)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.slow
def test_torchao_weights_stay_quantized(ranks, stage):
    pytest.importorskip("torchao")
    check(ranks, 2, partial(Model, models.TORCHAO), config(stage))


def test_weights_that_are_not_yet_quantized_become_so(ranks):
    late = [partial(make, quantize=False) for make in (four_bit, models.eight_bit)]
    plain = partial(Model, [four_bit, models.eight_bit])
    check(ranks, 2, partial(Model, late), config(3), plain)


def with_cast_biases():
    model = Model([partial(four_bit, compute=torch.bfloat16)] * 2)
    model.blocks[0].base.bias.requires_grad_()
    return model


def biases_in_fp32(stage):
    engine = oracle.start(with_cast_biases, config(stage), oracle.sgd)
    return oracle.advance(engine, range(2))[0], {p.dtype for p in engine.module.parameters()}


@pytest.mark.parametrize("stage", [2, 3])
def test_a_layer_may_cast_its_bias(ranks, stage):
    # Plain PyTorch keeps the bias in bf16 from then on, so only the first gradient is the same.
    norms, _ = oracle.train_plain(with_cast_biases, 1, config(stage), oracle.sgd, steps=1)
    ((norm, dtypes),) = ranks.run(1, biases_in_fp32, stage)
    assert norm == pytest.approx(norms[0], rel=1e-4)
    assert dtypes == {torch.float32, torch.uint8}


def bits_in_forward(settings):
    with separate_host_memory():
        engine = oracle.start(Model, settings)
    oracle.advance(engine, range(1))
    before, seen = engine.stats(), {}

    def look(block, *_):
        bound = models.base_tensors(engine.module)
        prefix = f"{list(engine.module.blocks).index(block)}."
        seen.update({name: models.bits(t.data) for name, t in bound if name.startswith(prefix)})

    for block in engine.module.blocks:
        block.register_forward_pre_hook(look)
    oracle.advance(engine, range(1, 2))
    after = engine.stats()
    del after["memory"]["buffers"]
    sent = [after[key] - before[key] for key in ("bytes_inside_node", "bytes_across_nodes")]
    return seen, after["memory"], sent


@pytest.mark.parametrize(
    ("stage", "zero", "ours", "precision"),
    [
        (3, LOSSY, {}, {"bf16": {"enabled": True}}),
        (3, LOCO, {"weight_delta_bits": 4}, {"fp16": {"enabled": True, "loss_scale": 8}}),
        (2, {}, {}, {"bf16": {"enabled": True}}),
    ],
)
@pytest.mark.slow
def test_no_cast_or_codec_touches_them_and_the_estimate_holds(ranks, stage, zero, ours, precision):
    settings = config(stage, zero=zero, zeropp={"ranks_per_node": 2} | ours, **precision)
    model = oracle.build(Model, 0)
    assert model.blocks[1].base.weight.isnan().any()
    planned = oracle.estimate(model, settings, nodes=2, ranks_per_node=2)
    for seen, memory, sent in ranks.run(4, bits_in_forward, settings):
        assert seen == base_bits(model)
        assert memory == planned.memory
        assert sent == [planned.bytes_inside_node, planned.bytes_across_nodes]


def measure(base, recompute):
    """In blocks: what is left of the model as it was built, and the most that is gathered."""
    model = Model([base] * 12, recompute)
    large = [t for _, t in models.base_tensors(model) if t.nbytes >= 256 and t.numel() > 64]
    built = [weakref.ref(tensor.untyped_storage()) for tensor in large]
    del large
    engine = zeropp.initialize(model=model, optimizer=oracle.sgd(model), config=config(3))[0]
    with models.gathered_bytes() as sizes:
        oracle.advance(engine, range(2))
    gc.collect()
    return sum(storage() is not None for storage in built), max(sizes) / min(sizes)


@pytest.mark.parametrize("recompute", [None, "plain", "reentrant"])
@pytest.mark.parametrize("base", [four_bit, models.eight_bit, models.TORCHAO[-1]])
@pytest.mark.slow
def test_only_the_blocks_in_flight_are_ever_whole(ranks, base, recompute):
    if base in models.TORCHAO:
        pytest.importorskip("torchao")
    for left, peak in ranks.run(2, measure, base, recompute):
        assert left == 0
        assert peak <= 4  # one that runs, two prefetched, and one whose job has yet to be dropped


class Frozen(Model):
    """No block saves a tensor for backward, so only the 4-bit layers show how far it has come."""

    def __init__(self):
        super().__init__([])
        self.blocks.extend(four_bit().requires_grad_(False) for _ in range(12))


def backward_twice():
    engine = oracle.start(Frozen, config(3), oracle.sgd)
    with models.gathered_bytes() as sizes:
        loss = engine(oracle.draw(engine.module, 0, 0))
        engine.backward(loss, retain_graph=True)
        engine.backward(loss)
    engine.step()
    return engine.get_global_grad_norm(), max(sizes) / min(sizes)


def test_backward_releases_layers_that_save_nothing(ranks):
    norms, _ = oracle.train_plain(Frozen, 1, config(3), oracle.sgd, steps=1)
    for norm, peak in ranks.run(2, backward_twice):
        assert norm == pytest.approx(2 * norms[0], rel=1e-4)
        assert peak <= 4


def initialize_at(stages, bases, under_init):
    with zeropp.zero.Init(enabled=under_init):
        model = oracle.build(partial(Model, bases), 0)
        for block in model.blocks:  # as a loader assigns each weight once it is quantized
            if hasattr(block.base, "weight"):
                block.base.weight = block.base.weight
    emptied = [hasattr(next(block.base.parameters()), "ds_status") for block in model.blocks]
    found = []
    for stage in stages:
        optimizer = oracle.sgd(model)
        engine = zeropp.initialize(model=model, optimizer=optimizer, config=config(stage))[0]
        oracle.advance(engine, range(1))
        found.append(base_bits(model))
    return emptied, found


@pytest.mark.parametrize(
    ("stages", "bases", "under_init"),
    [
        ((3, 3, 2, 3), models.MIXED, False),
        ((3, 3, 2, 3), models.TORCHAO, False),
        ((3,), [models.OddDtypes] * 2, True),
        ((2,), [models.OddDtypes] * 2, True),
    ],
)
def test_init_and_earlier_engines_hand_over_every_bit(ranks, stages, bases, under_init):
    if bases is models.TORCHAO:
        pytest.importorskip("torchao")
    expected = base_bits(oracle.build(partial(Model, bases), 0))
    for emptied, found in ranks.run(2, initialize_at, stages, bases, under_init):
        assert emptied == [under_init] * len(bases)
        assert found == [expected] * len(stages)


def edit(model):
    model.blocks[1].base.weight.data.view(torch.uint8)[700] += 1
    model.blocks[0].base.weight.quant_state.absmax.mul_(2)
    model.blocks[5].base.int64[3] += 1


def use_from_a_script():
    engine = oracle.start(Model, config(3))
    model = engine.module.to(oracle.device())
    with zeropp.zero.GatheredParameters(model.parameters(), modifier_rank=1):
        if engine.global_rank == 1:
            edit(model)
    weight = model.blocks[1].base.weight
    assert (type(weight).__name__, weight.dtype, weight.numel()) == (
        "Params4bit",
        torch.bfloat16,
        weight.ds_numel,
    )
    assert zeropp.utils.safe_get_full_fp32_param(weight) is None
    with pytest.raises(UsageError, match="Edit it under GatheredParameters"):
        zeropp.utils.safe_set_full_fp32_param(weight, torch.zeros(weight.ds_shape))
    twin, batch = copy.deepcopy(model), oracle.draw(model, 0, 0)
    assert torch.equal(twin(batch), engine(batch))
    return base_bits(model), base_bits(twin)


def test_a_script_can_edit_move_and_copy_them(ranks):
    model = oracle.build(Model, 0)
    edit(model)
    assert ranks.run(2, use_from_a_script) == [(base_bits(model),) * 2] * 2


def say_what_stays_whole():
    model = Model([partial(four_bit, double=True)])
    model.turned = nn.Parameter(torch.ones(30, 40, dtype=torch.int8).t(), requires_grad=False)
    model.register_buffer("codes", torch.zeros(2**19, dtype=torch.int32))
    with Log() as log:
        zeropp.initialize(model=model, optimizer=oracle.sgd(model), config=config(3))
    return log.text


def test_what_stays_whole_is_named_with_its_size(ranks):
    said = ranks.run(2, say_what_stays_whole)[0]
    assert "contiguous tensors are sharded): turned (1,200)" in said
    assert "1,096 bytes stay whole on every rank (small tables" in said
    assert "blocks.0.base.weight.nested_quant_map (1,024)" in said
    assert "requires_grad=False): codes (2,097,152)" in said
