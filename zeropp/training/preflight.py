"""Finding out in `initialize` whether the kernels that training needs will build and run."""

from zeropp.comm.mesh import Mesh
from zeropp.errors import RankError
from zeropp.ops import partition, quant, step
from zeropp.plan.policy import Policy


def load_kernels(mesh: Mesh, policy: Policy, trains: bool) -> None:
    """Collective. Left to their first use, a missing compiler would show in mid-backward."""
    needed = [(partition.OP, policy.device), (partition.OP, policy.weights_place.device)]
    if trains:
        needed += [(quant.OP, policy.device), (step.OP, policy.optimizer_place.device)]
    what = "load the kernels in initialize"
    try:
        for op, device in dict.fromkeys(needed):
            op.load(device)
    except Exception as error:
        mesh.all_gather_object(what, str(error))
        raise
    for rank, failure in enumerate(mesh.all_gather_object(what, None)):
        if failure is not None:
            raise RankError(f"Rank {rank} could not load zeropp's kernels: {failure}")
