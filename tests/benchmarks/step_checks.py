"""What the safety checks add to a step of the 25M model: the same ranks, with them and without.

python step_checks.py [--rounds N]
"""

import argparse
import contextlib
import statistics
import time
from unittest import mock

from step import SMALL
from step_contenders import CONTENDERS
from step_crews import Crew, Rank, median, milliseconds, print_header, print_row

from zeropp.comm.control import Control
from zeropp.training.publishers import Publisher
from zeropp.training.runtime import Runtime
from zeropp.training.unit import Unit

# In this model all ranks do alike, so one rank's flag is everyone's.
NO_CHECKS = [
    (Control, "agree", lambda _self, _what, flags=0, *_: flags),
    (Runtime, "_check_usage", lambda _self, _stepper: None),
    (Publisher, "suspect_edits", lambda _self: None),
    (Publisher, "absorb_edits", lambda _self, _buckets: None),
    (Unit, "_write_back", lambda _self: None),
]


def _clocked(function, seconds):
    def wrapper(*args, **kwargs):
        start = time.thread_time()
        result = function(*args, **kwargs)
        seconds.append(time.thread_time() - start)
        return result

    return wrapper


class SwitchingRank(Rank):
    def time_step(self, checked):
        seconds = []
        with contextlib.ExitStack() as patches:
            for owner, name, stub in NO_CHECKS:
                function = _clocked(getattr(owner, name), seconds) if checked else stub
                patches.enter_context(mock.patch.object(owner, name, function))
            return self.time_steps(1)[0] | {"checks": sum(seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="pairs of steps")
    rounds = parser.parse_args().rounds
    print_header("", "ms with checks", "ms without", "difference ± standard error", "CPU in checks")
    for name in ("zeropp 2", "zeropp 3"):
        crew = Crew(SMALL, CONTENDERS[name], kind=SwitchingRank)
        samples = {True: [], False: []}
        for number in range(rounds):
            for checked in (True, False) if number % 2 else (False, True):
                by_rank = crew.call("time_step", checked)
                samples[checked].append(max(by_rank, key=lambda sample: sample["step"]))
        crew.close()
        usual = median(samples[False])
        costs = [(a["step"] - b["step"]) / usual for a, b in zip(samples[True], samples[False])]
        cost = f"{statistics.mean(costs):.1%} ± {statistics.stdev(costs) / rounds**0.5:.1%}"
        inside = f"{median(samples[True], 'checks') / median(samples[True]):.2%}"
        print_row(name, milliseconds(samples[True]), milliseconds(samples[False]), cost, inside)


if __name__ == "__main__":
    main()
