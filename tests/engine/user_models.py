"""Models that do what users' models do. Each is a `Stack` with one habit."""

import dataclasses
from typing import NamedTuple

import torch
from oracle import Block, Stack
from torch import nn
from torch.utils.checkpoint import checkpoint


class Inner(NamedTuple):
    hidden: torch.Tensor
    note: str


class Packet(NamedTuple):
    inner: Inner
    nothing: None


class PacketBlock(Block):
    def forward(self, packet):
        assert type(packet) is Packet and type(packet.inner) is Inner
        return Packet(Inner(super().forward(packet.inner.hidden), "kept"), None)


class NamedTuples(Stack):
    def __init__(self):
        super().__init__(block=PacketBlock)

    def run(self, x):
        packet = super().run(Packet(Inner(x, "kept"), None))
        assert type(packet) is Packet and packet.inner.note == "kept" and packet.nothing is None
        return packet.inner.hidden


@dataclasses.dataclass
class Record:
    hidden: torch.Tensor


class Opaque:
    __slots__ = ("read",)

    def __init__(self, hidden):
        self.read = lambda: hidden


class WrappingBlock(Block):
    def forward(self, x, wrap):
        return wrap(super().forward(x))


class Containers(Stack):
    def __init__(self):
        super().__init__(block=WrappingBlock)

    def run(self, x):
        x = self.blocks[0](x, lambda hidden: {"hidden": hidden})["hidden"]
        return self.blocks[2](self.blocks[1](x, Record).hidden, Opaque).read()


class StoringBlock(Block):
    def forward(self, x):
        out = super().forward(x)
        self.penalty = self.up(out).square().mean()  # made after the output, so run before it
        return out


class StoredActivation(Stack):
    def __init__(self):
        super().__init__(block=StoringBlock)

    def forward(self, tokens):
        return super().forward(tokens) + sum(vars(block).pop("penalty") for block in self.blocks)


class ViewBlock(Block):
    def forward(self, x):
        return super().forward(x).view(-1, 6, 13)


class EditsViews(Stack):
    def __init__(self):
        super().__init__(block=ViewBlock)

    def run(self, x):
        for block in self.blocks:
            x = block(x)
            x[:, 0] *= 0.5
        return x


class ReturnsItsWeight(Block):
    def forward(self, x):
        return super().forward(x), self.down.weight[:, 0]


class EscapingWeights(Stack):
    def __init__(self):
        super().__init__(depth=5, block=ReturnsItsWeight)

    def run(self, x):
        columns = []
        for block in self.blocks:
            x, column = block(x)
            columns.append(column)
        return x * sum(columns)


class Frozen(Stack):
    def __init__(self, frozen, recompute=None):
        super().__init__(recompute=recompute)
        for name, param in self.named_parameters():
            param.requires_grad_(not any(part in name for part in frozen))


class Tied(Stack):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight
        self.blocks[2].up = self.blocks[0].up


class Repeated(Stack):
    def run(self, x):
        for index in (0, 1, 0, 0, 2, 1):
            block = self.blocks[index]
            x = checkpoint(block, x, use_reentrant=True) if self.recompute else block(x)
        return x


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.flatten(0, 1).T @ x.flatten(0, 1)


class ReadsWeights(Stack):
    def run(self, x):
        assert self.blocks[2].up.weight.shape == (29, 13)
        assert self.blocks[1].up.weight.data_ptr() and self.blocks[0].up.weight.stride() == (13, 1)
        wide = Project.apply(x, self.blocks[2].up.weight)
        return self.blocks[1](self.blocks[0](wide @ self.blocks[0].down.weight.T))


class NeverCallsBlocks(Stack):
    def run(self, x):
        for block in self.blocks:
            x = block.forward(x)
        return x


class RecomputingBlock(Block):
    def forward(self, x):
        hidden = checkpoint(self.up, self.norm(x), use_reentrant=False)
        return x + checkpoint(self.down, hidden.tanh(), use_reentrant=True)


class RecomputesSegments(Stack):
    def __init__(self, reentrant):
        super().__init__(depth=4)
        self.reentrant = reentrant

    def run(self, x):
        for pair in (self.blocks[:2], self.blocks[2:]):
            x = checkpoint(nn.Sequential(*pair), x, use_reentrant=self.reentrant)
        return x


class RecomputesRootLayers(Stack):
    def forward(self, tokens):
        x = self.embed(tokens) + self.blocks[1].norm.bias
        x = checkpoint(self.blocks[1], self.blocks[0](x), use_reentrant=False)
        return self.loss(checkpoint(self.head, x, use_reentrant=False), tokens)


class DoublesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


class SharesItsGradient(Stack):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(4, 6, 13))

    def run(self, x):
        return super().run(DoublesInPlace.apply(x) + self.positions)


class SkipsSomeSteps(Stack):
    def run(self, x):
        for index, block in enumerate(self.blocks):
            x = x if index == self.step_number else block(x)
        return x


class Experts(nn.Module):
    """Each micro-batch picks one expert, or none at all; one is never picked."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, choice):
        return x if choice == 3 else self.experts[choice](x)


class Routed(Stack):
    def __init__(self):
        super().__init__(block=Experts)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block, token in zip(self.blocks, tokens[0].tolist()):
            x = block(x, token % 4)
        return self.loss(self.head(x), tokens)


class TinyBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.nothing = nn.Parameter(torch.zeros(0))
        self.strided = nn.Parameter(torch.randn(13, 13).T * 0.2)
        self.codes = nn.Parameter(torch.randint(3, (13,), dtype=torch.int8), requires_grad=False)
        self.register_buffer("shift", torch.randn(13))

    def forward(self, x):
        return x @ self.strided * self.gain + self.shift * self.codes


class ClampingBlock(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.1, 0.1)
        self.down.bias.data = self.down.bias.data.clamp(min=0)
        return super().forward(x)


class DefinedBackwards(Stack):
    def run(self, x):
        for block in reversed(self.blocks):
            x = block(x)
        return x


class InnerGradient(Stack):
    """Takes a gradient inside forward, as force fields and gradient penalties do."""

    def forward(self, tokens):
        x = self.embed(tokens)
        loss = self.loss(self.head(self.run(x)), tokens)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


class ReadsForSomeBatches(Stack):
    """Backward needs the weight that is read only where `source` takes a gradient."""

    def run(self, x):
        source = x if x[0, 0, 0] > 0 else x.detach()
        x = x + (source @ self.blocks[-1].up.weight.T).mean(-1, keepdim=True)
        for block in self.blocks[:-1]:
            x = checkpoint(block, x, use_reentrant=True) if self.recompute else block(x)
        return x
