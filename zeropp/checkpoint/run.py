"""The small state of a run: counters, learning rates, the scheduler and the loss scale."""

from typing import Any

from zeropp import log
from zeropp.checkpoint.scheduler_state import with_state_dict
from zeropp.checkpoint.state import TrainingState
from zeropp.checkpoint.stored import Checkpoint, reading
from zeropp.errors import CheckpointError
from zeropp.optim.group_rates import set_rates
from zeropp.optim.stepper import Stepper

# How a step is computed on this machine is not the checkpoint's to say.
_NOT_RESTORED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_RATES = {"lr", "initial_lr"}


class SavedRun:
    """Reads and checks when made, and changes nothing before `restore`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        state: TrainingState,
        optimizer: bool,
        scheduler: bool,
        own: dict[str, Any] | None = None,
    ) -> None:
        """With local steps a group has its `own`, as it may have skipped other steps."""
        self._state, self._folder = state, checkpoint.folder
        self._live_scheduler = with_state_dict(state.scheduler)
        with reading(checkpoint.folder):
            run = own or checkpoint.records["run"]()
            self._progress = {key: int(value) for key, value in run["progress"].items()}
            saved = run.get("optimizer") or {}
            self._groups, self._scaler = saved.get("groups") or [], saved.get("scaler")
            self._scheduler: Any = run.get("scheduler")
            self.optimizer = optimizer and self._has("optimizer", bool(saved))
            scheduled = hasattr(self._live_scheduler, "load_state_dict")
            self.scheduler = scheduler and scheduled and self._has("scheduler", self._scheduler)
            # The rates belong to the scheduler, if there is one.
            self._rates = self.scheduler if state.scheduler is not None else self.optimizer
            if self.optimizer and state.stepper:
                keys = {key for own in checkpoint.moments().values() for key in own}
                self._check_kind(state.stepper, keys)
            if self.scheduler:
                self._check_scheduler()
            self._pairs = self._pair_groups() if self.optimizer or self.scheduler else []

    def _has(self, part: str, saved: Any) -> bool:
        if saved is None or saved is False:
            log.warn(f"{self._folder} holds no {part} state, so the {part} stays as it is.")
            return False
        return True

    def _check_kind(self, live: Stepper, saved_keys: set[str]) -> None:
        """Any two optimizers with the same state and the same numeric settings can trade places."""
        first, *others = live.updaters.values()
        defaults, keys = live.client.defaults, None if others else first.state_keys
        numeric = {k for k, v in defaults.items() if type(v) in (int, float, tuple, list)}
        numeric &= live.client.param_groups[0].keys()  # a wrapper's are not in the groups
        if keys and saved_keys and saved_keys != {*keys}:
            cause = f"it holds {sorted(saved_keys)}, not {sorted(keys)}"
        elif self._groups and (lacking := numeric - self._groups[0].keys()):
            cause = f"it has no {sorted(lacking)}"
        else:
            return
        raise CheckpointError(
            f"{self._folder} is of another optimizer: {cause}. "
            "Pass load_optimizer_states=False to start a new optimizer from these weights."
        )

    def _check_scheduler(self) -> None:
        saved, live = self._scheduler, self._live_scheduler.state_dict()
        if isinstance(live, dict) and live and not live.keys() & saved.keys():
            raise CheckpointError(
                f"{self._folder} is of another scheduler: it holds {list(saved)}, and this one "
                f"keeps {list(live)}. Pass load_lr_scheduler_states=False."
            )

    def _pair_groups(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        saved, live = (
            self._groups,
            self._state.stepper.client.param_groups if self._state.stepper else [],
        )
        if len(saved) != len(live):  # DeepSpeed drops empty groups
            saved, live = ([group for group in side if group["params"]] for side in (saved, live))
        if saved and live and len(saved) != len(live):
            raise CheckpointError(
                f"{self._folder} has {len(saved)} optimizer groups, and this optimizer has "
                f"{len(live)}. Pass load_module_only=True to load the weights alone."
            )
        return [(ours, dict(theirs)) for ours, theirs in zip(live, saved)]

    def restore(self, counters: bool) -> None:
        state = self._state
        if self.scheduler:
            self._live_scheduler.load_state_dict(self._scheduler)
        for live, saved in self._pairs:
            for key in saved.keys() - _NOT_RESTORED - {"lr"}:
                if self._rates if key in _RATES else self.optimizer:
                    live[key] = saved[key]
        if self._rates:
            set_rates((live, saved["lr"]) for live, saved in self._pairs if "lr" in saved)
        if state.stepper is not None and self.optimizer and self._scaler:
            state.stepper.scaler.load_state_dict(self._scaler)
        if counters:
            for key in vars(state.progress):
                setattr(state.progress, key, self._progress.get(key, 0))
            if "micro_steps" not in self._progress:  # DeepSpeed does not save it
                accumulation = state.config.gradient_accumulation_steps
                state.progress.micro_steps = state.progress.global_steps * accumulation
