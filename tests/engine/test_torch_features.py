"""Each of torch's features either gives what it does in plain PyTorch, or is refused clearly."""

import warnings
from functools import partial

import oracle
import pytest
import torch
from torch import nn
from torch_features import FEATURES, WIDTH
from torchscript import HAS_TORCHSCRIPT

import zeropp


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(self.linear(x)).tanh()


class Network(nn.Sequential):
    def __init__(self, make=Layer):
        super().__init__(make(), make())

    def batch(self, generator):
        return torch.randn(3, WIDTH, generator=generator)


class User(nn.Module):
    """Applies a feature to its network, in its own forward."""

    batch = Network.batch

    def __init__(self, feature):
        super().__init__()
        self.net, self.feature = Network(), feature
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return FEATURES[self.feature](self.net, x * self.scale).mean() + x * self.scale


def loop(feature, forward, backward, batch):
    module = getattr(forward, "module", forward)
    result = FEATURES[feature](module, batch) + module(batch).mean() if feature else module(batch)
    backward(result.square().mean())


# The script applies a feature to the model; the root, to several units; a block, inside its unit.
PLACES = {
    "script": lambda feature: (Network, partial(loop, feature)),
    "root": lambda feature: (partial(User, feature), partial(loop, None)),
    "block": lambda feature: (partial(Network, partial(User, feature)), partial(loop, None)),
}


EVERYWHERE, ACROSS_UNITS = set(PLACES), {"script", "root"}
TRANSFORM = "Use torch.autograd.grad or torch.autograd.functional"
# For each feature that stage 3 refuses: where, and some words of the message.
REFUSED = {
    **dict.fromkeys(["func_grad", "vjp", "jacrev", "func_hessian"], (EVERYWHERE, TRANSFORM)),
    "per_sample_gradients": (EVERYWHERE, TRANSFORM),
    "traced": (ACROSS_UNITS, "torch.jit.trace would capture"),
    "scripted": (ACROSS_UNITS, "torch.jit.script would capture"),
    "exported": ({"script"}, "torch.export would capture"),
    "views_kept_for_recompute": (ACROSS_UNITS, "Take the view inside the function"),
    # These messages are torch's own, which asks nothing of zeropp first.
    "weight_norm": ({"script"}, "Creating a Parameter from an instance of type ShardedParameter"),
    "traced_function": (ACROSS_UNITS, "TorchScript interpreter"),
    "scripted_function": (ACROSS_UNITS, "TorchScript interpreter"),
}
HOW = {"optimizer": oracle.sgd, "steps": 2}


def train_or_refuse(make, stage, loop):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return oracle.train_sharded(make, oracle.config(stage), loop=loop, **HOW)
        except RuntimeError as error:
            return str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("place", "stage"), [("script", 2), *((place, 3) for place in PLACES)])
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.slow
@pytest.mark.sample
def test_feature_matches_pytorch_or_is_refused(ranks, feature, place, stage):
    if not HAS_TORCHSCRIPT and feature.startswith(("traced", "scripted", "forked")):
        pytest.skip("this torch has no TorchScript")
    make, loop = PLACES[place](feature)
    results = ranks.run(2, train_or_refuse, make, stage, loop)
    places, words = REFUSED.get(feature, ((), ""))
    if stage == 3 and place in places:
        assert all(words in message for message in results)
    elif feature == "weight_norm":  # it makes new parameters, which nothing would train
        assert all("zeropp.initialize" in message for message in results)
    else:
        assert not isinstance(results[0], str), results[0]
        expected = oracle.train_plain(make, 2, oracle.config(stage), loop=loop, **HOW)
        oracle.assert_same(results, expected)


def only_the_head(forward, backward, batch):
    module = getattr(forward, "module", forward)
    share = 1 if module is not forward else 2  # the engine averages over the two ranks
    (forward(batch) / share).backward(inputs=list(module.head.parameters()))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_backward_to_some_weights_trains_only_those(ranks, stage):
    oracle.check(ranks, 2, oracle.Stack, oracle.config(stage), loop=only_the_head, **HOW)


def norms_seen_by_a_hook_on_all_weights(sharded):
    model = oracle.build(oracle.Stack, 0).to(oracle.device())
    if sharded:
        zeropp.initialize(model=model, optimizer=oracle.sgd(model), config=oracle.config(3))
    seen = []
    torch.autograd.graph.register_multi_grad_hook(list(model.parameters()), seen.extend)
    model(oracle.draw(model, 0, 0)).backward()
    return [grad.norm().item() for grad in seen]


def test_a_hook_on_several_released_weights_gets_their_gradients(ranks):
    expected = norms_seen_by_a_hook_on_all_weights(False)
    assert ranks.run(2, norms_seen_by_a_hook_on_all_weights, True)[0] == pytest.approx(expected)


def initialize_again(model, step):
    torch.manual_seed(step)
    nn.init.xavier_uniform_(model.head.weight)
    nn.init.orthogonal_(model.blocks[0].up.weight)


def test_initializers_see_the_shapes_of_released_weights(ranks):
    oracle.check(ranks, 2, oracle.Stack, oracle.config(3), between=initialize_again, **HOW)
