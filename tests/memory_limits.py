"""Really running a rank out of memory, on either device, and doing what its report then says."""

import contextlib
import ctypes
import gc
import json
import mmap
import re
import resource
from pathlib import Path

import torch
from ranks import Ranks

from zeropp.estimate.shrinking import ANY_DRIVE, edited

MIB = 2**20
_M_MMAP_THRESHOLD = -3


@contextlib.contextmanager
def only(nbytes):
    """Let this rank allocate `nbytes` more. Use it in `on_new_ranks`."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        capacity = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + nbytes) / capacity
        )
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    data = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_DATA, (data + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def on_new_ranks(size, function, *args, **kwargs):
    """On these, nothing that another test left can be freed to make room."""
    ranks = Ranks(CUBLAS_WORKSPACE_CONFIG=":16:8")  # an H200's 64 MiB would dwarf these models
    try:
        return ranks.run(size, _freeing_at_once, function, *args, **kwargs)
    finally:
        ranks.stop()


def _freeing_at_once(function, *args, **kwargs):
    """glibc would keep freed tensors in its heap, where they count against the limit."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    return function(*args, **kwargs)


def advice(text):
    return re.findall(r"^  - (.*)", text, re.MULTILINE)


def edits_in(line, folder=ANY_DRIVE):
    found = re.findall(r'(?:[Ss]et|,) ([\w.]+) to ("[^"]*"|\d+|true|false)', line)
    removed = re.search(r"[Rr]emove ([\w., ]+):", line)
    edits = {key: json.loads(value.replace(ANY_DRIVE, str(folder))) for key, value in found}
    return edits | dict.fromkeys(removed[1].split(", ") if removed else ())


def followed(settings, line, folder=ANY_DRIVE):
    edits = edits_in(line, folder)
    assert edits, line
    return edited(settings, edits)


def held(text):
    """The report's table, in bytes."""
    rows = re.findall(r"^  (\w.*?) +([\d.]+) ([MG])iB$", text, re.MULTILINE)
    return {name: float(size) * MIB * (1024 if unit == "G" else 1) for name, size, unit in rows}
