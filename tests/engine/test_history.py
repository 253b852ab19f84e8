"""The guess at the next call, on which ranks launch collectives without agreeing first."""

from hypothesis import given
from hypothesis import strategies as st

from zeropp.comm import history as history_module
from zeropp.comm.history import Call, History

UPDATE = Call("update", 0, True)


def calls(names):
    return [Call(name, 0, True) for name in names]


def misses(history, program):
    missed = []
    for call in program:
        if history.routine_call() != call:
            missed.append(call)
        history.add(call)
    return missed


@given(st.text("abc", max_size=20), st.text("abc", max_size=12))
def test_whatever_came_before_a_repeated_step_is_learnt(before, micro_batches):
    history, step = History(range(2)), [*calls(micro_batches), UPDATE]
    misses(history, [*calls(before), *step * 3])
    assert misses(history, step * 2) == []


def test_only_a_routine_call_that_was_made_in_full_is_expected():
    history, skipped, rare = History(range(2)), Call("skipped", 0, True), Call("save", 0, False)
    for _ in range(3):
        expected = []
        for call in (UPDATE, skipped, rare):
            expected.append(history.routine_call())
            history.add(call, in_full=call is not skipped)
    assert expected == [UPDATE, None, None]


def test_after_forgetting_every_call_is_agreed_again():
    history, step = History(range(2)), calls("abc")
    misses(history, step * 3)
    history.forget()
    assert misses(history, step * 3) == [*step, step[0]]


def test_a_long_run_keeps_its_guesses_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(history_module, "_REMEMBERED", 16)
    history, step = History(range(2)), calls("abcde")
    misses(history, step * 2)
    assert misses(history, step * 20) == []
    assert (history.at(109), history.at(94), history.at(93)) == (step[4], step[4], None)
