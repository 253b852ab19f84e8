"""What the engine hands to this package, and its model's state dict sorted by where it lives."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from zeropp.checkpoint.packed_state import unwrap
from zeropp.checkpoint.stored import Kind
from zeropp.checkpoint.values import check_tensor
from zeropp.config import Config
from zeropp.errors import CheckpointError
from zeropp.optim.stepper import Stepper
from zeropp.params.one_model import only_listing
from zeropp.plan.layout import Slot
from zeropp.plan.packed import packed_names
from zeropp.state.parameter import is_absent
from zeropp.training.model import ShardedModel
from zeropp.training.progress import Progress
from zeropp.training.runtime import Runtime


@dataclass
class TrainingState:
    runtime: Runtime
    stepper: Stepper | None
    scheduler: Any
    progress: Progress
    config: Config

    @property
    def model(self) -> ShardedModel:
        """Its values may be touched only after `runtime.settled()`."""
        return self.runtime.model


class Inventory:
    """The entries of `module.state_dict()`, under the names that it gives them."""

    def __init__(self, model: ShardedModel, exclude_frozen: bool = False) -> None:
        self.kinds: dict[str, Kind] = {}  # every tensor, once
        self.aliases: dict[str, str] = {}
        self.sharded: dict[Slot, str] = {}
        self.unsharded: dict[str, Tensor] = {}  # buffers, mostly
        self.extra_state: dict[str, Any] = {}

        with only_listing():
            entries = unwrap(model.module.state_dict(keep_vars=True))
        listed = {id(value) for value in entries.values()}
        # The module as it is now: a script may have replaced or removed parts since `initialize`.
        for name, param in model.module.named_parameters():
            if param in model.homes and id(param) not in listed:  # hidden by a state dict hook
                entries[name] = param
        first_names: dict[int, str] = {}
        parts = packed_names(entries)
        for name, value in entries.items():
            if not isinstance(value, Tensor):
                self.extra_state[name] = value
                continue
            kind: Kind = "frozen" if name in parts else "buffer"
            home = None
            if isinstance(value, nn.Parameter):
                home = model.homes.get(value)
                trained = value.requires_grad or (home is not None and home.bucket.trainable)
                kind = "trained" if trained else "frozen"
            if exclude_frozen and kind == "frozen":
                continue
            if first_names.setdefault(id(value), name) != name:
                self.aliases[name] = first_names[id(value)]
                continue
            self.kinds[name] = kind
            if home is None:
                self.unsharded[name] = value.detach()
            else:
                self.sharded[home.slot] = name

    def check_readable(self) -> None:
        for slot, name in self.sharded.items():
            if slot.dtype:
                check_tensor(slot.param, name)
        if foreign := [name for name, tensor in self.unsharded.items() if is_absent(tensor)]:
            raise CheckpointError(
                f"{foreign[0]} was put into the model after zeropp.initialize, and its values are "
                "sharded by zero.Init or by another engine, which this one cannot save. Keep it "
                "outside the model, or put a copy.deepcopy of it there."
            )
