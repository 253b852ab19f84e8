"""Finding the settings that have no effect on this arrangement of ranks."""

from zeropp.config import Config
from zeropp.config.keys import ZERO
from zeropp.formats import BF16
from zeropp.plan.policy import Policy, has_own_memory


def idle_settings(config: Config, policy: Policy) -> dict[str, str]:
    """Return the key of each setting that has no effect, with the reason.

    A single rank plainly sends nothing, so its communication settings are not listed.
    """
    zero, ours, idle = config.zero_optimization, config.zeropp, {}
    if ours.offload_activations.device == "cpu" and not policy.activations_place.offloaded:
        idle["zeropp.offload_activations"] = (
            'ranks without a GPU keep their activations on the host anyway. Use "device": "nvme"'
        )
    if ours.init_on_device and not has_own_memory(policy.on_device.device_name):
        idle["zeropp.init_on_device"] = "there is no GPU"
    if ours.local_steps and not policy.local_steps:
        idle["zeropp.local_steps"] = "all ranks are one group. Set a smaller zeropp.shard_size"
    if policy.local_steps and not policy.sharding.hops:
        asked = {
            ZERO + "zero_quantized_gradients": zero.zero_quantized_gradients,
            ZERO + "zero_quantized_weights": zero.zero_quantized_weights,
            "zeropp.weight_delta_bits": ours.weight_delta_bits,
        }
        why = "with local steps each rank is a group"
        return idle | dict.fromkeys(filter(asked.get, asked), why)
    if not policy.sharding.hops:
        return idle
    crossing = {hop.crosses_nodes for hop in policy.sharding.hops}
    if (
        zero.zero_hpz_partition_size > 1
        and policy.sharding.working_depth == policy.sharding.shard_depth
    ):
        idle[ZERO + "zero_hpz_partition_size"] = "its one group is all the ranks. Use a smaller one"
    if ours.weight_delta_bits and not policy.publishing.delta:
        idle["zeropp.weight_delta_bits"] = (
            "deltas update a replica of the weights, and stage 3 has none on one node or in one "
            "hpZ group. Use stage 2, or a zero_hpz_partition_size between 1 and all the ranks"
        )
    if zero.zero_quantized_weights and policy.publishing.delta:
        idle[ZERO + "zero_quantized_weights"] = "zeropp.weight_delta_bits takes its place"
    inner_bits = zero.zero_quantized_gradients and "intra_node_bits" in ours.model_fields_set
    if inner_bits and crossing != {False, True}:
        idle["zeropp.intra_node_bits"] = (
            "it needs several nodes of several ranks. Here zeropp.gradient_bits covers every hop"
        )
    if ours.cross_node_every == "step" and policy.stage >= 2 and True not in crossing:
        idle["zeropp.cross_node_every"] = "gradients stay in one node"
    return idle | _idle_flat_settings(config, policy)


def _idle_flat_settings(config: Config, policy: Policy) -> dict[str, str]:
    ours, sharding = config.zeropp, policy.sharding
    if policy.device.type != "cuda" or len(sharding.hops) < 2:
        asked = (name for name in ("flat_collectives", "flat_bf16_sums") if getattr(ours, name))
        why = "it needs NCCL, and several nodes of several ranks"
        return {f"zeropp.{name}": why for name in asked}
    by_hops = (
        ours.flat_collectives is False
        or policy.local_steps
        or config.zero_optimization.zero_quantized_gradients
        or 0 < sharding.partial_depth < len(sharding.hops)
    )
    if ours.flat_bf16_sums and by_hops:
        return {"zeropp.flat_bf16_sums": "the other settings send gradients hop by hop"}
    if ours.flat_bf16_sums and (policy.wire_element or config.element) not in (None, BF16):
        return {"zeropp.flat_bf16_sums": "gradients do not travel in bf16"}
    return {}
