"""Counting micro-batches, to know which backward is the last of its step.

Note [Stray gradients]
In a GAN the generator's loss leaves gradients in the discriminator too, and the script drops them
with `zero_grad`. The micro-batches that the discriminator has counted must survive that, or it
would never reach an update. But when such gradients arrive, nothing says whether `zero_grad` or
`step` will follow. So the sums are copied first. The copy costs memory, and is made only if the
gradients are likely to be stray: the engine had its last counted micro-batch from its own
`backward`, or the script has dropped such gradients before.
"""

from zeropp import log
from zeropp.config import Config
from zeropp.state.gradients import Gradients


class Accumulation:
    def __init__(self, config: Config) -> None:
        self.micro_batches = config.gradient_accumulation_steps  # in each step
        self.counted = 0  # those that `engine.step` has counted towards the next update
        self.uncounted_backward = False  # whether one has begun since it last counted
        self.manual_boundary: bool | None = None  # the script's own word, which overrides the count
        self.divides_plain_backward = True  # by `micro_batches`, as `engine.backward` does
        self.samples = 0  # of one rank, in the counted micro-batches
        self._early_backwards = 0  # uncounted ones that the script said were not its step's last
        self._backwards = 0  # uncounted ones
        self._managed = config.managed_gradient_accumulation
        self._own_backward = False  # whether `engine.backward` is among the uncounted ones
        self._counted_own = False  # whether it was among those counted last
        self._drops_strays = False
        self._marked: list[Gradients] = []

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

    def begin_backward(self, sums: list[Gradients], own: bool) -> None:
        """It is `own` if it was asked of this engine. See Note [Stray gradients]."""
        expects_strays = self._counted_own or self._drops_strays
        if own:
            self._unmark()
        elif self.counted and not self.uncounted_backward and expects_strays:
            self._marked = sums
            for gradients in sums:
                gradients.mark()
        self._own_backward |= own
        self.uncounted_backward = True
        self._backwards += 1
        self._early_backwards += self.manual_boundary is False

    @property
    def uncounted_micro_batches(self) -> int:
        """Those that a `step` stands for. Several backwards may be of one, as for two losses."""
        if not self._managed:
            return max(1, self._backwards)
        return max(1, self._early_backwards + (self._early_backwards < self._backwards))

    @property
    def has_strays(self) -> bool:
        return bool(self._marked)

    def drop_strays(self) -> bool:
        """For `zero_grad`: go back to the counted micro-batches, or say that they must go too."""
        if self._marked:
            for gradients in self._marked:
                gradients.rewind()
            self._set_count(self.counted)
            return True
        if self.counted:
            self._drops_strays |= not self._own_backward
            log.warn_once(
                "zero_grad after a backward that no step followed has also dropped the "
                "micro-batches that were counted before it, so the step starts again. To keep "
                "them, freeze the model during that backward."
            )
        return False

    def count(self, samples: int) -> None:
        self.samples, self._counted_own = samples, self._own_backward
        self._set_count(self.counted + 1)

    def restart(self) -> None:
        self.samples = 0
        self._set_count(0)

    def _set_count(self, counted: int) -> None:
        self.counted, self.uncounted_backward, self._own_backward = counted, False, False
        self._backwards = self._early_backwards = 0
        self._unmark()

    def _unmark(self) -> None:
        for gradients in self._marked:
            gradients.unmark()
        self._marked = []
