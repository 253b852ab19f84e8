"""One call of transformers' attention interface, on a slice of a sequence: Note [Ulysses]."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from zeropp.sequence.exchanges import Trade, even_parts
from zeropp.sequence.pieces import Pieces
from zeropp.sequence.reach import Pattern, Reach
from zeropp.sequence.slices import Whole

Core = Callable[..., tuple[Tensor, Any]]  # a function of the attention interface


IN_PIECES = ("sdpa", "eager")  # the implementations whose own masks are dense


class Mask(ABC):
    """What a model is given in place of an attention mask. It leads each layer's call to us.

    A recompute gets the same arguments as its forward did, and so finds the same sequence.
    """

    @abstractmethod
    def attend(
        self, core: Core, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kw: Any
    ) -> Tensor: ...


@dataclasses.dataclass(eq=False)
class WholeMask(Mask):
    whole: Whole
    names: dict[nn.Module, str]
    on_backward: Callable[[nn.Module], None]
    pattern: Pattern
    packed: bool  # whether the positions mark documents
    padded: bool
    implementation: str
    dtype: torch.dtype
    # transformers' own mask of the whole sequence, for the kernels whose masks are small.
    compact: Any = None
    _plans: dict[torch.Size, list[Pieces]] = dataclasses.field(default_factory=dict)

    def attend(
        self, core: Core, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kw: Any
    ) -> Tensor:
        whole, given = self.whole, query.shape[2]
        group, readers = whole.group, query.shape[1] // key.shape[1]
        heads = even_parts(query.shape[1], group.size)
        shared = [range(h.start // readers, (h.stop - 1) // readers + 1) for h in heads]
        own, on_backward = heads[group.rank], functools.partial(self.on_backward, module)
        trade = Trade(
            group, self.names[module], whole.lengths, [heads, shared, shared], on_backward
        )

        slices = _with_whole_temperature(module, query, whole.own.start), key, value
        query, key, value = trade.to_heads(*(x if whole.own else x[:, :, :0] for x in slices))
        if key.shape[1] > 1 and (own.start % readers or own.stop % readers):
            # Attention functions take equal runs of queries to share each key-value head.
            wanted = [head // readers - own.start // readers for head in own]
            key, value = (torch.stack([x[:, h] for h in wanted], dim=1) for x in (key, value))
        sinks = kw.get("s_aux")
        sinks = None if sinks is None else sinks[own.start : own.stop].clone()

        kw.pop("seq_idx", None)
        if self.implementation in IN_PIECES:
            output = self._in_pieces(_Call(core, module, kw, self), query, key, value, sinks)
        else:
            if kw.get("position_ids") is not None:
                kw["position_ids"] = self.whole.positions_on_device
            output = _Call(core, module, kw, self).run(query, key, value, sinks, self.compact)
        (output,) = dataclasses.replace(trade, heads=[heads]).to_tokens(output.transpose(1, 2))
        output = output.transpose(1, 2)
        return output if whole.own else functional.pad(output, (0, 0, 0, 0, 0, given))

    def _in_pieces(
        self, call: "_Call", query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        if query.shape not in self._plans:
            self._plans[query.shape] = self._plan(query)
        plans = self._plans[query.shape]
        if len(plans) == 1:
            return plans[0].attend(call.masked, query, key, value, sinks)
        rows = zip(plans, query.split(1), key.split(1), value.split(1), strict=True)
        return torch.cat([plan.attend(call.masked, q, k, v, sinks) for plan, q, k, v in rows])

    def _plan(self, query: Tensor) -> list[Pieces]:
        """Return the pieces of each row, or just one plan if it suits them all."""
        positions = self.whole.positions if self.packed else None
        real = self.whole.real if self.padded else None
        alike = all(each is None or bool((each == each[:1]).all()) for each in (positions, real))
        eager, plans = self.implementation == "eager", []
        for row in range(1 if alike else len(query)):
            own = (None if each is None else each[row] for each in (positions, real))
            reach = Reach.of(self.pattern, query.shape[2], *own)
            plans.append(Pieces.plan(reach, self.pattern.causal, eager, query))
        return plans


@dataclasses.dataclass(frozen=True)
class _Call:
    """The model's attention function, for this rank's heads."""

    core: Core
    module: nn.Module
    keywords: dict[str, Any]
    mask: WholeMask

    def run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        mask: Any,
        **more: Any,
    ) -> Tensor:
        own: dict[str, Any] = {"num_key_value_groups": query.shape[1] // key.shape[1]}
        if sinks is not None:
            own["sinks"] = more["s_aux"] = sinks
        module = _WithAttributes(self.module, own)
        return self.core(module, query, key, value, mask, **self.keywords | more)[0]

    def masked(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        if mask is None:
            return self.run(query, key, value, sinks, None, is_causal=self.mask.pattern.causal)
        if self.mask.implementation == "eager":
            dtype = self.mask.dtype
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
        return self.run(query, key, value, sinks, mask[None, None])


class _WithAttributes:
    """A module, as an attention function should see it."""

    def __init__(self, module: nn.Module, own: dict[str, Any]) -> None:
        vars(self).update(own, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _with_whole_temperature(module: Any, query: Tensor, start: int) -> Tensor:
    """Llama 4 scales some layers' queries by their index, which it has counted from the slice."""
    if not start or not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query

    def scales(first: int) -> Tensor:
        counts = torch.arange(first + 1, first + 1 + query.shape[2], device=query.device)
        return (counts / module.floor_scale).floor().log1p() * module.attn_scale + 1

    return (query * (scales(start) / scales(0))[:, None]).to(query.dtype)
