"""Where this rank's script is, as far as another thread can tell."""

import contextlib
import faulthandler
import fcntl
import os
import re
import sys
import threading
import traceback

import torch.distributed as dist

from zeropp import torch_private

_IN_TORCH_DISTRIBUTED = re.compile(r'/distributed_c10d\.py", line \d+ in (\w+)')
_MOST_BYTES = 1 << 18  # of all threads' stacks, as text


def _all_stacks() -> str:
    """faulthandler writes only to a descriptor. conda's Python has no `os.memfd_create`."""
    source, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # so a full pipe cuts the text short
    try:
        with contextlib.suppress(OSError):  # it then holds 64 KiB, or about 500 frames
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, _MOST_BYTES)
        faulthandler.dump_traceback(sink, all_threads=True)
        return os.read(source, _MOST_BYTES).decode()
    finally:
        os.close(source)
        os.close(sink)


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

    def call(self) -> str | None:
        """Return the name of the call of torch.distributed that the script is in.

        Python 3.11 can crash if it hands out the frames of a thread that is running, as one may be
        half destroyed. faulthandler only reads them.
        """
        stacks = _all_stacks()
        stack = stacks.partition(f"hread 0x{self._thread:016x} ")[2].partition("\n\n")[0]
        found = _IN_TORCH_DISTRIBUTED.search(stack)
        return found[1] if found else None

    def is_calling_on_all_ranks(self) -> bool:
        """Whether that call is on the default group. Ask only while the script is blocked in it."""
        innermost = sys._current_frames().get(self._thread)
        for frame, _ in traceback.walk_stack(innermost) if innermost else ():
            if frame.f_code.co_filename == dist.distributed_c10d.__file__:
                return frame.f_locals.get("group") in (None, self._group)
        return False
