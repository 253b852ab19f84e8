import functools
import importlib.util

import pytest
import torch
from ops_targets import INSTRUCTION_SETS, LIBRARY, LIBRARY_TARGET

from zeropp.op_builder import OpBuilder

if LIBRARY:

    @functools.cache
    def load_instrumented(builder):
        spec = importlib.util.spec_from_file_location(builder.name, LIBRARY)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    OpBuilder.load = load_instrumented

TARGETS = [LIBRARY_TARGET] if LIBRARY else INSTRUCTION_SETS + ["cuda"] * torch.cuda.is_available()


def pytest_itemcollected(item):
    """A kernel is compiled anew for each target, dtype and width, so pairs would miss some."""
    item.add_marker("every_case")


@pytest.fixture(scope="module", params=TARGETS)
def device(request):
    """Runs a test on each instruction set and device that this machine has."""
    torch.set_num_threads(1)  # the tests of threads ask for their own
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cuda":
            yield torch.device("cuda", torch.cuda.current_device())
        else:
            patch.setenv("ZEROPP_ISA", request.param)  # the shim's build does not read it
            yield torch.device("cpu")
