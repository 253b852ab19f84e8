"""Finding an out-of-memory error on its way out, and adding a report to its text.

Note [Explaining a shortage]
An error is looked at wherever it leaves code that we can wrap: the engine's calls, `initialize`, a
call of the model, and any backward. One from the script's own code, such as its loss, is seen only
if it ends the process. The first of these to see it explains it, while most of the memory is still
held.

The error stays the same object with one argument, which still starts with torch's text. Retry loops
such as accelerate's `find_executable_batch_size` match on just that. A report reads sizes and plans
on the host, and so cannot fail for the same reason, or wait for ranks that have not failed.
"""

import contextlib
import functools
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn

from zeropp import torch_private
from zeropp.comm import heap
from zeropp.monitor.memory.holdings import holdings, plain_weights_on_host
from zeropp.monitor.memory.job import Job
from zeropp.monitor.memory.report import HEADING, Report
from zeropp.monitor.memory.shortage import is_shortage, read_shortage
from zeropp.params.engine_manager import EngineManager
from zeropp.training.hooks import Hook, hook_outcome
from zeropp.training.runtime import Phase

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_clock = itertools.count()
_last_used = weakref.WeakKeyDictionary[Job, int]()  # every living job


class _Watch:
    """One of a manager's hooks, through which it keeps its job alive."""

    def __init__(self, job: Job) -> None:
        self._job, self._hooks = job, list[Hook]()
        _last_used[job] = next(_clock)
        self._measure_overhead()

    def _measure_overhead(self) -> None:
        job, managers = self._job, _managers()
        held = sum(holdings(each, on_host=True).total() for each in managers.values())
        held += 0 if job in managers else plain_weights_on_host(job.module())
        job.host_overhead = heap.resident_bytes() - held

    def follow(self, manager: EngineManager) -> None:
        self._job.manager = weakref.ref(manager)
        self._measure_overhead()
        self._hooks = hook_outcome(self._job.module(), _after_forward(weakref.ref(self._job)))
        manager.add_hooks([self])

    def remove(self) -> None:
        _last_used.pop(self._job, None)
        while self._hooks:
            self._hooks.pop().remove()


def watch_memory(job: Job) -> _Watch:
    """Call it before the model is sharded, and the result's `follow` afterwards."""
    _watch_process()
    return _Watch(job)


def _after_forward(job_ref: weakref.ref[Job]) -> Callable[..., None]:
    def look(called: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (job := job_ref()) is None or called is not job.module():
            return
        job.note_forward(args, kwargs)
        _last_used[job] = next(_clock)
        if output is None:  # or any error at hand is an older one, which the script is handling
            _explain(sys.exc_info()[1], "forward")

    return look


def explains(phase: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate `initialize` or a method of the engine, which a report will call `phase`."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                _explain(error, phase, args[0] if args else None)
                raise

        return call

    return decorate


@functools.cache
def _watch_process() -> None:
    torch_private.wrap_backward(explains("backward"))
    earlier = sys.excepthook

    def excepthook(kind: Any, error: BaseException, trace: Any) -> None:
        _explain(error, "the script's own code")
        earlier(kind, error, trace)

    sys.excepthook = excepthook


@torch.compiler.disable
def _explain(error: BaseException | None, phase: str, caller: object = None) -> None:
    with contextlib.suppress(Exception):  # nothing may take the place of torch's error
        if error is None or not is_shortage(error):
            return
        torchs, _, earlier = str(error).partition(HEADING)
        # A forward may run a backward of its own, as a tiled loss does. That one's report came
        # before we had seen the forward's batch, so it is made again.
        if earlier and not (phase == "forward" and " in backward. " in earlier):
            return
        managers, job = _managers(), _job_at_fault(phase, caller)
        if job is None or (shortage := read_shortage(error, job.device)) is None:
            return
        job.note_failure(in_forward=phase not in ("backward", "the step"))
        others = [each for each in managers if each is not job]
        report = Report(job, others, shortage, phase)
        files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
        error.args = (torchs + report.text(torch.utils.checkpoint.__file__ in files),)


def _managers() -> dict[Job, EngineManager]:
    """Return those that are alive. Keep the result, or a dropped one may be collected mid-way."""
    return {job: manager for job in list(_last_used) if (manager := job.manager())}


def _job_at_fault(phase: str, caller: object) -> Job | None:
    """That of the engine that was called, or else of the one in backward, or else the latest."""
    module = getattr(caller, "module", None) if isinstance(caller, nn.Module) else None

    def likelihood(job: Job) -> tuple[bool, bool, bool, int]:
        manager = job.manager()
        in_backward = phase == "backward" and manager and manager.runtime.phase is Phase.BACKWARD
        trains = phase == "backward" and job.client() is not None
        return job.module() is module, bool(in_backward), trains, _last_used[job]

    # A job gets its manager when `initialize` has allocated all its state.
    jobs = (job for job in _last_used if (job.manager() is None) == (phase == "initialize"))
    return max(jobs, key=likelihood, default=None)
