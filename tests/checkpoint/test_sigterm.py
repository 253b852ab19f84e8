"""SIGTERM in a save. Each case is a process, which loads the one module and so needs no torch."""

import subprocess
import sys
import textwrap

import pytest

from zeropp.checkpoint import sigterm

PRELUDE = f"""
import ctypes, faulthandler, os, signal, sys, threading, time
from concurrent.futures import Future, ThreadPoolExecutor
exec(open({sigterm.__file__!r}).read())
def terminate():
    signal.raise_signal(signal.SIGTERM)
def start_save():
    with deferred():
        outlast(save := Future())
    return save
def finish(save):
    print("saved")
    ThreadPoolExecutor().submit(save.set_result, None).result()
"""
KILLED = -15
CASES = {
    "no handler": (
        """
        with deferred():
            terminate(); print("saved")
        print("late")
        """,
        KILLED,
        "saved",
    ),
    "a save that fails": ("with deferred(): terminate(); 1 / 0", KILLED, ""),
    "after a save": ("with deferred(): pass\nterminate(); print('late')", KILLED, ""),
    "a handler that exits": (
        """
        signal.signal(signal.SIGTERM, lambda *_: print("handled") or sys.exit(3))
        with deferred():
            terminate(); terminate(); print("saved")
        """,
        3,
        "saved handled",
    ),
    "ignored": (
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        save = start_save(); terminate(); finish(save); terminate(); print("alive")
        """,
        0,
        "saved alive",
    ),
    "a handler in C stays": (
        """
        faulthandler.register(signal.SIGTERM, all_threads=False)
        finish(start_save()); terminate(); print("alive")
        """,
        0,
        "saved alive",
    ),
    "a loader's worker dies": (
        """
        signal.signal(signal.SIGCHLD, lambda *_: sys.exit(3))
        with deferred():
            signal.raise_signal(signal.SIGCHLD); print("saved")
        """,
        3,
        "saved",
    ),
    "in the background": (
        """
        first, second = start_save(), start_save()
        terminate(); finish(first); finish(second); print("late")
        """,
        KILLED,
        "saved saved",
    ),
    "a script that is always saving": (
        """
        save = start_save(); terminate()
        threading.Timer(0.1, finish, [save]).start()
        start_save(); print("late")
        """,
        KILLED,
        "saved",
    ),
    "hung in C afterwards": (
        """
        finish(start_save())
        lock = ctypes.create_string_buffer(64)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
        for _ in range(2): ctypes.CDLL(None).pthread_mutex_lock(lock)
        """,
        KILLED,
        "saved",
    ),
    "a newer handler that calls the one before": (
        """
        save = start_save()
        before = signal.signal(signal.SIGTERM, lambda *given: print("handled") or before(*given))
        terminate(); finish(save); terminate()
        """,
        0,
        "handled saved handled",
    ),
    "a forked child": (
        """
        start_save()
        if os.fork() == 0:
            terminate(); os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
        0,
        "-15",
    ),
    "another thread": (
        "ThreadPoolExecutor().submit(deferred()(print), 'saved').result()",
        0,
        "saved",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_sigterm_takes_effect_after_the_save(case):
    script, status, said = CASES[case]
    command = [sys.executable, "-uIS", "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (status, said.split()), done.stderr
