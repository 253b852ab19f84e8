"""What ranks agree on before they communicate, and the words for it in errors.

Ranks exchange only the name of an `Action` and its subjects, such as a unit's name. So the words
may change freely, and a rank can tell from a peer's message what that peer wants.
"""

import enum
import json
from typing import Any, NamedTuple


class Collective(NamedTuple):
    action: "Action"
    subjects: tuple[Any, ...]  # names, numbers, or other collectives

    def __str__(self) -> str:
        return str(self.action.value.format(*self.subjects))

    def encode(self) -> bytes:
        return json.dumps(self._as_dict()).encode()

    def _as_dict(self) -> dict[str, list[Any]]:
        subjects = [s._as_dict() if isinstance(s, Collective) else s for s in self.subjects]
        return {self.action.name: subjects}

    @staticmethod
    def decode(message: bytes) -> "Collective":
        def build(entry: dict[str, list[Any]]) -> Collective:
            ((name, subjects),) = entry.items()
            return Action[name](*subjects)

        decoded: Collective = json.loads(message, object_hook=build)
        return decoded


@enum.unique
class Action(enum.Enum):
    """Each value completes "waiting to ...", once the subjects have taken the places of {}."""

    def __call__(self, *subjects: Any) -> Collective:
        return Collective(self, subjects)

    # Starting
    COMPARE_GROUPS = "compare the groups of ranks"
    CONNECT = "connect nodes of {} ranks"
    CONNECT_GROUP = "connect the ranks of each group"
    OPEN_LINK = "open another link"
    CONNECT_COUNTERPARTS = "connect the groups"
    READ_CONFIG = "read the config in initialize"
    FIND_ENGINES = "look for earlier engines in initialize"
    COMPARE = "compare the {}s in initialize"
    SHARE = "share {}"
    SHARE_INITIAL = "share the initial weights of {}"
    JOIN_FORWARD = "run {} with the tensor group"
    COMPARE_BATCHES = "compare the tensor group's inputs to {}"
    COMPARE_OPTIMIZERS = "compare the optimizers"
    START_MONITORS = "start the monitors"
    LOAD_KERNELS = "load zeropp's kernels"
    USE_NVME = "use nvme_path"
    IN_INITIALIZE = "{} in initialize"
    SHARD = "shard {}"
    OVERWRITE = "set {} of shape {}"
    GATHER_BUILT = "gather {} of shape {}"
    GATHER_LOADED = "gather {}"

    # Forward and backward
    GATHER = "gather the weights of {}"
    GATHER_FOR = "gather the weights of {} for {}"
    PREFETCH = "gather the weights of {}, ahead of the {} of {}"
    AGAIN = "gather the weights of {} again"
    AFTER_STEP = "{}, after a step"
    START_PASS = "start {}"
    MOVE = "{}, as move {} of {}"
    LEARN_ROUTINE = "compare the paths that the ranks took"
    GENERATE = "generate a token"
    REDUCE = "reduce the gradients of {}"
    INSIDE_NODE = "{} inside the node"
    FINISH_BACKWARD = "finish a backward"
    FINISH_LAST_BACKWARD = "finish the step's last backward"
    ORDER_REDUCTIONS = "order the reductions"

    # Sequence parallelism
    SHARE_BATCH = "take the next batch from the sequence group's loader"
    JOIN_SLICES = "start a forward on the sequence group's slices"
    LEAVE_SLICES = "finish a forward on the sequence group's slices"
    TO_HEADS = "trade tokens for heads in {}"
    TO_TOKENS = "trade heads for tokens in {}"
    SUM_SLICES = "sum {} over the sequence group"
    IN_BACKWARD = "{}, in backward"

    # Expert parallelism
    COUNT_TOKENS = "enter {} with the rest of the expert group"
    TO_EXPERTS = "send tokens to {} (hop {})"
    FROM_EXPERTS = "return tokens from {} (hop {})"
    SHARE_EDGES = "share the edges of {}"
    SPLIT_GRADIENT = "give each rank its experts' gradient in {}"

    # The step
    FIND_INF = "look for Inf in the gradients"
    CLIP = "clip the gradients"
    STEP = "step the optimizer"
    FIND_NORM = "find the gradient's norm"
    COMPARE_STATE = "compare the optimizer's state"
    SHARE_STATE = "share the optimizer's state of {}"
    COMPARE_OWNERS = "compare the weights with {}'s copies"
    WEIGHTS_TO_OWNERS = "send the weights to {}"
    GRADIENTS_TO_OWNERS = "send the gradients to {}"
    WEIGHTS_FROM_OWNERS = "return {}'s weights"
    OVERLAP = "overlap the step"
    COMPARE_TIMES = "compare the ranks' times, for wall_clock_breakdown"
    PUBLISH = "share the updated weights of {}"
    AFTER_EDIT = "{} after an edit"

    # Local steps
    TRADE = "trade {}'s weights of step {}"
    COMPARE_FROZEN = "compare the groups' frozen weights"
    AVERAGE_BUCKET = "average the weights of {}"
    AVERAGE = "average the groups' weights, as a state_dict or an export does with local steps"

    # A script's reads and edits
    READ_BUCKET = "read the parameters of {}"
    SET_BUCKET = "set the parameters of {}"
    READ = "read {}"
    READ_SOME = "read the parameters of {} ({})"
    AND_MORE = "{} and {} more"
    CHECKSUMMED = "{}, list {:08x}"
    EDIT = "edit {}"
    IN_DTYPE = "{} (dtype={})"
    PIN = "{} for GatheredParameters"
    SETTLE = "sum the gradients so far, to read them"
    KEEP = "keep the tensors computed from gradients or state, list {:08x}"
    DROP = "drop {}"
    SUMMARIZE = "find the {} of {}"
    TENSOR_OF = "the {} of {}"
    READ_STATE = "read the optimizer's state"
    UNPIN = "finish with the gathered parameters of {}"
    SHARE_EDITS = "share the edits of {}"
    LEAVE_GATHERED = "leave GatheredParameters"
    ITERATE = "iterate over the model's weights (dtype={}, exclude_frozen_parameters={})"

    # Checkpoints and exports
    SAVE = "save a checkpoint"
    PREPARE_SAVE = "prepare a checkpoint"
    COPY_STATE = "copy the state for a checkpoint"
    SHARE_BUFFERS = "share the buffers for a checkpoint"
    LAY_OUT = "lay out a checkpoint"
    CHOOSE_GARBAGE = "choose what to delete"
    DELETE_GARBAGE = "delete older checkpoints"
    FINISH_SAVE = "finish a checkpoint"
    CHECK_SAVE = "check a checkpoint"
    WRITE_SAVE = "write a checkpoint"
    COMMIT_SAVE = "commit a checkpoint"
    WITHDRAW_SAVE = "withdraw a checkpoint"
    GIVE_UP_SAVE = "give up a checkpoint"
    PUBLISH_SAVE = "publish a checkpoint"
    COPY_SAVE = "copy a checkpoint"
    LOOK_AT_SAVE = "look at a checkpoint"
    LOAD = "load a checkpoint"
    CHOOSE_CHECKPOINT = "choose a checkpoint"
    LOOK_AT_OPTIMIZER = "look at a checkpoint's optimizer"
    VERIFY_GROUPS = "verify a checkpoint's groups"
    VERIFY = "verify a checkpoint"
    SHARE_CLIENT_STATE = "share the client state"
    FINISH_LOAD = "finish loading a checkpoint"
    RESTORE_REPLICAS = "restore the replicas of the weights"
    GATHER_MODEL = "gather the model's weights"
    EXPORT = "save the model's weights"
    FINISH_EXPORT = "finish saving the model's weights"

    # Used by comm/ itself
    BROADCAST = "{} ({} values from rank {})"
    AFTER_FAILURES = "{}, after {} failed transfers"
    SCRIPTS_OWN = "finish torch.distributed.{}"
    START = "start"
    ON_MESH = "{} (mesh {}, after {} failed transfers)"
    END = "end the script"
    STOP = "stop, as {}"
