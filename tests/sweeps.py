"""Which cases of a parametrized test run. This is a pytest plugin, which conftest.py loads.

Note [Sweeps]
A sweep is the cases of one test function. Each `parametrize` decorator and each parametrized
fixture is an axis of it, and pytest makes every combination of the axes' values. Most faults show
with one value or with two together, so only enough cases run for every pair of values to meet. A
sweep with one or two axes therefore runs whole, as does a list of cases that was picked by hand.

A costly sweep is marked `sample`. Then only enough cases run for each value to appear once, or,
with `sample("a", "b")`, the cases that have those ids.

All cases run under `--every-case`, under `-k`, when a case is named, and in a test that is marked
`every_case`.

Of a sweep on ranks, the quick suite takes one case for each ZeRO stage. The stage is the argument
`stage`, or is named in the case's id, as in "stage 2". The other cases are marked `slow`.
"""

import itertools
import re
from collections import Counter, defaultdict

import pytest

POOLS = {"ranks", "hf_ranks"}  # the fixtures that make a sweep one on ranks


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run whole sweeps, not pairs")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left to .ci/run, or to `pytest -m slow`")
    config.addinivalue_line("markers", "every_case: pairs of values do not cover this sweep")
    config.addinivalue_line("markers", "sample(*ids): the other cases are left to --every-case")


@pytest.hookimpl(tryfirst=True)  # before the marks select
def pytest_collection_modifyitems(config, items):
    whole = config.option.every_case or config.option.keyword
    named = re.findall(r"::(\w+)\[", " ".join(config.args))
    dropped = set()
    for cases in grouped(items, lambda item: (item.parent, item.originalname)):
        if not hasattr(cases[0], "callspec"):
            continue
        asked_for = whole or cases[0].originalname in named
        kept = cases if cases[0].get_closest_marker("every_case") else cover_pairs(cases)
        if not asked_for:
            if mark := cases[0].get_closest_marker("sample"):
                kept = with_ids(cases, mark.args) if mark.args else cover_values(cases)
            dropped.update(set(cases) - set(kept))
        if POOLS & set(cases[0].fixturenames):
            quick = one_for_each_stage([c for c in kept if not c.get_closest_marker("slow")])
            for case in set(cases) - set(quick):
                case.add_marker("slow")
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def position_of(case):
    """The case's value on each axis. Values need not be hashable, so their identities stand in."""
    params, axes = dict(case.callspec.params), []
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names = re.findall(r"\w+", names) if isinstance(names, str) else names
        axes.append(tuple((name, id(params.pop(name))) for name in names))
    return axes + [(name, id(value)) for name, value in params.items()]  # those of fixtures


def cover_pairs(cases):
    """Takes the case with the most pairs that have not met yet, until all have."""
    if len(position_of(cases[0])) < 3:
        return cases
    pairs = {case: set(itertools.combinations(position_of(case), 2)) for case in cases}
    # A case that is skipped, or is expected to fail, shows nothing about its other values.
    taken = {case for case in cases if any(mark.name != "slow" for mark in case.callspec.marks)}
    others = [case for case in cases if case not in taken]
    unmet = set().union(*(pairs[case] for case in others))
    while unmet:
        best = max(others, key=lambda case: len(pairs[case] & unmet))
        taken.add(best)
        unmet -= pairs[best]
    return [case for case in cases if case in taken]


def cover_values(cases):
    """Takes the case whose values have been used least, until each has been."""
    positions = {case: position_of(case) for case in cases}
    uses = Counter(dict.fromkeys(itertools.chain(*positions.values()), 0))
    taken = set()

    def wear(case):
        counts = [uses[value] for value in positions[case]]
        return -counts.count(0), sum(counts)

    while 0 in uses.values():
        best = min(reversed(cases), key=wear)  # sweeps list their most demanding values last
        taken.add(best)
        uses.update(positions[best])
    return [case for case in cases if case in taken]


def with_ids(cases, ids):
    if unknown := set(ids) - {case.callspec.id for case in cases}:
        raise pytest.UsageError(f"{cases[0].originalname} has no case {unknown.pop()!r} to sample.")
    return [case for case in cases if case.callspec.id in ids]


def stage_of(case):
    if "stage" in case.callspec.params:
        return str(case.callspec.params["stage"])
    named = re.search(r"stage[ _-]?(\d)", case.callspec.id)
    return named and named[1]


def one_for_each_stage(cases):
    """Later stages take later cases, so the other axes vary too. With one stage, the two ends."""
    stages = grouped(cases, stage_of)
    if len(stages) < 2:
        return cases[:1] + cases[-1:]
    last = len(stages) - 1
    return [own[number * (len(own) - 1) // last] for number, own in enumerate(stages)]
