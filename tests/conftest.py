import functools
import inspect
import os
import re
from pathlib import Path

import hypothesis
import pytest
import sweeps
import torch
from ranks import Ranks, freeze_imports

# No test uses the network. On CUDA, transformers would otherwise fetch kernels from its hub.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")

# No test has a bound on time, as others may be using the cores.
hypothesis.settings.register_profile(
    "untimed",
    hypothesis.settings.default,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("untimed")


def pytest_addoption(pluginmanager):
    pluginmanager.register(sweeps)


def pytest_configure(config):
    """A bare `pytest` is the quick suite. Naming files or marks runs the slow ones too."""
    if config.args_source is not config.ArgsSource.ARGS and not config.option.markexpr:
        config.option.markexpr = "not slow"


@functools.cache
def ends_its_ranks(module_or_test):
    """Whether the pool is stopped, on purpose or by a failure. A wrong guess only costs time."""
    return bool(re.search(r"ranks\.(stop|attempt)\(|xfail", inspect.getsource(module_or_test)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Tests that end their ranks go last: among the files, and inside each file.

    New ranks take seconds to import transformers, bitsandbytes or torchao again. In this order one
    pool serves all other tests, and no file is split, which would set its fixtures up twice.
    """
    files = sweeps.grouped(items, lambda item: item.module)
    files.sort(key=lambda tests: ends_its_ranks(tests[0].module))
    items[:] = [
        test
        for tests in files
        for test in sorted(tests, key=lambda test: ends_its_ranks(test.function))
    ]
    freeze_imports()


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
