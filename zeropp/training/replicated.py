"""With an `mpu`: checking that the parameters which all rows of the grid share stay equal.

Nothing carries them from one row to another. They stay equal only if they start so, and every row
then does the same arithmetic on them.
"""

from torch import nn

from zeropp import log
from zeropp.comm.collective import Action
from zeropp.comm.meshes import Meshes
from zeropp.config import Config
from zeropp.errors import ConfigError
from zeropp.plan.grid import Placement
from zeropp.plan.policy import EXACT, Policy
from zeropp.plan.units import plan_units
from zeropp.state.edits import checksum
from zeropp.training.model import ShardedModel


def check_layouts(module: nn.Module, config: Config, meshes: Meshes, policy: Policy) -> None:
    """A codec's errors depend on which rank owns a value, so the rows must have the same units."""
    grid, codecs = meshes.row.grid, {policy.publishing, *policy.reducing}
    if grid.model_size == 1 or codecs == {EXACT}:
        return
    sizes = [
        sum(grid.placement_of(param) is Placement.REPLICATED for param in unit.params)
        for unit in plan_units(module, config)
    ]
    layouts = meshes.column.all_gather_object(Action.COMPARE("layout"), [*filter(None, sizes)])
    if any(layout != layouts[0] for layout in layouts):
        raise ConfigError(
            "The model-parallel ranks have parts of different sizes, and so different units. With "
            "quantized gradients or weights, the parameters that they share would drift apart. Set "
            "zero_optimization.stage3_param_persistence_threshold to 0, or split the model evenly."
        )


def compare_values(model: ShardedModel) -> None:
    """Only a warning, since the script may be about to load a checkpoint. Collective."""
    if model.mesh.grid.model_size == 1:
        return
    own = {
        tuple(slot.name for slot in bucket.slots): checksum(bucket.shard())
        for bucket in model.buckets
        if bucket.trainable and bucket.plan.contents.placement is Placement.REPLICATED
    }
    what = Action.COMPARE("shared weight")
    rows = model.meshes.column.all_gather_object(what, own)
    differing = {names for row in rows for names in own if row.get(names, own[names]) != own[names]}
    if differing := model.mesh.all_reduce_object(what, differing, set.union):
        log.warn(
            f"Some of {list(min(differing))} differ among the model-parallel ranks, but are not "
            "marked as split. Build them from one seed, or set their model_parallel to True."
        )
