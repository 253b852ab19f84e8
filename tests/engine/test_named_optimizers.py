"""The config's Muon, Lamb and Adafactor."""

import copy

import oracle
import pytest
import torch
import whole_optimizers as whole
from oracle import Stack, config
from torch import nn

import zeropp
from zeropp.config import load_config
from zeropp.errors import ConfigError
from zeropp.optim import muon
from zeropp.optim.factory import build_optimizer
from zeropp.optim.muon import Muon
from zeropp.optim.schedules import build_scheduler
from zeropp.plan.matrices import hidden_matrices


def build(name, model, given=None, scheduler=None, **params):
    settings = config(1, optimizer={"type": name, "params": params})
    settings |= {"scheduler": scheduler} if scheduler else {}
    return build_optimizer(load_config(settings, 1), given or model.parameters(), model)


def moves(make, shape, steps=3):
    """How far the optimizer that `make` builds over one tensor moves it."""
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(1 + steps, *shape, generator=generator)
    param = nn.Parameter(start.clone())
    optimizer = make([param])
    for param.grad in grads:
        optimizer.step()
    return param.detach() - start


def torch_muon(params):
    return torch.optim.Muon(params, lr=0.02, weight_decay=0.1)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (32, 32), (1, 9)])
def test_muon_is_torchs(shape):
    ours = moves(lambda params: Muon(params, weight_decay=0.1, ns_method="standard"), shape)
    torch.testing.assert_close(ours, moves(torch_muon, shape), rtol=0, atol=1e-6)


def in_fp64(grad):
    x = grad.double() / grad.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


@pytest.mark.parametrize("columns", [24, 100])
def test_the_gram_method_computes_the_same_rounds(columns):
    param = nn.Parameter(torch.zeros(24, columns))
    param.grad = torch.randn(24, columns, generator=torch.Generator().manual_seed(0))
    Muon([param], lr=1).step()
    torch.testing.assert_close(-param.detach(), in_fp64(param.grad), rtol=0, atol=1e-5)


@pytest.mark.parametrize("decay", [0, 1, 2])
def test_the_gram_method_in_a_gpus_fp16_is_as_close_as_torchs_rounds_in_bf16(decay):
    rows = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(rows, full_matrices=False)
    grad = left * torch.arange(1.0, 65) ** -decay @ right
    grad /= grad.norm()
    gram, standard = muon._iterate_on_gram(grad.half()), muon._iterate(grad.bfloat16())
    assert (gram - in_fp64(grad)).norm() < (standard - in_fp64(grad)).norm()


def test_experts_are_a_matrix_each_and_filters_a_row_each():
    def step(grad):
        param = nn.Parameter(torch.zeros_like(grad))
        param.grad = grad
        Muon([param]).step()
        return param.detach()

    grad = torch.randn(3, 8, 12, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(step(grad), torch.stack([step(each) for each in grad]))
    torch.testing.assert_close(step(grad.view(3, 8, 4, 3)).view(3, 96), step(grad.view(3, 96)))


def names_for_muon(model):
    hidden = hidden_matrices(model)
    return {name for name, param in model.named_parameters() if param in hidden}


@pytest.mark.parametrize("tied", [True, False])
def test_gpt2s_embeddings_and_head_go_to_adam(tied):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 11, "n_positions": 7}
    settings = transformers.GPT2Config(**sizes, tie_word_embeddings=tied)
    layers = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
    expected = {f"transformer.h.0.{layer}.weight" for layer in layers}
    assert names_for_muon(transformers.GPT2LMHeadModel(settings)) == expected


def test_heads_are_told_by_tying_size_and_place_and_use_muon_decides():
    model = nn.Module()
    model.table, model.tied = nn.Embedding(9, 4), nn.Bilinear(1, 1, 1)
    model.tied.weight = model.table.weight
    model.words, model.inner, model.classes = nn.Linear(4, 9), nn.Linear(4, 4), nn.Linear(4, 2)
    assert names_for_muon(model) == {"inner.weight"}
    model.inner.weight.use_muon, model.words.weight.use_muon = False, True
    assert names_for_muon(model) == {"words.weight"}
    model.inner.bias.use_muon = True
    with pytest.raises(ConfigError, match=r"use_muon is set for inner\.bias, which is no matrix"):
        build("Muon", model)


def test_each_half_of_a_group_gets_its_own_keys():
    model = Stack()
    given = [{"params": model.blocks.parameters(), "weight_decay": 0.5}]
    given += [{"params": [model.embed.weight], "use_muon": True}, {"params": [model.head.weight]}]
    optimizer = build("muon", model, given, lr=0.1, muon_lr=0.3, weight_decay=0.2, momentum=0.8)
    keys = "use_muon", "lr", "weight_decay", "momentum"
    assert [(len(group["params"]), *map(group.get, keys)) for group in optimizer.param_groups] == [
        (6, True, 0.3, 0.5, 0.8),
        (1, True, 0.3, 0.2, 0.8),
        (12, False, 0.1, 0.5, None),
        (1, False, 0.1, 0.2, None),
    ]


@pytest.mark.parametrize(
    ("params", "peak", "expected"),
    [
        ({"muon_lr": 0.02, "adam_lr": 0.001}, 0.001, [0.02, 0.001]),
        ({"muon_lr": 0.02, "adam_lr": 0.001}, 0.005, [0.02, 0.001]),
        ({"muon_lr": 0.02, "adam_lr": 0.001}, [0.5, 0.25], [0.5, 0.25]),
        ({"muon_lr": 0.02, "lr": 0.001}, 0.005, [0.02, 0.005]),
        ({"lr": 0.001}, 0.005, [0.005, 0.005]),
        ({}, None, [0.02, 0.0003]),
    ],
)
def test_a_schedule_keeps_muons_rate_and_adams(params, peak, expected):
    assert peaks_of(Stack(), None, peak, **params) == pytest.approx(expected)


def test_so_it_does_where_muon_has_every_parameter():
    model = Stack()
    assert peaks_of(model, [model.blocks[0].up.weight], 0.003, muon_lr=0.02) == [0.02]


def peaks_of(model, given, peak, **params):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": peak}}
    optimizer = build("Muon", model, given, scheduler, **params)
    build_scheduler("WarmupLR", scheduler["params"], optimizer).step(1000)
    return [group["lr"] for group in optimizer.param_groups]


def test_lamb_is_the_papers_but_for_its_bounds():
    def ours(params, **more):
        settings = {"lr": 0.01, "betas": [0.9, 0.99], "eps": 0.0, "bias_correction": False}
        return build("Lamb", nn.Module(), params, **settings | more)

    def by_hand(param, grad, trust=None):
        update = 0.1 * grad / (0.01 * grad**2).sqrt() + 0.1 * param
        return -0.01 * (trust or param.norm() / update.norm()) * update

    param, grad = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    for bounds, trust in [({}, None), ({"max_coeff": 0.5}, 0.5), ({"min_coeff": 3}, 3)]:
        moved = moves(lambda p, b=bounds: ours(p, weight_decay=0.1, **b), (5, 7), steps=1)
        torch.testing.assert_close(moved, by_hand(param, grad, trust))
    plain = moves(ours, (5, 7), steps=1)
    corrected = moves(
        lambda params: ours(params, bias_correction=True, betas=[0.5, 0.99]), (5, 7), 1
    )
    torch.testing.assert_close(corrected, plain * 0.01**0.5 / 0.5)


NAMED = {
    "Muon": ({"muon_lr": 0.02, "adam_lr": 0.01, "betas": [0.9, 0.999], "eps": 1e-4}, whole.muon),
    "Adafactor": ({"lr": 0.02, "weight_decay": 0.1}, whole.adafactor),
    "Lamb": ({"lr": 0.01}, lambda model: build("Lamb", model, lr=0.01)),
}


def follow_by_name(name, stage, born_sharded):
    params, plain = copy.deepcopy(NAMED[name])
    shadow = whole.Shadow(plain)
    if name == "Muon":
        params |= {"weight_decay": 0.1, "ns_method": "standard"}
        for group in shadow.optimizer.param_groups:
            group["weight_decay"] = 0.1
    settings = config(stage, clip=0.1, optimizer={"type": name, "params": params})
    del settings["zero_allow_untested_optimizer"]
    with zeropp.zero.Init(enabled=born_sharded):
        model = oracle.build(whole.Wide, 0)
    engine = zeropp.initialize(model=model, config=settings)[0]
    shadow.model.load_state_dict(oracle.weights(engine))
    shadow.follow(engine, range(3))


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize(("stage", "born_sharded"), [(0, False), (2, False), (3, True)])
def test_a_named_optimizer_steps_as_in_one_process(ranks, name, stage, born_sharded):
    ranks.run(2, follow_by_name, name, stage, born_sharded)
