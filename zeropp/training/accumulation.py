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
        self.micro_batches = config.gradient_accumulation_steps  # per optimizer step
        self.counted = 0  # micro-batches that `engine.step` has counted towards the next update
        self.uncounted_backward = False  # whether gradients have come since the last count
        self.manual_boundary: bool | None = None  # set by the script; overrides the count
        # Whether `loss.backward()` is divided by `micro_batches`, as `engine.backward` is.
        self.divides_plain_backward = True
        self.samples = 0  # this rank's samples in the counted micro-batches
        self._early_backwards = 0  # uncounted backwards that the script marked as no boundary
        self._backwards = 0  # all uncounted backwards
        self._managed = config.managed_gradient_accumulation
        self._own_backward = False  # whether `engine.backward` ran since the last count
        self._counted_own = False  # whether `engine.backward` ran in the last counted micro-batch
        self._drops_strays = False  # whether the script has dropped stray gradients before
        self._marked: list[Gradients] = []  # the sums that were copied before stray gradients came

    @property
    def at_boundary(self) -> bool:
        """Whether the current micro-batch is known to be the step's last."""
        if self.manual_boundary is not None:
            return self.manual_boundary
        return self._managed and self.counted + 1 >= self.micro_batches

    @property
    def update_is_due(self) -> bool:
        """Whether `engine.step` should update the weights.

        A script that counts micro-batches itself calls it only when it wants an update.
        """
        return self.at_boundary or not self._managed

    def begin_backward(self, sums: list[Gradients], own: bool) -> None:
        """Record a backward, and copy the `sums` first if its gradients are likely to be stray.

        `own` is true if the script called this engine's `backward`. See Note [Stray gradients].
        """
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
        """The number of micro-batches that the next `engine.step` stands for.

        Several backwards may belong to one micro-batch, as with two losses.
        """
        if not self._managed:
            return max(1, self._backwards)
        return max(1, self._early_backwards + (self._early_backwards < self._backwards))

    @property
    def has_strays(self) -> bool:
        return bool(self._marked)

    def drop_strays(self) -> bool:
        """For `zero_grad`: restore the sums of the counted micro-batches, and return True.

        Return False if the sums were not copied. The caller must then drop all the gradients.
        """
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
