"""The text that is added to an out-of-memory error. docs/out-of-memory.md explains it to users."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from zeropp.monitor.memory import holdings as kinds
from zeropp.monitor.memory.activation_advice import activation_advice, offload_to_drive
from zeropp.monitor.memory.holdings import holdings
from zeropp.monitor.memory.job import Job
from zeropp.monitor.memory.shortage import Shortage, shown
from zeropp.monitor.memory.state_advice import StatePlans
from zeropp.training.unit import Unit

HEADING = "\n\n[zeropp] Rank "
_STATE_SHARE = 0.75  # of the memory that was in use; as in `estimate`, activations get the rest
_PEAK_OVER_SEEN = 4  # backward, and the rest of one unit, may take so many times what was seen
_NOTABLE = 0.1  # of a GPU
_MOST_STEPS = 3


class Report:
    def __init__(self, job: Job, others: list[Job], shortage: Shortage, phase: str) -> None:
        """`others` are the process's other engines, such as a reference model's."""
        self._job, self._shortage, self._phase = job, shortage, phase
        self._held = {each: self._holdings(each) for each in (job, *others)}
        self._is_gpus_host = shortage.on_host and job.device.type != "cpu"
        world = manager.mesh.world if (manager := job.manager()) else None
        if world and shortage.on_host:  # a host's gathered units lie in the pool's buffers
            gathered = sum(held[kinds.GATHERED] for held in self._held.values())
            self._held[job][kinds.BUFFERS] += max(world.pool.nbytes - gathered, 0)
        self._total = sum(held.total() for held in self._held.values())
        self._overhead = max(min(job.host_overhead, shortage.in_use - self._total), 0)
        self._overhead *= shortage.on_host
        self._rest = max(shortage.in_use - self._total - self._overhead, 0)

    def _holdings(self, job: Job) -> Counter[str]:
        manager = job.manager()
        return holdings(manager, self._shortage.on_host) if manager else Counter()

    def text(self, recomputing: bool) -> str:
        job, shortage = self._job, self._shortage
        # The advice for the state goes to the engine that holds the most, or is still to allocate.
        owner = max(self._held, key=lambda each: self._held[each].total()) if job.manager() else job
        plans, planned = StatePlans(owner, shortage.on_host), 0
        with contextlib.suppress(Exception):  # what is held is worth telling without the plans
            planned = plans.nbytes
        own = self._held[owner].total() - self._held[owner][kinds.OFFLOADED]
        cause = self._cause(state=self._total + max(planned - own, 0))

        others = self._total - own
        room = _STATE_SHARE * min(shortage.in_use - self._overhead - others, planned or own)
        of_owner = f" of the engine of {type(owner.module()).__name__}" * (len(self._held) > 1)
        advice = {
            "activations": ("the activations", self._for_activations(recomputing)),
            "state": (f"the state{of_owner}", plans.advice(room)),
        }
        where = "host memory" if shortage.on_host else f"memory on {job.device}"
        lines = [f"{job.grid.rank} ran short of {where} in {self._phase}. {_CAUSES[cause]}"]
        lines += self._table(plans, planned) + self._facts()
        for kind in sorted(advice, key=lambda kind: kind != cause):
            what, steps = advice[kind]
            is_minor = kind == "state" and own < _NOTABLE * (shortage.asked + self._rest)
            if kind == cause:
                lines += _listed(f"To shrink {what}, try in this order:", steps, _MOST_STEPS)
            elif not is_minor:
                lines += _listed(f"To shrink {what}{' too' * (cause in advice)}:", steps, 1)
        return HEADING + "\n".join([*lines, "See docs/out-of-memory.md."])

    def _cause(self, state: int) -> str:
        job, shortage = self._job, self._shortage
        if self._phase == "initialize":
            return "state"
        if self._is_gpus_host:
            offloaded = self._held[job][kinds.OFFLOADED]
            sizes = {"state": state - offloaded, "activations": offloaded}
            sizes["script"] = self._rest + shortage.asked * (self._phase != "the step")
            return max(sizes, key=sizes.__getitem__)
        if self._phase == "the step":  # activations have been freed by now
            return "state" if state + shortage.asked >= self._rest else "script"
        # Some of the rest, or the allocation that failed, may be state that is still to come.
        activations = self._total + self._rest + shortage.asked - state
        return "activations" if self._has_grown or activations > state else "state"

    @property
    def _has_grown(self) -> bool:
        batch, fitted = self._job.batch, self._job.fitted
        return bool(batch and fitted and batch.numel > fitted.numel)

    def _for_activations(self, recomputing: bool) -> Iterator[str]:
        job, manager = self._job, self._job.manager()
        if self._is_gpus_host:
            if self._held[job][kinds.OFFLOADED]:
                yield from offload_to_drive(job)
        elif manager and self._phase != "the step":
            if job.batch and job.fitted and self._has_grown:
                share = job.fitted.numel / job.batch.numel
            else:  # nothing says how far a forward had come, so take it to be at its first unit
                keeps = self._phase == "forward" and not (job.batch and not job.batch.trains)
                share = self._rest / max(self._rest + self._shortage.asked, 1) / _PEAK_OVER_SEEN
                share /= len(manager.runtime.model.units) if keeps else 1
            yield from activation_advice(job, share, self._shortage.asked, recomputing)

    def _table(self, plans: StatePlans, planned: int) -> list[str]:
        job, shortage = self._job, self._shortage
        rows = dict(self._held[job])
        if others := self._total - self._held[job].total():
            rows["other engines"] = others
        if self._overhead:
            rows["the process before training"] = self._overhead
        if job.manager() is None:
            rows["the script, and the state so far"] = self._rest
        elif self._is_gpus_host or self._phase == "the step":
            rows["the rest"] = self._rest
        else:
            rows["activations, and all the rest"] = self._rest
        if shortage.asked:
            rows["asked for"] = shortage.asked
        lines = [f"  {name:<33}{shown(size):>12}" for name, size in rows.items()]
        if job.manager() is None and planned:
            state = plans.estimate(job.config).memory
            parts = ", ".join(f"{kind} {shown(size)}" for kind, size in state.items() if size)
            lines.append(f"The state needs {shown(planned)} here. This rank's share is {parts}.")
        return lines

    def _facts(self) -> list[str]:
        job, shortage, facts = self._job, self._shortage, []
        if (manager := job.manager()) and manager.runtime.model.buckets:
            unit = max(manager.runtime.model.units, key=_weight_bytes)
            facts.append(f"The largest unit is {unit.name}, with {shown(_weight_bytes(unit))}.")
        if job.batch and job.batch.shape and self._phase != "the step":
            largest = job.fitted.shape if job.fitted and self._has_grown else None
            fitted = f", and the largest that has fitted {list(largest)}" if largest else ""
            facts.append(f"The batch has the shape {list(job.batch.shape)}{fitted}.")
        if shortage.foreign > _NOTABLE * shortage.capacity:
            facts.append(
                f"Another {shown(shortage.foreign)} of this GPU is held outside torch's allocator, "
                "as by another process or an inference server. nvidia-smi lists them."
            )
        if shortage.unused > max(_NOTABLE * shortage.capacity, shortage.asked):
            facts.append(
                f"{shown(shortage.unused)} is free, but in small pieces. Before all else, try "
                "torch's advice above on expandable_segments."
            )
        return facts


_CAUSES = {
    "activations": "The cause is the activations.",
    "state": "The cause is the model's state.",
    "script": "Most is not the engine's: look for tensors or data that the script keeps.",
}


def _listed(title: str, steps: Iterable[str], most: int) -> list[str]:
    found: list[str] = []
    with contextlib.suppress(Exception):  # an unusual model loses only the advice that follows
        for step in itertools.islice(steps, most):
            found.append(f"  - {step}")
    return [title, *found] if found else []


def _weight_bytes(unit: Unit) -> int:
    return sum(bucket.plan.used_numel * bucket.dtype.itemsize for bucket in unit.buckets)
