"""Seeded random models, configs and sequences of calls, against plain PyTorch.

CI draws a few. ZEROPP_CASES=5000 draws more, and a failure names the seed that repeats it.
"""

import os
import random
from pathlib import Path

import oracle
import pytest
import torch
import torch.distributed as dist
from staging import CPU, separate_host_memory
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeropp

CASES = int(os.environ.get("ZEROPP_CASES", "48"))
FIRST_SEED = int(os.environ.get("ZEROPP_FIRST_SEED", "0"))
BATCH = 12  # divides among 1 to 4 ranks
CASES_A_TEST = 12


class Branching(nn.Module):
    def __init__(self, draw, width):
        super().__init__()
        hidden = draw.choice([1, 3, 40])
        self.up = nn.Linear(width, hidden, bias=draw.random() < 0.7)
        self.downs = nn.ModuleList(nn.Linear(hidden, width) for _ in range(draw.randint(1, 2)))

    def forward(self, x, routes):
        """Rows choose their own branch, so ranks skip different ones."""
        out = x
        for index, down in enumerate(self.downs):
            if (chosen := routes == index).any():
                out = out + chosen[:, None] * down(self.up(x).tanh())
        return out


class Drawn(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.width = width = draw.choice([1, 5, 19])
        self.first = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Branching(draw, width) for _ in range(draw.randint(1, 3)))
        self.last = nn.Linear(width, width)
        if draw.random() < 0.3:
            self.last.weight = self.first.weight
        if draw.random() < 0.3:
            self.blocks[0].downs[0].bias = self.blocks[-1].downs[0].bias
        for param in [*self.first.parameters(), *self.blocks.parameters()]:
            param.requires_grad_(draw.random() < 0.8)
        self.seed = seed

    def forward(self, x, routes, turn):
        draw = random.Random(f"{self.seed} {turn % 2}")
        x = self.first(x)
        for block in draw.choices(self.blocks, k=draw.randint(0, 4)):
            how = draw.choice(["call", "call", "recompute", "reentrant", "read"])
            if how == "read":
                x = x + (x @ block.up.weight.T).sum(1, keepdim=True).tanh()
            elif how == "call" or not torch.is_grad_enabled():
                x = block(x, routes)
            else:
                x = x if x.requires_grad else x.detach().requires_grad_()  # recompute needs that
                x = checkpoint(block, x, routes, use_reentrant=how == "reentrant")
        return self.last(x).sin().mean()


def draw_config(draw, size):
    stage = draw.choice([0, 1, 2, 3, 3, 3])
    per_node = draw.choice([n for n in (1, 2, 3, 4) if size % n == 0])
    zero = {"stage3_param_persistence_threshold": draw.choice([0, 0, 300])}
    zero["stage3_prefetch_bucket_size"] = draw.choice([0, 500, 10**6])
    ours = {"ranks_per_node": per_node, "timeout_seconds": 120}
    if draw.random() < 0.3:
        zero["offload_optimizer"] = CPU
    if stage == 3 and draw.random() < 0.3:
        zero["offload_param"] = CPU
    if stage == 3 and draw.random() < 0.4:
        zero["zero_hpz_partition_size"] = per_node
    if stage >= 2 and draw.random() < 0.4:
        ours["cross_node_every"] = "step"
    return oracle.config(stage, zero=zero, zeropp=ours)


class Plain:
    """Runs a program's calls in one process, on the whole batch."""

    rank, size = 0, 1

    def __init__(self, seed, folder):
        self.seed, self.folder = seed, folder
        self.clip = random.Random(seed).choice([0.0, 0.1])
        self.model, self.optimizer = self.build(0)

    def build(self, torch_seed):
        model = oracle.build(lambda: Drawn(self.seed), torch_seed).to(oracle.device())
        return model, (oracle.adamw if self.seed % 2 else oracle.sgd)(model)

    def loss(self, turn):
        generator = torch.Generator().manual_seed(turn)
        x = torch.randn(BATCH, self.model.width, generator=generator)
        routes = torch.randint(3, (4,), generator=generator).repeat_interleave(3)
        mine = [part.chunk(self.size)[self.rank].to(oracle.device()) for part in (x, routes)]
        return self.model(*mine, turn)

    def backward(self, loss):
        loss.backward()

    def step(self):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.clip or float("inf"))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def discard(self):
        self.optimizer.zero_grad()

    def mean(self, value):
        return value

    def move(self, draw):
        pass


class Sharded(Plain):
    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.start(random.Random(-seed), self.rank)

    def start(self, draw, torch_seed):
        self.model, optimizer = self.build(torch_seed)
        settings = draw_config(draw, self.size) | {"gradient_clipping": self.clip}
        with separate_host_memory():
            self.engine = zeropp.initialize(model=self.model, optimizer=optimizer, config=settings)[
                0
            ]
        self.engine.set_gradient_accumulation_boundary(draw.random() < 0.5)

    def backward(self, loss):
        self.engine.backward(loss)

    def step(self):
        before = self.engine.is_gradient_accumulation_boundary()
        self.engine.set_gradient_accumulation_boundary(True)
        self.engine.step()
        self.engine.set_gradient_accumulation_boundary(before)
        return self.engine.get_global_grad_norm()

    def discard(self):
        self.engine.zero_grad()

    def mean(self, value):
        return zeropp.comm.world.current_world().sum("average", [value])[0] / self.size

    def move(self, draw):
        """Save, and carry on in a differently seeded engine with other settings."""
        self.engine.save_checkpoint(self.folder / str(self.seed))
        self.start(draw, 99)
        self.engine.load_checkpoint(self.folder / str(self.seed))


def play(kind, seed, folder):
    player, draw, seen = kind(seed, Path(folder)), random.Random(seed + 0.5), []
    calls = ["train"] * 4 + ["backward", "twice", "evaluate", "gather", "edit", "discard", "move"]
    for turn, call in enumerate([*draw.choices(calls, k=draw.randint(2, 5)), "train"]):
        param = draw.choice(list(player.model.parameters()))
        editor, other = draw.randrange(BATCH) % player.size, random.Random(draw.random())
        if call in ("train", "backward", "discard", "move"):
            player.backward(player.loss(turn))
        if call in ("train", "move"):
            seen.append(player.step())
        if call == "twice":
            player.backward(player.loss(turn) + player.loss(turn + 1))
        elif call == "evaluate":
            with torch.no_grad():
                seen.append(player.mean(player.loss(turn).item()))
        elif call == "gather":
            seen.append(param.detach().sum().item())
        elif call == "edit":
            with zeropp.zero.GatheredParameters(param, modifier_rank=editor):
                if player.rank == editor:
                    param.data.mul_(0.5)
        elif call == "discard":
            player.discard()
        elif call == "move":
            player.move(other)
    with zeropp.zero.GatheredParameters(player.model.parameters()):
        return seen, [param.detach().cpu().clone() for param in player.model.parameters()]


def play_sharded(seeds, folder):
    results = []
    for seed in seeds:
        try:
            results.append(play(Sharded, seed, folder))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    return results


def size_of(first_seed):
    return [1, 2, 2, 3, 2, 2, 1, 4][(first_seed // CASES_A_TEST + 4) % 8]


FIRST_SEEDS = sorted(range(FIRST_SEED, FIRST_SEED + CASES, CASES_A_TEST), key=size_of)


@pytest.mark.parametrize("first", FIRST_SEEDS)
def test_drawn_programs_match_pytorch(ranks, tmp_path, first):
    compare(ranks, size_of(first), range(first, first + CASES_A_TEST), tmp_path)


@pytest.mark.parametrize(("size", "seeds"), [(2, [1811, 1929, 4332, 4535]), (4, [709, 3401])])
def test_weights_read_from_outside_beside_recompute_and_skipped_branches(
    ranks, tmp_path, size, seeds
):
    compare(ranks, size, seeds, tmp_path)


def compare(ranks, size, seeds, tmp_path):
    results = ranks.run(size, play_sharded, seeds, tmp_path)
    for index, seed in enumerate(seeds):
        expected = play(Plain, seed, tmp_path)
        for result in results:
            torch.testing.assert_close(
                result[index],
                expected,
                rtol=1e-4,
                atol=1e-5,
                msg=lambda text, seed=seed: f"seed {seed}: {text}",
            )
