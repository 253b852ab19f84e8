"""Checkpoints of Lightning's Trainer, holding what they hold under DDP.

Note [The state dict that hooks see]
The strategy drops `checkpoint["state_dict"]`, as the engine saves the weights. But hooks read that
entry when loading, and may replace it when saving: `WeightAveraging` puts the average there. So
whatever they changed in it is kept in the client state, and a load puts the entry together again
from that and the module's own weights, which are not copied.
"""

import copy
import functools
import sys
from collections import OrderedDict
from typing import Any

from zeropp import log
from zeropp.checkpoint import values
from zeropp.errors import CheckpointError
from zeropp.integrations.wrapping import wrap
from zeropp.params.one_model import only_listing

_HYPERPARAMETERS = "hyper_parameters", "datamodule_hyper_parameters"
_CHANGED = "zeropp_state_dict"  # every key of "state_dict", with None for the module's own value
_HANDED_OUT = "_zeropp_handed_out"  # on the strategy: the state dict as it was before any hook


def apply(package: str) -> None:
    strategy = sys.modules[f"{package}.strategies.deepspeed"].DeepSpeedStrategy
    wrap(strategy, "optimizer_state", lambda *_: {})  # the strategy drops it from the checkpoint
    wrap(strategy, "lightning_module_state_dict", _hand_out)
    wrap(strategy, "save_checkpoint", _save)
    wrap(strategy, "load_checkpoint", _load)
    wrap(strategy, "load_model_state_dict", _load_changed_weights)
    averaging = sys.modules[f"{package}.callbacks"].StochasticWeightAveraging
    wrap(averaging, "setup", functools.partial(_allow_averaging, strategy))


def _hand_out(original: Any, strategy: Any) -> Any:
    with only_listing():  # a save or a load must leave each group of local steps its own weights
        state_dict = original(strategy)
    vars(strategy)[_HANDED_OUT] = dict(state_dict)
    return state_dict


def _changes(strategy: Any, checkpoint: Any) -> dict[str, Any] | None:
    """What hooks have made of the state dict that was last handed out, if they changed it."""
    own, now = vars(strategy).pop(_HANDED_OUT, None), checkpoint.get("state_dict")
    if own is None or now is None:
        return None
    changes = {key: None if value is own.get(key) else value for key, value in now.items()}
    unchanged = changes.keys() == own.keys() and all(each is None for each in changes.values())
    return None if unchanged else changes


def _save(original: Any, strategy: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    names = checkpoint.keys() & _HYPERPARAMETERS
    checkpoint = checkpoint | {name: _without_code(checkpoint[name]) for name in sorted(names)}
    if (changes := _changes(strategy, checkpoint)) is not None:
        checkpoint[_CHANGED] = changes
    original(strategy, checkpoint, *args, **kwargs)


def _load(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    checkpoint = original(strategy, *args, **kwargs)
    if "state_dict" in checkpoint:  # a single file, which the strategy loads itself
        return checkpoint
    state_dict = checkpoint["state_dict"] = strategy.lightning_module_state_dict()
    if (changes := checkpoint.pop(_CHANGED, None)) is not None:
        own = dict(state_dict)
        state_dict.clear()  # it keeps its `_metadata`
        for key, value in changes.items():
            if value is not None or key in own:
                state_dict[key] = own[key] if value is None else value
    return checkpoint


def _load_changed_weights(
    original: Any, strategy: Any, checkpoint: Any, *args: Any, **kwargs: Any
) -> None:
    """The engine has loaded the others, and checked their names."""
    original(strategy, checkpoint, *args, **kwargs)
    changes = _changes(strategy, checkpoint) or {}
    changed: Any = OrderedDict(pair for pair in changes.items() if pair[1] is not None)
    if changed:
        changed._metadata = getattr(checkpoint["state_dict"], "_metadata", None)
        strategy.lightning_module.load_state_dict(changed, strict=False)


def _allow_averaging(
    strategy: type, original: Any, callback: Any, trainer: Any, pl_module: Any, stage: str
) -> None:
    """The callback refuses sharded models, since it copies one and reads its weights. Ours can."""
    if isinstance(trainer.strategy, strategy):
        callback._average_model = copy.deepcopy(pl_module)
    else:
        original(callback, trainer, pl_module, stage)


def _without_code(hyperparameters: Any) -> Any:
    """Lightning saves all of a constructor's arguments, though resuming needs none of them."""
    if type(hyperparameters) is not dict:
        return hyperparameters
    kept = {}
    for name, value in hyperparameters.items():
        try:
            values.encode(value, name)
            kept[name] = value
        except CheckpointError as error:
            log.warn_once(
                f"Checkpoints leave out the hyperparameter {name}. Pass it to "
                f"load_from_checkpoint, and name it in save_hyperparameters(ignore=...). {error}"
            )
    return kept
