"""Tensor parallelism against one plain process on the same batches."""

import collections
import copy
import io
import uuid
from functools import partial
from unittest import mock

import oracle
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from expert_runs import Mixture, some
from ranks import Log
from sequence_runs import with_lora
from tensor_runs import Language, advance, check, config, language_model, sgd
from torch import nn

import zeropp
from zeropp.cli.main import main
from zeropp.errors import ConfigError
from zeropp.torch_private import holders
from zeropp.utils import groups, safe_get_full_grad, safe_get_full_optimizer_state

pytestmark = pytest.mark.slow
FAMILIES = "llama", "tied llama", "qwen3", "gemma", "phi3"
CPU = {"device": "cpu"}
TWO_NODES = {"ranks_per_node": 2}


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("family", "count", "stage"),
    some(
        [*zip(FAMILIES[:3], [2] * 3, (0, 3, 1)), *zip(FAMILIES[2:], [4] * 3, (3, 2, 0))],
        [(f, count, stage) for count in (2, 4) for f in FAMILIES for stage in range(4)],
    ),
)
def test_a_split_model_matches_one_process(ranks, family, count, stage):
    settings = config(stage, 2, accumulation=2, clip=0.5, zeropp=TWO_NODES)
    check(ranks, count, partial(Language, family), settings)


OFFLOADED = {"offload_optimizer": CPU, "offload_param": CPU}
COMBINATIONS = {
    "four ranks in a group, on two nodes": (
        {"family": "wide"},
        config(3, 4, zeropp=TWO_NODES),
        sgd,
    ),
    "offload and recompute": (
        {"recompute": "reentrant"},
        config(3, 2, zero=OFFLOADED, zeropp={"offload_activations": CPU}),
        oracle.adamw,
    ),
    "tiles and recompute": (
        {"family": "tied llama", "recompute": "plain"},
        config(3, 2, zeropp={"tile_tokens": 4}),
        sgd,
    ),
    "LoRA and hpZ": ({"lora": True}, config(3, 2, zero={"zero_hpz_partition_size": 2}), sgd),
    "an optimizer of whole tensors": ({}, config(2, 2, zeropp={"shard_size": 2}), oracle.adafactor),
    "an unknown optimizer": ({}, config(1, 2), oracle.joint),
    "compile": ({}, config(3, 2, compile={"enabled": True, "backend": "aot_eager"}), sgd),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", some([*COMBINATIONS][:5], COMBINATIONS))
def test_it_combines_with(ranks, name):
    changes, settings, optimizer = COMBINATIONS[name]
    check(ranks, 4, partial(Language, **changes), settings, optimizer)


def test_it_combines_with_expert_parallelism(ranks):
    experts = {"enabled": True, "autoep_size": 4}
    check(ranks, 4, Mixture, config(3, 2, expert_parallel=experts))


def train_in_few_bits(stage):
    settings = config(stage, 2, zero=oracle.LOCO, zeropp=TWO_NODES | {"weight_delta_bits": 4})
    engine = oracle.start(Language, settings, sgd)
    advance(engine, range(3))
    return oracle.weights(engine), engine.stats()["memory"]


@pytest.mark.parametrize("stage", some([3], [1, 2, 3]))
def test_loco_and_deltas_stay_near_the_exact_run(ranks, stage):
    start = oracle.build(Language, 0).state_dict()
    exact = oracle.train_plain(Language, 2, config(stage, 2), sgd)[1]
    weights, _ = ranks.run(4, train_in_few_bits, stage)[0]
    ours, theirs = (
        torch.cat([(run[n] - start[n].cpu()).flatten() for n in run]) for run in (weights, exact)
    )
    assert 0 < (ours - theirs).norm() / theirs.norm() < 0.15


def hold(stage, size):
    """Return the bytes by kind, and how many views of how many gathered buffers the graph kept."""
    make = partial(Language, "llama", hidden_size=128, intermediate_size=256, num_hidden_layers=4)
    engine = oracle.start(make, config(stage, size), sgd)
    buffers = []
    for layer, unit in zip(engine.lm.model.layers[:2], engine._runtime.model.units[1:]):
        keep = partial(lambda unit, *_: buffers.extend(b.whole for b in unit.buckets), unit)
        layer.mlp.register_forward_hook(keep)
    loss = engine(oracle.draw(engine.module, 0, 0))
    views = sum(map(holders, buffers))
    engine.backward(loss)
    kept = views - sum(map(holders, buffers))
    return engine.stats()["memory"], len(buffers), kept


def test_a_rank_holds_its_share_and_the_graph_holds_no_weights(ranks):
    (whole, *_), _ = ranks.run(2, hold, 1, 1)
    (split, *_), _ = ranks.run(2, hold, 1, 2)
    assert 0.5 <= split["weights"] / whole["weights"] < 0.52
    assert [each[1:] for each in ranks.run(4, hold, 3, 2)] == [(4, 0)] * 4


def count_all_reduces():
    from torch.distributed.tensor.debug import CommDebugMode

    engine = oracle.start(Language, config(1, 2), sgd)
    loss = engine(oracle.draw(engine.module, 0, 0))
    with CommDebugMode() as calls:
        engine.backward(loss)
    return calls.get_comm_counts()[torch.ops.c10d_functional.all_reduce]


def test_backward_all_reduces_twice_for_each_layer_and_once_for_the_head(ranks):
    assert ranks.run(2, count_all_reduces) == [5, 5]


def script(model, backward, step, is_first, group=0):
    """What a script does to the plain model. Returns what it saw."""
    down = model.lm.model.layers[0].mlp.down_proj.weight
    seen = {"shapes": [param.shape for param in model.parameters()]}
    down.register_hook(lambda grad: grad * torch.arange(25, device=grad.device))
    tokens = oracle.draw(model, 0, 0)
    asked = model.lm.lm_head.weight, model.lm.model.layers[0].self_attn.q_norm.weight
    seen["autograd"] = torch.autograd.grad(model(tokens), asked)
    with zeropp.zero.GatheredParameters(asked):
        seen["pinned"] = torch.autograd.grad(model(tokens), asked)
    hidden = model.lm.model(tokens).last_hidden_state
    backward((hidden @ model.lm.lm_head.weight.T).square().mean() + down.square().sum())
    seen["norm"] = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    down.grad.mul_(torch.arange(32, device=down.device)[:, None])
    seen["gradient"] = down.grad.view(-1)[7:300].clone().cpu()
    step()
    with torch.no_grad():
        down[3:20, 10:15] = 0.5
        with zeropp.zero.GatheredParameters(model.parameters(), modifier_rank=0):
            for param in model.parameters() if is_first else ():
                param.mul_(torch.linspace(0.9, 1.1, param.shape[-1], device=param.device))
        seen["loss"] = model(tokens)
    seen["copy"] = copy.deepcopy(model)(tokens).detach()
    generate = partial(model.lm.generate, tokens, use_cache=True, synced_gpus=False)
    seen["groups stop apart"] = generate(max_new_tokens=2 + 2 * group)[:, : tokens.shape[1] + 2]
    if is_first:  # alone
        seen["text"] = generate(max_new_tokens=3)
        torch.save(model.state_dict(), file := io.BytesIO())
        seen["saved"] = dict(torch.load(io.BytesIO(file.getvalue()), "cpu"))
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, seen)


def run_script(stage):
    engine, rank = oracle.start(Language, config(stage, 2), sgd), dist.get_rank()
    return script(engine.module, engine.backward, engine.step, rank == 0, rank // 2)


@pytest.mark.parametrize(("count", "stage"), some([(4, 2)], [(2, 0), (2, 3), (4, 2), (4, 3)]))
def test_a_script_sees_the_plain_model(ranks, count, stage):
    model = oracle.build(Language, 0).to(oracle.device())
    expected = script(model, torch.Tensor.backward, sgd(model).step, True)
    for seen in ranks.run(count, run_script, stage):
        torch.testing.assert_close(seen, {key: expected[key] for key in seen}, rtol=1e-4, atol=2e-5)


def read_alone():
    engine = oracle.start(Language, config(2, 2), oracle.adamw)
    advance(engine, range(1))
    engine.backward(engine(oracle.draw(engine.module, 1, dist.get_rank() // 2)))
    down = engine.lm.model.layers[0].mlp.down_proj.weight

    def read():
        found = safe_get_full_grad(down), safe_get_full_optimizer_state(down, "exp_avg")
        moment = engine.optimizer.state[down]["exp_avg_sq"]
        return [each.cpu() for each in (*found, down.grad.abs().max(), moment, down.detach())]

    together = read()
    alone = read() if dist.get_rank() == 1 else together
    dist.barrier()
    torch.testing.assert_close(alone, together, rtol=0, atol=0)


def test_a_rank_reads_split_tensors_alone(ranks):
    ranks.run(4, read_alone)


def train_in_tiles_after_a_lone_forward(family, settings):
    engine = oracle.start(partial(Language, family), settings, sgd)
    if dist.get_rank() == 1:
        with torch.no_grad():
            engine(torch.arange(3, 23, device=engine.device).view(2, 10))
    return advance(engine, range(2)), oracle.weights(engine)


@pytest.mark.parametrize(("family", "stage"), [("llama", 1), ("gemma", 3)])
def test_a_lone_forward_does_not_put_a_groups_tiles_out_of_step(ranks, family, stage):
    settings = config(stage, 2, zeropp={"tile_tokens": 3})
    expected = oracle.train_plain(partial(Language, family), 1, settings, sgd, 2)
    results = ranks.run(2, train_in_tiles_after_a_lone_forward, family, settings)
    oracle.assert_same(results, expected, 2e-5)


def train_with_dropout():
    make = partial(Language, "phi3", resid_pdrop=0.3, attention_dropout=0.3)
    engine = oracle.start(make, config(1, 2), sgd)
    torch.manual_seed(dist.get_rank())
    seen = []
    norm = engine.lm.model.norm
    norm.register_forward_hook(lambda _, __, out: seen.append(oracle.digest([norm.weight, out])))
    advance(engine, range(3))
    return seen


def test_a_group_keeps_the_same_bits_with_dropout_and_other_seeds(ranks):
    first, second, third, _ = ranks.run(4, train_with_dropout)
    assert first == second != third


def resume(stage, size, optimizer, load, save, steps):
    make, batches = partial(Language, "wide"), dist.get_world_size() // size
    ways = {"optimizer_steps": "whole_tensors" if stage % 2 else "auto"}
    engine = oracle.start(make, config(stage, size, 4 // batches, zeropp=ways), optimizer)
    if load:
        engine.load_checkpoint(load)
    advance(engine, steps)
    engine.save_checkpoint(save)
    engine.save_16bit_model(save, "model.safetensors")
    streamed = {name: tensor.cpu() for name, tensor in engine.named_weights()}
    named = engine.module.named_parameters()
    return streamed, {name: moment_of(engine.optimizer.state[param]) for name, param in named}


def moment_of(state):
    return state["exp_avg" if "exp_avg" in state else "momentum"].clone().cpu()


@pytest.mark.parametrize("optimizer", some([oracle.adamw], [oracle.adamw, oracle.normed]))
def test_a_checkpoint_resumes_at_other_sizes_and_exports_whole_tensors(ranks, tmp_path, optimizer):
    load = None
    for step, (stage, size) in enumerate([(3, 2), (2, 2), (2, 4), (3, 1), (0, 2), (1, 2)]):
        save, steps = tmp_path / str(step), range(step, step + 1)
        streamed, moments = ranks.run(4, resume, stage, size, optimizer, load, save, steps)[3]
        load = save
    made = []

    def recorded(model):
        made.extend([model, optimizer(model)])
        return made[1]

    expected = oracle.train_plain(partial(Language, "wide"), 4, config(0, 1), recorded, steps=6)[1]
    model, plain = made
    theirs = {name: moment_of(plain.state[param]) for name, param in model.named_parameters()}
    torch.testing.assert_close(moments, theirs, rtol=0, atol=2e-5)
    main(["consolidate", str(load), str(tmp_path / "out")])
    files = (folder / "model.safetensors" for folder in (load, tmp_path / "out"))
    for weights in streamed, *map(safetensors.torch.load_file, files):
        model.load_state_dict(weights, strict=True)
        torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)


def train_again_with_adapters():
    engine = oracle.start(Language, config(1, 2), sgd)
    model = engine.module
    model.lm = with_lora(model.lm)
    results = []
    for size in 2, 1:
        settings = config(3, size, accumulation=size)
        engine = zeropp.initialize(model=model, optimizer=sgd(model), config=settings)[0]
        before = copy.deepcopy(model)
        results.append((before, advance(engine, range(1)), oracle.weights(engine)))
    for before, *result in results:
        expected = oracle.train_plain(lambda: before, 2, config(0, 1), sgd, steps=1)  # noqa: B023
        oracle.assert_same([result], expected, 2e-5)


def test_each_initialize_splits_the_model_as_it_is_then(ranks):
    ranks.run(2, train_again_with_adapters)


def test_a_norm_of_heads_that_the_plan_leaves_out_gets_its_whole_gradient(ranks):
    check(ranks, 2, partial(Language, "phi"), config(2, 2))


def split_by_torch(seed=0):
    from torch.distributed.tensor import parallel

    model = oracle.build(oracle.Stack, seed).to(oracle.device())
    # DTensor would take a mesh of the same names for that of the pool's previous process group.
    shape, axes = (dist.get_world_size() // 2, 2), ("dp", uuid.uuid4().hex)
    mesh = dist.init_device_mesh(oracle.device().type, shape, mesh_dim_names=axes)[axes[1]]
    plan = {"up": parallel.ColwiseParallel(use_local_output=False)}
    for block in model.blocks:
        parallel.parallelize_module(block, mesh, plan | {"down": parallel.RowwiseParallel()})
    return model


def split_by_transformers(folder):
    import transformers

    model = Language()
    model.lm = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto").train()
    return model


def asked_beforehand():
    model = oracle.build(Language, 0)
    return zeropp.tp_model_init(model=model, tp_size=2, dtype=torch.float32)


def train_as_it_comes(make, stage):
    model = make()
    engine = zeropp.initialize(model=model, optimizer=sgd(model), config=oracle.config(stage, 2))[0]
    assert engine.train_batch_size() == 4 * dist.get_world_size()
    return advance(engine, range(3)), oracle.weights(engine)


@pytest.mark.every_case
@pytest.mark.parametrize("way", ["parallelize_module", "tp_plan", "tp_model_init"])
def test_the_size_may_come_with_the_model(ranks, tmp_path, way):
    language_model("qwen3").save_pretrained(tmp_path)
    count, stage, make, plain = {
        "parallelize_module": (4, 3, split_by_torch, oracle.Stack),
        "tp_plan": (2, 1, partial(split_by_transformers, tmp_path), Language),
        "tp_model_init": (2, 2, asked_beforehand, Language),
    }[way]
    expected = oracle.train_plain(plain, count // 2, oracle.config(stage, 2), sgd)
    oracle.assert_same(ranks.run(count, train_as_it_comes, make, stage), expected, 2e-5)


def start_on_an_old_transformers(make, settings):
    model = make()
    with mock.patch("transformers.__version__", "5.6.2"):
        with pytest.raises(ConfigError, match=r"5\.6\.2.*transformers>=5\.25"):
            zeropp.initialize(model=model, optimizer=sgd(model), config=settings)
        oracle.start(split_by_torch, oracle.config(1, 2), sgd)
        oracle.start(Language, oracle.config(1, 2), sgd)


def in_plain_slices():
    """transformers 5.6 leaves no other sign of its split: the weights are no DTensors."""
    model = Language()
    model.lm._tp_size = 2
    return model


@pytest.mark.parametrize(("make", "size"), [(Language, 2), (in_plain_slices, 1)])
def test_an_old_transformers_is_refused_where_it_would_split(ranks, make, size):
    ranks.run(2, start_on_an_old_transformers, make, config(1, size))


def refusals():
    def refusal(make, settings, optimizer=sgd):
        with pytest.raises(zeropp.ZeroppError) as caught:
            oracle.start(make, settings, optimizer)
        return str(caught.value)

    assert "num_key_value_heads is 2. Use one of [1, 2]" in refusal(Language, config(1, 4))
    assert "Stack has no plan" in refusal(oracle.Stack, config(1, 2))
    normed = partial(Language, "cohere")
    assert "plan leaves out its q_norm.weight" in refusal(normed, config(1, 2))
    assert "4 ranks do not split" in refusal(Language, config(1, 3))
    assert "with sequence_parallel" in refusal(Language, config(1, 2, sequence_parallel_size=2))
    assert "2 in the model's split and 4 in the config" in refusal(split_by_torch, config(1, 4))
    with Log() as log:  # a reward model is given the config of the one that is trained
        teacher = oracle.start(oracle.Stack, config(3, 2), oracle.configured)
    assert dist.get_rank() or "Stack has no plan" in log.text
    assert teacher(oracle.draw(teacher.module, 0, 0)).isfinite()

    engine = oracle.start(Language, config(1, 2, train_batch_size=16), sgd)  # as Trainer counts
    assert engine.train_batch_size() == 8
    place = groups.get_data_parallel_rank(), groups.get_tensor_model_parallel_rank()
    assert place == divmod(dist.get_rank(), 2)
    (batch,) = next(iter(engine.deepspeed_io([(n,) for n in range(16)])))
    advance(engine, range(1))
    own = torch.full((2, 5), 3 + dist.get_rank(), device=engine.device)
    for given in own, collections.UserDict(input_ids=own):
        with pytest.raises(zeropp.ZeroppError, match="share split layers, but gave Language diff"):
            engine(given)
    return batch.tolist()


def test_what_cannot_work_is_refused_by_name(ranks):
    first, second, third, _ = ranks.run(4, refusals)
    assert first == second != third
