"""Finding out in `initialize` whether the kernels and the disks that training needs will serve."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable

from zeropp.comm.collective import Action, Collective
from zeropp.comm.mesh import Mesh
from zeropp.errors import ConfigError, RankError
from zeropp.ops import partition, quant, step
from zeropp.plan.bucket import Buffer
from zeropp.plan.policy import DiskSettings, Policy
from zeropp.state.disk import disk_for


def load_kernels(mesh: Mesh, policy: Policy, trains: bool) -> None:
    """Collective. Left to their first use, a missing compiler would show in mid-backward."""
    needed = [(partition.OP, policy.device), (partition.OP, policy.weights_place.device)]
    if trains:
        needed += [(quant.OP, policy.device), (step.OP, policy.optimizer_place.device)]

    def load() -> None:
        for op, device in dict.fromkeys(needed):
            op.load(device)

    _on_every_rank(mesh, Action.LOAD_KERNELS(), load)


def check_disks(mesh: Mesh, buffers: Iterable[Buffer], takes_over: bool) -> None:
    """Collective. Each folder must take a file, and have room for the `buffers` of a whole node.

    An engine that `takes_over` the weights from `zero.Init` or another engine gets their room too.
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


def _on_every_rank(mesh: Mesh, action: Collective, attempt: Callable[[], None]) -> None:
    what = Action.IN_INITIALIZE(action)
    try:
        attempt()
    except Exception as error:
        mesh.all_gather_object(what, str(error))
        raise
    for rank, failure in enumerate(mesh.all_gather_object(what, None)):
        if failure is not None:
            raise RankError(f"Rank {rank} could not {action}: {failure}")
