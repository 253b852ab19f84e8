"""The activations of a transformers model, found by running its own code on the meta device.

Nothing is computed or allocated there, but tensors are made and freed as on a GPU, so a log of
their sizes gives the peak. The parts that need values or a device have stand-ins here, which make
and keep what the real ones do: attention's masks and kernels, tiles and offload.
"""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from zeropp import torch_private
from zeropp.estimate.activations import Activations, Batch, Way
from zeropp.estimate.tensors import keep_first_parts
from zeropp.plan.attention_blocks import queries_in_a_block
from zeropp.plan.tensors import tensor_plan
from zeropp.plan.tiled import norms_after_mlps, token_wise_modules

_ATTENTION = "zeropp_estimate"
_MOST_OPERATIONS = 200_000  # a model that loops over its tokens would take hours


def default_attention(model: Any) -> str:
    """Return what `from_pretrained` would choose. Each model inside a model chooses for itself."""
    inner = [each for each in model.modules() if hasattr(each, "_supports_sdpa")]
    return "sdpa" if all(each._supports_sdpa for each in inner) else "eager"


def trace(model: Any, batch: Batch, way: Way, attention: str | None = None) -> Activations:
    """`model` is on the meta device, in the dtype that it trains in.

    `attention` is "eager", "sdpa" or "flash", and by default the model's own.
    """
    from transformers import AttentionInterface

    length = -(-batch.length // way.group)
    attend = _Attention(batch, way.group, attention or default_attention(model))
    AttentionInterface.register(_ATTENTION, attend)
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = _ATTENTION
    model.train()
    if way.tensors > 1:
        keep_first_parts(model, tensor_plan(model, way.tensors, bool(way.tile_tokens)), way.tensors)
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
        forward_flops = attend.flops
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


class _Attention:
    """A function of transformers' attention interface. The model makes no masks for it."""

    def __init__(self, batch: Batch, group: int, kind: str) -> None:
        self._batch, self._group, self._kind = batch, group, kind
        self.flops = 0.0  # for a token
        self._masks: dict[object, Tensor] = {}  # the layers of one kind share theirs

    def __call__(self, module: Any, *tensors: Any, **options: Any) -> Any:
        (query, key, value), length = tensors[:3], self._batch.length
        window = min(options.get("sliding_window") or length, length)
        causal = getattr(module, "is_causal", True)
        seen = min(window, length / 2 if causal else length)  # by the average token
        self.flops += 2 * seen * query.shape[1] * (query.shape[3] + value.shape[3])
        is_masked = self._kind == "eager" or (self._kind == "sdpa" and window < length)
        if self._group > 1:
            # A rank's heads of the whole sequence are as large as all the heads of its slice.
            traded = (_Traded.apply(each) for each in (query, key, value))
            scratch = self._bytes_of_a_block(query, window) if is_masked else 0
            return _Traded.apply(_FusedAttention.apply(*traded, None, scratch)), None
        if not is_masked:
            return _FusedAttention.apply(query, key, value, None, 0), None
        shape = len(query), 1, query.shape[2], key.shape[2]
        if self._kind == "eager":
            eager = sys.modules[type(module).__module__].eager_attention_forward
            options.pop("attention_mask", None)
            mask = self._mask(window, shape, query.dtype)
            return eager(module, query, key, value, mask, **options)
        # Beside a mask transformers repeats the shared heads, and torch makes the mask a bias.
        bias = self._mask(window, (1, *shape[1:]), torch.bool).new_empty(shape, dtype=query.dtype)
        if (readers := query.shape[1] // key.shape[1]) > 1:
            key, value = (each.repeat(1, readers, 1, 1) for each in (key, value))
        return _FusedAttention.apply(query, key, value, bias, 0), None

    def _mask(self, window: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (window, shape) not in self._masks:
            self._masks[window, shape] = torch.empty(shape, dtype=dtype, device="meta")
        return self._masks[window, shape]

    def _bytes_of_a_block(self, query: Tensor, window: int) -> int:
        """Sequence parallelism masks a block of queries at a time, and again in backward."""
        if self._kind != "eager":
            return queries_in_a_block(window) * window * (1 + query.itemsize)
        scores = window * len(query) * -(-query.shape[1] // self._group)
        queries = min(queries_in_a_block(scores), self._batch.length)
        return queries * scores * (3 * 4 + query.itemsize)  # softmax's backward is in fp32


class _FusedAttention(torch.autograd.Function):
    """Flash attention. It takes (batch, heads, tokens, width), and returns the tokens first.

    It keeps `bias` for backward, which needs `scratch` further bytes.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Any, scratch: int
    ) -> Tensor:
        batch, heads, tokens, _ = query.shape
        output = query.new_empty(batch, tokens, heads, value.shape[3])
        sums = query.new_empty(batch, heads, tokens, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, sums, bias)
        ctx.scratch = scratch
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_kept = ctx.saved_tensors
        # It sums the query's gradient in fp32, and a shared head's from one for each query head.
        _scratch = [torch.empty_like(query, dtype=torch.float32)]
        _scratch.append(query.new_empty(ctx.scratch, dtype=torch.uint8))
        if key.shape[1] < query.shape[1]:
            _scratch += [torch.empty_like(query), torch.empty_like(query)]
        return *map(torch.empty_like, (query, key, value)), None, None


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
