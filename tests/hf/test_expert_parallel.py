"""Training with split experts against one plain process, on each layout and with other features."""

import copy
import itertools
import pickle
from functools import partial
from types import SimpleNamespace

import oracle
import pytest
import sequence_runs
import torch
import torch.distributed as dist
import transformers
from expert_runs import FAMILIES, Mixture, config, sgd, some, wide
from torch import nn
from transformers.integrations.moe import use_experts_implementation

import zeropp
from zeropp.errors import ConfigError, UsageError
from zeropp.integrations import lockstep
from zeropp.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_set_full_fp32_param

pytestmark = pytest.mark.slow

NODES, CPU = {"ranks_per_node": 2}, {"device": "cpu"}
EXPERTS = "lm.model.layers.1.mlp.experts.down_proj"


def assert_trains_as_one_process(ranks, count, make, settings, optimizer=sgd, **how):
    results = ranks.run(count, oracle.train_sharded, make, settings, optimizer, 2, **how)
    oracle.assert_same(
        results, oracle.train_plain(make, count, settings, optimizer, 2, **how), 2e-5
    )


def train_and_export(make, settings, folder):
    engine = oracle.start(make, settings, sgd)
    norms = oracle.advance(engine, range(2))
    engine.save_16bit_model(folder)
    return (norms, oracle.weights(engine)), engine.stats()["expert_loads"]


# The ranks, how many are on a node, and the size of an expert group.
LAYOUTS = {"2": (2, 2, 2), "4": (4, 4, 4), "2x2 by 2": (4, 2, 2), "2x2 by 4": (4, 2, 4)}


@pytest.mark.parametrize(
    ("layout", "family"),
    some(zip([*LAYOUTS, "2x2 by 4"], FAMILIES), itertools.product(LAYOUTS, FAMILIES)),
)
def test_each_family_matches_one_process_and_exports_the_plain_model(
    ranks, tmp_path, layout, family
):
    (count, per_node, size), turn = LAYOUTS[layout], [*LAYOUTS, *FAMILIES].index
    stage, starves = 1 + (turn(layout) + turn(family)) % 3, (turn(layout) + turn(family)) % 2 == 0
    make = partial(Mixture, family, starves)
    settings = config(stage, size, clip=0.5, zeropp={"ranks_per_node": per_node})
    results, loads = zip(*ranks.run(count, train_and_export, make, settings, tmp_path))
    expected = oracle.train_plain(make, count, settings, sgd, 2)
    assert min(expected[0]) > 0.5
    oracle.assert_same(results, expected, 2e-5)
    assert not starves or all(each[-1] == 0 for each in loads[0].values())
    plain = make()
    plain.load_state_dict(torch.load(tmp_path / "pytorch_model.bin"), strict=True)
    torch.testing.assert_close(dict(plain.named_parameters()), expected[1], rtol=0, atol=2e-5)


OFFLOAD = {"offload_optimizer": CPU, "offload_param": CPU}
HPZ = {"zero_hpz_partition_size": 2}
ODD = partial(Mixture, "mixtral")
COMBINATIONS = {
    "stage 0": (Mixture, config(0, 2, 2), sgd),
    "stage 1, accumulating": (ODD, config(1, 2, 2), sgd),
    "stage 1, accumulating, one group": (Mixture, config(1, 4, 2, zeropp=NODES), sgd),
    "once a step": (ODD, config(2, 2, 2, zeropp=NODES | {"cross_node_every": "step"}), sgd),
    "hybrid": (ODD, config(3, 2, 2, zeropp=NODES | {"shard_size": "node"}), oracle.adamw),
    "hpZ in the group": (Mixture, config(3, 4, zero=HPZ, zeropp=NODES), sgd),
    "hpZ": (Mixture, config(3, 2, zero=HPZ, zeropp=NODES), sgd),
    "offload": (ODD, config(3, 2, zero=OFFLOAD), oracle.adamw),
    "offload at stage 2": (Mixture, config(2, 2, zero={"offload_optimizer": CPU}), oracle.adamw),
    "owners": (Mixture, config(3, 2, zeropp=NODES), oracle.adafactor),
    "own optimizer": (ODD, config(2, 4), oracle.joint),
    "recompute": (partial(ODD, recompute="plain"), config(3, 2, 2), sgd),
    "reentrant": (partial(Mixture, "deepseek_v3", recompute="reentrant"), config(2, 4), sgd),
    "LoRA": (partial(Mixture, lora=True, recompute="plain"), config(3, 2), sgd),
    "LoRA, transposed": (partial(Mixture, "gpt_oss", True, lora=True), config(2, 4), sgd),
    "merged layers": (ODD, config(3, 2, zero={"stage3_param_persistence_threshold": 10**6}), sgd),
    "split layers": (Mixture, config(3, 2, zero={"stage3_max_live_parameters": 2000}), sgd),
    "tiles": (Mixture, config(3, 4, zeropp={"tile_tokens": 5}), sgd),
    "flat": (Mixture, config(3, 2, zeropp=NODES | {"flat_collectives": True}), sgd),
}


@pytest.mark.parametrize(
    "name", some(["stage 1, accumulating", "hpZ", "owners", "LoRA"], COMBINATIONS)
)
def test_it_combines_with(ranks, name):
    assert_trains_as_one_process(ranks, 4, *COMBINATIONS[name])


@wide
def test_it_combines_with_nvme(ranks, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    zero = {"offload_optimizer": nvme, "offload_param": nvme}
    settings = config(3, 2, zero=zero, zeropp={"offload_activations": nvme})
    assert_trains_as_one_process(ranks, 4, ODD, settings, oracle.adamw)


def distance(ours, theirs, start):
    """Between two runs' updates of the experts, relative to the size of the update."""
    names = [name for name in theirs if ".experts." in name]
    ours, theirs = (
        torch.cat([(run[n] - start[n]).flatten() for n in names]) for run in (ours, theirs)
    )
    return ((ours - theirs).norm() / theirs.norm()).item()


DELTAS = NODES | {"weight_delta_bits": 8, "gradient_bits": 8}
LOSSY = {
    "LoCo and deltas": ({"zero": oracle.LOCO, "zeropp": DELTAS}, sgd),
    "quantized gathers": ({"zero": {"zero_quantized_weights": True}}, sgd),
    "quantized frozen": ({"zero": {"zero_quantized_nontrainable_weights": True}}, sgd),
    "fp16": ({"fp16": {"enabled": True, "initial_scale_power": 6}}, sgd),
    "autocast": ({"torch_autocast": {"enabled": True}}, sgd),
    "local steps": ({"zeropp": NODES | {"local_steps": {"every": 1, "bits": 8}}}, sgd),
    "Muon": ({"optimizer": {"type": "Muon", "params": {"lr": 1e-3}}}, oracle.configured),
}


@pytest.mark.parametrize("name", some(["LoCo and deltas"], LOSSY))
def test_with_other_arithmetic_it_follows_stage_3(ranks, name):
    # Every token uses every expert, or rounding would change the routing.
    make = partial(Mixture, lora="frozen" in name, num_experts=4, num_experts_per_tok=4)
    how, optimizer = LOSSY[name]
    ours, theirs = (
        ranks.run(4, oracle.train_sharded, make, settings, optimizer, 2)[0][1]
        for settings in (config(3, 2, 2, **how), oracle.config(3, 2, **how))
    )
    assert distance(ours, theirs, make().state_dict()) < 0.05


@wide
def test_it_combines_with_sequence_parallelism(ranks):
    run = sequence_runs.Run("qwen3_moe", recompute="plain")
    results = ranks.run(4, run.on_slices, 2, 2, expert_parallel={"enabled": True, "autoep_size": 4})
    sequence_runs.assert_same(results, run.in_one_process())


def train_between_checkpoints(folder):
    """A step with each size, each from the checkpoint of the one before."""
    for step, (stage, size) in enumerate([(3, 4), (2, 2), (2, 1), (1, 4)]):
        engine = oracle.start(ODD, config(stage, size, zeropp=NODES))
        if step:
            engine.load_checkpoint(folder)
        norms = oracle.advance(engine, [step])
        engine.save_checkpoint(folder)
    return norms, oracle.weights(engine)


def test_a_checkpoint_resumes_with_any_size_or_none(ranks, tmp_path):
    norms, weights = oracle.train_plain(ODD, 4, config(3, 4), steps=4)
    oracle.assert_same(
        ranks.run(4, train_between_checkpoints, tmp_path), (norms[3:], weights), 2e-5
    )


def with_a_penalty(forward, backward, batch):
    """Only some ranks read the weights, which gives those a gradient of all the experts."""
    loss = forward(batch)
    if batch.shape[1] > 2:
        loss = loss + getattr(forward, "module", forward).get_parameter(EXPERTS).square().sum()
    backward(loss)


def masked(**changes):
    model = ODD(**changes)
    model.get_parameter(EXPERTS).register_hook(
        lambda grad: grad * (torch.arange(4) > 0).view(4, 1, 1).to(grad)
    )
    return model


def test_a_penalty_on_the_experts_and_a_hook_on_their_gradient_work(ranks):
    assert_trains_as_one_process(ranks, 4, ODD, config(1, 2, 2), loop=with_a_penalty)
    assert_trains_as_one_process(ranks, 4, masked, config(3, 4, zeropp=NODES))


def watched_by_rank_0(make):
    """As `wandb.watch` does."""
    model = make()
    if dist.is_initialized() and dist.get_rank() == 0:
        for param in model.parameters():
            param.register_hook(lambda _: None)
    return model


@pytest.mark.parametrize(("make", "count"), some([(ODD, 2)], [(ODD, 2), (Mixture, 2), (ODD, 4)]))
def test_one_rank_alone_may_hook_the_experts_gradient(ranks, make, count):
    assert_trains_as_one_process(ranks, count, partial(watched_by_rank_0, make), config(3, 2))


def what_a_script_sees(stage):
    engine = oracle.start(ODD, config(stage, 2), sgd)
    engine.set_timeout(300)
    model, seen = engine.module, {}
    param, probe = model.get_parameter(EXPERTS), oracle.draw(model, 9, 1)
    seen["shapes"] = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    engine.backward(engine(oracle.draw(model, 0, dist.get_rank())))
    seen["grads"] = [safe_get_full_grad(param).cpu(), (param.grad * 1).cpu().clone()[:] + 0]
    seen["grads"][1] = torch.tensor(seen["grads"][1].tolist())
    engine.step()
    safe_set_full_fp32_param(param, 2 * safe_get_full_fp32_param(param))
    with zeropp.zero.GatheredParameters([param], modifier_rank=1), torch.no_grad():
        param[3] += 0.25
        seen["losses"] = [model(probe).item()]
    with torch.no_grad():
        seen["losses"] += [model(probe).item(), copy.deepcopy(model)(probe).item()]
        with zeropp.zero.GatheredParameters(list(model.parameters())):
            seen["losses"].append(model(probe).item())
        if dist.get_rank() == 0:  # alone
            seen["losses"] += [model(probe).item()]
            assert b"zeropp" not in pickle.dumps(model.get_submodule(EXPERTS.rpartition(".")[0]))
    dist.barrier()
    new_tokens = 2 + dist.get_rank()
    seen["text"] = model.lm.generate(probe, max_new_tokens=new_tokens, eos_token_id=None).cpu()
    dist.barrier()
    return seen


@pytest.mark.parametrize("stage", some([2], [2, 3]))
def test_a_script_sees_the_plain_model(ranks, stage):
    model = ODD().to(oracle.device())
    param, probe = model.get_parameter(EXPERTS), oracle.draw(model, 9, 1)
    (sum(model(oracle.draw(model, 0, rank)) for rank in range(2)) / 2).backward()
    sgd(model).step()
    with torch.no_grad():
        param.mul_(2)[3] += 0.25
    text = model.lm.generate(probe, max_new_tokens=3, eos_token_id=None).cpu()
    for seen in ranks.run(2, what_a_script_sees, stage):
        assert seen["shapes"] == {name: each.shape for name, each in model.state_dict().items()}
        torch.testing.assert_close(seen["grads"], [param.grad.cpu()] * 2)
        assert seen["losses"] == pytest.approx(
            [model(probe).item()] * len(seen["losses"]), abs=2e-5
        )
        assert torch.equal(seen["text"], text[:, : seen["text"].shape[1]])


def generate_in_step(stage):
    """Trainer asks for `synced_gpus` whenever experts are split."""
    model = oracle.start(ODD, config(stage, 2), sgd).module
    how = {"max_new_tokens": 2 + 3 * dist.get_rank(), "eos_token_id": None, "synced_gpus": True}
    lockstep.adapt_generation(transformers.generation.utils)
    return model.lm.generate(oracle.draw(model, 9, 1), **how).cpu()


@pytest.mark.parametrize("stage", some([3], [2, 3]))
def test_a_rank_that_has_finished_generating_still_runs_its_experts(ranks, stage):
    model = oracle.build(ODD, 0).to(oracle.device())
    text = model.lm.generate(oracle.draw(model, 9, 1), max_new_tokens=5, eos_token_id=None).cpu()
    short, long = ranks.run(2, generate_in_step, stage)
    assert torch.equal(short, text[:, :-3]) and torch.equal(long, text)


class Skipping(Mixture):
    """The ranks whose batches are this long leave out the first layer."""

    def __init__(self, lengths):
        super().__init__(output_router_logits=False)
        self.lengths = lengths

    def forward(self, tokens):
        inner = self.lm.model
        states, places = inner.embed_tokens(tokens), torch.arange(tokens.shape[1])
        rotation = inner.rotary_emb(states, places[None].to(tokens.device))
        for layer in list(inner.layers)[tokens.shape[1] in self.lengths :]:
            states = layer(states, position_embeddings=rotation)
        return self.lm.lm_head(states).square().mean()


@wide
def test_one_group_may_skip_a_layer_that_another_runs(ranks):
    assert_trains_as_one_process(ranks, 4, partial(Skipping, (8, 11)), config(3, 2))


@use_experts_implementation(has_gate=False, has_post_expert_norm=True)
class UngatedExperts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = 4, torch.tanh
        shapes = (4, 7, 13), (4, 13, 7), (4, 13)
        self.up_proj, self.down_proj, self.gain = (nn.Parameter(torch.randn(s) / 3) for s in shapes)

    def _apply_post_expert_norm(self, rows, experts):
        return nn.functional.rms_norm(rows, (13,)) * self.gain[experts]

    def forward(self, states, chosen, weights):
        raise NotImplementedError("transformers' batched_mm takes its place")


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(13, 4)
        self.experts = UngatedExperts(SimpleNamespace(_experts_implementation="batched_mm"))

    def forward(self, x):
        weights, chosen = self.router(rows := x.flatten(0, 1)).softmax(-1).topk(2)
        return x + self.experts(rows, chosen, weights).view_as(x)


class SomeEmpty(oracle.Stack):
    """The first rank has no token."""

    def batch(self, generator):
        return super().batch(generator)[:, : generator.initial_seed() % 4]

    def loss(self, logits, tokens):
        return logits.square().sum() / 100


def without_the_first(forward, backward, batch):
    """transformers' own code cannot take no tokens, and their gradient is zero anyway."""
    if batch.numel() or isinstance(forward, zeropp.DeepSpeedEngine):
        backward(forward(batch))


@pytest.mark.parametrize("compiles", some([False], [False, True]))
def test_the_rest_of_the_interface_and_a_rank_with_no_tokens(ranks, compiles):
    settings = config(3, 4, zeropp=NODES, compile={"enabled": compiles, "backend": "aot_eager"})
    make = partial(SomeEmpty, 2, Routed)
    assert_trains_as_one_process(ranks, 4, make, settings, loop=without_the_first)


class WithTower(oracle.Stack):
    """Ranks take turns to call a tower before the experts, though it is defined after them."""

    def __init__(self):
        super().__init__(4, Routed)
        self.tower = nn.ModuleList(oracle.Block() for _ in range(4))

    def batch(self, generator):
        return super().batch(generator)[:, : 3 + sum(divmod(generator.initial_seed(), 1000)) % 2]

    def run(self, x):
        for block in self.tower if x.shape[1] == 3 else ():
            x = block(x)
        return super().run(x)


@pytest.mark.parametrize(("count", "stage"), some([(2, 3)], [(2, 3), (2, 2), (4, 3)]))
def test_ranks_of_a_group_may_differ_outside_the_experts(ranks, count, stage):
    oracle.check(ranks, count, WithTower, config(stage, 2), optimizer=sgd, steps=4)


class DoubledExperts(UngatedExperts):
    def forward(self, *args):
        return 2 * super().forward(*args)


def refusal(make, settings):
    with pytest.raises(ConfigError) as error:
        oracle.start(make, settings)
    return str(error.value)


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (oracle.Stack, config(3, 2), "Stack has no module with transformers' interface"),
        (partial(Mixture, num_experts=6), config(3, 4), "the 6 experts of lm.model.layers.0"),
        (Mixture, config(3, 4, zeropp={"shard_size": 2}), "Use at most 2"),
        (partial(DoubledExperts, None), config(3, 2), "DoubledExperts overrides the experts'"),
        (Mixture, config(3, 3), "autoep_size is 3, but 4 ranks"),
    ],
)
def test_what_cannot_be_split_is_refused(ranks, make, settings, words):
    assert all(words in message for message in ranks.run(4, refusal, make, settings))


def start_with_an_mpu():
    alone, both = dist.new_subgroups(1)[0], dist.group.WORLD
    mpu = SimpleNamespace(
        get_data_parallel_group=lambda: alone, get_model_parallel_group=lambda: both
    )
    with pytest.raises(ConfigError, match="does not combine with a model-parallel mpu"):
        oracle.start(Mixture, config(3, 2), mpu=mpu)


def test_a_model_parallel_mpu_is_refused(ranks):
    ranks.run(2, start_with_an_mpu)


def ask_for_a_hessian_vector_product(stage):
    """torch's own guard is skipped by `autograd.grad`, which would drop the experts' term."""
    settings = config(stage, 2)
    engine = oracle.start(partial(oracle.Stack, 2, Routed), settings, sgd)
    params = [engine.module.embed.weight]
    loss = engine(engine.module.batch(torch.Generator()).to(engine.device))
    with pytest.raises(UsageError, match="Expert parallelism has no second derivative"):
        (grad,) = torch.autograd.grad(loss, params, create_graph=True)
        torch.autograd.grad(grad.sum(), params)
    engine.zero_grad()
    oracle.advance(engine, range(2))
    return oracle.weights(engine)


@pytest.mark.parametrize("stage", some([3], [1, 3]))
def test_a_second_derivative_is_refused_and_training_goes_on(ranks, stage):
    make = partial(oracle.Stack, 2, Routed)
    expected = ranks.run(2, oracle.train_sharded, make, config(stage, 2), sgd, 2)[0]
    for weights in ranks.run(2, ask_for_a_hessian_vector_product, stage):
        torch.testing.assert_close(weights, expected[1], rtol=0, atol=0)


def test_ranks_of_a_group_that_enter_different_layers_get_an_error(ranks):
    settings = config(3, 2, zeropp={"timeout_seconds": 60})
    for failure in ranks.attempt(2, oracle.train_sharded, partial(Skipping, (5,)), settings):
        assert "RankError" in failure.kinds, failure
        assert "enter lm.model.layers.0.mlp.experts with the rest of the expert" in failure.message


def train_with_a_second_forward_in_one_group(settings):
    engine = oracle.start(partial(Mixture, recompute="plain"), settings, sgd)
    batches = range(dist.get_rank(), 6, 4)
    engine.backward(sum(engine(oracle.draw(engine.module, 0, index)) for index in batches))
    engine.step()
    return oracle.weights(engine)


def test_each_forward_is_recomputed_as_it_ran_alone_or_together(ranks):
    model = oracle.build(Mixture, 0).to(oracle.device())
    (sum(model(oracle.draw(model, 0, index)) for index in range(6)) / 4).backward()
    sgd(model).step()
    expected = {name: param.detach().cpu() for name, param in model.named_parameters()}
    for weights in ranks.run(4, train_with_a_second_forward_in_one_group, config(3, 2)):
        torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)
