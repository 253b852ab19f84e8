"""The virtual clocks, against timelines worked out by hand. Rates are round, so sums are easy."""

import json

import pytest
from simulator import Rates, replay
from simulator.records import (
    Call,
    Collective,
    Copy,
    HostMeeting,
    HostMessages,
    HostWait,
    Kernel,
    Record,
    RecordEvent,
    StepEnd,
    WaitEvent,
)

RATES = Rates(100, 10, 8, 5, 2, 0, 0, 0, 0, 0)
COMPUTE, SIDE, THIRD = range(3)
END = StepEnd(COMPUTE)


def kernel(seconds, stream=COMPUTE):
    return Kernel(stream, "kernel", seconds * RATES.arithmetic, 0)


def collective(kind, nbytes, ranks, stream=COMPUTE, communicator="all"):
    return Collective(stream, (Call(kind, nbytes, communicator, tuple(ranks)),))


def follow(stream, other):
    return RecordEvent(other, 0), WaitEvent(stream, 0)


def timeline_of(*entries, ranks_per_node=4, ordered=False, **rates):
    return replay([Record([*entries, END], 0, ranks_per_node, ordered)], RATES._replace(**rates))


def seconds(*entries, **options):
    return pytest.approx(timeline_of(*entries, **options).seconds)


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_bytes():
    assert seconds(Kernel(COMPUTE, "", 300, 20), Kernel(COMPUTE, "", 300, 50)) == 3 + 5


def test_kernels_on_two_streams_share_what_both_use():
    assert seconds(Kernel(SIDE, "", 0, 40), kernel(3)) == 3
    assert seconds(kernel(1, SIDE), kernel(3)) == 2 + 2


def test_the_host_runs_ahead_of_long_kernels_and_starves_short_ones():
    assert seconds(*[kernel(2)] * 3, launch=1) == 1 + 3 * 2
    starved = timeline_of(*[kernel(0.25)] * 3, launch=1)
    assert (starved.seconds, starved.idle()) == (3.25, {"the host": 2.5})
    assert seconds(Kernel(COMPUTE, "", 100, 0, launches=3), launch=1) == 4


def test_an_event_carries_only_the_work_that_came_before_it():
    first, second = Copy(SIDE, True, 10), Copy(SIDE, True, 50)
    assert seconds(first, RecordEvent(SIDE, 7), second, WaitEvent(COMPUTE, 7), kernel(1)) == 2 + 1
    assert seconds(first, WaitEvent(COMPUTE, 7), RecordEvent(SIDE, 7), kernel(1)) == 1
    assert seconds(first, *follow(THIRD, SIDE), *follow(COMPUTE, THIRD), kernel(1)) == 2 + 1


@pytest.mark.parametrize(
    ("wait", "until"), [(HostWait(event=7), 3), (HostWait(stream=SIDE), 7), (HostWait(), 23)]
)
def test_a_host_wait_holds_up_later_launches(wait, until):
    copies = Copy(SIDE, True, 10), RecordEvent(SIDE, 7), Copy(SIDE, True, 20)
    assert seconds(*copies, Copy(THIRD, False, 100), wait, kernel(1), launch=1) == until + 1 + 1


@pytest.mark.parametrize(
    ("kind", "ranks", "expected"),
    [
        ("AllGather", range(4), 1 + 64 * 3 / 4 / 8),
        ("ReduceScatter", range(4), 1 + 64 * 3 / 4 / 8),
        ("AlltoAll", range(4), 1 + 64 * 3 / 4 / 8),
        ("AllReduce", range(4), 1 + 2 * 64 * 3 / 4 / 8),
        ("Broadcast", range(4), 1 + 64 / 8),
        ("AllGather", range(8), 3 + 64 * 7 / 8 / 2),  # one ring leaves the node
        ("AllGather", (0, 4), 3 + 4 * 64 / 2 / 2),  # each of its four cards sends a half
        ("AlltoAll", range(8), 3 + 4 * 64 / 2 / 2),
        ("Send", (0, 1), 1 + 64 / 8),
        ("Recv", (4, 0), 3 + 4 * 64 / 2),
    ],
)
def test_a_collective_takes_its_latency_and_its_bytes(kind, ranks, expected):
    assert seconds(collective(kind, 64, ranks), nvlink_latency=1, network_latency=3) == expected


def test_transfers_share_a_link_in_one_direction():
    # 10 bytes each take 4 s together, and the other 20 take 4 s alone.
    assert seconds(Copy(SIDE, True, 10), Copy(COMPUTE, True, 30)) == 4 + 4
    assert seconds(Copy(SIDE, False, 10), Copy(COMPUTE, True, 30)) == 6
    near = collective("Broadcast", 16, range(4))
    assert seconds(collective("Broadcast", 80, range(4), SIDE, "other"), near) == 2 * 2
    assert seconds(collective("Broadcast", 80, (0, 4), SIDE, "other"), near) == 2


def test_a_communicator_runs_its_calls_in_turn():
    near = collective("Broadcast", 16, range(4))
    assert seconds(collective("Broadcast", 80, range(4), SIDE), near) == 10 + 2


@pytest.mark.parametrize(("ordered", "expected"), [(False, 2), (True, 5 + 2)])
def test_ordered_launches_wait_for_the_earlier_one_to_start(ordered, expected):
    late = kernel(5, SIDE), collective("Broadcast", 80, (0, 4), SIDE, "other")
    assert seconds(*late, collective("Broadcast", 16, range(4)), ordered=ordered) == expected


def test_a_collective_and_a_message_wait_for_the_last_rank():
    def records(meeting):
        return [
            Record([kernel(before), HostWait(), meeting(1 - rank), kernel(after), END], rank, 1)
            for rank, (before, after) in enumerate([(1, 7), (5, 1)])
        ]

    timeline = replay(records(lambda _: collective("AllGather", 8, (0, 1))), RATES)
    assert timeline.seconds == 5 + 2 + 7
    messages = records(lambda peer: HostMessages((peer,), (peer,)))
    timeline = replay(messages, RATES._replace(far_message=3))
    assert (timeline.seconds, timeline.idle(0), timeline.idle(1)) == (15, {"the host": 7}, {})
    meetings = records(lambda _: HostMeeting((0, 1), messages=2))
    assert replay(meetings, RATES._replace(far_message=3)).seconds == 5 + 2 * 3 + 7


def test_one_recorded_rank_gives_the_time_of_all_if_they_are_alike():
    def record(rank):
        across = collective("AllGather", 64, range(rank % 4, 8, 4), SIDE, f"across {rank % 4}")
        flat, meet = collective("AllReduce", 32, range(8)), HostMessages((rank ^ 4,), (rank ^ 4,))
        return Record([meet, kernel(1), across, flat, *follow(COMPUTE, SIDE), END], rank, 4)

    rates = RATES._replace(far_message=1)
    for ranks in ([0], [0, 5, 6], range(8)):
        assert replay(list(map(record, ranks)), rates).seconds == pytest.approx(1 + (128 + 56) / 2)


def test_communicators_in_opposite_orders_deadlock():
    calls = [collective("AllGather", 8, (0, 1), communicator=name) for name in "ab"]
    with pytest.raises(RuntimeError, match="deadlock: rank 0 at AllGather.*rank 1 at AllGather"):
        replay([Record([*calls, END], 0), Record([*calls[::-1], END], 1)], RATES)


@pytest.mark.parametrize(("ahead", "idle"), [(1, 2), (0, 3 * 2)])
def test_a_removed_prefetch_shows_as_idle_time(ahead, idle, tmp_path):
    def fetch(layer):
        gather = collective("Broadcast", 16, range(4), SIDE)
        return *follow(SIDE, COMPUTE), gather, RecordEvent(SIDE, 1 + layer)

    entries = list(fetch(0)) if ahead else []
    for layer in range(3):
        entries += fetch(layer + ahead) if layer + ahead < 3 else ()
        entries += WaitEvent(COMPUTE, 1 + layer), kernel(5)
    timeline = timeline_of(*entries)
    assert timeline.seconds == 15 + idle
    assert timeline.idle() == {"Broadcast of 0 MB in the node": idle}
    assert timeline.busy() == {"kernel": 15}

    timeline.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    last = [event for event in events if event["name"] == "kernel"][-1]
    assert (last["ts"], last["dur"]) == ((10 + idle) * 1e6, 5e6)


def test_the_first_of_several_steps_does_not_count():
    assert seconds(kernel(9), END, kernel(1), END, kernel(3)) == 2
