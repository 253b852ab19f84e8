"""The `zeropp` command itself, `zeropp build` and `zeropp report`."""

import importlib
import re

import pytest
import torch
from tiny_op import isolated_project

from zeropp.cli.main import COMMANDS, main
from zeropp.op_builder import ALL_OPS, BuildError, cuda

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Puts the tiny op in the place of the real ones, with the real CPU Adam left unbuilt."""
    project = isolated_project(tmp_path, monkeypatch)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "")  # so that what `build` sets is undone
    monkeypatch.setattr(cuda, "find_driver", lambda: None)
    for name in list(ALL_OPS):
        monkeypatch.delitem(ALL_OPS, name)
    monkeypatch.setitem(ALL_OPS, "tiny", type(project.builder()))
    monkeypatch.setitem(ALL_OPS, "tiny_cuda", type(project.cuda_builder()))
    return project


def report(capsys, *options):
    capsys.readouterr()
    assert main(["report", *options]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: zeropp {name}" in capsys.readouterr().out


def test_no_command_lists_them(capsys):
    assert main([]) == 2
    listing = capsys.readouterr().err
    assert all(name in listing for name in COMMANDS)


def test_ctrl_c_ends_a_command_without_a_traceback(monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(importlib.import_module("zeropp.cli.report"), "run", interrupt)
    assert main(["report"]) == 130
    assert capsys.readouterr().err.strip() == "Interrupted."


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tinny"], 'There is no op "tinny". The ops are tiny, tiny_cuda.'),
        (["--cuda-arch", "sm_80"], '"sm_80" is not a CUDA architecture'),
        (["tiny_cuda"], "nvcc was not found in /nowhere"),
        (["--cuda-arch", "8.0"], "nvcc was not found in /nowhere"),
    ],
)
def test_build_refuses_in_one_line(project, arguments, message, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    assert main(["build", *arguments]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"zeropp build: {message}")


def test_without_nvcc_build_makes_the_cpu_ops_and_report_gives_the_fix(
    project, monkeypatch, capsys
):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    before = report(capsys)
    assert re.search(r"^tiny +buildable", before, re.M)
    assert not project.cache.exists()
    for row in (f"torch +{re.escape(torch.__version__)}", "nvcc +not found", "NCCL ", "CPU "):
        assert re.search(f"^{row}", before, re.M)

    assert main(["build"]) == 0
    after = report(capsys)
    assert re.search(r"^tiny +cached", after, re.M)
    assert re.search(r"^tiny_cuda +unavailable", after, re.M)
    assert "Install the CUDA toolkit" in after
    assert "Install" not in report(capsys, "--hide_errors_and_warnings")
    assert "tiny_cuda" not in report(capsys, "--hide_operator_status")


def test_build_for_named_cards_shows_in_the_report(project, monkeypatch, capsys):
    try:
        cuda.find_toolkit()
    except BuildError:
        pytest.skip("needs nvcc")
    assert main(["build", "--cuda-arch", "8.0;9.0"]) == 0
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "")
    assert re.search(r"^tiny_cuda +cached +CUDA \S+ for 8.0;9.0$", report(capsys), re.M)
