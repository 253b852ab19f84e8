"""A small discrete-event simulation: processes that wait for signals, and shared bandwidth."""

import heapq
import itertools


class Signal:
    """Something that happens once. A process waits for it by yielding it."""

    def __init__(self):
        self.time = None
        self.waiting = []


class Simulation:
    def __init__(self):
        self.now = 0.0
        self._agenda, self._order = [], itertools.count()

    def run(self):
        while self._agenda:
            self.now, _, action = heapq.heappop(self._agenda)
            action()

    def later(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def start(self, process):
        """Run the generator `process` until it yields a signal that has yet to happen."""
        for signal in process:
            if signal.time is None:
                signal.waiting.append(process)
                return

    def fire(self, signal):
        signal.time = self.now
        for process in signal.waiting:
            self.later(0, lambda process=process: self.start(process))
        signal.waiting = []

    def after(self, seconds):
        signal = Signal()
        self.later(seconds, lambda: self.fire(signal))
        return signal


class Bandwidth:
    """A rate that is shared equally among all who use it at the moment."""

    def __init__(self, simulation, rate):
        self._simulation, self._rate = simulation, rate
        self._users = {}  # each one's signal, and the amount that it still needs
        self._since, self._changes = 0.0, 0

    def use(self, amount):
        """Return the signal that `amount` has been served."""
        self._serve()
        signal = Signal()
        self._users[signal] = amount
        self._plan()
        return signal

    def _serve(self):
        seconds, self._since = self._simulation.now - self._since, self._simulation.now
        for signal in self._users:
            self._users[signal] -= seconds * self._rate / len(self._users)

    def _plan(self):
        self._changes += 1
        if not self._users:
            return
        first, changes = min(self._users, key=self._users.get), self._changes

        def finish():
            if changes == self._changes:  # otherwise a later plan has replaced this one
                self._serve()
                del self._users[first]
                self._simulation.fire(first)
                self._plan()

        self._simulation.later(max(self._users[first], 0) * len(self._users) / self._rate, finish)
