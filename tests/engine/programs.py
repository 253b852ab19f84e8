"""A training script as plain data: a model, an engine's settings and a list of actions.

The `repr` of a `Program` is Python, so a drawn one that fails can be pasted in as a regression.

To add a kind of action, write a function under `@action` that calls the player's methods (see
players.py). Its arguments are drawn by their names, from `draw_action`.
"""

import inspect
import random
import tempfile
from typing import NamedTuple

import torch
from idioms import IDIOMS
from paths import MOMENTS, OF_A_PARAMETER
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(NamedTuple):
    hidden: int = 3
    branches: int = 1
    bias: bool = True


class Model(NamedTuple):
    """Batches take the `paths` in turn. A stop on a path is a verb and the indices of blocks.

    "call 0" calls a block. "recompute 0 2" and "reentrant 0 2" call two inside one checkpoint.
    "read 0" multiplies by a block's weight without calling the block, and "cast 0" by a cast of
    that weight which it has edited, as quantization-aware training does.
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
    parallel: dict = {}  # the sizes of its "sequence", "expert" and "tensor" groups
    resumes_in_init: bool = False  # whether a model that it resumes is built inside zero.Init


class Program(NamedTuple):
    ranks: int
    model: tuple  # a `Model`, or a `Language` of language_programs.py
    setup: Setup
    actions: list[tuple]  # the name of a function under `@action`, then its arguments
    optimizer: str = "sgd"
    clip: float = 0.0
    precision: str = "fp32"
    quantized: bool = False  # whether any of its setups may quantize
    partner: Setup | None = None  # of a second engine, with another model of the same shape
    early_hooks: tuple[str, ...] = ()  # "gradient" and "step", registered before `initialize`
    per_host: int | None = None  # how many ranks share memory, if not all
    sequel: tuple | None = None  # the ranks, setup and actions of a job that resumes this one

    def next_job(self):
        ranks, setup, actions = self.sequel
        return self._replace(ranks=ranks, setup=setup, actions=actions, partner=None, sequel=None)


# Edits to a weight

CHANGES = {
    "nothing": lambda values: values.clamp_(-1000, 1000),
    "halve": lambda values: values.mul_(0.5),
    "mask": lambda values: values[:1].zero_(),
}
STYLES = ["data", "no_grad", "assign"]


def write(param, change, style):
    """Apply the in-place function `change`, in one of the `STYLES` that scripts use."""
    if style == "data":
        change(param.data)
    elif style == "no_grad":
        with torch.no_grad():
            change(param)
    else:
        values = param.data.clone()
        change(values)
        param.data = values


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
        self.edits = []

    def forward(self, x, routes):
        """Rows choose their own branch, so ranks skip different ones."""
        make_edits(self)
        out = x
        for index, down in enumerate(self.downs):
            if (chosen := routes == index).any():
                out = out + chosen[:, None] * down(self.up(x).tanh())
        return out


def make_edits(module):
    while module.edits:
        module.edits.pop()()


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
        self.seen, self.edits, self.tied = {}, [], {*model.tied, *model.tied.values()}
        self.watch()
        for name, source in model.tied.items():
            owner, _, key = name.rpartition(".")
            setattr(self.get_submodule(owner), key, self.get_parameter(source))
        for name in model.frozen:
            self.get_parameter(name).requires_grad_(False)

    def watch(self):
        for name, module in self.named_modules():
            if isinstance(module, Watched):
                module.name, module.seen = name, self.seen

    def edit_in_next_forward(self, name, edit, path):
        """It runs once, before any use of `name`: in its block if that call is the first use."""
        editor = self
        if name.startswith("blocks") and name not in self.tied:
            index = name.split(".")[1]
            first_use = next((how for how, *used in map(str.split, path) if index in used), None)
            if first_use in ("call", "recompute", "reentrant"):
                editor = self.blocks[int(index)]
        editor.edits.append(edit)

    def forward(self, x, routes, path):
        make_edits(self)
        x = self.first(x)
        for how, *indices in map(str.split, path):
            blocks = [self.blocks[int(index)] for index in indices]
            if how == "read":
                for block in blocks:
                    x = x + (x @ block.up.read_weight().T).sum(1, keepdim=True).tanh()
            elif how == "cast":
                for block in blocks:
                    weight = block.up.read_weight().double()
                    weight.data.mul_(0.5)
                    x = x + (x.double() @ weight.T).sum(1, keepdim=True).tanh().to(x.dtype)
            elif how == "call" or not torch.is_grad_enabled():
                x = call_each(blocks, x, routes)
            else:
                x = x if x.requires_grad else x.detach().requires_grad_()  # recompute needs that
                x = checkpoint(call_each, blocks, x, routes, use_reentrant=how == "reentrant")
        return self.last(x).float().sin().mean()


# Actions

ACTIONS, WEIGHTS = {}, {}


def action(weight=1):
    """Lets programs call the function by name. It is drawn `weight` times as often as others."""

    def register(function):
        ACTIONS[function.__name__], WEIGHTS[function.__name__] = function, weight
        return function

    return register


@action(weight=6)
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


@action(weight=4)
def train_reading_alone(player, batch, rank, moment, reading, param):
    """One rank reads at one of the `MOMENTS` of a step, and the others go on."""

    def read_at(now):
        if now == moment:
            player.read_alone(rank, reading, param, batch, moment)

    read_at("before")
    player.backward([batch], between=lambda: read_at("between"))
    read_at("after")
    player.step()
    read_at("stepped")


@action()
def edit(player, param, rank):
    player.halve(param, rank)


@action(weight=2)
def train_and_move(player, batch, setup):
    """Save, and carry on in a differently seeded engine with other settings."""
    train(player, batch)
    player.move(setup)


@action(weight=2)
def train_and_hand_over(player, batch, end, setup):
    """The engine ends, and one with other settings takes the same model and optimizer."""
    train(player, batch)
    player.hand_over(end, setup)


@action()
def edit_on_every_rank(player, param, change, style):
    player.edit(param, change, style)
    player.settle()


@action()
def train_editing_in_forward(player, batch, param, change_in_forward, style):
    """The same code runs twice, and changes nothing the first time, like a clamp."""
    for change in ("nothing", change_in_forward):
        player.edit_in_forward(param, change, style, batch)
        player.backward([batch])
        player.settle()
        player.step()


@action()
def evaluate_editing_in_forward(player, batch, param, change_in_forward, style):
    player.edit_in_forward(param, change_in_forward, style, batch)
    player.evaluate(batch)
    player.settle()


@action()
def train_perturbed(player, batch, params, style):
    """As sharpness-aware training does."""
    with player.perturbed(params, style):
        player.backward([batch])
    player.step()


@action()
def evaluate_perturbed(player, batch, params, style):
    """As evaluating a moving average of the weights does."""
    with player.perturbed(params, style):
        player.evaluate(batch)


@action()
def replace_frozen(player, module, seed):
    """As refreshing a target network does. `draw_program` freezes the module."""
    player.replace(module, seed)


@action()
def train_with_step_hook(player, batch, owner, hook, param):
    player.backward([batch])
    with player.step_hook(owner, hook, param):
        player.step()


@action()
def accumulate_with_gradient_hook(player, batch, param):
    with player.gradient_hook(param):
        player.backward([batch])


@action()
def accumulate_with_post_accumulate_hook(player, batch):
    with player.post_accumulate_hook():
        player.backward([batch])


@action(weight=4)
def train_with_idiom(player, batch, idiom):
    """An ordinary line of a script, from idioms.py, comes before the step."""
    player.backward([batch])
    player.use(idiom)
    player.step()


@action(weight=2)
def accumulate_with_idiom(player, batch, idiom):
    player.backward([batch])
    player.use(idiom)


@action()
def abandon_forward(player, batch):
    player.differentiate(batch, lambda loss: {})


@action()
def accumulate_by_plain_backward(player, batch):
    player.backward([batch], lambda loss: loss.backward())


@action()
def accumulate_into_inputs(player, batch, params):
    inputs = list(player.trainable(params).values())
    with player.without_reentrant_recompute():
        player.backward([batch], lambda loss: loss.backward(inputs=inputs))


@action()
def take_gradients(player, batch, params):
    """They go to the script, and must not reach the next step."""
    inputs = player.trainable(params)

    def take(loss):
        grads = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True)
        return dict(zip(inputs, grads))

    with player.without_reentrant_recompute():
        player.differentiate(batch, take)


@action()
def take_input_gradient(player, batch):
    """As adversarial training does."""
    with player.without_reentrant_recompute():
        player.differentiate(batch, lambda loss: {"x": torch.autograd.grad(loss, player.x)[0]})


@action()
def train_partner(player, batch):
    train(player.partner, batch)


@action()
def train_both(player, batch):
    """One backward runs through the models of two engines."""
    player.backward([batch], through=player.partner)
    player.step()
    player.partner.step()


@action()
def train_against_partner(player, batch):
    """As a GAN does: the partner drops the gradients that the other's backward left in it."""
    player.backward([batch], through=player.partner)
    player.step()
    player.partner.zero_grad()
    train(player.partner, batch + 1)


# Drawing


def draw_model(draw):
    blocks = [
        Block(draw.choice([1, 3, 40]), draw.randint(1, 2), draw.random() < 0.7)
        for _ in range(draw.randint(1, 3))
    ]
    ways = ["call", "call", "recompute", "reentrant", "read"] * 2 + ["cast"]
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


HOST, NVME = {"device": "cpu"}, {"device": "nvme", "nvme_path": tempfile.gettempdir()}


def untied_modules(model):
    tied = [*model.tied, *model.tied.values()]
    blocks = [f"blocks.{index}" for index in range(len(model.blocks))]
    modules = ["first", *blocks, *(f"{block}.up" for block in blocks)]
    return [module for module in modules if not any(name.startswith(module) for name in tied)]


def draw_setup(draw, ranks, quantized, optimizer):
    fused = optimizer in ("adamw", "adagrad")
    stage = draw.choice([1, 2, 3, 3, 3] if quantized else [0, 1, 2, 3, 3, 3])
    per_node = draw.choice([n for n in (1, 2, 3, 4) if ranks % n == 0])
    zero = {
        "stage3_param_persistence_threshold": draw.choice([0, 0, 300]),
        "stage3_prefetch_bucket_size": draw.choice([0, 500, 10**6]),
    }
    ours = {"ranks_per_node": per_node}
    if draw.random() < 0.3:
        zero["offload_optimizer"] = draw.choice([HOST, NVME] if fused else [HOST])
        if fused and draw.random() < 0.5:
            ours["overlap_step"] = draw.random() < 0.7
    if stage == 3 and draw.random() < 0.3:
        zero["offload_param"] = draw.choice([HOST, NVME])
    if stage == 3 and draw.random() < 0.4:
        zero["zero_hpz_partition_size"] = per_node
    if stage >= 2 and draw.random() < 0.4:
        ours["cross_node_every"] = "step"

    if draw.random() < 0.25:
        ours["offload_activations"] = draw.choice([HOST, HOST, NVME])

    if optimizer in ("normed", "combined") and draw.random() < 0.5:
        ours["optimizer_steps"] = "whole_tensors"

    if stage and draw.random() < 0.25:
        ours["shard_size"] = draw.choice([1, "node", "node"])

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
    if quantized and optimizer == "adamw" and draw.random() < 0.5:
        ours["optimizer_state_bits"] = 8
    return Setup(stage, zero, ours, boundary=draw.random() < 0.5)


# These leave a gradient's error within what a lossy program allows for it.
SHRINKING = ["scale_gradients", "mask_gradients", "zero_a_submodule", "take_and_put_back"]


def is_exact(program):
    return program.precision == "fp32" and not program.quantized


def readings(program):
    """A lossy program has a bound for what a forward gives, but not for the other reads."""
    exact = [read.__name__ for read in OF_A_PARAMETER] + ["gradient_norm"]
    return ["forward", "forward", *exact * is_exact(program)]


def draw_action(draw, program, name, names, **other_arguments):
    arguments = {
        "batch": lambda: draw.randrange(100),
        "param": lambda: draw.choice(names),
        "params": lambda: draw.sample(names, draw.choice([1, 3, len(names)])),
        "module": lambda: draw.choice(untied_modules(program.model)),
        "seed": lambda: draw.randrange(100, 200),
        "change": lambda: draw.choice(list(CHANGES)),
        # Backward would gather a changed weight in new codes, which `Watched` does not see.
        "change_in_forward": lambda: "nothing" if program.quantized else draw.choice(list(CHANGES)),
        "idiom": lambda: draw.choice(list(IDIOMS) if is_exact(program) else SHRINKING),
        "style": lambda: draw.choice(STYLES),
        "end": lambda: draw.choice(["destroy", "drop", "replace"]),
        "owner": lambda: draw.choice(["given", "returned"]),
        "hook": lambda: draw.choice(["pre", "post"]),
        "rank": lambda: draw.randrange(program.ranks),
        "moment": lambda: draw.choice(MOMENTS),
        "reading": lambda: draw.choice(readings(program)),
        "setup": lambda: draw_setup(draw, program.ranks, program.quantized, program.optimizer),
    } | other_arguments
    _player, *wanted = inspect.signature(ACTIONS[name]).parameters
    return name, *(arguments[argument]() for argument in wanted)


OPTIMIZERS = ["sgd", "adagrad", "normed", "joint", "adafactor", "combined", *["adamw"] * 4]
WITH_PARTNER = {"train_partner", "train_both", "train_against_partner"}


def ranks_of_sequel(seed, ranks):
    """Neighbouring seeds get the same number, since a new group of ranks is slow."""
    others = [size for size in (1, 2, 4) if size != ranks]
    return others[seed // 250 % len(others)]


def draw_program(seed):
    draw = random.Random(seed)
    ranks, quantized = draw.choice([1, 1, 2, 2, 2, 2, 3, 4]), draw.random() < 0.35
    optimizer = draw.choice(OPTIMIZERS)
    kinds = ranks, quantized, optimizer
    program = Program(
        ranks,
        draw_model(draw),
        draw_setup(draw, *kinds),
        actions=[],
        optimizer=optimizer,
        clip=draw.choice([0.0, 0.1]),
        precision=draw.choice(["fp32"] * 4 + ["bf16", "fp16"]),
        quantized=quantized,
        early_hooks=tuple(kind for kind in ("gradient", "step") if draw.random() < 0.1),
        per_host=draw.choice([None, None, ranks // 2]) or None,
    )
    model, params = program.model, parameter_names(program.model)
    names = draw.choices(list(WEIGHTS), list(WEIGHTS.values()), k=draw.randint(2, 5))
    actions = [draw_action(draw, program, name, params) for name in [*names, "train"]]
    if WITH_PARTNER & set(names):
        program = program._replace(partner=draw_setup(draw, *kinds))
    if draw.random() < 0.15:
        size = ranks_of_sequel(seed, ranks)
        setup = draw_setup(draw, size, quantized, optimizer)
        program = program._replace(sequel=(size, setup, [("train", 0)]))
    replaced = tuple(action[1] for action in actions if action[0] == "replace_frozen")
    frozen = [name for name in params if name in model.frozen or name.startswith(replaced)]
    return program._replace(actions=actions, model=model._replace(frozen=tuple(frozen)))
