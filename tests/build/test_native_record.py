"""`.ci/native` skips a suite only after a whole passing run of the same inputs."""

import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".ci/native"


@pytest.fixture
def native(tmp_path, monkeypatch, capfd):
    """Runs the script on a checkout with one suite, after writing files there. Gives its output."""
    (tmp_path / ".ci").mkdir()
    (tmp_path / ".ci/native").write_text(SCRIPT.read_text())
    script = runpy.run_path(str(tmp_path / ".ci/native"))
    script["SUITES"].clear()
    script["SUITES"]["it"] = script["Suite"](
        ["tests/test_it.py"], ["zeropp/__init__.py", "csrc"], []
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_timeout")

    def run(files, *options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(sys, "argv", ["native", *options])
        status, output = script["main"](), capfd.readouterr().out
        assert status == ("it: FAILED" in output)
        return output

    return run


def checkout(test):
    files = dict.fromkeys(["zeropp/__init__.py", "zeropp/engine.py", "csrc/op.h", "other.txt"], "")
    return files | {"tests/test_it.py": f"import pytest\ndef test_it(): {test}"}


@pytest.mark.slow
def test_a_suite_runs_again_if_an_input_or_the_record_changes(native):
    assert "it: passed" in native(checkout("pass"))
    assert "it: skipped" in native({"zeropp/engine.py": "edited = True"})
    assert "it: passed" in native({}, "--all")
    for change in ("csrc/op.h", "csrc/new.h", ".ci/native-passed.txt"):
        assert "it: passed" in native({change: "<<<<<<<\nit 0"})
    assert "it: skipped" in native({})


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ("pytest.skip('needs a tool')", "a skipped test has not passed"),
        ("import zeropp.engine", "not among the inputs"),
        ("open('other.txt')", "FileNotFoundError"),
    ],
)
@pytest.mark.slow
def test_a_skip_or_a_file_that_is_no_input_fails_every_time(native, test, reason):
    for _ in range(2):
        output = native(checkout(test))
        assert "it: FAILED" in output and reason in output
