"""DeepSpeed's three ways for a script to tile its own code. They need no engine."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zeropp.errors import UsageError
from zeropp.sequence.tiles.recompute import run_tiles
from zeropp.sequence.tiles.summed import sum_tiles

_Params = Iterable[Tensor] | None


class TiledMLP:
    @staticmethod
    @torch.compiler.disable
    def apply(
        fn: Callable[[Any, Tensor], Tensor],
        self: Any,
        x: Tensor,
        shards: int,
        compute_params: _Params = None,
    ) -> Tensor:
        """Return `fn(self, x)`, computed on `shards` tiles of the last dimension but one."""
        size, weights = _tile_size(x.shape[-2], shards), _weights(compute_params, self)
        return torch.cat(run_tiles(lambda tile: fn(self, tile), [x], size, -2, weights), -2)


class TiledFusedLogitsLoss:
    @staticmethod
    @torch.compiler.disable
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: _Params = None,
        output_reduction: str = "mean",
    ) -> Tensor:
        """Return the sum or the mean of `fn(self, x, y[, mask])` over `shards` tiles of tokens.

        The first two dimensions, batch and sequence, reach `fn` flattened into one.
        """
        _check_reduction(output_reduction, "mean", "sum")
        given = {"x": x, "y": y} if mask is None else {"x": x, "y": y, "mask": mask}
        if any(each.dim() < 2 or each.shape[:2] != x.shape[:2] for each in given.values()):
            raise UsageError(f"These must all start with (batch, sequence): {_shapes(given)}.")
        inputs = [each.flatten(0, 1) for each in given.values()]
        size, weights = _tile_size(len(inputs[0]), shards), _weights(compute_params, self)
        total, dtype = sum_tiles(lambda *tile: fn(self, *tile), inputs, size, weights)
        tiles = max(-(-len(inputs[0]) // size), 1)
        return (total / tiles if output_reduction == "mean" else total).to(dtype)


@torch.compiler.disable
def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: Mapping[str, Tensor],
    kwargs_to_pass: Mapping[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: _Params = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """Call `fn` on `shards` tiles of dimension 1 of `kwargs_to_shard`, and join the results.

    They are concatenated along `output_unshard_dimension`, or stacked if that is 0. Every argument
    that requires a gradient gets one, and not only `grad_requiring_tensor_key`.
    """
    _check_reduction(output_reduction, "mean", "sum", None)
    names, passed = list(kwargs_to_shard), dict(kwargs_to_pass)
    if grad_requiring_tensor_key not in names:
        raise UsageError(f"{grad_requiring_tensor_key!r} is not among kwargs_to_shard: {names}.")
    if any(each.shape[1:2] != (seqlen,) for each in kwargs_to_shard.values()):
        raise UsageError(f"Dimension 1 must be seqlen, {seqlen}, in {_shapes(kwargs_to_shard)}.")

    def call(*tile: Tensor) -> Tensor:
        return fn(**dict(zip(names, tile, strict=True)), **passed)

    weights = _weights(compute_params, fn, getattr(fn, "__self__", None), *passed.values())
    tiles = run_tiles(call, [*kwargs_to_shard.values()], _tile_size(seqlen, shards), 1, weights)
    dim = output_unshard_dimension
    output = torch.cat(tiles, dim) if dim else torch.stack(tiles)
    if output_reduction is None:
        return output
    return output.mean() if output_reduction == "mean" else output.sum()


def _tile_size(length: int, shards: int) -> int:
    if not isinstance(shards, int) or shards < 1:
        raise UsageError(f"shards is {shards!r}, and must be a whole number from 1 up.")
    return max(-(-length // shards), 1)


def _weights(listed: _Params, *owners: Any) -> list[Tensor]:
    modules = (owner for owner in owners if isinstance(owner, nn.Module))
    return list(listed or ()) or [param for module in modules for param in module.parameters()]


def _check_reduction(given: str | None, *known: str | None) -> None:
    if given not in known:
        raise UsageError(f"output_reduction is {given!r}. Use one of {list(known)}.")


def _shapes(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{name} of shape {tuple(each.shape)}" for name, each in tensors.items())
