import os

import pytest
import torch

from zeropp.errors import UsageError
from zeropp.ops import instruction_set

# test_ops_instrumented.py runs this folder's tests again on builds that it names here.
INSTRUMENTED = os.environ.get("ZEROPP_TEST_BUILD")
TARGETS = ["portable", "avx2", "avx512", "cuda"]


@pytest.fixture(scope="module", params=[INSTRUMENTED] if INSTRUMENTED == "shim" else TARGETS)
def device(request):
    """Runs a test on each instruction set and device that this machine has."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cuda":
            if INSTRUMENTED or not torch.cuda.is_available():
                pytest.skip("needs a GPU")
            yield torch.device("cuda", torch.cuda.current_device())
            return
        if request.param != "shim":
            patch.setenv("ZEROPP_ISA", request.param)
            try:
                assert instruction_set() == request.param
            except UsageError:
                pytest.skip(f"this CPU has no {request.param}")
        yield torch.device("cpu")
