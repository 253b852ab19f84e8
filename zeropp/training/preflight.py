"""Finding out in `initialize` whether the kernels and the disks that training needs will serve."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable

from zeropp.comm.collective import Action, Collective
from zeropp.comm.mesh import Mesh
from zeropp.errors import ConfigError, RankError
from zeropp.ops import loss, partition, quant, step
from zeropp.plan.bucket import Buffer
from zeropp.plan.policy import DiskSettings, Policy
from zeropp.state.disk import disk_for


def load_kernels(mesh: Mesh, policy: Policy, trains: bool, tiles: bool) -> None:
    """Build and load the ops now, so that a missing compiler is not found mid-step. Collective."""
    needed = [(partition.OP, policy.device), (partition.OP, policy.weights_place.device)]
    if trains:
        needed += [(quant.OP, policy.device), (step.OP, policy.optimizer_place.device)]
    if tiles:
        needed.append((loss.OP, policy.device))

    def load() -> None:
        for op, device in dict.fromkeys(needed):
            op.load(device)

    _on_every_rank(mesh, Action.LOAD_KERNELS(), load)


def check_activations_disk(mesh: Mesh, policy: Policy) -> None:
    """Check that the folder is writable. The room that it needs is not known yet. Collective."""
    if settings := policy.activations_place.disk:
        _on_every_rank(mesh, Action.USE_NVME(), lambda: disk_for(settings))


def check_disks(mesh: Mesh, buffers: Iterable[Buffer], takes_over: bool) -> None:
    """Check that each NVMe folder is writable and has room for a node's `buffers`. Collective.

    If the engine `takes_over` weights from `zero.Init` or another engine, their space is reused.
    """
    planned = Counter[DiskSettings]()
    for buffer in buffers:
        if buffer.place.disk:
            planned[buffer.place.disk] += buffer.nbytes

    def check() -> None:
        needed = Counter[int]()  # by file system
        for settings, own in planned.items():
            reserved, folder = disk_for(settings).bytes_reserved, settings.folder
            device = os.stat(folder).st_dev
            needed[device] += (own - reserved * takes_over) * mesh.world.ranks_per_node
            if needed[device] > (free := shutil.disk_usage(folder).free):
                raise ConfigError(
                    f"nvme_path {folder} has {free / 1e9:.3g} GB free, and this node's ranks need "
                    f"{needed[device] / 1e9:.3g} GB. Make room there, or offload less."
                )

    _on_every_rank(mesh, Action.USE_NVME(), check)


def _on_every_rank(mesh: Mesh, action: Collective, attempt: Callable[[], object]) -> None:
    """Run `attempt`, and raise on every rank if it fails on any."""
    what = Action.IN_INITIALIZE(action)
    try:
        attempt()
    except Exception as error:
        mesh.all_gather_object(what, str(error))
        raise
    for rank, failure in enumerate(mesh.all_gather_object(what, None)):
        if failure is not None:
            raise RankError(f"Rank {rank} could not {action}: {failure}")
