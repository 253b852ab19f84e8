"""Programs in which each rank takes its own paths and makes its own reads, and their oracle.

A path is a list of stops: "call 2" calls block 2, "read 2" only uses its weight, "recompute 2 0"
and "reentrant 2 0" call blocks inside one checkpoint, and "meet" is a collective of the script's.
"""

import io
import random
import tempfile
from typing import NamedTuple

import oracle
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeropp

WIDTH, BLOCKS, TOWER = 6, 6, (4, 5)
MOMENTS = "before", "between", "after", "stepped"  # in a micro-batch, around forward and backward


class Tower(nn.Module):
    """It is defined after the trunk and mostly runs before it, which a first guess gets wrong."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(oracle.Block(WIDTH, 7) for _ in TOWER)

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.trunk = nn.ModuleList(oracle.Block(WIDTH, 7) for _ in range(TOWER[0]))
        self.tower = Tower()
        self.head = nn.Linear(WIDTH, 1)

    def block(self, number):
        return [*self.trunk, *self.tower.blocks][number]

    def run(self, numbers, x):
        for number in numbers:
            x = self.block(number)(x)
        return x

    def forward(self, x, path):
        x = self.first(x)
        for how, *numbers in map(str.split, path):
            numbers = list(map(int, numbers))
            if how == "call":
                x = self.run(numbers, x)
            elif how == "read":
                x = x * self.block(numbers[0]).norm.weight
            elif how != "meet":
                x = checkpoint(self.run, numbers, x, use_reentrant=how == "reentrant")
            elif dist.is_initialized():
                dist.all_reduce(torch.ones(1, device=x.device))
        return self.head(x).square().mean()


class Turn(NamedTuple):
    """One rank's part of a micro-batch."""

    forwards: list  # each a path, or "tower" to call that module by itself
    reads: dict = {}  # by moment: the name of a read, and its argument


class MicroBatch(NamedTuple):
    turns: list
    barriers: tuple = ()  # the moments after whose reads the script has a barrier


class Program(NamedTuple):
    ranks: int
    batches: list
    accumulation: int = 1
    zero: dict = {}
    ours: dict = {}
    frozen: tuple = ()
    optimizer: str = "sgd"
    lossy: bool = False


def of_paths(*steps, **settings):
    """Each step has one path for each rank."""
    batches = [MicroBatch([Turn([path]) for path in step]) for step in steps]
    return Program(len(steps[0]), batches, **settings)


# Reads. Each takes the model, its optimizer, a batch and an argument, and returns a tensor.


def evaluate(model, optimizer, x, paths):
    with torch.no_grad():
        return torch.stack([model(x, path) for path in paths])


def forward_only(model, optimizer, x, paths):
    return model(x, paths[0]).detach()


def saliency(model, optimizer, x, paths):
    path = [stop.replace("reentrant", "recompute") for stop in paths[0]]
    return torch.autograd.grad(model(x.requires_grad_(), path), x)[0]


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def save_model(model, optimizer, x, name):
    return saved(model.state_dict())[name]


def gather(model, optimizer, x, name):
    with zeropp.zero.GatheredParameters([param := model.get_parameter(name)]):
        return param.detach().clone()


def use_weight(model, optimizer, x, name):
    return model.get_parameter(name).detach().sum(0)


def get_master(model, optimizer, x, name):
    param = model.get_parameter(name)
    is_sharded = dist.is_initialized()
    return zeropp.utils.safe_get_full_fp32_param(param) if is_sharded else param.detach().clone()


def gradient_norm(model, optimizer, x, name):
    grad = model.get_parameter(name).grad
    return torch.tensor(-1.0) if grad is None else grad.norm()


def save_optimizer(model, optimizer, x, name):
    state = saved(optimizer.state_dict())["state"]
    moments = state.get([*map(id, model.parameters())].index(id(model.get_parameter(name))), {})
    found = [moments[key] for key in ("exp_avg", "momentum_buffer", "momentum") if key in moments]
    return found[0].norm() if found else torch.zeros(())


FORWARDS = evaluate, evaluate, forward_only, saliency
OF_A_PARAMETER = save_model, gather, use_weight, get_master, save_optimizer
READS = {read.__name__: read for read in (*FORWARDS, *OF_A_PARAMETER, gradient_norm)}
NAMES = [name for name, _ in Net().named_parameters()]


# Drawing


def draw_path(draw, habit):
    """Most paths vary the program's `habit`, as real ones do."""
    path = list(habit)
    for _ in range(draw.choice([0, 1, 1, 2, 3])):
        place, change = draw.randint(0, len(path)), draw.choice("ddeeirs")
        if change == "d":
            del path[place : place + draw.randint(1, 2)]
        elif change == "e":
            del path[place:]
        elif change == "i":
            path.insert(place, draw_stop(draw))
        elif change == "r":
            path = [stop.replace("call", draw.choice(["recompute", "reentrant"])) for stop in path]
        else:
            draw.shuffle(path)
    return path


def draw_stop(draw):
    how = draw.choice(["call", "call", "call", "read", "recompute", "reentrant"])
    count = 1 if how == "read" else draw.choice([1, 1, 2, 3])
    return " ".join([how, *(str(draw.randrange(BLOCKS)) for _ in range(count))])


def draw_reads(draw, habit, meets):
    # A forward that records a graph may be taken for the peers' next, so it must meet as they do.
    reads, forwards = {}, FORWARDS[:2] if meets else FORWARDS
    for moment in draw.sample(MOMENTS, draw.choice([0, 0, 0, 1, 2])):
        read = draw.choice([*forwards, *OF_A_PARAMETER, *[gradient_norm] * 4 * (moment == "after")])
        paths = [draw_path(draw, habit) for _ in range(draw.randint(1, 3))]
        reads[moment] = read.__name__, paths if read in FORWARDS else draw.choice(NAMES)
    return reads


def draw_batch(draw, ranks, habit, may_meet):
    meets = may_meet and draw.random() < 0.8

    def draw_turn():
        forwards = [draw_path(draw, habit) for _ in range(draw.choice([1, 1, 1, 1, 2, 3]))]
        if meets:
            forwards[0].insert(draw.randint(0, len(forwards[0])), "meet")
        if draw.random() < 0.1:
            forwards.insert(draw.randint(0, len(forwards)), "tower")
        return Turn(forwards, draw_reads(draw, habit, may_meet))

    turns = [draw_turn()] * ranks if draw.random() < 0.2 else [draw_turn() for _ in range(ranks)]
    return MicroBatch(turns, tuple(moment for moment in MOMENTS if draw.random() < 0.1))


def draw_settings(draw, ranks, lossy):
    per_node = 2 if ranks == 4 else draw.choice([1, ranks])
    zero = {"stage3_prefetch_bucket_size": draw.choice([0, 10**6, 10**6])}
    ours = {"ranks_per_node": per_node}
    choices = [
        (0.25, zero, "zero_hpz_partition_size", per_node),
        (0.2, zero, "offload_optimizer", {"device": "cpu"}),
        (0.2, zero, "offload_param", {"device": draw.choice(["cpu", "nvme"])}),
        (0.2, zero, "stage3_max_live_parameters", 600),
        (0.1, zero, "stage3_param_persistence_threshold", 200),
        (0.25, ours, "cross_node_every", "step"),
        (0.2, ours, "shard_size", "node"),
        (0.5 * lossy, zero, "zero_quantized_weights", True),
        (0.3 * lossy, zero, "zero_quantized_nontrainable_weights", True),
        (0.5 * lossy, ours, "weight_delta_bits", 8),
    ]
    for chance, block, key, value in choices:
        if draw.random() < chance:
            block[key] = value
    if lossy and draw.random() < 0.6:
        zero |= oracle.LOCO
        ours |= {"gradient_bits": 8, "intra_node_bits": 8}
    return zero, ours


def ranks_of(seed):
    return (2, 3, 2, 4, 2)[seed % 5]


def draw_program(seed):
    draw = random.Random(seed)
    ranks, accumulation, lossy = ranks_of(seed), draw.choice([1, 1, 2]), draw.random() < 0.25
    usual = [f"call {number}" for number in (*TOWER, *range(TOWER[0]))]
    habit = usual if draw.random() < 0.6 else [draw_stop(draw) for _ in range(4)]
    meets = draw.random() < 0.15
    batches = [draw_batch(draw, ranks, habit, meets) for _ in range(2 + accumulation)]
    frozen = tuple(draw.sample(["trunk.1", "tower", "head.bias"], draw.choice([0, 0, 1])))
    optimizer = "sgd" if lossy else draw.choice(["sgd", "adamw"])
    settings = draw_settings(draw, ranks, lossy)
    if accumulation > 1 and {"cross_node_every", "shard_size"} & settings[1].keys():
        # Until the step's last backward, a lone rank then sees only its own node's gradients.
        for turn in (turn for batch in batches[::2] for turn in batch.turns):
            turn.reads.pop("after", None)
    return Program(ranks, batches, accumulation, *settings, frozen, optimizer, lossy)


# Playing


def build(program, device="cpu"):
    model = oracle.build(Net, 0).to(device)
    for name, param in model.named_parameters():
        param.requires_grad_(not name.startswith(program.frozen))
    if program.optimizer == "sgd":
        return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
    return model, torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-2, weight_decay=0.1)


class Player:
    """One rank's script. The oracle has one for each rank, all on the same model."""

    def __init__(self, rank, model, optimizer):
        self.rank, self.model, self.optimizer, self.seen = rank, model, optimizer, {}
        self.generator = torch.Generator().manual_seed(rank)

    def rows(self):
        return torch.randn(3, WIDTH, generator=self.generator).to(self.model.head.weight.device)

    def read(self, number, batch, moment):
        if read := batch.turns[self.rank].reads.get(moment):
            value = READS[read[0]](self.model, self.optimizer, self.rows(), read[1])
            self.seen[f"{read[0]} in batch {number}, {moment}"] = value.detach().cpu().clone()
        if moment in batch.barriers and dist.is_initialized():
            dist.barrier()

    def loss(self, batch):
        losses = [
            self.model.tower(self.rows()).mean()
            if path == "tower"
            else self.model(self.rows(), path)
            for path in batch.turns[self.rank].forwards
        ]
        return sum(losses) / len(losses)


def play_plainly(program):
    model, optimizer = build(program)
    players = [Player(rank, model, optimizer) for rank in range(program.ranks)]

    def read(*when):
        for player in players:
            player.read(*when)

    for number, batch in enumerate(program.batches):
        read(number, batch, "before")
        loss = sum(player.loss(batch) for player in players)
        read(number, batch, "between")
        (loss / program.ranks / program.accumulation).backward()
        read(number, batch, "after")
        if (number + 1) % program.accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
        read(number, batch, "stepped")
    return [player.seen for player in players], dict(model.named_parameters())


def start(program, folder=None):
    zero = {
        key: value | {"nvme_path": folder} if value == {"device": "nvme"} else value
        for key, value in program.zero.items()
    }
    ours = {"timeout_seconds": 60} | program.ours
    model, optimizer = build(program, oracle.device())
    config = oracle.config(3, program.accumulation, zero=zero, zeropp=ours)
    engine = zeropp.initialize(model=model, optimizer=optimizer, config=config)[0]
    return engine, Player(dist.get_rank(), model, optimizer)


def train(engine, player, batches):
    for number, batch in enumerate(batches):
        player.read(number, batch, "before")
        loss = player.loss(batch)
        player.read(number, batch, "between")
        engine.backward(loss)
        player.read(number, batch, "after")
        engine.step()
        player.read(number, batch, "stepped")


def play(name, program, folder):
    engine, player = start(program, folder)
    try:
        train(engine, player, program.batches)
    except Exception as error:
        raise AssertionError(f"{name}: {program}") from error
    dist.barrier()  # or a forward that may train would wait for peers that idle in their pool
    weights = {key: value.cpu() for key, value in engine.named_weights()}
    engine.destroy()
    return player.seen, weights


def play_all(programs, folder):
    return {name: play(name, program, folder) for name, program in programs.items()}


def check(ranks, programs):
    with tempfile.TemporaryDirectory() as folder:
        results = ranks.run(next(iter(programs.values())).ranks, play_all, programs, folder)
    for name, program in programs.items():
        reads, weights = play_plainly(program)
        for rank, result in enumerate(results):
            try:
                compare(program, *result[name], reads[rank], weights)
            except AssertionError as error:
                raise AssertionError(f"{name}, rank {rank}: {error}\n{program}") from None


def compare(program, seen, weights, expected_seen, expected):
    if not program.lossy:
        torch.testing.assert_close(seen, expected_seen, rtol=2e-5, atol=2e-5)
        torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)
        return
    # 8-bit codes are within 1% of a group's largest value, and several such errors compound.
    assert seen.keys() == expected_seen.keys()
    for key, value in expected_seen.items():
        assert (seen[key] - value).norm() <= 0.1 * value.norm() + 0.02, key
    for name, initial in build(program)[0].named_parameters():
        update = expected[name] - initial if initial.requires_grad else initial
        assert (weights[name] - expected[name]).norm() <= 0.15 * update.norm() + 1e-3, name
