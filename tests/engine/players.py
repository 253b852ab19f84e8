"""Two players of a program: an engine on each rank, and plain PyTorch, which checks the ranks.

`Sharded` notes what it sees in a trace, and `Plain` goes through the traces in the same order.

Note [Following a lossy run]
An exact fp32 program is compared with an independent run. In 16 bits or with quantization, one
value that rounds the other way sends two correct runs apart, and a tolerance that allowed for
that would hide real faults. So there the ranks also note their gradients and masters at each step.
`Plain` checks that each noted value is within the worst case of the roundings on its way, and then
carries on from the ranks' value, so that differences never build up. Reading gradients and masters
makes an engine wait for its transfers, which is why exact programs do not do it.

Note [Refusals]
A program may end in one of zeropp's own errors, if every rank raises it in the same action. The
actions before it are still checked. `RankError` does not count, as the ranks make the same calls.
"""

import contextlib
import copy
import gc
from collections import defaultdict
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy
import oracle
import torch
import torch.distributed as dist
from idioms import IDIOMS, seen_on_host
from paths import READS
from programs import ACTIONS, CHANGES, Network, write
from staging import separate_host_memory
from torch import nn

import zeropp

ROWS = 12  # of a global batch; divides among 1 to 4 ranks
LOSS_SCALE = 256  # in fp16
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PERTURBATION = 0.05
TIMEOUT = 60
MOMENTS = ("exp_avg", "exp_avg_sq")


class Refusal(NamedTuple):
    """Ends a trace in place of the notes of the action at `position`. See Note [Refusals]."""

    position: int
    message: str


def halve_rate(optimizer, *_):
    for group in optimizer.param_groups:
        group["lr"] /= 2


def halve_gradient(grad):
    return None if grad is None else grad / 2


def halve_sum(param):
    param.grad.mul_(0.5)


class Player:
    """Its `working` model is the one that computes."""

    always_used = "last.bias"  # a parameter that gets a gradient in every backward on every rank

    def __init__(self, program):
        self.program, self.dtype = program, DTYPES[program.precision]
        self.lossy = program.quantized or program.precision != "fp32"
        self.position, self.partner, self.may_reenter = None, None, True
        self.x = None  # the last forward's input, if it requires a gradient

    def partner_program(self):
        return self.program._replace(setup=self.program.partner, partner=None, sequel=None)

    def play(self):
        players = [self.partner, self] if self.partner else [self]
        for position, (name, *arguments) in enumerate(self.program.actions):
            for player in players:
                player.begin(position)
            ACTIONS[name](self, *arguments)
        for player in players:
            player.begin(len(self.program.actions))
            player.finish()

    def begin(self, position):
        self.position = position

    def new_model(self):
        return Network(self.program.model)

    def build(self, seed):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed costs more than the model
        model = self.new_model().to(oracle.device())
        optimizer = getattr(oracle, self.program.optimizer)(model)
        if "step" in self.program.early_hooks:
            optimizer.register_step_post_hook(halve_rate)
        return model, optimizer

    def hook_early(self):
        if "gradient" in self.program.early_hooks:
            self.working.get_parameter(self.always_used).register_hook(halve_gradient)

    def path(self, batch):
        path = self.program.model.paths[batch % len(self.program.model.paths)]
        return path if self.may_reenter else [s.replace("reentrant", "recompute") for s in path]

    def loss(self, batch, rank, through=None, wants_x=False):
        """With another player to go `through`, that one's loss scales the input of this one."""
        generator = torch.Generator().manual_seed(batch)
        x = torch.randn(ROWS, self.program.model.width, generator=generator).to(self.dtype)
        routes = torch.randint(3, (4,), generator=generator).repeat_interleave(3)
        x, routes = (p.chunk(self.program.ranks)[rank].to(oracle.device()) for p in (x, routes))
        if wants_x:
            self.x = x.requires_grad_()
        if through is not None:
            x = x * (1 + through.loss(batch + 1, rank)).to(self.dtype)
        return self.forward(x, routes, self.path(batch))

    def reading(self, kind, name, batch, rank):
        if kind == "forward":
            with torch.no_grad():
                return self.loss(batch, rank)
        return READS[kind](self.model, self.optimizer, None, name)

    def can_read(self, kind, moment):
        """Before the sums are complete, a lone rank sees only its own gradients, as in no_sync."""
        return kind != "gradient_norm" or (moment == "after" and self.setup.boundary)

    def trainable(self, names):
        """Those of `names` that can have a gradient, each once, and one that always has."""
        params = {self.working.get_parameter(name): name for name in [*names, self.always_used]}
        return {name: param for param, name in params.items() if param.requires_grad}

    def new_module(self, name, seed):
        return self.build(seed)[0].get_submodule(name).to(self.dtype)

    @contextlib.contextmanager
    def without_reentrant_recompute(self):
        """PyTorch refuses it in a backward that names its inputs."""
        self.may_reenter = False
        yield
        self.may_reenter = True

    def gradient_hook(self, name):
        param = self.working.get_parameter(name)
        if not param.requires_grad:
            return contextlib.nullcontext()
        return param.register_hook(halve_gradient)

    def post_accumulate_hook(self):
        """It halves the gradient so far, once all ranks' terms are in it."""
        return self.model.get_parameter(self.always_used).register_post_accumulate_grad_hook(
            halve_sum
        )


class Sharded(Player):
    extent = "local"  # of the masters, gradients and moments that a lossy program notes

    def __init__(self, program, folder, trace, seed=0, resumes=False):
        super().__init__(program)
        self.folder, self.rank, self.trace = folder, dist.get_rank(), trace
        if resumes:
            self.resume(program.setup)
        else:
            self.start(program.setup, seed + self.rank)
            self.note_masters()
        if program.partner:
            self.partner = type(self)(self.partner_program(), folder, trace, seed=50)

    def begin(self, position):
        super().begin(position)
        self.notes_before = len(self.trace)

    def start(self, setup, seed, in_init=False):
        with zeropp.zero.Init(config=self.config(setup)) if in_init else contextlib.nullcontext():
            self.model, self.optimizer = self.build(seed)
        self.working = self.model
        self.hook_early()
        self.start_engine(setup)

    def config(self, setup):
        ours = {"timeout_seconds": TIMEOUT} | setup.zeropp
        settings = oracle.config(setup.stage, clip=self.program.clip, zero=setup.zero, zeropp=ours)
        settings["bf16"] = {"enabled": self.dtype == torch.bfloat16}
        settings["fp16"] = {"enabled": self.dtype == torch.float16, "loss_scale": LOSS_SCALE}
        return settings

    def start_engine(self, setup):
        self.setup, self.replaced = setup, ()
        engine, *_ = zeropp.initialize(None, self.model, self.optimizer, config=self.config(setup))
        self.engine = self.forward = engine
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

    def note_held(self, what, **which):
        self.note_each(partial(getattr(zeropp.utils, f"safe_get_{self.extent}_{what}"), **which))

    def take_seen(self):
        """The weights that the model has computed with since the last call."""
        seen = dict(self.model.seen)
        self.model.seen.clear()
        return seen

    def note_loss(self, loss, through=None):
        for player in filter(None, (self, through)):
            self.note(player.take_seen())
        self.trace.append(loss.item())

    def note_masters(self):
        if self.lossy:
            self.note_held("fp32_param")

    def note_moments(self):
        for key in MOMENTS if "optimizer_state_bits" in self.setup.zeropp else ():
            self.note_held("optimizer_state", optim_state_key=key)

    def settle(self):
        if self.lossy:  # below stage 3, an edit reaches its master at the next collective call
            zeropp.utils.safe_get_full_fp32_param(self.model.get_parameter(self.always_used))
        self.note_masters()

    def backward(self, batches, run=None, through=None, between=lambda: None):
        loss = sum(self.loss(batch, self.rank, through) for batch in batches)
        self.note_loss(loss, through)
        between()
        (run or self.engine.backward)(loss)
        for player in filter(None, (self, through)):
            player.take_seen()  # of what recompute noted

    def differentiate(self, batch, take):
        loss = self.loss(batch, self.rank, wants_x=True)
        self.note_loss(loss)
        self.note(take(loss))
        self.take_seen()

    def evaluate(self, batch):
        with torch.no_grad():
            self.note_loss(self.loss(batch, self.rank))

    def step(self):
        before = self.engine.is_gradient_accumulation_boundary()
        self.engine.set_gradient_accumulation_boundary(True)
        if self.lossy:
            zeropp.utils.safe_get_full_grad(
                self.model.get_parameter(self.always_used)
            )  # completes all the sums
            self.note_held("grad")
        self.engine.step()
        self.engine.set_gradient_accumulation_boundary(before)
        self.trace.append(self.engine.get_global_grad_norm())
        self.settle()
        self.note_moments()

    def zero_grad(self):
        self.engine.zero_grad()

    def use(self, idiom):
        if not self.setup.boundary:  # or ranks know only of their own gradients, as in no_sync
            zeropp.utils.safe_get_full_grad(self.model.get_parameter(self.always_used))
        self.note(dict(enumerate(seen_on_host(IDIOMS[idiom](self.model, self.optimizer)))))

    def read(self, name):
        self.note({name: self.model.get_parameter(name).detach()})

    def read_alone(self, reader, kind, name, batch, moment):
        reads = self.rank == reader and self.can_read(kind, moment)
        reads &= not (kind == "get_master" and name.startswith(self.replaced))  # it has none
        value = {kind: self.reading(kind, name, batch, reader)} if reads else {}
        self.note(self.take_seen())
        self.note(value)
        # Or the read could be taken for the peers' next, or make theirs go alone. Before a lossy
        # step they read gradients, which a lone rank does not see summed.
        if moment == "stepped" or (moment == "after" and self.lossy and not self.setup.boundary):
            dist.barrier()

    def halve(self, name, editor):
        param = self.model.get_parameter(name)
        with zeropp.zero.GatheredParameters(param, modifier_rank=editor):
            if self.rank == editor or name.startswith(self.replaced):  # which no engine shares out
                param.data.mul_(0.5)
        self.settle()

    def edit(self, name, change, style):
        write(self.model.get_parameter(name), CHANGES[change], style)

    def edit_in_forward(self, name, change, style, batch):
        recomputes = any(stop.startswith("recompute") for stop in self.path(batch))
        if style == "assign" and recomputes and self.program.ranks > 1:
            style = "data"  # it would be refused, but only on the ranks that use the weight
        edit = partial(write, self.model.get_parameter(name), CHANGES[change], style)
        self.model.edit_in_next_forward(name, edit, self.path(batch))

    @contextlib.contextmanager
    def perturbed(self, names, style):
        backups = {param: param.data.clone() for param in map(self.model.get_parameter, names)}
        for param in backups:
            write(param, lambda values: values.add_(PERTURBATION), style)
        yield
        for param, backup in backups.items():
            write(param, lambda values, backup=backup: values.copy_(backup), style)
        self.settle()

    def replace(self, name, seed):
        self.model.set_submodule(name, self.new_module(name, seed))
        self.model.watch()
        self.replaced += (name,)

    def step_hook(self, owner, hook, name):
        optimizer = self.optimizer if owner == "given" else self.engine.optimizer
        if hook == "pre":
            return optimizer.register_step_pre_hook(halve_rate)
        param = self.model.get_parameter(name)
        return optimizer.register_step_post_hook(lambda *_: write(param, CHANGES["halve"], "data"))

    def move(self, setup):
        self.engine.save_checkpoint(self.folder)
        self.resume(setup)

    def resume(self, setup):
        self.start(setup, 99, setup.resumes_in_init)
        self.engine.load_checkpoint(self.folder)
        self.note_masters()
        self.note_moments()

    def hand_over(self, end, setup):
        if end == "destroy":
            self.engine.destroy()
        if end == "drop":
            self.engine = self.forward = None
            gc.collect()
        self.start_engine(setup)
        self.note_masters()
        self.note_moments()

    def finish(self):
        with zeropp.zero.GatheredParameters(self.model.parameters()):
            self.note_each(lambda param: param)
        if self.program.sequel:
            self.engine.save_checkpoint(self.folder)


def code_error(bits):
    """The most that a code can be off, as a share of its group's largest magnitude."""
    return 1.01 / (2**bits - 2) if bits in (8, 4) else 0.0  # half a step, whose size is rounded


def peak(tensor):
    return tensor.detach().abs().max().item()


class Refused(Exception):
    """`Plain` has come to where the ranks stopped."""


class Plain(Player):
    """Its model holds fp32 masters. Each rank's rows go through a copy in the program's dtype."""

    def __init__(self, program, traces, seed=0):
        super().__init__(program)
        self.traces = [iter(trace) for trace in traces]
        self.model, self.optimizer = self.build(seed)
        self.working = self.forward = copy.deepcopy(self.model).to(self.dtype)
        self.hook_early()
        self.scale = LOSS_SCALE if self.dtype == torch.float16 else 1
        self.rounding = torch.finfo(self.dtype).eps / 2 if self.dtype != torch.float32 else 0.0
        self.params = dict(self.model.named_parameters(remove_duplicate=False))
        self.copies = dict(self.working.named_parameters(remove_duplicate=False))

        # What the worst cases of Note [Following a lossy run] depend on, for each parameter.
        self.lag = defaultdict(float)  # how far a replica that follows deltas may be behind
        self.summed = defaultdict(float)  # the peaks of the terms of this step's gradient
        self.ever_summed = defaultdict(float)  # of all steps, since LoCo sends errors late
        self.unsettled = {}  # what an edit of the working weights may have added to the master
        self.counting = True  # whether gradients that appear now are terms of the step's
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                self.copies[name].register_hook(lambda term, p=param: self.count_term(p, term))
        self.loco = False
        self.adopt(program.setup)
        if program.partner:
            self.partner = type(self)(self.partner_program(), self.traces, seed=50)

    def adopt(self, setup):
        self.setup, zero, ours = setup, setup.zero, setup.zeropp
        loaded_error = self.gradient_error if self.loco else 0.0  # LoCo's, from a checkpoint
        self.loco = "zeropp_loco_param" in zero
        self.gradient_error = self.weight_error = self.delta_error = 0.0
        if self.program.ranks > 1:
            if zero.get("zero_quantized_gradients"):
                self.gradient_error = code_error(ours.get("gradient_bits", 4))
                if 1 < ours.get("ranks_per_node", 1) < self.program.ranks:
                    self.gradient_error += 1.1 * code_error(ours.get("intra_node_bits", 8))
            self.weight_error = code_error(8) if zero.get("zero_quantized_weights") else 0.0
            self.delta_error = code_error(ours.get("weight_delta_bits"))
        if self.loco:
            self.gradient_error = max(self.gradient_error, loaded_error)
        self.frozen_error = code_error(8) if zero.get("zero_quantized_nontrainable_weights") else 0
        self.follow_masters(self.storage_error)

    # The worst cases

    def count_term(self, param, term):
        if term is not None and self.counting:
            size = peak(term) / self.scale / self.program.ranks
            self.summed[param] += size
            self.ever_summed[param] += size

    def storage_error(self, param):
        """Frozen weights have no masters, so they are kept rounded or coded."""
        return 0.0 if param.requires_grad else (self.rounding + self.frozen_error) * peak(param)

    def working_error(self, param):
        behind = self.lag[param] + peak(torch.as_tensor(self.unsettled.get(param, 0.0)))
        return (2 * self.rounding + self.weight_error) * peak(param) + behind

    def sum_error(self, param):
        coded = self.ever_summed[param] if self.loco else self.summed[param]
        return 6 * self.rounding * self.summed[param] + self.gradient_error * coded

    # Comparing with the traces

    def noted(self):
        notes = [next(trace) for trace in self.traces]
        if any(isinstance(note, Refusal) for note in notes):
            assert all(isinstance(note, Refusal) for note in notes), "only some ranks refused"
            raise Refused
        return notes

    def compare(self, what, actual, expected, allowed=0.0):
        """Returns `actual` as a tensor. Two orders of summing in fp32 differ by the margin."""
        actual = torch.as_tensor(actual).to(expected.device)
        margin = 1e-6 + 1e-5 * peak(expected) if self.lossy else 1e-5 + 1e-4 * expected.abs()
        off = (actual - expected).abs()
        assert actual.shape == expected.shape and (off <= allowed + margin).all(), (
            f"{what} at action {self.position}: off by {peak(off):.3g}, with at most "
            f"{peak(torch.as_tensor(allowed)):.3g} allowed for rounding"
        )
        return actual

    def compare_result(self, what, actual, expected):
        """For what a forward or a backward computed."""
        return self.compare(what, actual, expected)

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
            group = {None: len(notes), "node": per_node, 1: 1}[self.setup.zeropp.get("shard_size")]
            notes = [note for local in range(per_node) for note in notes[local:group:per_node]]
        joined = dict.fromkeys(notes[0])
        for name in joined:
            if pieces := [note[name] for note in notes if note[name] is not None]:
                joined[name] = numpy.concatenate(pieces).reshape(self.params[name].shape)
        return joined

    @torch.no_grad()
    def follow_masters(self, allowed):
        for name, value in self.noted_in_pieces().items() if self.lossy else ():
            param = self.params[name]
            if value is None:  # a replaced module has no masters
                assert not param.requires_grad, f"{name} has no master at action {self.position}"
            else:
                param.copy_(self.compare(f"the master of {name}", value, param, allowed(param)))

    def step_of_codes(self, param, exact, steps, loaded):
        """A binade has `steps` codes, and half as many for each extra bit of exponent.

        A step takes enough bits for the least denominator, and a load for the least value.
        """
        roots, defaults = self.optimizer.state[param]["exp_avg_sq"].sqrt(), self.optimizer.defaults
        least = roots.where(roots > 0, torch.inf).min().item()
        denominator = least + defaults["eps"] * (1 - defaults["betas"][1]) ** 0.5
        if loaded:
            denominator = min(denominator, exact.abs().where(exact != 0, torch.inf).min().item())
        for extra in range(5):
            scale = 2 * peak(exact) / ((2 - 2 ** (extra - 4)) * 2 ** (8 * 2**extra - 2))
            if scale * 2**extra / steps <= denominator / 16:
                break
        return (exact.abs() * 2**extra + peak(exact) / 62) / steps

    @torch.no_grad()
    def follow_moments(self, loaded=False):
        """In 8 bits each is within one step of its code. The second is coded as its root."""
        for key in MOMENTS if "optimizer_state_bits" in self.setup.zeropp else ():
            coded, steps = (torch.sqrt, 32) if key == "exp_avg_sq" else (torch.clone, 16)
            for name, value in self.noted_in_pieces().items():
                if (ours := self.optimizer.state.get(self.params[name], {}).get(key)) is None:
                    assert value is None or not value.any(), f"{name}'s {key} came from nowhere"
                    continue
                value, exact = torch.as_tensor(value), coded(ours)
                allowed = self.step_of_codes(self.params[name], exact, steps, loaded)
                self.compare(f"{name}'s {key}", coded(value), exact, allowed)
                ours.copy_(value)

    @torch.no_grad()
    def compare_weights(self, noted):
        return {
            name: self.compare(
                name, value, self.params[name], self.working_error(self.params[name])
            )
            for name, value in noted.items()
        }

    @torch.no_grad()
    def follow_weights(self):
        seen = self.compare_weights(self.noted_by_all())
        for name, value in (seen if self.lossy else self.params).items():
            self.copies[name].copy_(value)

    def losses(self, batches, through=None, wants_x=False):
        """Each rank's loss in turn, once it has been compared with that rank's own."""
        for player in filter(None, (self, through)):
            player.follow_weights()
        for rank, theirs in enumerate(self.noted()):
            loss = sum(self.loss(batch, rank, through, wants_x) for batch in batches)
            self.compare(f"the loss of rank {rank}", theirs, loss.detach())
            yield loss

    def add_gradients(self):
        """Move one rank's gradients from the working copy to the masters."""
        for name, param in self.model.named_parameters():
            if (grad := self.copies[name].grad) is not None:
                share = grad.float() / self.scale / self.program.ranks
                param.grad = share if param.grad is None else param.grad + share
                self.copies[name].grad = None

    # What the actions call

    def backward(self, batches, run=torch.Tensor.backward, through=None, between=lambda: None):
        for loss in self.losses(batches, through):
            run(loss * self.scale)
            for player in filter(None, (self, through)):
                player.add_gradients()
        between()

    def differentiate(self, batch, take):
        self.counting = False
        by_rank = [take(loss) for loss in self.losses([batch], wants_x=True)]
        self.counting = True
        for rank, (grads, theirs) in enumerate(zip(by_rank, self.noted())):
            for name, grad in grads.items():
                what = f"rank {rank}'s own gradient of {name}"
                assert (grad is None) == (theirs[name] is None), f"{what} is None on one side"
                if grad is not None:
                    self.compare(what, theirs[name], grad.float())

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
        self.before = {param: param.detach().clone() for param in self.model.parameters()}
        self.optimizer.step()
        self.zero_grad()
        self.settle()
        self.follow_moments()
        self.fall_behind()

    def fall_behind(self):
        """A delta leaves the replica short of the step that its master took."""
        before, self.before = self.before, {}
        for param, old in before.items() if self.delta_error else ():
            if (moved := peak(param - old)) > 0:
                rounded = 2 * self.rounding * max(peak(param), peak(old))
                self.lag[param] = self.delta_error * (self.lag[param] + moved + 2 * rounded)

    def zero_grad(self):
        self.optimizer.zero_grad()
        self.summed.clear()

    def use(self, idiom):
        seen, theirs = seen_on_host(IDIOMS[idiom](self.model, self.optimizer)), self.noted_by_all()
        assert [each is None for each in theirs.values()] == [each is None for each in seen], idiom
        for actual, expected in zip(theirs.values(), seen):
            if expected is not None:
                self.compare(f"what {idiom} saw", actual, expected)

    @contextlib.contextmanager
    def post_accumulate_hook(self):
        yield
        halve_sum(self.model.get_parameter(self.always_used))

    def read(self, name):
        self.compare_weights(self.noted_by_all())

    def read_alone(self, reader, kind, name, batch, moment):
        self.follow_weights()
        for theirs in self.noted_by_all().values():
            expected = self.reading(kind, name, batch, reader).detach().float()
            self.compare_result(f"rank {reader}'s lone {kind} of {name}", theirs, expected)

    def halve(self, name, editor):
        self.edit(name, "halve")
        self.settle()

    def edit(self, name, change, style=None, batch=None):
        """The ranks edit their working weights, and the values that changed become masters."""
        param = self.params[name]
        error, before = self.working_error(param), param.data.clone()
        CHANGES[change](param.data)
        changed = param.data != before
        if self.weight_error or self.delta_error:  # edits are found by the group, not the value
            changed = changed.any()
        self.unsettled[param] = error * changed

    edit_in_forward = edit  # as it comes before any use of the weight

    def settle(self):
        edited, self.unsettled = self.unsettled, {}
        # 8-bit frozen weights share their buffer, and an edit codes all of it again.
        recoded = self.storage_error if edited else lambda param: 0.0
        self.follow_masters(lambda param: edited.get(param, 0.0) + recoded(param))

    @contextlib.contextmanager
    def perturbed(self, names, style):
        """The masters must come back with all their digits."""
        backups = {self.params[name]: self.params[name].data.clone() for name in names}
        for param in backups:
            error = self.working_error(param) + self.storage_error(param)
            param.data.add_(PERTURBATION)
            self.unsettled[param] = error + self.storage_error(param)
        yield
        for param, backup in backups.items():
            param.data.copy_(backup)
            self.unsettled[param] = 0.0
        self.settle()

    def replace(self, name, seed):
        self.model.get_submodule(name).load_state_dict(self.new_module(name, seed).state_dict())

    def step_hook(self, owner, hook, name):
        if hook == "pre":
            return self.optimizer.register_step_pre_hook(halve_rate)

        def halve_the_replica(*_):
            self.fall_behind()
            self.edit(name, "halve")

        return self.optimizer.register_step_post_hook(halve_the_replica)

    def move(self, setup):
        self.adopt(setup)
        self.follow_moments(loaded=True)

    def hand_over(self, end, setup):
        self.move(setup)

    def finish(self):
        self.compare_weights(self.noted_by_all())

    def play_sequel(self, traces):
        self.program, self.partner = self.program.next_job(), None
        self.traces = [iter(trace) for trace in traces]
        self.move(self.program.setup)
        self.play()


@contextlib.contextmanager
def staged():
    """Offloads make their copies as on a GPU, also of activations as small as these."""
    with separate_host_memory(), mock.patch("zeropp.training.activations.SMALLEST", 1):
        yield


def play_on_rank(kind, program, folder, resumes):
    trace, player = [], None
    try:
        player = kind(program, folder, trace, resumes=resumes)
        player.play()
    except zeropp.errors.RankError:
        raise
    except zeropp.ZeroppError as error:
        position, kept = (player.position, player.notes_before) if player else (-1, 0)
        trace[kept:] = [Refusal(position, str(error))]
    return trace


def play_on_ranks(kind, programs, folder, staging, resumes):
    """This rank's trace of each of the named programs."""
    traces = {}
    for name, program in programs.items():
        try:
            with staging():
                job = program.next_job() if resumes else program
                traces[name] = play_on_rank(kind, job, folder / name, resumes)
        except Exception as error:
            raise AssertionError(f"{name}: {program}") from error
    return traces


def check(ranks, programs, folder, staging=staged, sharded=Sharded, plain=Plain):
    """Play named programs. Returns each refused one's `Refusal`."""
    oracles, refusals = {}, {}
    for resumes in (False, True):
        by_size = defaultdict(dict)
        for name, program in programs.items():
            if not resumes or (program.sequel and name not in refusals):
                by_size[program.sequel[0] if resumes else program.ranks][name] = program
        for size, named in by_size.items():
            by_rank = ranks.run(size, play_on_ranks, sharded, named, folder, staging, resumes)
            for name, program in named.items():
                traces = [traces[name] for traces in by_rank]
                try:
                    if resumes:
                        oracles[name].play_sequel(traces)
                    else:
                        oracles[name] = plain(program, traces)
                        oracles[name].play()
                except Refused:
                    refusals[name] = traces[0][-1]
                except Exception as error:
                    raise AssertionError(f"{name}: {program}") from error
    return refusals
