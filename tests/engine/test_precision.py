"""16-bit training, loss scaling and overflow."""

import math
from functools import partial

import oracle
import pytest
import torch
from oracle import Block, Stack, config, distance, sgd
from ranks import Log
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

stages = pytest.mark.parametrize("stage", [1, 2, 3])
WIDE = {"communication_data_type": "fp32"}


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_bf16_steps_fp32_masters(ranks, stage):
    settings = config(stage, bf16={"enabled": True}, **WIDE)
    expected = oracle.train_plain(Stack, 2, settings, sgd, steps=1, dtype=torch.bfloat16)
    oracle.assert_same(ranks.run(2, oracle.train_sharded, Stack, settings, sgd, 1), expected)


@stages
@pytest.mark.parametrize(
    ("extra", "bound"),
    [
        ({"bf16": {"enabled": True}}, 0.03),
        ({"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "bf16"}}, 0.03),
        ({"fp16": {"enabled": True, "loss_scale": 512}}, 0.004),
        ({"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}}, 0.004),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 0.03),
        ({"communication_data_type": "bf16", "gradient_predivide_factor": 2}, 0.004),
    ],
    ids=["bf16", "bf16 sums", "static fp16", "dynamic fp16", "autocast", "bf16 wire"],
)
def test_narrow_types_follow_fp32_within_their_rounding(ranks, stage, extra, bound):
    settings = config(stage, 2, clip=0.5, **extra)
    norms, expected = oracle.train_plain(Stack, 2, settings, sgd)
    for result in ranks.run(2, oracle.train_sharded, Stack, settings, sgd):
        assert 1e-5 < distance(result[1], expected) < bound
        assert result[0] == pytest.approx(norms, rel=bound)


class MixedBlock(Block):
    def __init__(self):
        super().__init__()
        self.up.bfloat16()
        self.down.bfloat16().requires_grad_(False)
        self.register_buffer("shift", torch.full((13,), 1.001))

    def forward(self, x):
        assert self.shift.dtype == torch.float32
        return x * self.shift + self.down(self.up(self.norm(x).bfloat16()))


def dtypes_after_a_step(settings):
    make = partial(Stack, block=MixedBlock)
    engine = oracle.start(make, settings, sgd)
    norms = oracle.advance(engine, range(1))
    return norms, {n: p.dtype for n, p in engine.module.named_parameters()}


@stages
def test_mixed_dtypes_stay_as_they_are(ranks, stage):
    make, settings = partial(Stack, block=MixedBlock), config(stage, **WIDE)
    norms, dtypes = ranks.run(2, dtypes_after_a_step, settings)[0]
    assert dtypes == {name: param.dtype for name, param in make().named_parameters()}
    assert norms == pytest.approx(oracle.train_plain(make, 2, settings, sgd, steps=1)[0], rel=1e-3)


TABLE = torch.linspace(1, 1.01, 13)  # bf16 has two values in this range


class Routed(Stack):
    """Its head computes in fp32. Like a transformers model, it says so in a list."""

    _keep_in_fp32_modules_strict = ("head", "blocks.*.table")
    _keep_in_fp32_modules = ("norm.bias",)

    def __init__(self):
        super().__init__()
        self.blocks[0].register_buffer("table", TABLE.clone())
        self.register_buffer("mix", torch.diag(TABLE))
        self.register_buffer("mask", torch.tensor([0, -math.inf, math.nan]))
        self.register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)

    def forward(self, tokens):
        hidden = self.run(self.embed(tokens) @ self.mix) * self.blocks[0].table
        return self.loss(self.head(hidden.to(self.head.weight.dtype)), tokens)


def in_fp32(settings, under_init):
    """The names of the tensors in fp32, and what was said."""
    with Log() as log:
        with oracle.zeropp.zero.Init(config_dict_or_path=settings, enabled=under_init):
            model = Routed()
        oracle.zeropp.initialize(model=model, config=settings)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    kept = {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    assert "blocks.0.table" not in kept or torch.equal(model.blocks[0].table.cpu(), TABLE)
    return kept, log.text


LISTED = {"head.weight", "head.bias", "blocks.0.table"}
BUFFERS = {"mix", "mask", "graph", "blocks.0.table"}


@pytest.mark.parametrize("under_init", [False, True])
@pytest.mark.parametrize(
    ("block", "data_types", "kept"),
    [
        ("bf16", {"keep_in_fp32_modules": "auto"}, LISTED | BUFFERS),
        ("fp16", {}, LISTED | BUFFERS | {f"blocks.{i}.norm.bias" for i in range(3)}),
        ("bf16", {"keep_in_fp32_modules": []}, BUFFERS),
        (
            "bf16",
            {"keep_in_fp32_modules": ["mix", "e*d.w"], "buffer_dtype": "bf16"},
            {"mix", "embed.weight", "head.weight"},
        ),
        ("bf16", {"buffer_dtype": "fp32"}, LISTED | BUFFERS),
        ("bf16", {"buffer_dtype": "bf16"}, LISTED),
    ],
)
def test_what_stays_in_fp32(ranks, under_init, block, data_types, kept):
    settings = config(3, data_types=data_types, **{block: {"enabled": True}})
    assert ranks.run(2, in_fp32, settings, under_init)[0] == (kept, "")


def test_a_pattern_that_names_nothing_is_reported(ranks):
    settings = config(2, bf16={"enabled": True}, data_types={"keep_in_fp32_modules": ["h.ad"]})
    assert "has 'h.ad', which is in the name of no" in ranks.run(2, in_fp32, settings, False)[0][1]


class CastByHand(Routed):
    """For the oracle, which calls `to` on a copy."""

    def to(self, target):
        exact = {tensor: tensor.data for tensor in [*self.head.parameters()]}
        super().to(target)
        if isinstance(target, torch.dtype):
            self.blocks[0].table = TABLE.to(self.mix.device)
            for tensor, values in exact.items():
                tensor.data = values
        return self


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_parameters_in_fp32_train_beside_bf16_ones(ranks, stage):
    settings = config(stage, bf16={"enabled": True}, **WIDE)
    expected = oracle.train_plain(CastByHand, 2, settings, sgd, steps=1, dtype=torch.bfloat16)
    oracle.assert_same(ranks.run(2, oracle.train_sharded, Routed, settings, sgd, 1), expected)


def head_as_forward_sees_it(settings):
    model, seen = oracle.build(Routed, 0), {}
    model.head.bias.requires_grad_(False)
    plan = oracle.estimate(model, settings, nodes=1, ranks_per_node=2)
    engine = oracle.zeropp.initialize(model=model, optimizer=oracle.adamw(model), config=settings)[
        0
    ]
    oracle.advance(engine, range(2))
    memory, masters = engine.stats()["memory"], oracle.weights(engine)
    assert plan.memory == {kind: memory[kind] for kind in plan.memory}
    model.head.register_forward_hook(
        lambda head, *_: seen.update(
            {n: p.detach().cpu().clone() for n, p in head.named_parameters()}
        )
    )
    with torch.no_grad():
        engine(oracle.draw(engine, 0, 0))
    return seen, {"weight": masters["head.weight"], "bias": oracle.build(Routed, 0).head.bias.data}


@pytest.mark.parametrize("ours", [{}, {"weight_delta_bits": 2, "ranks_per_node": 1}])
def test_weights_in_fp32_are_never_quantized_and_the_estimate_counts_them(ranks, ours):
    zero = {"zero_quantized_weights": True, "zero_quantized_nontrainable_weights": True}
    settings = config(3, zero=zero, bf16={"enabled": True}, zeropp=ours)
    for seen, exact in ranks.run(2, head_as_forward_sees_it, settings):
        torch.testing.assert_close(seen, exact, rtol=0, atol=0)


def custom_load_of_the_head(folder):
    engine = oracle.start(Routed, config(2, bf16={"enabled": True}))
    exact = oracle.weights(engine)["head.weight"]
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder, custom_load_fn=lambda src, dst: dst.load_state_dict(src, False))
    return torch.equal(exact, oracle.weights(engine)["head.weight"])


def test_a_custom_load_does_not_round_weights_in_fp32(ranks, tmp_path):
    assert ranks.run(2, custom_load_of_the_head, tmp_path) == [True, True]


def overflow_on_one_rank(settings, bad_steps, steps):
    model = oracle.build(Stack, 0)
    optimizer = oracle.adamw(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    engine = oracle.zeropp.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=settings
    )[0]
    scales, moved = [], []
    with Log() as log:
        for step in range(steps):
            before = oracle.weights(engine)["head.bias"]
            loss = engine(oracle.draw(engine, step, engine.global_rank))
            engine.backward(loss * (math.inf if step in bad_steps and engine.global_rank else 1))
            engine.step()
            assert engine.optimizer.overflow == (not engine.was_step_applied())
            scales.append(engine.optimizer.loss_scale)
            moved.append(not torch.equal(before, oracle.weights(engine)["head.bias"]))
    assert all(tensor.isfinite().all() for tensor in oracle.weights(engine).values())
    return scales, moved, (engine.skipped_steps, scheduler.last_epoch), log.text


@stages
@pytest.mark.parametrize("zero", [{}, oracle.LOCO], ids=["exact", "LoCo"])
@pytest.mark.slow
def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, stage, zero):
    fp16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 2, "loss_scale_window": 2}
    results = ranks.run(2, overflow_on_one_rank, config(stage, zero=zero, fp16=fp16), {1, 2}, 5)
    for scales, moved, counts, _ in results:
        assert scales == [256, 256, 128, 128, 256]
        assert (moved, counts) == ([True, False, False, True, True], (2, 3))
    assert (
        "Step 3 was skipped: a gradient is Inf or NaN. The loss scale is now 128." in results[0][3]
    )


def test_fp32_skips_a_non_finite_step_too(ranks):
    _, moved, _, text = ranks.run(2, overflow_on_one_rank, config(2), {0}, 2)[0]
    assert moved == [False, True] and "Step 1 was skipped" in text


def test_overflow_at_the_lowest_scale_raises(ranks):
    fp16 = {"enabled": True, "initial_scale_power": 1, "hysteresis": 1}
    for failure in ranks.attempt(2, overflow_on_one_rank, config(2, fp16=fp16), {0, 1}, 2):
        assert "even at the lowest loss scale" in failure.message


def casts_alive_after_forward(stage):
    engine = oracle.start(Stack, config(stage, torch_autocast={"enabled": True}), sgd)
    casts = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten._to_copy.default and result.shape == (29, 13):
                casts.append(StorageWeakRef(result.untyped_storage()))
            return result

    with Watch():
        loss = engine(oracle.draw(engine, 0, engine.global_rank))
    alive = sum(not cast.expired() for cast in casts)
    engine.backward(loss)
    engine.step()
    return alive, oracle.weights(engine)


def test_stage_3_frees_the_casts_that_autocast_makes(ranks):
    kept, freed = (ranks.run(2, casts_alive_after_forward, stage)[0] for stage in (2, 3))
    assert (kept[0], freed[0]) == (3, 0)
    torch.testing.assert_close(freed[1], kept[1], rtol=0, atol=0)
