"""Models with frozen weights of every packed kind, and ways to look at their bytes."""

import contextlib
import weakref
from functools import partial
from unittest import mock

import oracle
import torch
from torch import nn

import zeropp
from zeropp.comm.pool import Pool

WIDTH = 64


def four_bit(quant_type="nf4", storage=torch.uint8, double=False, compute=None, quantize=True):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(WIDTH, WIDTH, True, compute, double, quant_type, storage)
    return layer.to("cpu") if quantize else layer


def eight_bit(quantize=True):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)
    return layer.to("cpu") if quantize else layer


def torchao(kind):
    from torchao import quantization

    layer = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
    if kind == "NF4":
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight, 64, 16), requires_grad=False)
    else:
        quantization.quantize_(layer, getattr(quantization, f"{kind}WeightOnlyConfig")())
    return layer


class OddDtypes(nn.Module):
    """Its output depends on bits of the int64 and the float64 that fp32 would lose."""

    def __init__(self):
        super().__init__()
        frozen = partial(nn.Parameter, requires_grad=False)
        self.fp8 = frozen((torch.randn(WIDTH, WIDTH) / 8).to(torch.float8_e4m3fn))
        self.int64 = frozen(2**60 + torch.randint(3, (WIDTH,)))
        self.fp64 = frozen(1 + 2.0**-40 * torch.rand(WIDTH, dtype=torch.float64))
        self.int16 = frozen(torch.randint(2, (1, WIDTH), dtype=torch.int16))
        self.mask = frozen(torch.rand(WIDTH) < 0.8)
        self.scalar = frozen(torch.tensor(2, dtype=torch.int32))

    def forward(self, x):
        low_bits = (self.int64 - 2**60) + (self.fp64 - 1) * 2.0**40
        return (x @ self.fp8.to(x.dtype)) * self.mask * self.int16 / self.scalar + low_bits.to(x)


BITSANDBYTES = [
    four_bit,
    partial(four_bit, storage=torch.bfloat16, double=True),
    partial(four_bit, "fp4", torch.float32),
    partial(four_bit, storage=torch.float16),
    eight_bit,
]
MIXED = [*BITSANDBYTES, OddDtypes]
TORCHAO = [partial(torchao, kind) for kind in ("Int8", "Float8", "NF4")]


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base().requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return x + torch.tanh(self.base(x) + self.up(self.down(x)))


class Model(oracle.Stack):
    def __init__(self, bases=MIXED, recompute=None):
        super().__init__(depth=0, recompute=recompute)
        self.embed, self.head = nn.Embedding(17, WIDTH), nn.Linear(WIDTH, 17)
        self.blocks.extend(map(Adapted, bases))


def base_tensors(model):
    """Each tensor that the frozen layers compute with, but for their biases."""
    for index, block in enumerate(model.blocks):
        for name, param in block.base.named_parameters():
            if hasattr(param, "__tensor_flatten__"):
                found = {key: getattr(param, key) for key in param.__tensor_flatten__()[0]}
            elif getattr(param, "quant_state", None):
                keys = ["absmax", "quant_map", "nested_absmax", "nested_offset"]
                found = {key: getattr(param, key, None) for key in keys} | {"": param}
                found = {key: tensor for key, tensor in found.items() if tensor is not None}
            elif hasattr(param, "SCB"):
                found = {"": param, "SCB": block.base.state.SCB if param.SCB is None else param.SCB}
            else:
                found = {} if name == "bias" else {"": param}
            yield from ((f"{index}.{name}.{key}", tensor) for key, tensor in found.items())


def bits(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.cpu().flatten().view(torch.uint8).tolist()


def base_bits(model):
    with zeropp.zero.GatheredParameters(model.parameters()):
        return {name: bits(tensor.data) for name, tensor in base_tensors(model)}


def trained_weights(engine):
    named = [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]
    return {name: zeropp.utils.safe_get_full_fp32_param(p).cpu() for name, p in named}


@contextlib.contextmanager
def gathered_bytes():
    """Lists how many bytes of packed weights are gathered, each time that more are."""
    alive, sizes, take = weakref.WeakSet(), [], Pool.take

    def watched(pool, numel, dtype):
        if dtype != torch.uint8:
            return take(pool, numel, dtype)
        buffer = torch.empty(numel, dtype=dtype, device=pool.device)
        alive.add(buffer.untyped_storage())
        sizes.append(sum(storage.nbytes() for storage in alive))
        return buffer

    with mock.patch.object(Pool, "take", watched):
        yield sizes
