"""Training the same model on ranks and in one plain PyTorch process, and comparing the two.

A model for this has `batch(generator)`, which draws one micro-batch, and `forward` returns a loss.
"""

import contextlib
import copy
import hashlib
import os
import random
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import Ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeropp
from zeropp.config import load_config
from zeropp.estimate import tally
from zeropp.estimate.modules import outline_of_module

LOCO = {"zero_quantized_gradients": True, "zeropp_loco_param": {"err_beta": 0.8, "reset_T": 1024}}


def config(stage, accumulation=1, clip=0.0, zero=None, **top):
    """Every block is its own unit, however small."""
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clip,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            **(zero or {}),
        },
        **top,
    }


def adamw(model):
    # A tiny eps would amplify rounding.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)


def sgd(model):
    # Adam would hide a gradient of the wrong size.
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def configured(model):
    """Leaves the optimizer to the config."""


class NormedMomentum(torch.optim.Optimizer):
    """It needs whole tensors, and amplifies no rounding."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                param -= group["lr"] * momentum.lerp_(param.grad, 0.5) / (momentum.norm() + 0.1)


def normed(model):
    return NormedMomentum(model.parameters(), {"lr": 0.05})


class JointMomentum(torch.optim.Optimizer):
    """It scales each update by the norm of all gradients together."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        params = [param for param in group["params"] if param.grad is not None]
        norm = nn.utils.get_total_norm([param.grad for param in params])
        for param in params:
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
            param -= group["lr"] * momentum.lerp_(param.grad, 0.5) / (norm + 0.5)


def joint(model):
    return JointMomentum(model.parameters(), {"lr": 0.05})


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0.1)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.02, eps=(1e-3, 1e-3), weight_decay=0.1)


def combined(model):
    """Whole matrices and sharded vectors, as with Muon, but in fp32."""
    matrices = [param for param in model.parameters() if param.dim() > 1]
    vectors = [param for param in model.parameters() if param.dim() == 1]
    parts = NormedMomentum(matrices, {"lr": 0.05}), torch.optim.AdamW(vectors, lr=1e-2, eps=1e-4)
    return zeropp.CombinedOptimizer(parts)


class Block(nn.Module):
    def __init__(self, width=13, hidden=29):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Adapted(Block):
    """As with LoRA, a unit has a large frozen bucket and a small trained one."""

    def __init__(self):
        super().__init__(hidden=1000)
        self.requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(13))

    def forward(self, x):
        return super().forward(x) * self.gain


class Stack(nn.Module):
    """Blocks of odd sizes between an embedding and a head. Subclasses vary `run`."""

    def __init__(self, depth=3, block=Block, recompute=None):
        super().__init__()
        self.embed = nn.Embedding(17, 13)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(13, 17)
        self.recompute = recompute

    def batch(self, generator):
        return torch.randint(17, (4, 6), generator=generator)

    def run(self, x):
        for block in self.blocks:
            if self.recompute is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.recompute == "reentrant")
        return x

    def loss(self, logits, tokens):
        return nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), tokens.roll(1, 1).flatten()
        )

    def forward(self, tokens):
        return self.loss(self.head(self.run(self.embed(tokens))), tokens)


def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def draw(model, step, index):
    batch = model.batch(torch.Generator().manual_seed(1000 * step + index))
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(device()), batch)


def one_backward(forward, backward, batch):
    backward(forward(batch))


def build(make, seed):
    torch.manual_seed(seed)
    return make()


def start(make, settings, optimizer=adamw, **kwargs):
    """An engine; each rank builds from its own seed, and must end up with rank 0's weights."""
    model = build(make, dist.get_rank())
    return zeropp.initialize(model=model, optimizer=optimizer(model), config=settings, **kwargs)[0]


def weights(engine):
    def get(param):
        whole = zeropp.utils.safe_get_full_fp32_param(param)
        return whole if param.is_floating_point() else param.float()

    return {name: get(param).cpu() for name, param in engine.module.named_parameters()}


def estimate(model, settings, nodes, ranks_per_node, optimizer="Adam"):
    loaded = load_config(settings, nodes * ranks_per_node)
    outline = outline_of_module(model, loaded, optimizer)
    return tally.estimate(outline, loaded, nodes, ranks_per_node, optimizer)


def advance(engine, steps, loop=one_backward, between=None, sharing=1):
    """Train over the range `steps`; returns the norms. `sharing` neighbours get the same batch."""
    norms, count = [], engine.gradient_accumulation_steps()
    for step in steps:
        engine.module.step_number = step
        for micro in range(count):
            batch = draw(engine.module, step, engine.global_rank // sharing * count + micro)
            loop(engine, engine.backward, batch)
            engine.step()
        norms.append(engine.get_global_grad_norm())
        if between:
            between(engine.module, step)
    return norms


def train_sharded(make, settings, optimizer=adamw, steps=3, loop=one_backward, between=None):
    engine = start(make, settings, optimizer)
    return advance(engine, range(steps), loop, between), weights(engine)


def train_plain(
    make, size, settings, optimizer=adamw, steps=3, loop=one_backward, between=None, dtype=None
):
    """With `dtype`, the model computes in it from fp32 masters."""
    master = build(make, 0).to(device())
    stepper, norms = optimizer(master), []
    count = size * settings["gradient_accumulation_steps"]
    for step in range(steps):
        master.step_number = step
        for index in range(count):
            model = master if dtype is None else copy.deepcopy(master).to(dtype)
            loop(
                model, lambda loss, **how: (loss / count).backward(**how), draw(model, step, index)
            )
            for ours, theirs in zip(master.parameters(), model.parameters()):
                if ours is not theirs and theirs.grad is not None:
                    ours.grad = theirs.grad.float() + (0 if ours.grad is None else ours.grad)
        limit = settings["gradient_clipping"] or float("inf")
        norms.append(nn.utils.clip_grad_norm_(master.parameters(), limit).item())
        stepper.step()
        stepper.zero_grad()
        if between:
            between(master, step)
    return norms, {name: p.detach().float().cpu() for name, p in master.named_parameters()}


def assert_same(results, expected, tolerance=1e-5):
    for norms, final in results:
        torch.testing.assert_close(final, expected[1], rtol=0, atol=tolerance)
        torch.testing.assert_close(norms, expected[0], rtol=10 * tolerance, atol=0)


def check(ranks, size, make, settings, **how):
    """Training on `size` ranks must give plain PyTorch's weights and gradient norms."""
    results = ranks.run(size, train_sharded, make, settings, **how)
    assert_same(results, train_plain(make, size, settings, **how))


# Training that gives the same bits on every machine. Stored hashes and checkpoints were written
# with what follows, so it must keep its arithmetic.


def portable_values(seed, *shape):
    """Values in (-1, 1), from the one random stream that Python promises never to change."""
    stream = random.Random(seed)
    values = [2 * stream.random() - 1 for _ in range(torch.Size(shape).numel())]
    return torch.tensor(values, dtype=torch.float64).float().view(shape)


class Gain(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x, seen):
        seen.append(self.weight.detach().clone())
        return x * self.weight.flatten()


class PortableBlock(nn.Module):
    def __init__(self, seed, hidden):
        super().__init__()
        self.up, self.bias, self.down = (
            nn.Parameter(portable_values(seed + index, hidden)) for index in range(3)
        )

    def forward(self, x, seen):
        seen.extend(param.detach().clone() for param in self.parameters())
        hidden = torch.relu(x[: len(self.up)] * self.up + self.bias).roll(1) * self.down
        return x + nn.functional.pad(hidden, (len(x) - len(hidden), 0))


class Portable(nn.Module):
    """Odd sizes, tied and frozen weights, and the same gradients on every CPU and torch build.

    Each operation is one correctly rounded product or sum of two numbers. Nothing is broadcast
    and no tensor is used more than twice, so backward has no sum whose order could matter.
    """

    def __init__(self, columns=43, recompute=None, skip=False):
        super().__init__()
        seed = 100 * torch.initial_seed()  # as `build` set it
        self.width, self.recompute, self.skip = 7 * columns, recompute, skip
        self.step_number = 0
        self.embed = Gain(nn.Parameter(portable_values(seed, 7, columns)))
        sizes = [self.width, 130, 1, self.width - 2, 129]
        self.blocks = nn.ModuleList(
            PortableBlock(seed + 10 * (index + 1), size) for index, size in enumerate(sizes)
        )
        self.head = Gain(self.embed.weight)
        self.blocks[1].requires_grad_(False)
        self.blocks[3].up.requires_grad_(False)

    def batch(self, generator):
        return portable_values(10**6 + generator.initial_seed(), 2, self.width)

    def forward(self, batch):
        self.seen = []  # the weights that this call computed with
        x = self.embed(batch[0].to(self.embed.weight.dtype), self.seen)
        for block in self.blocks[:-1] if self.skip and self.step_number % 2 else self.blocks:
            call = partial(block, seen=self.seen)
            if self.recompute is None:
                x = call(x)
            else:
                x = checkpoint(call, x, use_reentrant=self.recompute == "reentrant")
        error = self.head(x, self.seen).float() - batch[1]
        return (error * error).sum()  # the order of this sum changes the loss, but no gradient


def portable_sgd(model):
    # Some builds fuse `a + alpha * b` into one rounding. With a power of two, that changes nothing.
    return torch.optim.SGD(model.parameters(), lr=2**-6, momentum=0.9, weight_decay=2**-7)


def checkout():
    return Path(zeropp.__file__).parents[1]


@contextlib.contextmanager
def ranks_of_this_checkout():
    """For scripts that take another checkout's zeropp from PYTHONPATH.

    Ranks are forked from a server that imports zeropp from the working directory if it can, so
    they would otherwise run the code under test instead of the code to be recorded.
    """
    os.chdir(checkout())
    ranks = Ranks()
    try:
        assert ranks.run(1, checkout) == [checkout()]
        print(f"Recording the zeropp in {checkout()}")
        yield ranks
    finally:
        ranks.stop()


def digest(tensors):
    """A short hash of the tensors' values. Adding zero makes the two zeros one."""
    values = torch.cat([tensor.detach().float().flatten().cpu() + 0.0 for tensor in tensors])
    assert values.isfinite().all()
    return hashlib.sha256(repr(values.view(torch.int32).tolist()).encode()).hexdigest()[:16]


def digest_weights(engine):
    """Hashes of a `Portable`'s fp32 masters, and of the working weights that forward sees."""
    engine.module.step_number = 0
    with torch.no_grad():
        engine(draw(engine.module, 99, 0))
    return {"masters": digest(weights(engine).values()), "working": digest(engine.module.seen)}


def distance(result, expected):
    """Between two runs' updates, relative to the size of the update."""
    start = build(Stack, 0).state_dict()
    flat = [torch.cat([(run[n] - start[n]).flatten() for n in start]) for run in (result, expected)]
    return ((flat[0] - flat[1]).norm() / flat[1].norm()).item()
