"""Gives the host memory that we have freed back to the system.

Note [The C heap]
glibc serves blocks of up to 32 MB from its heap, and keeps their pages when they are freed. It
often cannot reuse them either: torch asks for aligned blocks, which do not fit the hole that an
equal block left between two small objects. So code that passes over a model one layer at a time
ends with the whole model resident, although it never held more than a layer.

Such code calls `limit_growth` for each layer, and `trim` at its end. Lowering glibc's threshold
instead would make every tensor of the user's process pay for fresh pages, for good.
"""

import ctypes
import mmap

_SLACK = 16 << 20  # the growth that is not worth a walk over the heap
_libc = ctypes.CDLL(None)
_lowest = 0  # the least resident size seen since the last trim


def resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) * mmap.PAGESIZE


def trim() -> None:
    global _lowest  # noqa: PLW0603 (the heap belongs to the process)
    _libc.malloc_trim(0)
    _lowest = resident_bytes()


def limit_growth() -> None:
    """Trim the heap, but only if the process has grown: else freed memory is being reused."""
    global _lowest  # noqa: PLW0603
    resident = resident_bytes()
    _lowest = min(_lowest, resident)
    if resident > _lowest + _SLACK:
        trim()
