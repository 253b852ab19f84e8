"""A training script as plain data: a model, an engine's settings and a list of actions.

The `repr` of a `Program` is Python, so a drawn one that fails can be pasted in as a regression.

To add a kind of action, write a function under `@action` that calls the player's methods (see
players.py). Its arguments are drawn by their names, from `draw_action`.
"""

import inspect
import random
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(NamedTuple):
    hidden: int = 3
    branches: int = 1
    bias: bool = True


class Model(NamedTuple):
    """Batches take the `paths` in turn. A stop on a path is a verb and the indices of blocks.

    "call 0" calls a block. "recompute 0 2" and "reentrant 0 2" call two inside one checkpoint.
    "read 0" multiplies by a block's weight without calling the block.
    """

    blocks: list[Block]
    paths: list[list[str]]
    width: int = 5
    tied: dict[str, str] = {}
    frozen: tuple[str, ...] = ()


class Setup(NamedTuple):
    """An engine's settings. `zero` and `zeropp` hold keys of those two blocks of the config."""

    stage: int
    zero: dict = {}
    zeropp: dict = {}
    boundary: bool = True  # whether each backward is announced as its step's last


class Program(NamedTuple):
    ranks: int
    model: Model
    setup: Setup
    actions: list[tuple]  # the name of a function under `@action`, then its arguments
    optimizer: str = "sgd"
    clip: float = 0.0
    precision: str = "fp32"
    quantized: bool = False  # whether any of its setups may quantize


# The network that a `Model` describes


class Watched(nn.Linear):
    """Notes in `seen` the weights that it computes with."""

    def forward(self, x):
        if self.bias is not None:
            self.seen[f"{self.name}.bias"] = self.bias.detach().clone()
        return nn.functional.linear(x, self.read_weight(), self.bias)

    def read_weight(self):
        self.seen[f"{self.name}.weight"] = self.weight.detach().clone()
        return self.weight


class Branching(nn.Module):
    def __init__(self, width, block):
        super().__init__()
        self.up = Watched(width, block.hidden, bias=block.bias)
        self.downs = nn.ModuleList(Watched(block.hidden, width) for _ in range(block.branches))

    def forward(self, x, routes):
        """Rows choose their own branch, so ranks skip different ones."""
        out = x
        for index, down in enumerate(self.downs):
            if (chosen := routes == index).any():
                out = out + chosen[:, None] * down(self.up(x).tanh())
        return out


def call_each(blocks, x, routes):
    for block in blocks:
        x = block(x, routes)
    return x


class Network(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.first = Watched(model.width, model.width)
        self.blocks = nn.ModuleList(Branching(model.width, block) for block in model.blocks)
        self.last = Watched(model.width, model.width)
        self.seen = {}
        for name, module in self.named_modules():
            if isinstance(module, Watched):
                module.name, module.seen = name, self.seen
        for name, source in model.tied.items():
            owner, _, key = name.rpartition(".")
            setattr(self.get_submodule(owner), key, self.get_parameter(source))
        for name in model.frozen:
            self.get_parameter(name).requires_grad_(False)

    def forward(self, x, routes, path):
        x = self.first(x)
        for how, *indices in map(str.split, path):
            blocks = [self.blocks[int(index)] for index in indices]
            if how == "read":
                for block in blocks:
                    x = x + (x @ block.up.read_weight().T).sum(1, keepdim=True).tanh()
            elif how == "call" or not torch.is_grad_enabled():
                x = call_each(blocks, x, routes)
            else:
                x = x if x.requires_grad else x.detach().requires_grad_()  # recompute needs that
                x = checkpoint(call_each, blocks, x, routes, use_reentrant=how == "reentrant")
        return self.last(x).float().sin().mean()


# Actions

ACTIONS, _WEIGHTS = {}, {}


def action(weight=1):
    """Lets programs call the function by name. It is drawn `weight` times as often as others."""

    def register(function):
        ACTIONS[function.__name__], _WEIGHTS[function.__name__] = function, weight
        return function

    return register


@action(weight=4)
def train(player, batch):
    player.backward([batch])
    player.step()


@action()
def accumulate(player, batch):
    player.backward([batch])


@action()
def accumulate_two_forwards(player, batch):
    player.backward([batch, batch + 1])


@action()
def discard(player, batch):
    player.backward([batch])
    player.zero_grad()


@action()
def evaluate(player, batch):
    player.evaluate(batch)


@action()
def read(player, param):
    player.read(param)


@action()
def edit(player, param, rank):
    player.halve(param, rank)


@action()
def train_and_move(player, batch, setup):
    """Save, and carry on in a differently seeded engine with other settings."""
    train(player, batch)
    player.move(setup)


# Drawing


def draw_model(draw):
    blocks = [
        Block(draw.choice([1, 3, 40]), draw.randint(1, 2), draw.random() < 0.7)
        for _ in range(draw.randint(1, 3))
    ]
    ways = ["call", "call", "recompute", "reentrant", "read"]
    paths = [
        [f"{draw.choice(ways)} {draw.randrange(len(blocks))}" for _ in range(draw.randint(0, 4))]
        for _ in range(2)
    ]
    tied = {}
    if draw.random() < 0.3:
        tied["last.weight"] = "first.weight"
    if len(blocks) > 1 and draw.random() < 0.3:
        tied["blocks.0.downs.0.bias"] = f"blocks.{len(blocks) - 1}.downs.0.bias"
    model = Model(blocks, paths, draw.choice([1, 5, 19]), tied)
    inner = [name for name in parameter_names(model) if not name.startswith("last")]
    return model._replace(frozen=tuple(name for name in inner if draw.random() < 0.2))


def parameter_names(model):
    names = ["first.weight", "first.bias", "last.weight", "last.bias"]
    for index, block in enumerate(model.blocks):
        own = ["up.weight", "up.bias"] if block.bias else ["up.weight"]
        own += [f"downs.{n}.{key}" for n in range(block.branches) for key in ("weight", "bias")]
        names += [f"blocks.{index}.{name}" for name in own]
    return names


def draw_setup(draw, ranks, quantized):
    stage = draw.choice([1, 2, 3, 3, 3] if quantized else [0, 1, 2, 3, 3, 3])
    per_node = draw.choice([n for n in (1, 2, 3, 4) if ranks % n == 0])
    zero = {
        "stage3_param_persistence_threshold": draw.choice([0, 0, 300]),
        "stage3_prefetch_bucket_size": draw.choice([0, 500, 10**6]),
    }
    ours = {"ranks_per_node": per_node}
    if draw.random() < 0.3:
        zero["offload_optimizer"] = {"device": "cpu"}
    if stage == 3 and draw.random() < 0.3:
        zero["offload_param"] = {"device": "cpu"}
    if stage == 3 and draw.random() < 0.4:
        zero["zero_hpz_partition_size"] = per_node
    if stage >= 2 and draw.random() < 0.4:
        ours["cross_node_every"] = "step"

    # Codes of 3 and 2 bits have no useful worst case to check against, and take the same paths.
    if quantized and draw.random() < 0.6:
        zero["zero_quantized_gradients"] = True
        ours["gradient_bits"] = draw.choice([8, 8, 4])
        ours["intra_node_bits"] = draw.choice([8, 8, 4, "exact"])
        if draw.random() < 0.6:
            zero["zeropp_loco_param"] = {"err_beta": 0.8, "reset_T": draw.choice([2, 1024])}
    if quantized and draw.random() < 0.4:
        zero["zero_quantized_weights"] = True
    if quantized and draw.random() < 0.4:
        ours["weight_delta_bits"] = draw.choice([8, 4])
    if quantized and stage == 3 and draw.random() < 0.3:
        zero["zero_quantized_nontrainable_weights"] = True
    return Setup(stage, zero, ours, boundary=draw.random() < 0.5)


def draw_action(draw, program, name):
    arguments = {
        "batch": lambda: draw.randrange(100),
        "param": lambda: draw.choice(parameter_names(program.model)),
        "rank": lambda: draw.randrange(program.ranks),
        "setup": lambda: draw_setup(draw, program.ranks, program.quantized),
    }
    _player, *wanted = inspect.signature(ACTIONS[name]).parameters
    return name, *(arguments[argument]() for argument in wanted)


def draw_program(seed):
    draw = random.Random(seed)
    ranks, quantized = draw.choice([1, 1, 2, 2, 2, 2, 3, 4]), draw.random() < 0.35
    program = Program(
        ranks,
        draw_model(draw),
        draw_setup(draw, ranks, quantized),
        actions=[],
        optimizer=draw.choice(["sgd", "adamw"]),
        clip=draw.choice([0.0, 0.1]),
        precision=draw.choice(["fp32"] * 4 + ["bf16", "fp16"]),
        quantized=quantized,
    )
    names = draw.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=draw.randint(2, 5))
    return program._replace(actions=[draw_action(draw, program, n) for n in [*names, "train"]])
