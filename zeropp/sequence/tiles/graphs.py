"""What tiles need of autograd's graph: the extent of one tile's, and control of what it saves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from zeropp import torch_private


class Exit(NamedTuple):
    """An edge by which a gradient leaves a tile's graph: output `position` of `node`."""

    node: Node
    position: int
    target: Node
    target_output: int


def exits_of(outputs: Any, first_number: int) -> Iterator[Exit]:
    """Walk back from `outputs`, through the nodes made since `torch_private.next_node_number`."""
    inside = range(first_number, torch_private.next_node_number())
    makers = (t.grad_fn for t in torch_private.tree_flatten(outputs)[0] if isinstance(t, Tensor))
    seen = {node for node in makers if node and torch_private.node_number(node) in inside}
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        for position, (target, output) in enumerate(node.next_functions):
            if target is None or target in seen:
                continue
            if torch_private.node_number(target) in inside:
                seen.add(target)
                waiting.append(target)
            else:
                yield Exit(node, position, target, output)


@contextlib.contextmanager
def saving(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """Open saved-tensor hooks that hide those of recompute, offload and an enclosing unit."""
    hooks = torch_private.SavedTensorHooks(pack, unpack)
    try:
        yield
    finally:
        hooks.remove()


def saving_in_place(
    check: Callable[[Tensor], None] = lambda _: None,
) -> contextlib.AbstractContextManager[None]:
    """Autograd keeps what it saves in here where it is, as if no hooks were open."""

    def pack(tensor: Tensor) -> tuple[Tensor, int]:
        check(tensor)
        return tensor.detach(), torch_private.version(tensor)

    def unpack(saved: tuple[Tensor, int]) -> Tensor:
        check_unedited(*saved)
        return saved[0]

    return saving(pack, unpack)


def check_unedited(tensor: Tensor, version: int) -> None:
    """Autograd leaves this check to whoever hooks what it saves."""
    if torch_private.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor that tiles use. Edit a clone of it instead."
        )


def inside_custom_function() -> bool:
    """Whether this is the `forward` of an autograd Function, whose results get its backward."""
    return not (torch_private.forward_ad_is_enabled() or torch.is_inference_mode_enabled())


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """With no cache, as tiles that shared a weight's cast would sum its gradient in 16 bits."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
