"""The manager of packed weights between a loader and `initialize`.

Note [Loaded alone]
Scripts load a quantized model as they would without sharding: one rank after another, or on rank 0
only. So unlike `Init`, this involves no other rank. Each rank loads every weight, and keeps its own
slice of the bytes. An engine joins the slices. Any other use has the rank load the weights again,
and hold them whole.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary

from zeropp import log
from zeropp.comm.bootstrap import grid_of_job
from zeropp.comm.collective import Action
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import current_world
from zeropp.errors import UsageError
from zeropp.plan import packed
from zeropp.plan.layout import full_shape
from zeropp.plan.packed import BYTES
from zeropp.plan.topology import owners
from zeropp.state import managers, parameter
from zeropp.training import packed_weights


class LoadedManager(managers.Manager):
    """Keeps this rank's slice of each packed weight. `load_again` returns the model unsharded."""

    def __init__(self, load_again: Callable[[], nn.Module]) -> None:
        self._load_again, self._job = load_again, grid_of_job()
        self._names = WeakIdKeyDictionary()  # each part's name when it was loaded
        self._slices = WeakIdKeyDictionary()  # this rank's bytes of each released part
        self._layers = weakref.WeakSet[nn.Module]()

    @contextlib.contextmanager
    def taking_from(self, model: nn.Module) -> Iterator[None]:
        """Release each packed weight as it is assigned to one of the model's layers."""
        prefixes = {layer: f"{name}." if name else "" for name, layer in model.named_modules()}

        def take(layer: nn.Module, name: str, param: nn.Parameter | None) -> None:
            if layer not in prefixes or param is None or param.is_meta or packed.is_plain(param):
                return
            names = packed_weights.ready_for_release(param, layer)
            for part, suffix in names.items():
                self._admit(part, prefixes[layer] + name + suffix)
            self._layers.add(layer)

        with module_hooks.register_module_parameter_registration_hook(take):
            yield

    def _admit(self, part: nn.Parameter, name: str) -> None:
        self._names[part], self._slices[part] = name, self._slice(part)
        managers.set_manager(part, self, keep_alive=True)
        parameter.mark_sharded(part, part.shape)
        parameter.release(part, part.new_empty(0))

    def _slice(self, part: Tensor) -> Tensor:
        """Return this rank's bytes of `part`, padded so that all ranks' have one length."""
        values = part.data.flatten().view(BYTES)
        length = -(-len(values) // self._job.size)
        own = values[self._job.rank * length :][:length]
        return torch.cat([own, own.new_zeros(length - len(own))])

    def make_whole(self) -> None:
        """Load the model again, and give the released parts their whole values. Not collective."""
        ours = [part for part in self._slices if managers.manager_of(part) is self]
        if not ours:
            return
        with torch.random.fork_rng([]), torch.inference_mode(False):
            named = list(self._load_again().named_parameters())
        loaded = {name + part.suffix: part.tensor for name, p in named for part in packed.parts(p)}
        for part in ours:
            values = loaded[self._names[part]].data.to(part.device)
            if not torch.equal(self._slice(values), self._slices[part]):
                raise UsageError(
                    f"{self._names[part]} was needed whole, but its file has changed since it was "
                    "loaded. Keep the files until training starts."
                )
            parameter.bind(part, values)
            parameter.unmark(part)
            del self._slices[part]
        for layer in self._layers:
            packed_weights.restore_alias(layer)
        log.warn(
            "A quantized model was used outside an engine, so it was loaded again, and "
            f"{sum(part.nbytes for part in ours):,} bytes of its weights are now whole. To keep "
            "them sharded, pass it to Trainer, accelerator.prepare or zeropp.initialize first."
        )

    @functools.cached_property
    def mesh(self) -> Mesh:  # type: ignore[override]
        return Mesh.of_hosts(current_world()).connect()

    def summon(self, param: nn.Parameter, operands: list[Tensor]) -> Tensor:
        self.make_whole()
        return param

    def unpin(self, params: list[nn.Parameter], modifier_rank: int | None) -> None:
        if modifier_rank is not None:
            for param in sorted(params, key=self._names.__getitem__):
                self.mesh.broadcast(Action.SHARE(self._names[param]), param, modifier_rank)

    def local_values(self, param: nn.Parameter) -> Tensor:
        own: Tensor = self._slices[param] if param in self._slices else self._slice(param)
        return own

    def hand_over(self, param: nn.Parameter) -> Tensor:
        """Join the slices. A rank that has `param` whole takes part too, as the others may not."""
        mesh, own, shape = self.mesh, self.local_values(param), full_shape(param)
        what = Action.GATHER_LOADED(self._names[param])
        rows = mesh.join(what, own, counted=False).view(mesh.shards, -1)
        by_rank: Any = sorted(zip(owners(mesh.hops), rows, strict=True), key=lambda pair: pair[0])
        self._slices.pop(param, None)
        whole = torch.cat([row for _, row in by_rank])[: shape.numel() * param.element_size()]
        return whole.view(param.dtype).view(shape)


def make_whole(model: nn.Module) -> None:
    """Unshard the weights of `model` that a loader has left sharded and no engine has taken."""
    for manager in {managers.manager_of(param) for param in model.parameters()}:
        if isinstance(manager, LoadedManager):
            manager.make_whole()
