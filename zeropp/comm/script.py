"""Where this rank's script is, as far as another thread can tell."""

import sys
import threading
import traceback

import torch.distributed as dist

from zeropp import torch_private

_TORCH_DISTRIBUTED = dist.distributed_c10d.__file__


class Script:
    def __init__(self, counts_sends: bool) -> None:
        """Call it on the script's thread. `counts_sends` is true of gloo, but not of NCCL."""
        self.counts_sends = counts_sends
        self._group, self._thread = dist.group.WORLD, threading.get_ident()

    @property
    def is_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def has_left(self) -> bool:
        """Whether the script has destroyed the default process group."""
        return dist.group.WORLD is not self._group

    def collectives(self) -> int:
        """How many the script has begun on the default process group, if its backend counts."""
        try:
            return torch_private.collectives_made(self._group)
        except RuntimeError:
            return 0

    def call(self) -> tuple[str, bool] | None:
        """Return the call of torch.distributed that the script is in, and if it is on all ranks."""
        innermost = sys._current_frames().get(self._thread)
        for frame, _ in traceback.walk_stack(innermost) if innermost else ():
            if frame.f_code.co_filename == _TORCH_DISTRIBUTED:
                return frame.f_code.co_name, frame.f_locals.get("group") in (None, self._group)
        return None
