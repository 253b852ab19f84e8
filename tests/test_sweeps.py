"""Which cases of a sweep run. See Note [Sweeps] in sweeps.py."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SWEEPS = """
import pytest

@pytest.fixture
def ranks(): ...

@pytest.fixture(params="xy")
def device(): ...

@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("zero", "bits"), [({}, 4), ({}, 8), ({"a": []}, 4)], ids=list("pqr"))
@pytest.mark.parametrize("name", list("abcde"))
def test_wide(ranks, device, name, zero, bits, stage): ...

@pytest.mark.parametrize("stage, name, bits", [(1, "a", 4), (1, "a", 8), (1, "b", 4), (1, "b", 8)])
def test_listed(stage, name, bits): ...

@pytest.mark.parametrize("mode", ["stage 1", "stage 2", "stage 2, offload", "stage 3"])
def test_named(ranks, mode): ...

@pytest.mark.parametrize("mode", list("abcd"))
def test_stageless(ranks, mode): ...

@pytest.mark.every_case
@pytest.mark.parametrize("a", [0, 1])
@pytest.mark.parametrize("b", [0, 1])
def test_marked(device, a, b): ...

@pytest.mark.parametrize("a", [pytest.param(0, marks=pytest.mark.skip), 1])
@pytest.mark.parametrize("b", [0, 1])
def test_partly_skipped(device, a, b): ...

@pytest.mark.sample
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", list("abcdef"))
def test_costly(ranks, name, stage): ...

@pytest.mark.sample("b", "c")
@pytest.mark.parametrize("mode", list("abcd"))
def test_picked(ranks, mode): ...
"""


@pytest.fixture
def collect(tmp_path):
    """Gives each test's cases, and each case as the parts of its id."""
    (tmp_path / "test_it.py").write_text(SWEEPS)
    ours = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-p", "sweeps", "--collect-only", "-q", *options]
        output = subprocess.check_output(command, cwd=tmp_path, env=env | ours, text=True)
        cases = {}
        for test, case in re.findall(r"::test_(\w+)\[(.*)\]", output):
            cases.setdefault(test, []).append(case.split("-"))
        return cases

    return run


def pairs(cases):
    return {pair for case in cases for pair in itertools.combinations(case, 2)}


def test_every_pair_of_values_meets_in_far_fewer_cases(collect):
    some, every = collect(), collect("--every-case")
    assert pairs(some["wide"]) == pairs(every["wide"])
    assert len(some["wide"]) <= 24 and len(every["wide"]) == 120
    for test in ("listed", "named", "marked"):
        assert some[test] == every[test]
    assert sum(case[-1] == "1" for case in some["partly_skipped"]) == 4
    assert sorted(name for name, _ in some["costly"]) == list("abcdef")
    assert sorted(stage for _, stage in some["costly"]) == list("112233")
    assert some["picked"] == [["b"], ["c"]]
    assert (len(every["costly"]), len(every["picked"])) == (18, 4)


@pytest.mark.slow
def test_the_quick_suite_has_every_stage_and_the_slow_one_has_the_rest(collect):
    quick, slow = collect("-m", "not slow"), collect("-m", "slow")
    assert sorted(case[-1] for case in quick["wide"]) == ["0", "1", "2", "3"]
    assert len({case[1] for case in quick["wide"]}) > 2
    assert quick["named"] == [["stage 1"], ["stage 2"], ["stage 3"]]
    assert quick["stageless"] == [["a"], ["d"]]
    assert "listed" not in slow  # which is not on ranks
    assert sorted(quick["wide"] + slow["wide"]) == sorted(collect()["wide"])


@pytest.mark.slow
def test_cases_that_are_asked_for_run(collect):
    assert len(collect("-k", "wide")["wide"]) == 120
    cases = itertools.product("xy", "ab", "pq", "01")
    assert len(collect(*(f"test_it.py::test_wide[{'-'.join(c)}]" for c in cases))["wide"]) == 16
