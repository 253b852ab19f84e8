"""Optimizers that need whole tensors, and a run that holds the engine to them step by step."""

import contextlib
from collections import defaultdict
from functools import partial

import oracle
import torch
import torch.distributed as dist
from staging import separate_host_memory

import zeropp
from zeropp.utils import safe_get_full_grad

# Its matrices are large enough for 8-bit state.
Wide = partial(oracle.Stack, 2, partial(oracle.Block, hidden=512))


class PaperLamb(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                state["t"] = t = state.get("t", 0) + 1
                state["m"] = 0.9 * state.get("m", 0) + 0.1 * param.grad
                state["v"] = 0.99 * state.get("v", 0) + 0.01 * param.grad**2
                update = state["m"] / (1 - 0.9**t) / ((state["v"] / (1 - 0.99**t)).sqrt() + 1e-4)
                update += 0.1 * param
                param -= group["lr"] * (param.norm() or 1.0) / update.norm() * update


class Lookahead(torch.optim.Optimizer):
    """It counts its calls, and moves the parameters that have no gradient too."""

    def __init__(self, base):
        self.base, self.state, self.count = base, defaultdict(dict), 0

    @property
    def param_groups(self):
        return self.base.param_groups

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param].setdefault("slow", param.detach().clone())
        self.base.step()
        self.count += 1
        for param in self.param_groups[0]["params"] if self.count % 3 == 0 else ():
            param.data.copy_(self.state[param]["slow"].lerp_(param.data, 0.5))


class OddState(torch.optim.Optimizer):
    """State in 16 bits, in integers, and in matrices inside a list."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            grad, state = param.grad, self.state[param]
            rows = grad.reshape(len(grad), -1)[:8]
            if not state:
                state["mean"] = torch.zeros_like(grad, dtype=torch.bfloat16)
                state["votes"] = torch.zeros_like(grad, dtype=torch.int8)
                state["grams"] = [rows.new_zeros(len(rows), len(rows))]
            state["mean"] += grad.bfloat16()
            state["votes"] += grad.sign().to(torch.int8)
            state["grams"][0] += rows @ rows.T
            param -= 0.05 * state["mean"] * state["votes"].abs() / (1 + state["grams"][0].norm())


def muon(model):
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p not in set(matrices)]
    parts = torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01, eps=1e-4)
    return zeropp.CombinedOptimizer(parts)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.02, weight_decay=0.1)


def lamb(model):
    return PaperLamb(model.parameters())


def lookahead(model):
    return Lookahead(adafactor(model))


def odd_state(model):
    return OddState(model.parameters())


def bitsandbytes(model):
    from bitsandbytes import optim

    optimizer = optim.AdamW8bit(model.parameters(), lr=0.01, eps=1e-4)
    # A setting that it looks up by the parameter's id, in a table that others do not share.
    optimizer.mng = overrides = object.__new__(optim.GlobalOptimManager)
    overrides.initialize()
    overrides.override_config(model.blocks[0].up.weight, key_value_dict={"optim_bits": 32})
    return optimizer


def torchao(model):
    from torchao.optim import AdamW8bit

    return AdamW8bit(model.parameters(), lr=0.01, eps=1e-4)


def uncompiled():
    """torchao would compile its step for each shape, which takes minutes."""
    return torch.compiler.set_stance("force_eager")


class Shadow:
    """One plain process, which takes the engine's gradient once it has checked it against its own.

    Muon rounds to bf16 and the others to 8 bits, so the order of a sum over ranks would show in
    the weights. From the same gradient, though, they must give the same weights.
    """

    def __init__(self, optimizer, make=Wide):
        self.model = oracle.build(make, 0).to(oracle.device())
        self.optimizer, self.history = optimizer(self.model), []

    def follow(self, engine, steps, exact=True):
        """Without `exact`, gradients come through a codec or 16 bits, and are not checked."""
        count, limit = engine.gradient_accumulation_steps(), engine.gradient_clipping()
        pairs = list(zip(self.model.parameters(), engine.module.parameters()))
        for step in steps:
            self.model.step_number = engine.module.step_number = step
            self.model.zero_grad()
            for index in range(count * engine.world_size):
                loss = self.model(oracle.draw(self.model, step, index))
                (loss / count / engine.world_size).backward()
            for micro in range(count):
                batch = oracle.draw(self.model, step, dist.get_rank() * count + micro)
                engine.backward(engine(batch))
                if micro == count - 1:
                    grads = [safe_get_full_grad(theirs) for _, theirs in pairs]
                engine.step()
            assert engine.was_step_applied()
            clip = min(limit / (engine.get_global_grad_norm() + 1e-6), 1.0) if limit else 1.0
            assert clip < 1 or not limit
            grads = [None if ours.grad is None else grad for (ours, _), grad in zip(pairs, grads)]
            if exact:
                own = [ours.grad for ours, _ in pairs]
                torch.testing.assert_close(grads, own, rtol=1e-5, atol=1e-6)
            self.step([None if grad is None else grad * clip for grad in grads])
            self.compare(engine)

    def step(self, grads):
        self.history.append(grads)
        for param, grad in zip(self.model.parameters(), grads):
            param.grad = grad
        self.optimizer.step()

    def compare(self, engine):
        expected = {name: p.detach().cpu() for name, p in self.model.named_parameters()}
        torch.testing.assert_close(oracle.weights(engine), expected, rtol=0, atol=1e-6)


def start(optimizer, settings, make=Wide):
    ours = {"optimizer_steps": "whole_tensors"} | settings.get("zeropp", {})
    settings = settings | {"zeropp": ours}
    offloads = "offload" in str(settings["zero_optimization"])
    with separate_host_memory() if offloads else contextlib.nullcontext():
        return oracle.start(make, settings, optimizer)


def shadowed(optimizer, settings, exact=True, make=Wide):
    with uncompiled():
        Shadow(optimizer, make).follow(start(optimizer, settings, make), range(4), exact)
