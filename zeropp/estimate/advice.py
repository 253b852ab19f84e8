"""The least intrusive settings that fit a cluster. docs/settings.md gives the order and why."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zeropp.errors import ConfigError
from zeropp.estimate.activations import Activations, Way
from zeropp.estimate.configs import Settings
from zeropp.estimate.tally import Estimate

LOCO = {"zero_quantized_gradients": True, "zeropp_loco_param": {"err_beta": 0.8, "reset_T": 1024}}


class Cluster(NamedTuple):
    nodes: int
    ranks_per_node: int
    link_gbps: float

    def link_seconds(self, found: Estimate) -> float:
        return 8 * self.ranks_per_node * found.bytes_across_nodes / (1e9 * self.link_gbps)


class Room(NamedTuple):
    """What the model's state must fit in, when activations are treated in one `way`."""

    device: float  # bytes a rank, with the activations
    host: float  # bytes a node
    nvme_path: str | None
    seconds: float  # a step's compute, behind which the link's time can hide
    activations: Activations
    way: Way | None = None  # None if the activations were not worked out
    tensors: int = 1  # the size of a tensor group

    @property
    def name(self) -> str:
        return (self.way or Way(tensors=self.tensors)).name

    def on_device(self, found: Estimate) -> int:
        return found.peak_on_device + self.activations.device

    def offloaded(self, place: str) -> int:
        return self.activations.offloaded if self.way and self.way.offload == place else 0


class Choice(NamedTuple):
    name: str
    settings: Settings
    lossy: bool
    found: Estimate


class Advice(NamedTuple):
    choice: Choice | None  # None if nothing fits
    room: Room
    passed_over: list[tuple[str, str]]  # the name of each, and what is wrong with it


def at_stage(number: int, zero: Settings | None = None, **ours: Any) -> Settings:
    settings = {"zero_optimization": {"stage": number, **(zero or {})}}
    return settings | ({"zeropp": ours} if ours else {})


def recommend(
    estimate: Callable[[Room, Settings], Estimate], cluster: Cluster, rooms: list[Room]
) -> Advice:
    """As little offload of the state as fits, in the first of the `rooms` where it does.

    With that, the first choice that the link keeps up with. `estimate` raises for settings that
    `initialize` would refuse.
    """
    passed_over: list[tuple[str, str]] = []
    for place, offload in _offloads(rooms[0].nvme_path):
        faults: list[tuple[str, str]] = []
        for room in rooms:
            choices, refused = [], []
            for name, settings, lossy in _choices(cluster, offload):
                try:
                    choices.append(Choice(name + place, settings, lossy, estimate(room, settings)))
                except ConfigError as error:  # such as local steps beside bf16 masters
                    refused.append((name + place, f"is refused. {' '.join(str(error).split())}"))
            best, latest = _choose(choices, cluster, room) if choices else (None, refused[:1])
            faults += [each for each in latest if each not in faults]
            if best:
                return Advice(best, room, passed_over + faults)
        passed_over += latest
    return Advice(None, rooms[-1], passed_over)


def _choose(
    choices: list[Choice], cluster: Cluster, room: Room
) -> tuple[Choice | None, list[tuple[str, str]]]:
    """Return the best that fits, and what is wrong with those before it or with the smallest."""
    if room.way or room.tensors > 1:
        choices = [each._replace(name=f"{each.name}; {room.name}") for each in choices]
    fitting = [each for each in choices if not _shortage(each.found, cluster, room)]
    if fitting:  # of equals `min` takes the first
        best = min(fitting, key=lambda c: max(cluster.link_seconds(c.found), room.seconds))
        faulty = choices[: choices.index(best)]
    else:
        best, faulty = None, sorted(choices, key=lambda each: each.found.peak_on_device)[:1]

    def fault(found: Estimate) -> str:
        slow = f"takes {cluster.link_seconds(found):.3g} s on the link"
        return _shortage(found, cluster, room) or slow

    return best, [(each.name, fault(each.found)) for each in faulty]


def _offloads(nvme_path: str | None) -> Iterator[tuple[str, Settings]]:
    cpu, nvme = {"device": "cpu"}, {"device": "nvme", "nvme_path": nvme_path}
    yield "", {}
    yield ", optimizer on the host", {"offload_optimizer": cpu}
    yield ", optimizer and weights on the host", {"offload_optimizer": cpu, "offload_param": cpu}
    if nvme_path:
        yield ", optimizer on NVMe", {"offload_optimizer": nvme}
        yield ", optimizer and weights on NVMe", {"offload_optimizer": nvme, "offload_param": nvme}
        # This frees the least, but is all the NVMe that an optimizer with no kernel can use.
        weights = {"offload_optimizer": cpu, "offload_param": nvme}
        yield ", optimizer on the host, weights on NVMe", weights


def _choices(cluster: Cluster, offload: Settings) -> Iterator[tuple[str, Settings, bool]]:
    """A name, the settings, and whether they change the arithmetic. The exact ones come first."""
    stages = (3,) if "offload_param" in offload else (2, 3)
    once = {"cross_node_every": "step"} if cluster.nodes > 1 < cluster.ranks_per_node else {}
    if not offload:
        yield "stage 1", at_stage(1), False
    if 2 in stages:
        yield "stage 2", at_stage(2, offload, **once), False
    if once:
        hpz = offload | {"zero_hpz_partition_size": cluster.ranks_per_node}
        yield "stage 3, shards in a node", at_stage(3, offload, shard_size="node"), False
        yield "stage 3, hpZ", at_stage(3, hpz, **once), False
    yield "stage 3", at_stage(3, offload), False
    if cluster.nodes == 1:
        return
    for stage in stages:
        deltas = at_stage(stage, offload | LOCO, weight_delta_bits=4, **once)
        yield f"stage {stage}, LoCo, deltas", deltas, True
    plain = {"zero_quantized_gradients": True, "zero_quantized_weights": True}
    yield "stage 3, quantized with no replica", at_stage(3, offload | plain), True
    if cluster.nodes == 2:  # more groups cost more loss
        for stage in stages:
            local = at_stage(stage, offload, local_steps={"every": 2, "bits": 1})
            yield f"stage {stage}, local steps", local, True


def _shortage(found: Estimate, cluster: Cluster, room: Room) -> str | None:
    if room.on_device(found) > room.device:
        return f"needs {room.on_device(found) / 1e9:.1f} GB of a device"
    if (host := cluster.ranks_per_node * (found.peak_on_host + room.offloaded("cpu"))) > room.host:
        return f"needs {host / 1e9:.1f} GB of a host"
    return None
