import pytest
from two_hosts import two_hosts


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def sshd(booted):
    booted.serve_ssh()


@pytest.fixture
def hosts(booted):
    """Whatever a test leaves running on them is killed."""
    before = booted.processes()
    yield booted
    booted.kill_all_but(before)
