"""Where the ops' tests run, and how many cases they draw."""

import os
import re
from pathlib import Path

import pytest
from hypothesis import settings

# test_ops_instrumented.py runs these tests again, on the library and target that it names here.
LIBRARY = os.environ.get("ZEROPP_TEST_LIBRARY")
LIBRARY_TARGET = os.environ.get("ZEROPP_TEST_TARGET")

_NEEDS = {
    "portable": set(),
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
}
_FLAGS = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
INSTRUCTION_SETS = [name for name, needs in _NEEDS.items() if needs <= _FLAGS]

seeded = settings(max_examples=8 if LIBRARY else 25, derandomize=True, deadline=None, database=None)
statistical = pytest.mark.skipif(bool(LIBRARY), reason="follows from the bytes, and is slow here")
