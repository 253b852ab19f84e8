"""Why a rank ran out of memory: what it holds and what would help, added to torch's error."""

from zeropp.monitor.memory.job import Job
from zeropp.monitor.memory.watch import explains, watch_memory

__all__ = ["Job", "explains", "watch_memory"]
