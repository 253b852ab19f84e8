"""What Lightning's Trainer leaves unsaid to the engine, and does or saves that it cannot bear."""

import functools
from typing import Any

from torch import nn

from zeropp import log
from zeropp.checkpoint import values
from zeropp.errors import CheckpointError

_HYPERPARAMETERS = "hyper_parameters", "datamodule_hyper_parameters"


def optimizing_trainer(module: nn.Module) -> Any:
    """The Trainer that calls backward for `module`, if any. It has divided the loss by then."""
    trainer = getattr(module, "_trainer", None)
    return trainer if getattr(module, "automatic_optimization", False) else None


def keep_on_device(module: nn.Module) -> None:
    """After each call a Trainer moves its module to the CPU, which a sharded one cannot bear."""
    if strategy := getattr(getattr(module, "_trainer", None), "strategy", None):
        _spare_module_in_teardown(strategy.__class__)


@functools.cache
def _spare_module_in_teardown(strategy: Any) -> None:
    original = strategy.teardown

    def teardown(self: Any) -> None:
        module = self.lightning_module
        vars(module)["cpu"] = lambda: module
        try:
            original(self)
        finally:
            vars(module).pop("cpu", None)

    strategy.teardown = teardown


def step_schedulers_if_short(trainer: Any) -> None:
    """After an update. Lightning does not expect one at the end of an epoch's odd batches."""
    batches = trainer.fit_loop.epoch_loop.batch_idx + 1
    for each in trainer.lr_scheduler_configs if batches % trainer.accumulate_grad_batches else ():
        if each.interval == "step" and not (each.reduce_on_plateau or batches % each.frequency):
            trainer.lightning_module.lr_scheduler_step(each.scheduler, None)


def loadable(client_state: Any) -> Any:
    if not client_state or "pytorch-lightning_version" not in client_state:
        return client_state
    names = client_state.keys() & _HYPERPARAMETERS
    return client_state | {name: _plain_only(client_state[name]) for name in names}


def _plain_only(hyperparameters: Any) -> Any:
    """Lightning saves all of a constructor's arguments, though resuming needs none of them."""
    if type(hyperparameters) is not dict:
        return hyperparameters
    kept = {}
    for name, value in hyperparameters.items():
        try:
            values.encode(value, name)
            kept[name] = value
        except CheckpointError:
            log.warn_once(
                f"Checkpoints leave out the hyperparameter {name}, as loading a "
                f"{type(value).__name__} would run code. Pass it to load_from_checkpoint, and "
                "name it in save_hyperparameters(ignore=...)."
            )
    return kept
