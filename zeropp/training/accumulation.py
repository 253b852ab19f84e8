"""Counting micro-batches, to know which backward is the last of its step."""

from zeropp.config import Config


class Accumulation:
    def __init__(self, config: Config) -> None:
        self.micro_batches = config.gradient_accumulation_steps  # in each step
        self.counted = 0  # those that `engine.step` has counted towards the next update
        self.uncounted_backward = False  # whether one has begun since it last counted
        self.manual_boundary: bool | None = None  # the script's own word, which overrides the count
        self._managed = config.managed_gradient_accumulation

    @property
    def at_boundary(self) -> bool:
        """Whether the current micro-batch is known to be the step's last."""
        if self.manual_boundary is not None:
            return self.manual_boundary
        return self._managed and self.counted + 1 >= self.micro_batches

    @property
    def update_is_due(self) -> bool:
        """A script that counts for itself calls `engine.step` only when it wants an update."""
        return self.at_boundary or not self._managed

    def count(self) -> None:
        self.counted, self.uncounted_backward = self.counted + 1, False

    def restart(self) -> None:
        self.counted, self.uncounted_backward = 0, False
