"""The ways of crossing nodes that convergence.py and link_bytes.py compare."""

from typing import NamedTuple


class Mode(NamedTuple):
    """`None` bits mean exact. ZeRO++ is 8-bit gathers and hpZ, which need stage 3."""

    gradient_bits: int | None = None
    loco: bool = False
    delta_bits: int | None = None
    zeropp: bool = False
    local_steps: dict | None = None

    @property
    def weight_bits(self):
        return 8 if self.zeropp else self.delta_bits

    @property
    def bits(self):
        """A parameter a step between 2 nodes, in both directions, for a 16-bit model."""
        if local := self.local_steps:
            return 2 * (local.get("bits", 1) + 0.125) / local["every"]
        return sum(bits + 0.125 if bits else 16 for bits in (self.gradient_bits, self.weight_bits))

    def config(self, stage, ranks_per_node, **ours):
        zero = {"stage": 3 if self.zeropp else stage}
        ours["ranks_per_node"] = ranks_per_node
        if self.gradient_bits:
            zero["zero_quantized_gradients"] = True
            ours["gradient_bits"] = self.gradient_bits
        if self.loco:
            zero["zeropp_loco_param"] = {"err_beta": 0.8, "reset_T": 1024}
        if self.delta_bits:
            ours["weight_delta_bits"] = self.delta_bits
        if self.local_steps:
            ours["local_steps"] = self.local_steps
        if self.zeropp:
            zero["zero_quantized_weights"] = True
            zero["zero_hpz_partition_size"] = ranks_per_node
        return {"zero_optimization": zero, "zeropp": ours}


# "g4-loco-d4" is 4-bit gradients with LoCo, and 4-bit weight deltas.
MODES = {
    "exact": Mode(),
    "g4": Mode(4),
    "g4-loco": Mode(4, loco=True),
    "zeropp-loco": Mode(4, loco=True, zeropp=True),
    "g4-loco-d4": Mode(4, loco=True, delta_bits=4),
    "g3-loco-d3": Mode(3, loco=True, delta_bits=3),
    "g2-loco-d2": Mode(2, loco=True, delta_bits=2),
    "g2-d2": Mode(2, delta_bits=2),
    # Local steps, with 1 bit every so many.
    **{f"local-{every}": Mode(local_steps={"every": every}) for every in (2, 4, 8, 16, 24)},
    "local-2-at-once": Mode(local_steps={"every": 2, "delay": 0}),
    "local-4-2-bits": Mode(local_steps={"every": 4, "bits": 2}),
}
