import itertools
import os
from pathlib import Path

import pytest
import torch
from ranks import Ranks

# No test uses the network. On CUDA, transformers would otherwise fetch kernels from its hub.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")


def pytest_configure(config):
    """A bare `pytest` is the quick suite. Naming files or marks runs the slow ones too."""
    if config.args_source is not config.ArgsSource.ARGS and not config.option.markexpr:
        config.option.markexpr = "not slow"


@pytest.hookimpl(tryfirst=True)  # before the marks select
def pytest_collection_modifyitems(items):
    """Of a sweep on ranks, only the first and the last case are quick."""
    quick = [
        item
        for item in items
        if "ranks" in item.fixturenames and not item.get_closest_marker("slow")
    ]
    for _, cases in itertools.groupby(quick, key=lambda item: item.function):
        for case in list(cases)[1:-1]:
            case.add_marker("slow")


@pytest.fixture(scope="session")
def ranks():
    torch.set_num_threads(1)  # idle OpenMP threads spin, on cores that the ranks need
    pool = Ranks()
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def shared():
    """Real configs and text, which are not ours to ship."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the folder of real inputs is not beside this checkout")
    return folder
