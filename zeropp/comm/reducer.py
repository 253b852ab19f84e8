"""The route of one bucket's gradient: a reduce-scatter, hop by hop, with a codec for each hop."""

import torch
from torch import Tensor

from zeropp.comm.gradient_codecs import (
    ExactGradients,
    GradientCodec,
    LocoGradients,
    QuantizedGradients,
    Terms,
)
from zeropp.comm.links import Link
from zeropp.comm.mesh import Mesh
from zeropp.comm.transfer import Transfer
from zeropp.plan.bucket import TrainingPlan
from zeropp.plan.policy import EXACT, Encoding, Policy


def flat_link_for(mesh: Mesh, policy: Policy, wire_dtype: torch.dtype) -> Link | None:
    """Return the link that reduces such gradients in one call, or None if they go hop by hop."""
    # 16-bit terms go hop by hop, so that each node sends its sum: Note [Sums are made in fp32].
    summed = wire_dtype == torch.float32 or (wire_dtype == torch.bfloat16 and policy.flat_bf16_sums)
    # With `cross_node_every: "step"`, a node with a partial sum must finish it hop by hop.
    # Other nodes may hold none, but must make the same calls, so none uses the flat link.
    rests_midway = 0 < policy.sharding.partial_depth < len(policy.reducing)
    return mesh.flat if summed and set(policy.reducing) == {EXACT} and not rests_midway else None


class Reducer:
    def __init__(self, mesh: Mesh, policy: Policy, plan: TrainingPlan) -> None:
        encodings = policy.reducing
        self.errors = {
            depth: torch.zeros(
                error.numel, dtype=error.element.dtype, device=error.place.device
            ).view(mesh.hops[depth].size - 1, -1)
            for depth, error in plan.errors.items()
        }
        self._gains = torch.ones(len(encodings), dtype=torch.float64, device="cpu")
        self.codecs = [
            self._make_codec(mesh, depth, encoding, plan.wire_element.dtype)
            for depth, encoding in enumerate(encodings)
        ]
        flat = flat_link_for(mesh, policy, plan.wire_element.dtype)
        self._flat_codec = flat and ExactGradients(flat, mesh.world.pool, plan.wire_element.dtype)

    def _make_codec(
        self, mesh: Mesh, depth: int, encoding: Encoding, wire_dtype: torch.dtype
    ) -> GradientCodec:
        link, pool = mesh.links[depth], mesh.world.pool
        if encoding.bits is None:
            return ExactGradients(link, pool, wire_dtype)
        if encoding.beta is None:
            return QuantizedGradients(link, pool, encoding.bits)
        error, gain = self.errors[depth], self._gains[depth]
        return LocoGradients(link, pool, encoding, error, gain)

    def reduce(self, terms: Terms, depths: range) -> Transfer[Terms]:
        """Carry `terms` over the hops at `depths`."""
        if self._flat_codec and len(depths) == len(self.codecs):
            return (yield from self._flat_codec.cross(terms))
        for depth in depths:
            terms = yield from self.codecs[depth].cross(terms)
        return terms

    def end_step(self, number: int, rescale: float, finite: bool) -> None:
        """After update `number`, which multiplied the loss scale by `rescale`."""
        for codec in self.codecs:
            codec.end_step(number, rescale)
        # The finite part of a gradient that overflowed can be huge, and so can its LoCo error.
        if not finite:
            self.forget_errors()

    def forget_errors(self) -> None:
        for codec in self.codecs:
            codec.forget_error()

    def local_state(self) -> dict[str, Tensor]:
        """Return LoCo's errors and their gains, under their names in a checkpoint."""
        state = {f"error{depth}": error for depth, error in self.errors.items()}
        return state | {"error_gains": self._gains} if state else state
