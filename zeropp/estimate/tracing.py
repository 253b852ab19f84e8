"""The activations of a transformers model, found by running its own code on the meta device.

Nothing is computed or allocated there, but tensors are made and freed as on a GPU, so a log of
their sizes gives the peak. The parts that need values or a device have stand-ins here, which make
and keep what the real ones do: fused attention, tiles and offload.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from zeropp import torch_private
from zeropp.estimate.activations import Activations, Batch, Way
from zeropp.plan.tiled import norms_after_mlps, token_wise_modules

_ATTENTION = "zeropp_estimate"
_MOST_OPERATIONS = 200_000  # a model that loops over its tokens would take hours


def trace(model: Any, batch: Batch, way: Way) -> Activations:
    """`model` is on the meta device, in the dtype that it trains in."""
    from transformers import AttentionInterface

    length = -(-batch.length // way.group)
    flops: list[float] = []
    AttentionInterface.register(_ATTENTION, functools.partial(_attend, batch, way, flops))
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = _ATTENTION
    model.train()
    if way.recompute:  # older versions of transformers have only the second name
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})

    tokens = torch.zeros(batch.sequences, length, dtype=torch.long, device="meta")
    head, log, offload = model.get_output_embeddings(), _Log(), _Offload()
    size = way.tile_tokens if way.tile_tokens and way.tile_tokens < tokens.numel() else None
    if head is not None:  # so that no gradient is the sum of two, which the log would count
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    for param in model.parameters():
        param.register_hook(log.leave_out)
        param.register_post_accumulate_grad_hook(log.drop_gradient)
    if size:
        _tile(model, size)
    with log:
        with offload.hooks() if way.offload != "none" else contextlib.nullcontext():
            loss = _loss(model, tokens, head, size)
        forward_flops = sum(flops)
        loss.backward()
    return Activations(log.peak() + offload.ahead, offload.nbytes, forward_flops)


def _loss(model: Any, tokens: Tensor, head: Any, tile: int | None) -> Any:
    inputs = {"input_ids": tokens, "use_cache": False}
    if head is None:
        return model(**inputs)[0].sum()
    if tile is None:
        return model(**inputs, labels=tokens).loss

    def stop(hidden: Tensor) -> None:
        raise StopIteration(_TiledLoss.apply(hidden, head.weight, tile))

    head.forward = stop
    try:
        model(**inputs, labels=tokens)
    except StopIteration as stopped:
        return stopped.value
    raise RuntimeError("it does not call its head")


class _Log(torch_private.DispatchMode):
    """Notes each storage as an operation makes it, and as it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self._changes: list[list[int]] = []  # each is [bytes], and is negative for a free
        self._live: dict[int, tuple[list[int], list[int]]] = {}
        self._operations = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise RuntimeError("it runs too many operations")
        if "grouped_mm" in func.__name__:  # on the meta device it takes only bf16
            narrowed = (each.bfloat16() for each in args[:2])
            result = func(*narrowed, *args[2:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = func(*args, **(kwargs or {}))
        given = {torch_private.storage_id(each) for each in _tensors(args)}
        for tensor in _tensors([result]):
            key, storage = torch_private.storage_id(tensor), tensor.untyped_storage()
            if tensor.is_meta and key not in given and key not in self._live:
                self._live[key] = made, _ = [storage.nbytes()], [-storage.nbytes()]
                self._changes.append(made)
                weakref.finalize(storage, self._free, key).atexit = False
        return result

    def _free(self, key: int) -> None:
        self._changes.append(self._live.pop(key)[1])

    def leave_out(self, gradient: Tensor | None) -> None:
        """The gradients of weights are counted with the model's state."""
        if gradient is not None:
            for change in self._live.get(torch_private.storage_id(gradient), ()):
                change[0] = 0

    def drop_gradient(self, param: Any) -> None:
        self.leave_out(param.grad)
        param.grad = None

    def peak(self) -> int:
        return max(itertools.accumulate(size for (size,) in self._changes), default=0)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _attend(
    batch: Batch, way: Way, flops: list[float], module: Any, *tensors: Any, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = tensors[:3]
    window = options.get("sliding_window") or batch.length
    causal = getattr(module, "is_causal", True)
    seen = min(window, batch.length / 2 if causal else batch.length)  # by the average token
    flops.append(2 * seen * query.shape[1] * (query.shape[3] + value.shape[3]))
    if way.group == 1:
        return _FusedAttention.apply(query, key, value), None
    # A rank's heads of the whole sequence are as large as all the heads of its slice.
    traded = (_Traded.apply(each) for each in (query, key, value))
    return _Traded.apply(_FusedAttention.apply(*traded)), None


class _FusedAttention(torch.autograd.Function):
    """Flash attention. It takes (batch, heads, tokens, width), and returns the tokens first."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, tokens, _ = query.shape
        output = query.new_empty(batch, tokens, heads, value.shape[3])
        sums = query.new_empty(batch, heads, tokens, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        query, key, value, *_kept = ctx.saved_tensors
        # It sums the query's gradient in fp32, and a shared head's from one for each query head.
        _scratch = [torch.empty_like(query, dtype=torch.float32)]
        if key.shape[1] < query.shape[1]:
            _scratch += [torch.empty_like(query), torch.empty_like(query)]
        return tuple(map(torch.empty_like, (query, key, value)))


class _Traded(torch.autograd.Function):
    """An exchange of sequence parallelism, which has a message to send and one to receive."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone().clone()


def _tile(model: Any, size: int) -> None:
    modules = token_wise_modules(model)
    for mlp, norm in norms_after_mlps(model).items():  # the two share their tiles
        mlp.forward = functools.partial(_in_turn, mlp.forward, norm.forward)
        norm.forward = lambda hidden: hidden
        del modules[norm]
    for module in modules:
        module.forward = functools.partial(_in_tiles, module.forward, size)


def _in_turn(first: Callable[..., Tensor], second: Callable[..., Tensor], *args: Any) -> Tensor:
    return second(first(*args))


def _in_tiles(function: Callable[..., Tensor], size: int, *args: Any, **kwargs: Any) -> Any:
    has_rows_only = all(isinstance(x, Tensor) and x.dim() in (2, 3) for x in args) and not kwargs
    return _Tiled.apply(function, size, *args) if has_rows_only else function(*args, **kwargs)


class _Tiled(torch.autograd.Function):
    """One tile stands for all. Each direction's tiles are joined into a whole at its end."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], size: int, *inputs: Tensor) -> Tensor:
        ctx.function, ctx.size = function, size
        ctx.save_for_backward(*inputs)
        width = function(*(_first_tile(each, size) for each in inputs)).shape[-1]
        return inputs[0].new_empty(*inputs[0].shape[:-1], width).clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [torch.empty_like(x) if x.requires_grad else None for x in inputs]
        tile = [_first_tile(x.detach(), ctx.size).requires_grad_(x.requires_grad) for x in inputs]
        with torch.enable_grad():
            output = ctx.function(*tile)
        output.backward(torch.empty_like(output))
        del output, tile
        return None, None, *(None if each is None else each.clone() for each in grads)


def _first_tile(tensor: Tensor, size: int) -> Tensor:
    return tensor.flatten(0, -2)[:size][(None,) * (tensor.dim() - 2)]


class _TiledLoss(torch.autograd.Function):
    """It finds its gradients in forward, and sums the weight's in fp32."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, size: int) -> Tensor:
        _held = hidden.clone(), weight.clone(), hidden.new_empty(size, len(weight))
        ctx.grads = torch.empty_like(hidden), torch.empty_like(weight, dtype=torch.float32)
        return hidden.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return vars(ctx).pop("grads")[0].clone(), None, None


class _Offload:
    """Saved tensors leave at once, and backward has one more than it has asked for."""

    def __init__(self) -> None:
        self.nbytes = self.ahead = 0
        self._counted = weakref.WeakSet[torch.UntypedStorage]()

    def hooks(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, lambda make: make())

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if isinstance(torch_private.view_base(tensor), nn.Parameter):
            return tensor.detach
        if (storage := tensor.untyped_storage()) not in self._counted:
            self._counted.add(storage)
            self.nbytes += storage.nbytes()
            self.ahead = self.ahead or storage.nbytes() * tensor.is_floating_point()
        layout = tensor.shape, tensor.stride()
        return functools.partial(torch.empty_strided, *layout, dtype=tensor.dtype, device="meta")
