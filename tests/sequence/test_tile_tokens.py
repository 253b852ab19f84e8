"""`tile_tokens` on transformers models, against the same models untiled."""

import copy
import io
import itertools
import pickle
from functools import partial

import oracle
import pytest
import torch
from ranks import Log
from tile_models import FAMILIES, VOCABULARY, Language, Watch, autocast, gradients, pretrained
from torch import nn
from wide_cases import wide

from zeropp.errors import UsageError
from zeropp.sequence.tiles.models import set_tile_tokens
from zeropp.utils import safe_get_full_grad

pytestmark = pytest.mark.slow

TILE = 6
TOKENS = torch.randint(3, VOCABULARY, (2, 13), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(13) % 5 == 0, -100)


def pair(make, tile=TILE):
    plain = oracle.build(make, 0)
    tiled = oracle.build(make, 0)
    set_tile_tokens(tiled, tile)
    return plain, tiled


def step(model, dtype=None, scale=0.3, **inputs):
    with autocast(dtype):
        output = model(**({"input_ids": TOKENS, "labels": LABELS, "use_cache": False} | inputs))
    (scale * output.loss).backward()
    return output


def assert_same_step(plain, tiled, **inputs):
    """Returns what the tiled step did."""
    expected = step(plain, **inputs)
    with Watch() as watch:
        output = step(tiled, **inputs)
    torch.testing.assert_close(output.loss, expected.loss, equal_nan=True)
    torch.testing.assert_close(gradients(tiled), gradients(plain), rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(output.logits.clone() + 0, expected.logits)
    return watch


def widths_seen(model):
    """Collects the numbers of tokens that reach the activation functions."""
    seen = set()
    for name, module in model.named_modules():
        if name.endswith(("act_fn", "act", "activation_fn", "gelu_impl")):
            module.register_forward_pre_hook(lambda _, args: seen.add(args[0].shape[:-1].numel()))
    return seen


@pytest.mark.parametrize(
    ("family", "recompute"), list(zip(FAMILIES, itertools.cycle(["plain", None])))
)
def test_a_family_keeps_its_loss_and_gradients_and_its_logits_are_never_whole(family, recompute):
    plain, tiled = pair(lambda: Language(family, recompute).model)
    seen = widths_seen(tiled)
    assert assert_same_step(plain, tiled).tokens == TILE
    if family != "gpt_oss":  # whose activation is no module
        assert max(seen) <= TILE * FAMILIES[family].get("num_experts_per_tok", 1)


@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": torch.tensor(100)},
        {"shift_labels": LABELS.flip(1), "num_items_in_batch": 7},
        {"shift_labels": torch.full_like(LABELS, -100), "num_items_in_batch": 7},
        {"labels": torch.full_like(LABELS, -100)},
        {"labels": TOKENS, "ignore_index": int(TOKENS[0, 3])},
        {"logits_to_keep": 9, "labels": LABELS[:, -9:]},
    ],
    ids="+".join,
)
def test_the_arguments_of_the_loss_keep_their_meaning(inputs):
    assert assert_same_step(*pair(partial(pretrained, "llama")), **inputs).tokens == TILE


@pytest.mark.parametrize("recompute", [None, "plain"])
def test_lora_on_the_mlps_and_the_head(recompute):
    plain, tiled = pair(lambda: Language("llama", recompute, lora=True).model)
    assert assert_same_step(plain, tiled).tokens == TILE


def with_lora_on_experts(family):
    import peft

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets)
    lora.init_lora_weights = False
    return peft.get_peft_model(pretrained(family), lora)


@pytest.mark.parametrize("family", ["mixtral", wide("gpt_oss")])
def test_lora_on_the_experts_is_in_their_tiles_in_backward_too(family):
    plain, tiled = pair(partial(with_lora_on_experts, family))
    rows = []
    experts = tiled.get_base_model().model.layers[0].mlp.experts.get_base_layer()
    experts.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    assert_same_step(plain, tiled)
    assert max(rows) == TILE


@pytest.mark.parametrize("recompute", [None, "plain", "reentrant"])
def test_backward_sees_the_dropout_that_forward_drew(recompute):
    """Tiles draw other masks than one call, so the oracle is a difference of two losses."""
    model = oracle.build(partial(pretrained, "gpt2", dropout=0.3), 0).double()
    if recompute:
        model.activation_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
    set_tile_tokens(model, TILE)
    model.loss_function = lambda logits, labels, **_: logits.logsumexp(-1).sum()
    weight = model.transformer.h[0].mlp.c_fc.weight
    direction, losses = torch.randn_like(weight), []
    for shift in (1e-6, -2e-6, 1e-6):
        weight.data += shift * direction
        torch.manual_seed(1)
        model.zero_grad()
        losses.append(step(model, scale=1).loss.item())
    slope = (weight.grad * direction).sum().item()
    assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


def error_of(model, exact, scale=1):
    flat = [torch.cat([p.grad.flatten().double() for p in m.parameters()]) for m in (model, exact)]
    return ((flat[0] / scale - flat[1]).norm() / flat[1].norm()).item()


@pytest.mark.parametrize("under_autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_16_bits_lose_no_more_than_without_tiles(family, dtype, under_autocast):
    """So many items that every fp16 gradient would underflow without the loss scale."""
    exact, inputs = oracle.build(partial(pretrained, family), 0), {"num_items_in_batch": 2**28}
    step(exact, scale=1, **inputs)
    errors = []
    for model in pair(partial(pretrained, family)):
        model = model if under_autocast else model.to(dtype)
        output = step(model, dtype if under_autocast else None, scale=2**26, **inputs)
        assert (output.logits.dtype, output.loss.dtype) == (dtype, torch.float32)
        errors.append(error_of(model, exact, 2**26))
    assert errors[1] < 1.3 * errors[0] < 0.1


def work_of_a_step(family, recompute, tile):
    model = oracle.build(lambda: Language(family, recompute).model, 0)
    set_tile_tokens(model, tile)
    step(model)  # the first tries each MLP on a sample
    with Watch() as watch:
        step(model)
    return watch.flops


@pytest.mark.parametrize(
    "family", ["llama", "t5", "gemma2", *map(wide, ["qwen3", "granite", "gpt2", "olmo2"])]
)
def test_with_recompute_tiles_add_no_matrix_product(family):
    assert work_of_a_step(family, "plain", TILE) == work_of_a_step(family, "plain", None)


def test_without_recompute_they_add_all_but_the_last_product_of_each_mlp():
    added = work_of_a_step("llama", None, TILE) - work_of_a_step("llama", None, None)
    layers, products = 2, 2
    assert added == layers * products * 2 * TOKENS.numel() * 16 * 24


def test_with_reentrant_recompute_they_spare_the_last_tile_too():
    added = work_of_a_step("llama", "reentrant", 13) - work_of_a_step("llama", "reentrant", None)
    layers, products = 2, 2
    assert added == layers * products * 2 * (TOKENS.numel() - 13) * 16 * 24


class Doubling(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def run_mlp_and_norm(use, hooked=False):
    model = oracle.build(partial(pretrained, "gemma2"), 0)
    layer, x = model.model.layers[0], torch.randn(2, 13, 16, requires_grad=True)
    layer.mlp.act_fn = nn.Dropout()
    if hooked:
        layer.mlp.register_forward_hook(lambda *_: None)
    set_tile_tokens(model, TILE)
    output = use(layer.mlp(x), layer.post_feedforward_layernorm)
    output.sin().sum().backward()
    return output, x.grad, gradients(layer.mlp)


@pytest.mark.parametrize(
    "use",
    [
        lambda y, norm: norm(y) * y,
        lambda y, norm: y * norm(y),
        lambda y, norm: norm(y) * norm(y),
        lambda y, norm: y.shape[0] * norm(x=y),
        lambda y, norm: norm(y.mul_(2) + 1) + norm(y),
    ],
)
def test_the_result_of_an_mlp_may_go_elsewhere_than_to_its_norm(use):
    """With a hook on it, the MLP does not wait for the norm."""
    torch.testing.assert_close(run_mlp_and_norm(use), run_mlp_and_norm(use, hooked=True))


def test_but_not_where_its_gradient_would_be_lost():
    with pytest.raises(UsageError, match="custom autograd Function"):
        run_mlp_and_norm(lambda y, _: Doubling.apply(y))


class ShiftingMLP(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down = inner.up_proj, inner.down_proj
        nn.init.zeros_(self.down.weight)

    def forward(self, x):
        return self.down(self.up(x + x.roll(1, 1)))


def with_shifting_mlp():
    model = pretrained("llama")
    model.model.layers[0].mlp = ShiftingMLP(model.model.layers[0].mlp)
    return model


def test_an_mlp_that_mixes_tokens_is_named_and_left_whole():
    models = pair(with_shifting_mlp)
    with Log() as said:
        assert_same_step(*models)  # its zeros hide that it mixes them
        for model in models:
            model.model.layers[0].mlp.down.weight.data += 0.1
        assert_same_step(*models)
    assert "ShiftingMLP runs on all tokens at once" in said.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (oracle.Stack, "Stack holds no transformers model"),
        (partial(pretrained, "opt", ffn_dim=24), "OPTForCausalLM has no module that is an MLP"),
        (lambda: pretrained("llama").model, "LlamaModel has no head"),
    ],
)
def test_what_cannot_be_tiled_is_named_at_the_start(make, message):
    with Log() as said:
        set_tile_tokens(make(), TILE)
    assert message in said.text


def test_generation_reads_the_right_logits():
    plain, tiled = pair(lambda: pretrained("gemma2").eval())
    how = {"max_new_tokens": 3, "do_sample": False, "logits_to_keep": 0}
    with Watch() as watch:
        generated = tiled.generate(TOKENS, **how)
    assert torch.equal(generated, plain.generate(TOKENS, **how)) and watch.tokens == len(TOKENS)
    with torch.inference_mode():
        torch.testing.assert_close(tiled(TOKENS).logits[:, -1], plain(TOKENS).logits[:, -1])


def test_copies_and_pickles_are_plain_models_and_the_setting_can_be_taken_back():
    plain, tiled = pair(partial(pretrained, "llama"))
    pickled = pickle.dumps(tiled)
    assert b"zeropp" not in pickled
    others = [copy.deepcopy(tiled), pickle.load(io.BytesIO(pickled)), tiled]
    set_tile_tokens(tiled, None)
    for other in others:
        plain.zero_grad()
        assert assert_same_step(plain, other).tokens == TOKENS.numel()


# With an engine


def settings(stage, zero=None, **top):
    return oracle.config(stage, accumulation=2, zero=zero, zeropp={"tile_tokens": TILE}, **top)


@pytest.mark.parametrize(
    ("stage", "family", "recompute"),
    [
        wide(0, "gpt2", "reentrant"),
        wide(1, "lora", None),
        (2, "qwen2_moe", "plain"),
        (3, "qwen3", None),
        (3, "gemma2", "plain"),
        (3, "lora", "reentrant"),
    ],
)
def test_ranks_with_different_numbers_of_tiles_train_as_one_process(
    ranks, stage, family, recompute
):
    make = partial(Language, family.replace("lora", "llama"), recompute, family == "lora")
    oracle.check(ranks, 2, make, settings(stage), optimizer=oracle.sgd, steps=2)


@pytest.mark.parametrize(
    ("most", "recompute"),
    [
        (1200, None),
        (500, "plain"),
        (500, "reentrant"),
        wide(500, None),
        wide(1200, "plain"),
        wide(1200, "reentrant"),
    ],
)
def test_units_may_be_smaller_than_a_layer(ranks, most, recompute):
    """At 1,200 parameters an MLP is a unit, and at 500 its layers are."""
    config = settings(3, {"stage3_max_live_parameters": most})
    make = partial(Language, "llama", recompute)
    oracle.check(ranks, 2, make, config, optimizer=oracle.sgd, steps=2)


def read_after_the_step(stage):
    """Only rank 0 reads them, when the weights have changed and been released."""
    engine = oracle.start(partial(pretrained, "qwen3"), settings(stage), oracle.sgd)
    tokens = TOKENS.to(engine.device)
    for _ in range(2):
        output = engine(input_ids=tokens, labels=tokens)
        engine.backward(output.loss)
        engine.step()
    return output.logits.cpu().clone() + 0 if engine.global_rank == 0 else None


@pytest.mark.parametrize("stage", [wide(2), 3])
def test_one_rank_may_read_the_logits_after_the_step(ranks, stage):
    expected = oracle.build(partial(pretrained, "qwen3"), 0)(TOKENS).logits
    torch.testing.assert_close(ranks.run(2, read_after_the_step, stage)[0], expected)


class Buffered(Language):
    """Its fp32 buffer meets 16-bit weights inside a tile."""

    def __init__(self):
        super().__init__("gemma2", "plain")
        self.model.model.layers[0].mlp.act_fn = nn.Sequential(nn.SiLU(), Scale())


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 24))

    def forward(self, x):
        return x * self.scale


MODES = {
    "bf16": ({"bf16": {"enabled": True}}, 4e-3),
    "fp16": ({"fp16": {"enabled": True, "initial_scale_power": 10}}, 5e-4),
    "autocast": ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 4e-3),
}


@pytest.mark.parametrize("mode", MODES)
def test_other_settings_train_as_they_do_without_tiles(ranks, mode):
    changes, tolerance = MODES[mode]
    configs = settings(3, **changes), oracle.config(3, accumulation=2, **changes)
    tiled, plain = (
        ranks.run(2, oracle.train_sharded, Buffered, each, oracle.sgd, steps=1) for each in configs
    )
    oracle.assert_same(tiled, plain[0], tolerance)


def compile_and_step():
    config = settings(3, compile={"enabled": True, "backend": "eager"})
    engine = oracle.start(partial(pretrained, "gemma2", num_hidden_layers=1), config, oracle.sgd)
    output = engine(input_ids=TOKENS.to(engine.device), labels=LABELS.to(engine.device))
    engine.backward(output.loss)
    grads = {name: safe_get_full_grad(p).cpu() for name, p in engine.module.named_parameters()}
    return type(output.logits).__name__, grads


def test_a_compiled_model_is_tiled_too(ranks):
    plain = oracle.build(partial(pretrained, "gemma2", num_hidden_layers=1), 0)
    step(plain, scale=0.5)
    ((kind, grads),) = ranks.run(1, compile_and_step)
    assert kind == "LazyLogits"
    torch.testing.assert_close(grads, gradients(plain))
