"""Training on slices of sequences gives the weights of one process on whole ones."""

import copy
import functools
import itertools
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
import transformers
from sequence_runs import (
    FAMILIES,
    FULL_SWEEP,
    KINDS,
    TINY,
    Run,
    assert_same,
    build,
    draw,
    farthest,
    register,
    sgd,
    slices,
    to_device,
    weights_of,
)
from torch import nn

import zeropp
from zeropp.comm.mesh import Mesh
from zeropp.errors import ConfigError, UsageError

pytestmark = pytest.mark.slow

LAYOUTS = {"2 of 2": (2, 2), "2 of 4": (4, 2), "4 of 4": (4, 4)}
expected = functools.cache(Run.in_one_process)


CASES = list(itertools.product(LAYOUTS, FAMILIES, KINDS, [1, 2, 3]))
if not FULL_SWEEP:  # each family once, and each layout with each stage
    CASES = [
        (layout, family, KINDS[(n + n // 3 + 1) % 3], n % 3 + 1)
        for n, family in enumerate(FAMILIES)
        for layout in [list(LAYOUTS)[n // 3]]
    ]


@pytest.mark.parametrize(("layout", "family", "kind", "stage"), CASES)
def test_families(hf_ranks, layout, family, kind, stage):
    run, (ranks, size) = Run(family, kind), LAYOUTS[layout]
    assert_same(hf_ranks.run(ranks, run.on_slices, size, stage), expected(run))


@pytest.mark.parametrize(
    ("lora", "recompute", "stage"), [(False, "reentrant", 2), (True, "non-reentrant", 3)]
)
def test_recompute_and_lora(pair, lora, recompute, stage):
    run = Run("mistral" if lora else "gpt_oss", "packed", lora, recompute)
    assert_same(pair.run(run.on_slices, 2, stage), expected(run))


@pytest.mark.parametrize(("family", "stage"), [("qwen3_moe", 2), ("gemma2", 3)])
def test_with_tiles_and_offloaded_activations(pair, family, stage):
    run = Run(family, "padded", recompute="non-reentrant")
    ours = {"tile_tokens": 5, "offload_activations": {"device": "cpu"}}
    assert_same(pair.run(run.on_slices, 2, stage, zeropp=ours), expected(run))


def test_loco_stays_near_the_exact_run(hf_ranks):
    run = Run()
    zero = {"zero_quantized_gradients": True, "zeropp_loco_param": {"err_beta": 0.8}}
    (_, weights), *_ = hf_ranks.run(4, run.on_slices, 2, 3, zero, zeropp={"ranks_per_node": 2})
    exact, start = expected(run)[1], weights_of(run.model())

    def distance(other):
        return sum((exact[name] - other[name]).square().sum() for name in exact).sqrt()

    assert 0 < distance(weights) < 0.15 * distance(start)


def train_and_save(run, folder):
    engine = run.start(2, 3)
    run.advance(engine, range(1))
    engine.save_checkpoint(folder)
    return engine.train_batch_size(), engine.global_samples


def resume(run, folder, size, stage):
    engine = run.start(size, stage)
    engine.load_checkpoint(folder)
    return run.advance(engine, range(1, 2)), oracle.weights(engine)


def test_it_resumes_on_other_layouts(hf_ranks, tmp_path):
    run = Run("mistral")
    assert hf_ranks.run(4, train_and_save, run, tmp_path) == [(16, 16)] * 4
    for ranks, size, stage in [(4, 4, 1), (4, 1, 2), (2, 2, 3)]:
        assert_same(hf_ranks.run(ranks, resume, run, tmp_path, size, stage), expected(run))


class Routed(nn.Module):
    """An MLP that some ranks' tokens never reach, so that its gradients come on some ranks only."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        chosen = x[..., :1] > 1.5
        return x + self.linear(x) * chosen if chosen.any() else x


class Uneven(Run):
    def model(self):
        model = build("llama", num_hidden_layers=5)
        for layer in model.model.layers:
            layer.mlp = Routed()
        return model


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_of_a_group_may_get_gradients_for_different_parameters(pair, stage):
    run, small_units = Uneven(), {"stage3_max_live_parameters": 3500}  # the MLP is one of its own
    assert_same(pair.run(run.on_slices, 2, stage, small_units), expected(run))


def look_between_steps(run):
    engine = run.start(2, 3)
    run.advance(engine, range(1))
    if dist.get_rank() == 1:
        engine.generate(draw("plain", 0)["input_ids"].to(engine.device), max_new_tokens=2)
    with torch.no_grad():
        for batch in slices([draw("padded", dist.get_rank())], engine.mpu):
            engine.eval()(**batch)
    return run.advance(engine.train(), range(1, 2)), oracle.weights(engine)


def test_at_stage_3_one_rank_may_generate_and_all_may_evaluate_on_slices(pair):
    assert_same(pair.run(look_between_steps, Run()), expected(Run()))


def order_of_calls(run):
    engine, calls = run.start(2, 2), []
    run.advance(engine, range(1))
    submit = Mesh._submit

    def record(mesh, what, *args, **kwargs):
        calls.append(what.action.name)
        return submit(mesh, what, *args, **kwargs)

    with mock.patch.object(Mesh, "_submit", record):
        run.advance(engine, range(1, 2))
    return calls[: calls.index("FINISH_BACKWARD")]


def test_reductions_still_overlap_backward(pair):
    calls = pair.run(order_of_calls, Uneven())[0]
    assert "IN_BACKWARD" in calls[calls.index("REDUCE") :]


def examples(run):
    return [draw(run.kind, number) for number in range(4 * run.steps)]


def with_only_the_config(run, way):
    model, data = run.model(), examples(run)
    config = oracle.config(3, 4, train_micro_batch_size_per_gpu=1, train_batch_size=4)
    asked = {"config": config, "mesh_param": (1, 2)}
    asked = asked if way == "mesh_param" else {"config": config | {"sequence_parallel_size": 2}}
    engine = zeropp.initialize(None, model, sgd(model), **asked)[0]
    own, losses = range(dist.get_rank(), len(data), 2), []
    for batch in engine.deepspeed_io(data, data_sampler=own, collate_fn=lambda rows: rows[0]):
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return dict(enumerate(losses)), oracle.weights(engine)


@pytest.mark.parametrize("way", ["sequence_parallel_size", "mesh_param"])
def test_with_only_the_config_a_plain_loop_needs_no_change(pair, way):
    run = Run("qwen3_moe", "padded")
    assert_same(pair.run(with_only_the_config, run, way), expected(run))


def by_path_and_by_hand(run, folder):
    """As DeepSpeed's own scripts do: the model is made later, and the slices are the script's."""
    mpu = register(folder, "sdpa", 2, 2)
    with zeropp.zero.Init(mpu=mpu):
        model = run.model()
    state = weights_of(run.model())
    with zeropp.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(state)
    engine = zeropp.initialize(None, model, sgd(model), mpu=mpu, config=oracle.config(3, 4))[0]
    for batch in map(to_device, examples(run)):
        batch["shift_labels"] = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        count = (batch["shift_labels"] != -100).sum()
        own = {name: value.tensor_split([1], 1)[dist.get_rank()] for name, value in batch.items()}
        own = {name: value.contiguous() for name, value in own.items()}
        engine.backward(engine(**own, num_items_in_batch=count).loss)
        engine.step()
    groups = zeropp.utils.groups
    assert groups._get_sequence_parallel_group() is mpu.get_sequence_parallel_group()
    assert (groups._get_sequence_parallel_rank(), groups.get_data_parallel_world_size()) == (
        dist.get_rank(),
        1,
    )
    return {}, oracle.weights(engine)


def test_a_path_and_slices_made_by_hand(pair, tmp_path):
    run = Run("qwen3_moe")
    run.model().config.save_pretrained(tmp_path)
    assert_same(pair.run(by_path_and_by_hand, run, tmp_path), expected(run))


def use_other_models():
    model, rank = build("mistral").to(oracle.device()), dist.get_rank()
    sibling = type(model)(model.config).to(oracle.device())
    own, shared = to_device(draw("packed", rank)), to_device(draw("packed", 0))

    def uses(each):
        prompt = own["input_ids"][:, : 3 + rank]
        texts = [each.generate(prompt, max_new_tokens=3 + rank, use_cache=c) for c in (True, False)]
        logits = each.eval()(**own).logits
        each.train()
        return [*texts, logits]

    before = uses(model), uses(sibling), sibling(**own).loss
    whole = model(**shared).logits
    mpu = register(model, None, 2, disable_in_eval=True)
    twin = copy.deepcopy(model)
    batch = next(iter(slices([shared], mpu)))
    for mode in (True, False):  # the loader's batches are slices in any mode
        part = model.train(mode)(**batch).logits
        torch.testing.assert_close(part, whole.tensor_split(2, 1)[rank], atol=2e-5, rtol=0)
    after = uses(model.train()), uses(sibling), sibling(**own).loss
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    torch.testing.assert_close(twin(**shared).logits, whole, atol=0, rtol=0)


def test_evaluation_generation_and_other_models_run_on_whole_batches(pair):
    pair.run(use_other_models)


def encode():
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(**TINY)).eval().to(oracle.device())
    batch = to_device(draw("padded", 0) | {"position_ids": torch.arange(23)[None]})
    whole, rank = model(**batch).logits, dist.get_rank()
    mpu = register(model, None, 2)
    own = {name: value.tensor_split(2, 1)[rank].contiguous() for name, value in batch.items()}
    torch.testing.assert_close(model(**own).logits, whole.tensor_split(2, 1)[rank])
    shifted = next(iter(slices([batch], mpu)))
    with pytest.raises(UsageError, match="does not take shift_labels"):
        model(**shifted, labels=shifted["shift_labels"])


def test_an_encoder_attends_both_ways(pair):
    pair.run(encode)


def compiled(run):
    engine = run.start(2, 3)
    engine.compile(backend="eager")
    return run.advance(engine, range(run.steps)), oracle.weights(engine)


@pytest.mark.skipif(not FULL_SWEEP, reason="compiling is slow: set ZEROPP_FULL_SWEEP=1")
def test_compiled(pair):
    run = Run("mistral", steps=1)
    assert_same(pair.run(compiled, run), expected(run))


@pytest.mark.parametrize("block", ["bf16", "torch_autocast"])
def test_in_16_bits_it_stays_near_the_exact_run(pair, block):
    run = Run("gemma2", "padded", steps=1)
    losses, weights = pair.run(run.on_slices, 2, 3, **{block: {"enabled": True}})[0]
    assert list(losses.values()) == pytest.approx(expected(run)[0], rel=0.02)
    assert farthest(weights, expected(run)[1]) < 0.2 * farthest(weights, weights_of(run.model()))


def drop_out():
    model = build("gpt2", embd_pdrop=0.5, attn_pdrop=0.5, attn_implementation="eager")
    model, seen = model.to(oracle.device()).double(), []
    mpu = register(model, None, 2)
    model.transformer.drop.register_forward_hook(lambda *args: seen.append(args[2] == 0))
    batch = next(iter(slices([draw("plain", 0)], mpu)))
    weight = model.transformer.h[0].attn.c_attn.bias

    def loss(nudge):
        torch.manual_seed(0)
        weight.data += nudge
        return model(**batch).logits.sin().sum()

    # Backward computes attention again, and must drop the same scores as forward did.
    loss(0).backward()
    direction = torch.arange(len(weight), device=weight.device).double().cos()
    slopes = torch.stack(
        [weight.grad @ direction, (loss(1e-6 * direction) - loss(-2e-6 * direction)) / 2e-6]
    )
    dist.all_reduce(slopes := slopes.detach())
    assert slopes[0].item() == pytest.approx(slopes[1].item(), rel=1e-4)
    model(**batch)
    return seen[-2][:, :11].cpu(), seen[-1][:, :11].cpu(), torch.rand(1).item()


def test_dropout_differs_between_slices_and_keeps_the_ranks_generators_alike(pair):
    (first, later, drawn), (second, _, drawn_too) = pair.run(drop_out)
    assert not first.equal(second) and not first.equal(later) and drawn == drawn_too


def load_unequal_numbers():
    mpu, rank = register(build("llama"), None, 2), dist.get_rank()
    own = [
        {"input_ids": torch.full((1, 4), 10 * rank + n), "name": rank} for n in range(3 - 2 * rank)
    ]
    loader = slices(own, mpu)
    epochs = [[(int(each["input_ids"][0, 0]), each["name"]) for each in loader] for _ in range(2)]
    assert epochs[0] == epochs[1]
    return epochs[0]


def test_the_loader_takes_turns_and_loses_no_batch(pair):
    assert pair.run(load_unequal_numbers) == [[(0, 0), (10, 1), (1, 0), (2, 0)]] * 2


class Smoothing(nn.Module):
    def forward(self, x):
        return x + 0 * x.roll(1, dims=1)


def be_refused():
    def refused(words, kind=UsageError):
        return pytest.raises(kind, match=words)

    def run(model, **changes):
        mpu = register(model.to(oracle.device()), None, 2)
        return model(**next(iter(slices([draw("padded", 0)], mpu))) | changes)

    for family, changes, words in [
        ("mamba", {}, "MambaForCausalLM cannot"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, r"Lfm2ForCausalLM .*\['conv'\]"),
        ("bloom", {}, "BloomForCausalLM .*attention interface"),
        ("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, "1 attention heads"),
    ]:
        with refused(words):
            register(build(family, **changes), None, 2)
    model = build("llama")
    model.model.layers[1].mlp = Smoothing()
    with refused("LlamaForCausalLM .*model.layers.1.mlp, a Smoothing, mixes tokens"):
        run(model)
    with refused("LlamaForSequenceClassification .*no output for each token"):
        run(transformers.LlamaForSequenceClassification(model.config))
    with refused("OPTForCausalLM has its own way to number positions"):
        run(build("opt", ffn_dim=8, word_embed_proj_dim=32))
    with refused("attention_mask must be a tensor of shape"):
        run(build("llama"), attention_mask=torch.ones(2, 1, 12, 12))
    with refused("2 ranks do not split"):
        register(build("llama"), None, 3)
    with refused("loaded with attn_implementation='sdpa'"):
        register(build("llama"), "eager", 2)

    engine = Run().start(2, 1)
    with refused("labels but no shift_labels"):
        engine(**to_device(draw("packed", 0)))
    batch = next(iter(slices([draw("plain", 0)], engine.mpu)))
    loss, weight = engine(**batch, labels=batch["shift_labels"]).loss, next(engine.parameters())
    with refused("Sequence parallelism has no second derivative"):
        torch.autograd.grad(loss, weight, create_graph=True)
    model = build("llama")
    config = oracle.config(1, sequence_parallel_size=4)
    with refused("2 in the mpu and 4 in the config", ConfigError):
        zeropp.initialize(None, model, sgd(model), mpu=engine.mpu, config=config)
    plain = zeropp.initialize(None, model, sgd(model), config=oracle.config(1))[0]
    with refused("Pass the mpu"):
        plain(**next(iter(slices([draw("plain", 0)], engine.mpu))))
    register(model := build("llama"), None, 2)
    with refused("Pass the mpu"):
        zeropp.initialize(None, model, sgd(model), config=oracle.config(1))


def test_what_would_be_wrong_is_refused_by_name(pair):
    pair.run(be_refused)


def leave_a_peer_waiting(instead):
    engine = Run().start(2, 2)
    batch = next(iter(slices([draw("plain", 0)], engine.mpu)))
    loss = engine(**batch, labels=batch["shift_labels"]).loss
    if dist.get_rank() == 0:
        engine.set_timeout(600 if instead == "a forward" else 1)
        engine.backward(loss)
    elif instead == "a forward":
        engine(**batch)


@pytest.mark.parametrize(
    ("instead", "words"),
    [("nothing", "stopped answering")] + FULL_SWEEP * [("a forward", "Ranks disagree")],
)
def test_a_rank_that_skips_backward_is_an_error(hf_ranks, instead, words):
    failure = hf_ranks.attempt(2, leave_a_peer_waiting, instead)[0]
    assert "RankError" in failure.kinds and words in failure.message, failure
    assert "trade heads for tokens in model.layers.1.self_attn, in backward" in failure.message
