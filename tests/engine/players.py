"""Two players of a program: an engine on each rank, and plain PyTorch, which checks the ranks.

`Sharded` notes what it sees in a trace, and `Plain` goes through the traces in the same order.

Note [Following a lossy run]
An exact fp32 program is compared with an independent run. In 16 bits or with quantization, one
value that rounds the other way sends two correct runs apart, and a tolerance that allowed for
that would hide real faults. So there the ranks also note their gradients and masters at each step.
`Plain` checks that each noted value is within the worst case of the roundings on its way, and then
carries on from the ranks' value, so that differences never build up. Reading gradients and masters
makes an engine wait for its transfers, which is why exact programs do not do it.
"""

import copy
from collections import defaultdict

import numpy
import oracle
import torch
import torch.distributed as dist
from programs import ACTIONS, Network
from staging import separate_host_memory
from torch import nn

import zeropp

ROWS = 12  # of a global batch; divides among 1 to 4 ranks
LOSS_SCALE = 256  # in fp16
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Player:
    def __init__(self, program):
        self.program, self.dtype = program, DTYPES[program.precision]
        self.lossy = program.quantized or program.precision != "fp32"

    def play(self):
        for position, (name, *arguments) in enumerate(self.program.actions):
            self.position = position
            ACTIONS[name](self, *arguments)
        self.finish()

    def build(self, seed):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed costs more than the model
        model = Network(self.program.model).to(oracle.device())
        return model, getattr(oracle, self.program.optimizer)(model)

    def loss(self, model, batch, rank):
        generator = torch.Generator().manual_seed(batch)
        x = torch.randn(ROWS, self.program.model.width, generator=generator).to(self.dtype)
        routes = torch.randint(3, (4,), generator=generator).repeat_interleave(3)
        mine = [part.chunk(self.program.ranks)[rank].to(oracle.device()) for part in (x, routes)]
        paths = self.program.model.paths
        return model(*mine, paths[batch % len(paths)])


class Sharded(Player):
    def __init__(self, program, folder):
        super().__init__(program)
        self.folder, self.rank, self.trace = folder, dist.get_rank(), []
        self.start(program.setup, seed=self.rank)
        self.note_masters()

    def start(self, setup, seed):
        self.model, optimizer = self.build(seed)
        ours = {"timeout_seconds": 120} | setup.zeropp
        settings = oracle.config(setup.stage, clip=self.program.clip, zero=setup.zero, zeropp=ours)
        settings["bf16"] = {"enabled": self.dtype == torch.bfloat16}
        settings["fp16"] = {"enabled": self.dtype == torch.float16, "loss_scale": LOSS_SCALE}
        with separate_host_memory():
            engine, *_ = zeropp.initialize(model=self.model, optimizer=optimizer, config=settings)
        self.engine = engine
        self.engine.set_gradient_accumulation_boundary(setup.boundary)

    def note(self, tensors):
        """As arrays, which pickle many times faster than tensors."""
        self.trace.append(
            {
                name: None if tensor is None else tensor.detach().float().cpu().numpy().copy()
                for name, tensor in tensors.items()
            }
        )

    def note_each(self, get):
        self.note({name: get(param) for name, param in self.model.named_parameters()})

    def note_loss(self, loss):
        self.note(self.model.seen)
        self.model.seen.clear()
        self.trace.append(loss.item())

    def note_masters(self):
        if self.lossy:
            self.note_each(zeropp.utils.safe_get_local_fp32_param)

    def backward(self, batches):
        loss = sum(self.loss(self.engine, batch, self.rank) for batch in batches)
        self.note_loss(loss)
        self.engine.backward(loss)
        self.model.seen.clear()  # of what recompute noted

    def evaluate(self, batch):
        with torch.no_grad():
            self.note_loss(self.loss(self.engine, batch, self.rank))

    def step(self):
        before = self.engine.is_gradient_accumulation_boundary()
        self.engine.set_gradient_accumulation_boundary(True)
        if self.lossy:
            zeropp.utils.safe_get_full_grad(self.model.last.bias)  # completes all the sums
            self.note_each(zeropp.utils.safe_get_local_grad)
        self.engine.step()
        self.engine.set_gradient_accumulation_boundary(before)
        self.trace.append(self.engine.get_global_grad_norm())
        self.note_masters()

    def zero_grad(self):
        self.engine.zero_grad()

    def read(self, name):
        self.note({name: self.model.get_parameter(name).detach()})

    def halve(self, name, editor):
        param = self.model.get_parameter(name)
        with zeropp.zero.GatheredParameters(param, modifier_rank=editor):
            if self.rank == editor:
                param.data.mul_(0.5)
        if self.lossy:  # below stage 3, an edit reaches its master at the next collective call
            zeropp.utils.safe_get_full_fp32_param(param)
        self.note_masters()

    def move(self, setup):
        self.engine.save_checkpoint(self.folder)
        self.start(setup, seed=99)
        self.engine.load_checkpoint(self.folder)
        self.note_masters()

    def finish(self):
        with zeropp.zero.GatheredParameters(self.model.parameters()):
            self.note_each(lambda param: param)
        stats = self.engine.stats()
        self.trace.append((stats["bytes_inside_node"], stats["bytes_across_nodes"]))


def code_error(bits):
    """The most that a code can be off, as a share of its group's largest magnitude."""
    return 1.01 / (2**bits - 2) if bits in (8, 4) else 0.0  # half a step, whose size is rounded


def peak(tensor):
    return tensor.detach().abs().max().item()


class Plain(Player):
    """Its model holds fp32 masters. Each rank's rows go through a copy in the program's dtype."""

    def __init__(self, program, traces):
        super().__init__(program)
        self.traces, self.position = [iter(trace) for trace in traces], None
        self.model, self.optimizer = self.build(seed=0)
        self.working = copy.deepcopy(self.model).to(self.dtype)
        self.scale = LOSS_SCALE if self.dtype == torch.float16 else 1
        self.rounding = torch.finfo(self.dtype).eps / 2 if self.dtype != torch.float32 else 0.0
        self.params = dict(self.model.named_parameters(remove_duplicate=False))
        self.copies = dict(self.working.named_parameters(remove_duplicate=False))

        # What the worst cases of Note [Following a lossy run] depend on, for each parameter.
        self.lag = defaultdict(float)  # how far a replica that follows deltas may be behind
        self.summed = defaultdict(float)  # the peaks of the terms of this step's gradient
        self.ever_summed = defaultdict(float)  # of all steps, since LoCo sends errors late
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                self.copies[name].register_hook(lambda term, p=param: self.count_term(p, term))
        self.adopt(program.setup)

    def adopt(self, setup):
        self.setup, zero, ours = setup, setup.zero, setup.zeropp
        self.loco = "zeropp_loco_param" in zero
        self.gradient_error = self.weight_error = self.delta_error = 0.0
        if self.program.ranks > 1:
            if zero.get("zero_quantized_gradients"):
                self.gradient_error = code_error(ours.get("gradient_bits", 4))
                if 1 < ours.get("ranks_per_node", 1) < self.program.ranks:
                    self.gradient_error += 1.1 * code_error(ours.get("intra_node_bits", 8))
            self.weight_error = code_error(8) if zero.get("zero_quantized_weights") else 0.0
            self.delta_error = code_error(ours.get("weight_delta_bits"))
        self.frozen_error = code_error(8) if zero.get("zero_quantized_nontrainable_weights") else 0
        self.follow_masters(self.storage_error)

    # The worst cases

    def count_term(self, param, term):
        if term is not None:
            size = peak(term) / self.scale / self.program.ranks
            self.summed[param] += size
            self.ever_summed[param] += size

    def storage_error(self, param):
        """Frozen weights have no masters, so they are kept rounded or coded."""
        return 0.0 if param.requires_grad else (self.rounding + self.frozen_error) * peak(param)

    def working_error(self, param):
        return (2 * self.rounding + self.weight_error) * peak(param) + self.lag[param]

    def sum_error(self, param):
        coded = self.ever_summed[param] if self.loco else self.summed[param]
        return 6 * self.rounding * self.summed[param] + self.gradient_error * coded

    # Comparing with the traces

    def noted(self):
        return [next(trace) for trace in self.traces]

    def compare(self, what, actual, expected, allowed=0.0):
        """Returns `actual` as a tensor. Two orders of summing in fp32 differ by the margin."""
        actual = torch.as_tensor(actual).to(expected.device)
        margin = 1e-6 + 1e-5 * peak(expected) if self.lossy else 1e-5 + 1e-4 * expected.abs()
        off = (actual - expected).abs()
        assert actual.shape == expected.shape and (off <= allowed + margin).all(), (
            f"{what} at action {self.position}: off by {peak(off):.3g}, with {allowed:.3g} allowed "
            "for rounding"
        )
        return actual

    def noted_by_all(self):
        """Merges the ranks' tensors by name. Ranks that noted the same name must agree on it."""
        merged = {}
        for note in self.noted():
            for name, value in note.items():
                first = merged.setdefault(name, value)
                assert first is value or (first == value).all(), (
                    f"ranks differ in {name} at action {self.position}"
                )
        return merged

    def noted_in_pieces(self):
        """Joins the ranks' pieces of each tensor. See "Units, buckets and hops" in the manual."""
        if self.setup.stage == 0:
            notes = [self.noted_by_all()]
        else:
            per_node, notes = self.setup.zeropp.get("ranks_per_node", 1), self.noted()
            notes = [note for local in range(per_node) for note in notes[local::per_node]]
        joined = dict.fromkeys(notes[0])
        for name in joined:
            if pieces := [note[name] for note in notes if note[name] is not None]:
                joined[name] = numpy.concatenate(pieces).reshape(self.params[name].shape)
        return joined

    @torch.no_grad()
    def follow_masters(self, allowed):
        for name, value in self.noted_in_pieces().items() if self.lossy else ():
            param = self.params[name]
            param.copy_(self.compare(f"the master of {name}", value, param, allowed(param)))

    @torch.no_grad()
    def compare_weights(self, noted):
        return {
            name: self.compare(
                name, value, self.params[name], self.working_error(self.params[name])
            )
            for name, value in noted.items()
        }

    def losses(self, batches):
        """Each rank's loss in turn, once it has been compared with that rank's own."""
        seen, losses = self.compare_weights(self.noted_by_all()), self.noted()
        with torch.no_grad():
            for name, value in (seen if self.lossy else self.params).items():
                self.copies[name].copy_(value)
        for rank, theirs in enumerate(losses):
            loss = sum(self.loss(self.working, batch, rank) for batch in batches)
            self.compare(f"the loss of rank {rank}", theirs, loss.detach())
            yield loss

    # What the actions call

    def backward(self, batches):
        for loss in self.losses(batches):
            (loss * self.scale).backward()
            for name, param in self.model.named_parameters():
                if (grad := self.copies[name].grad) is not None:
                    share = grad.float() / self.scale / self.program.ranks
                    param.grad = share if param.grad is None else param.grad + share
                    self.copies[name].grad = None

    @torch.no_grad()
    def evaluate(self, batch):
        list(self.losses([batch]))

    def step(self):
        for name, value in self.noted_in_pieces().items() if self.lossy else ():
            param, what = self.params[name], f"the gradient of {name}"
            if param.grad is None:
                assert value is None or not value.any(), f"{what} came from nowhere"
            else:
                assert value is not None, f"{what} is missing at action {self.position}"
                param.grad = self.compare(what, value, param.grad, self.sum_error(param))
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.program.clip or float("inf"))
        for theirs in self.noted():
            self.compare("the gradient norm", theirs, norm)
        before = {param: param.detach().clone() for param in self.model.parameters()}
        self.optimizer.step()
        self.zero_grad()
        self.follow_masters(lambda param: 0.0)
        for param, old in before.items() if self.delta_error else ():
            if (moved := peak(param - old)) > 0:
                rounded = 2 * self.rounding * max(peak(param), peak(old))
                self.lag[param] = self.delta_error * (self.lag[param] + moved + 2 * rounded)

    def zero_grad(self):
        self.optimizer.zero_grad()
        self.summed.clear()

    def read(self, name):
        self.compare_weights(self.noted_by_all())

    def halve(self, name, editor):
        """The ranks halve their working weights, and the result becomes the master."""
        edited = self.params[name]
        allowed = self.working_error(edited) + self.storage_error(edited)
        edited.data.mul_(0.5)
        # 8-bit frozen weights share their buffer, and an edit codes all of it again.
        self.follow_masters(lambda param: allowed if param is edited else self.storage_error(param))

    def move(self, setup):
        self.adopt(setup)

    def finish(self):
        self.compare_weights(self.noted_by_all())


def play_on_ranks(programs, folder):
    """This rank's trace of each of the named programs."""
    traces = {}
    for name, program in programs.items():
        try:
            player = Sharded(program, folder / name)
            player.play()
        except Exception as error:
            raise AssertionError(f"{name}: {program}") from error
        traces[name] = player.trace
    return traces


def check(ranks, programs, folder):
    """Play named programs with equal numbers of ranks. Returns the traces of each, by rank."""
    (size,) = {program.ranks for program in programs.values()}
    by_rank = ranks.run(size, play_on_ranks, programs, folder)
    traces = {name: [traces[name] for traces in by_rank] for name in programs}
    for name, program in programs.items():
        try:
            Plain(program, traces[name]).play()
        except Exception as error:
            raise AssertionError(f"{name}: {program}") from error
    return traces
