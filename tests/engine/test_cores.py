"""How many threads a rank may run, however its launcher bound it to cores."""

from types import SimpleNamespace

import pytest

from zeropp.comm.cores import own_cores


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        (range(64), [range(64)] * 7, 8),
        (range(8), [range(8 * n, 8 * n + 8) for n in range(1, 8)], 8),
        (range(32), [range(32)] * 3 + [range(32, 64)] * 4, 8),
        (range(6), [range(4, 10)], 5),
        (range(9), [range(9)] * 2, 3),
        (range(2), [range(2)] * 7, 1),
    ],
    ids=["unbound", "own cores", "sockets", "overlapping", "thirds", "too few"],
)
def test_a_core_is_split_among_the_ranks_that_may_use_it(monkeypatch, own, others, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(own))

    def all_gather_object(answer):
        beside = [(answer[0], sum(2**core for core in cores)) for cores in others]
        return [answer, *beside, ("another host", answer[1])]

    assert own_cores(SimpleNamespace(all_gather_object=all_gather_object)) == expected
