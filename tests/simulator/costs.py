"""The FLOPs of a kernel, and the bytes that it reads and writes, from its arguments."""

import math

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

# These write their first argument without reading it.
_OVERWRITE = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "normal_", "uniform_"}
# These read only as much of their first argument as they return.
_PICK = {"index_select", "index", "gather", "take", "nll_loss_forward"}
# Attention's arithmetic, as a multiple of the product of queries and keys. Backward makes the
# scores again, and then four gradients.
_ATTENTION = {
    "_scaled_dot_product_flash_attention": 2,
    "_scaled_dot_product_flash_attention_backward": 5,
    "_scaled_dot_product_efficient_attention": 2,
    "_scaled_dot_product_efficient_attention_backward": 5,
}


def size_of(value):
    """The bytes of the tensors on a card in `value`. An expanded dimension counts once."""
    if isinstance(value, (list, tuple)):
        return sum(map(size_of, value))
    if not (isinstance(value, Tensor) and value.is_cuda):
        return 0
    sizes = (size for size, stride in zip(value.shape, value.stride()) if stride or not size)
    return math.prod(sizes) * value.itemsize


def of_operator(op, args, kwargs, result):
    name, schema = op.overloadpacket.__name__, op._schema
    given = dict(zip((each.name for each in schema.arguments), args)) | kwargs
    sizes = {key: size_of(value) for key, value in given.items()}
    changed = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    written = sum(sizes.get(each.name, 0) for each in changed) if changed else size_of(result)
    if name.startswith("_fused_adam"):  # its schema lets it unscale the gradients
        written -= sizes["grads"]
    for each in changed:
        if each.is_out or name in _OVERWRITE:
            sizes[each.name] = 0
    if name in _PICK:
        sizes[schema.arguments[0].name] = written
    if name == "nll_loss_backward":  # it looks only at the shape
        sizes["self"] = 0
    return _flops(op, given, args, kwargs, result), sum(sizes.values()) + written


def _flops(op, given, args, kwargs, result):
    packet = op.overloadpacket
    if products := _ATTENTION.get(packet.__name__):
        flops = products * 2 * given["query"].numel() * given["key"].shape[-2]
        return flops / 2 if given.get("is_causal") else flops
    if packet in flop_registry:
        args = [each for each in args if not isinstance(each, torch.dtype)]
        return flop_registry[packet](*args, **kwargs, out_val=result)
    return 0


def of_zeropp_kernel(name, args):
    """The bytes of a function of zeropp's ops. None does enough arithmetic for that to count."""
    if name == "step":  # the weights and the state are both read and written
        return size_of(args) + sum(size_of([each[0], each[2]]) for each in args[1])
    if name == "accumulate":  # it reads only as many values as it writes
        values, out, received, _, _, add = args
        read = size_of([values, received]) * out.numel() / max(values.numel(), 1)
        return read + size_of(out) * (1 + add)
    if name == "cross_entropy":  # it reads the logits for the loss, and again to overwrite them
        return size_of(args) + 2 * size_of(args[0]) * (args[3] is not None)
    also_read = {
        "copy": lambda: args[2] if args[4] else None,
        "decode": lambda: args[1] if args[3] else None,
        "quantize": lambda: args[6],
        "land": lambda: args[3:5],
    }
    return size_of(args) + (size_of(also_read[name]()) if name in also_read else 0)
