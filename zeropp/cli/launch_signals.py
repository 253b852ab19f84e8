"""The signals that stop a job, noted for the launcher's loop to act on."""

import contextlib
import signal
import sys

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


class Signals:
    """From now on they no longer end this process."""

    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        # Only a person can cut the grace short. Schedulers and wrappers repeat SIGTERM by accident.
        self.insisted = False
        for number in (signal.SIGTERM, *_FROM_KEYBOARD):
            signal.signal(number, self._note)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, self._note)

    def _note(self, number: int, _: object) -> None:
        if self.first is None:
            self.first = signal.Signals(number)
        elif number in _FROM_KEYBOARD:
            self.insisted = True


def say(message: str) -> None:
    """The terminal or the pipe may have gone with the signal, and the ranks still need us."""
    with contextlib.suppress(OSError):
        sys.stderr.write(f"zeropp launch: {message}\n")


def announce_grace(number: int, seconds: float) -> None:
    say(
        f"got {signal.Signals(number).name}. The ranks have {seconds:g} s (--grace_seconds) to "
        "save and exit. Ctrl-C now kills them."
    )


def shell_status(returncode: int) -> int:
    """subprocess gives a death by signal N as -N, and a shell as 128 + N."""
    return returncode if returncode >= 0 else 128 - returncode
