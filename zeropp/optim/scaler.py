"""Loss scaling, which keeps fp16 gradients from rounding to zero."""

from typing import Any

from zeropp.config import Config
from zeropp.errors import UsageError


class LossScaler:
    """Halves the scale after overflows, and doubles it after a window without one."""

    def __init__(self, config: Config) -> None:
        self._settings = settings = config.fp16
        self._needed = config.computes_in_fp16
        self.dynamic = self._needed and not settings.loss_scale
        self.cur_scale = 1.0
        if self._needed:
            self.cur_scale = float(settings.loss_scale or 2**settings.initial_scale_power)
        self._clean_steps = 0
        self._patience = settings.hysteresis  # overflows left before the scale is halved

    def update(self, overflow: bool) -> None:
        if not self.dynamic:
            return
        settings = self._settings
        self._clean_steps = 0 if overflow else self._clean_steps + 1
        if not overflow:
            window_over = self._clean_steps % settings.loss_scale_window == 0
            if window_over:
                self.cur_scale *= 2
            if window_over or settings.consecutive_hysteresis:
                self._patience = settings.hysteresis
        elif self._patience > 1:
            self._patience -= 1
        elif self.cur_scale > settings.min_loss_scale:
            self.cur_scale = max(self.cur_scale / 2, settings.min_loss_scale)
        else:
            raise UsageError(
                f"Gradients are not finite even at the lowest loss scale, {self.cur_scale:g}. "
                "Check the data and the learning rate, or train in bf16."
            )

    def carry_on_from(self, earlier: "LossScaler") -> None:
        """Take over an earlier engine's scale, so that no steps are skipped to find it again."""
        if earlier._settings == self._settings:
            self.load_state_dict(earlier.state_dict())

    def state_dict(self) -> dict[str, Any]:
        if not self.dynamic:
            return {}
        return {
            "cur_scale": self.cur_scale,
            "clean_steps": self._clean_steps,
            "cur_hysteresis": self._patience,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A fixed scale belongs to the config, so only a dynamic one carries over."""
        if self.dynamic:
            self.cur_scale = float(state.get("cur_scale", self.cur_scale))
            self._clean_steps = int(state.get("clean_steps", 0))
            self._patience = int(state.get("cur_hysteresis", self._patience))
