"""One bucket's gradients, on their way from autograd to the shard that the optimizer reads."""

import torch
from torch import Tensor

from zeropp.comm.network import Network
from zeropp.comm.pool import storage_id
from zeropp.comm.reducer import Reducer, choose_codecs
from zeropp.comm.topology import fan_out, own_part
from zeropp.config import Config
from zeropp.ops import partition, quant
from zeropp.sharding.bucket import Bucket
from zeropp.sharding.layout import Slot
from zeropp.sharding.policy import Place, Policy


class GradientSum:
    """Gradients are `arrived` on this rank, `held` part of the way, or averaged in `total`."""

    def __init__(self, bucket: Bucket, network: Network, policy: Policy, config: Config) -> None:
        self.bucket = bucket
        self._network, self._policy, self._world = network, policy, network.world
        wire = config.communication_dtype or bucket.dtype
        self.reducer = Reducer(network, choose_codecs(config, network.hops), bucket.numel, wire)
        self.arrived: dict[Slot, Tensor] = {}
        self.active: set[Slot] = set()  # got a gradient on this rank since the last step
        self.held: Tensor | None = None
        self.total = policy.optimizer_place.zeros(bucket.shard().numel(), config.accumulation_dtype)
        self.holding = self.filled = False  # whether `held` and `total` mean anything
        whole = config.zero_optimization.stage == 0 and not policy.optimizer_place.remote
        self._showable = whole and self.total.dtype == bucket.dtype

        ranks = self._world.size if config.gradient_allreduce_op == "mean" else 1
        early = ranks if config.prescale_gradients else config.gradient_predivide_factor
        self._scale_before = 1 / early if network.hops else 1.0
        self._scale_after = 1 / (ranks * self._scale_before)

    def add(self, slot: Slot, grad: Tensor) -> None:
        grad = (grad.to_dense() if grad.is_sparse else grad).detach().contiguous()
        earlier = self.arrived.get(slot)
        self.arrived[slot] = grad if earlier is None else earlier + grad
        self.active.add(slot)

    @property
    def complete(self) -> bool:
        return len(self.arrived) == len(self.bucket.slots)

    def show(self) -> None:
        """At stage 0 the total is whole, so it can be `param.grad` as scripts expect."""
        if self._showable and self.filled:
            for slot in self.bucket.slots:
                slot.param.grad = slot.view(self.total)

    def find_foreign_grad(self) -> Slot | None:
        """A parameter whose `.grad` did not come from `show`, and so would be ignored."""
        with torch._C.DisableTorchFunctionSubclass():
            grads = [(slot, slot.param.grad) for slot in self.bucket.slots]
        ours = storage_id(self.total)
        return next((slot for slot, g in grads if g is not None and storage_id(g) != ours), None)

    def clear(self) -> None:
        for slot in self.bucket.slots if self._showable else ():
            slot.param.grad = None
        self.arrived, self.active = {}, set()
        self.holding = self.filled = False

    def reduce(self, grads: dict[Slot, Tensor], scale: float, boundary: bool) -> None:
        """The lane job: carry `grads` as far as the policy says, or at a boundary to the end."""
        held_depth, end = self._policy.held_depth, len(self._network.hops)
        finish = boundary or held_depth == end
        fresh, what = bool(grads), f"reduce the gradients of {self.bucket.name}"
        if finish:
            fresh = self._world.control.agree(what, fresh or self.holding)
        elif held_depth:
            among = fan_out(self._network.hops[:held_depth])
            fresh = self._world.control.agree(f"{what} inside the node", fresh, among)
        if fresh and finish and not self.holding:
            self._finish(_Packing(grads, self.bucket, scale * self._scale_before), 0)
        elif fresh:
            self._hold(_Packing(grads, self.bucket, scale * self._scale_before))
        if finish and self.holding:
            assert self.held is not None
            self._finish(self.held, held_depth)
            self.holding = False

    def _hold(self, packing: "_Packing") -> None:
        depth = self._policy.held_depth
        if self.held is None:
            numel = self.bucket.numel // fan_out(self._network.hops[:depth])
            self.held = Place(self._world.device).zeros(numel, self.total.dtype)
        self._carry(packing, range(depth), self.held, 1.0, add=self.holding)
        self.holding = True

    def _finish(self, source: "_Packing | Tensor", depth: int) -> None:
        hops, take = self._network.hops, self._world.pool.take
        depths, total = range(depth, len(hops)), self.total
        if self._policy.optimizer_place.remote:  # summed on the device: no host waits per unit
            total = take(total.numel(), total.dtype)
            if self.filled:
                total.copy_(self.total, non_blocking=True)
        if self._policy.owned_depth == len(hops):
            self._carry(source, depths, total, self._scale_after, add=self.filled)
        else:  # every rank owns everything
            whole = take(total.numel(), self.reducer.wire)
            self._carry(source, depths, own_part(whole, hops), self._scale_after, add=False)
            self._network.spread(whole, hops)
            quant.accumulate(whole, total, add=self.filled)
        if total is not self.total:
            self.total.copy_(total, non_blocking=True)
        self.filled = True

    def _carry(
        self, source: "_Packing | Tensor", depths: range, out: Tensor, scale: float, add: bool
    ) -> None:
        if isinstance(source, _Packing):
            if not depths:
                source.into(out, add)
                return
            source = source.into(self._world.pool.take(self.bucket.numel, self.reducer.wire), False)
        self.reducer.reduce(source, depths, out, scale, add)


class _Packing:
    """Autograd's gradients, to be written in the flat layout wherever they are needed first."""

    def __init__(self, grads: dict[Slot, Tensor], bucket: Bucket, scale: float) -> None:
        self._slots = [slot for slot in bucket.slots if slot in grads]
        self._grads, self._scale = grads, scale

    def into(self, out: Tensor, add: bool) -> Tensor:
        tensors = [self._grads[slot] for slot in self._slots]
        offsets = [slot.offset for slot in self._slots]
        partition.pack(tensors, offsets, out, scale=self._scale, add=add)
        if out.device == torch.device("cpu"):  # on a stream they are still being read
            self._grads.clear()
        return out
