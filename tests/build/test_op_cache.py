"""Compiling on first use: the cache's key, races, kills, damage and missing tools."""

import errno
import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
from tiny_op import isolated_project

from zeropp.errors import ZeroppError
from zeropp.op_builder import BuildError, cache

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent

# Forks after importing torch, which takes far longer than the build does.
LOAD_IN_PROCESSES = """
import os, sys, torch
from tiny_op import Project

folder, count = sys.argv[1], int(sys.argv[2])
for _ in range(count - 1):
    if os.fork() == 0:
        break
os.write(1, b"%d " % Project(folder).builder().load().answer)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = isolated_project(tmp_path, monkeypatch)
    monkeypatch.setenv("CXX", str(project.compiler))
    return project


@pytest.fixture
def log(caplog):
    cache.logger.addHandler(caplog.handler)
    with caplog.at_level(logging.WARNING, logger="zeropp"):
        yield caplog
    cache.logger.removeHandler(caplog.handler)


def start_loading(project, processes, **environment):
    path = os.pathsep.join([str(HERE), *sys.path])
    return subprocess.Popen(
        [sys.executable, "-c", LOAD_IN_PROCESSES, str(project.folder), str(processes)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        text=True,
    )


def test_builds_once_and_says_so(project, log):
    assert project.builder().status()[0] == "buildable"
    assert project.links() == 0
    assert project.builder().load().answer == 42
    assert f"Building tiny into {project.cache}" in log.text
    log.clear()
    assert project.builder().status()[0] == "cached"
    assert project.builder().load().answer == 42
    assert (project.links(), log.text) == (1, "")


def test_a_changed_header_source_flag_or_compiler_rebuilds(project, monkeypatch):
    assert project.builder().load().answer == 42
    (project.csrc / "answer.h").write_text("#define ANSWER 50\n")
    assert project.builder().load().answer == 52
    (project.csrc / "extra.cpp").write_text("int extra() { return 2 * EXTRA; }\n")
    assert project.builder().load().answer == 54
    assert project.builder(extra=3).load().answer == 56
    monkeypatch.setenv("CXX", f"{project.compiler} -g")
    assert project.builder().status()[0] == "buildable"


def test_touching_a_file_or_editing_another_op_keeps_the_build(project):
    project.builder().load()
    os.utime(project.csrc / "answer.h", (0, 0))
    (project.csrc / "extra.cu").write_text("// of another op\n")
    assert project.builder().status()[0] == "cached"


def test_eight_processes_on_an_empty_cache_build_once(project):
    output, _ = start_loading(project, 8).communicate()
    assert output.split() == ["42"] * 8
    assert project.links() == 1


def test_a_killed_build_delays_nobody(project):
    stall = project.folder / "stall"
    stall.touch()
    victim = start_loading(project, 1, STALL="1")
    try:
        while not list(project.cache.glob(".*.tmp*/op.so")):
            assert victim.poll() is None
            time.sleep(0.02)
        victim.send_signal(signal.SIGKILL)
        victim.wait()
        # Its Ninja and linker live on, stalled, so waiting for anything of theirs would hang.
        assert project.builder().load().answer == 42
    finally:
        stall.unlink()
        victim.kill()
        victim.stdout.close()
    assert not list(project.cache.glob(".*.tmp*"))


def test_nodes_whose_locks_are_their_own_keep_each_others_work(project, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as it is across nodes
    folder, key = cache.writable_folder(), project.builder()._key()
    forgotten = folder / f".{key}.tmp-of-a-node-that-died"
    forgotten.mkdir()
    os.utime(forgotten, (0, 0))
    with cache.workspace(folder, key) as slow_nodes:
        (slow_nodes / "op.so").write_text("the same op, in other bytes")
        monkeypatch.setattr(socket, "gethostname", lambda: "a faster node")
        first = project.builder().build(folder)
        loaded = first.library.stat().st_ino
        assert cache.publish(slow_nodes / "op.so", folder, key, first.facts) == first
    assert first.library.stat().st_ino == loaded and not forgotten.exists()
    assert project.builder().load().answer == 42 and project.links() == 1


@pytest.mark.parametrize("name", ["op.so", "build.json"])
@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_a_damaged_build_is_replaced(project, name, damage):
    path = project.builder().build(cache.writable_folder()).library.with_name(name)
    if damage == "truncated":
        os.truncate(path, path.stat().st_size // 2)
    else:
        path.unlink()
    assert project.builder().load().answer == 42
    assert project.links() == 2


def test_a_file_system_without_locks_still_builds(project, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert project.builder().load().answer == 42


def make_unwritable(project, monkeypatch):
    # Permission bits do not stop root, who runs most containers. A file in the way does.
    (project.folder / "home").touch()
    monkeypatch.setenv("ZEROPP_CACHE_DIR", str(project.folder / "home/cache"))


def test_an_unwritable_cache_gets_another_folder(project, monkeypatch, log):
    make_unwritable(project, monkeypatch)
    module = project.builder().load()
    assert module.answer == 42
    assert Path(module.__file__).is_relative_to(os.environ["TMPDIR"])
    assert "cannot be written" in log.text
    assert "ZEROPP_CACHE_DIR" in log.text
    assert project.builder().status()[0] == "cached"


def test_a_spare_folder_that_others_can_write_is_neither_read_nor_used(project, monkeypatch):
    make_unwritable(project, monkeypatch)
    spare = cache.writable_folder()
    project.builder().build(spare)
    spare.chmod(0o777)
    with pytest.raises(BuildError, match="not a private, writable folder.*ZEROPP_CACHE_DIR"):
        project.builder().load()


def test_a_filled_cache_is_never_written_and_needs_no_compiler(project, monkeypatch):
    project.builder().load()
    before = {path: path.stat().st_mtime_ns for path in [project.cache, *project.cache.rglob("*")]}
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    assert project.builder().load().answer == 42
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_a_missing_compiler_says_what_to_install(project, monkeypatch):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    assert not project.builder().is_compatible()
    with pytest.raises(ZeroppError, match=r"tiny must be compiled.*apt install g\+\+"):
        project.builder().load()
    monkeypatch.setenv("CXX", "g++-99")
    with pytest.raises(BuildError, match=r"CXX names g\+\+-99"):
        project.builder().load()


def test_missing_python_headers_say_what_to_install(project, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(project.folder))
    with pytest.raises(BuildError, match=r"Python.h is missing.*apt install python3.\d+-dev"):
        project.builder().load()


def test_a_compile_error_is_shown_and_leaves_no_build(project):
    (project.csrc / "extra.cpp").write_text("int extra() { return undeclared_name; }\n")
    with pytest.raises(BuildError, match="(?s)Compiling tiny failed.*undeclared_name"):
        project.builder().load()
    assert [path.suffix for path in project.cache.iterdir()] == [".lock"]


def test_awkward_paths(tmp_path, monkeypatch):
    project = isolated_project(tmp_path, monkeypatch, name="my $HOME: [ü]'s")
    assert project.builder().load().answer == 42
    assert project.builder().status()[0] == "cached"


def test_cpu_ops_ignore_the_cuda_toolkit(project, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(project.folder))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "nonsense")
    assert project.builder().load().answer == 42
    assert project.cuda_builder().status()[0] == "unavailable"
