import functools
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from ranks import Ranks

if not all(map(find_spec, ["accelerate", "transformers", "peft"])):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def hf_ranks():
    """A pool apart from the other tests': opting in to zeropp cannot be undone."""
    pool = Ranks()
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def pair(hf_ranks):
    return SimpleNamespace(run=functools.partial(hf_ranks.run, 2))


@pytest.fixture(scope="session")
def alone(hf_ranks):
    return SimpleNamespace(run=functools.partial(hf_ranks.run, 1))


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    from hf_runs import make_pretrained

    folder = tmp_path_factory.mktemp("pretrained")
    make_pretrained(folder)
    return folder
