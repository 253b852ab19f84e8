"""The settings that would shrink a job's state, from the plans that `zeropp estimate` adds up."""

import json
import math
from collections.abc import Iterator

from torch.optim import Optimizer

from zeropp.config import Config
from zeropp.config.keys import EXPERTS, RENAMED, ZERO
from zeropp.config.schema import Named
from zeropp.estimate import configs, tally
from zeropp.estimate.modules import outline_of_module
from zeropp.estimate.optimizers import NAMES
from zeropp.estimate.outline import Outline
from zeropp.estimate.shrinking import ANY_DRIVE, Edits, Remedy, Search
from zeropp.monitor.memory.job import Job
from zeropp.monitor.memory.shortage import shown
from zeropp.optim.combined import parts_of
from zeropp.plan.bucket import Contents
from zeropp.tensor_parallel.starting import splits_of

# The usual spelling of the keys that have two.
_SPELT = {ZERO + name: key for key, name in RENAMED.items() if key.endswith(f"stage3_{name}")}


class StatePlans:
    """The job's state under its own settings and under others, in the memory that ran out."""

    def __init__(self, job: Job, on_host: bool) -> None:
        self._job, self._on_host = job, on_host
        self._optimizer = _described(client) if (client := job.client()) else None
        self._outlines: dict[object, Outline] = {}

    @property
    def nbytes(self) -> int:
        return self._measure(self._job.config)

    def estimate(self, config: Config) -> tally.Estimate:
        job, named = self._job, self._optimizer or Named(type="Adam")
        # The job's own count of ranks in a node is that of one row of the grid.
        ours = config.zeropp.model_copy(update={"ranks_per_node": None})
        config = config.model_copy(update={"optimizer": named, "zeropp": ours})
        nodes = job.grid.data_size // job.ranks_per_node
        return tally.estimate(self._outline(config), config, nodes, job.ranks_per_node, named.type)

    def _outline(self, config: Config) -> Outline:
        """Making one may build the model on the meta device, so configs share them if they can."""
        largest = config.zero_optimization.max_live_parameters
        key = config.releases_parameters, config.expert_size, largest
        if key not in self._outlines:
            name = self._optimizer.type if self._optimizer else "Adam"
            module = self._job.module()
            outline = outline_of_module(module, config, name, splits_of(module))
            frozen = [[each._replace(optimizer=None) for each in unit] for unit in outline.units]
            self._outlines[key] = outline if self._optimizer else outline._replace(units=frozen)
        return self._outlines[key]

    def _measure(self, config: Config) -> int:
        found, has_gpu = self.estimate(config), self._job.device.type != "cpu"
        if self._on_host and has_gpu:
            return found.peak_on_host
        nbytes = found.peak_on_device + (0 if has_gpu else found.offloaded)
        zero, (_, *blocks) = config.zero_optimization, self._outline(config).units
        if zero.stage == 3 and not zero.prefetch_bucket_size and len(blocks) > 1:
            nbytes -= sorted(map(_weight_bytes, blocks))[-2] // config.expert_size
        return nbytes

    def advice(self, target: float) -> Iterator[str]:
        """Yield what would bring the state down to `target` bytes, or nearer, the best first."""
        job = self._job
        search = Search(job.config, job.parse, self._measure)

        def told(remedy: Remedy) -> str:
            sizes = f"{shown(remedy.nbytes)} in place of {shown(search.nbytes)}"
            host = self.estimate(remedy.config).peak_on_host
            if job.device.type != "cpu" and host > self.estimate(job.config).peak_on_host:
                sizes += f", and {shown(host)} of the host for each rank"
            return f"{instruction(remedy.edits)}: the state then takes {sizes}."

        exact = search.least_change(target, [*self._extras()], drive_of(job.config))
        if exact:
            yield told(exact)
        if job.config.zeropp.optimizer_state_bits == 32:
            coded = search.attempt({"zeropp.optimizer_state_bits": 8})
            if coded and search.helps(coded, search.nbytes):
                yield f"{told(coded)} That changes the arithmetic a little."
        if exact is None or exact.nbytes > target:
            fewer = "train fewer parameters, as with LoRA" if self._optimizer else "quantize it"
            yield f"Shard the model over more ranks, or {fewer}."

    def _extras(self) -> Iterator[Edits]:
        """Yield the ways to make the units in use smaller: split their experts, or split them."""
        job, outline = self._job, self._outline(self._job.config)
        counts = [layer.experts for layer in outline.expert_layers]
        size = math.gcd(job.ranks_per_node, *counts)
        if counts and size > 1 and job.config.expert_size == 1:
            yield {EXPERTS + "enabled": True, EXPERTS + "autoep_size": size}
        half = max(sum(map(_numel, unit)) for unit in outline.units) // 2
        if 0 < half < (job.config.zero_optimization.max_live_parameters or math.inf):
            yield {ZERO + "max_live_parameters": half}


def drive_of(config: Config) -> str:
    return configs.nvme_path_of(config.model_dump()) or ANY_DRIVE


def instruction(edits: Edits) -> str:
    spelt = {_SPELT.get(key, key): value for key, value in edits.items()}
    values = [
        f"{key} to {json.dumps(value)}" + " (a folder on a local drive)" * (value == ANY_DRIVE)
        for key, value in spelt.items()
        if value is not None
    ]
    removed = [key for key, value in spelt.items() if value is None]
    parts = [f"set {', '.join(values)}"] * bool(values)
    text = ", and ".join(parts + [f"remove {', '.join(removed)}"] * bool(removed))
    return text[0].upper() + text[1:]


def _described(client: Optimizer) -> Named:
    """Return the optimizer as `estimate` knows it. One that it does not know counts as Adam."""
    part = parts_of(client)[0]
    kind = type(part).__name__.lower().replace("adamw8", "adam8")
    name = max((name for name in NAMES if name.lower() in kind), key=len, default="Adam")
    group = part.param_groups[0]
    return Named(type=name, params={k: group.get(k) for k in ("momentum", "centered", "amsgrad")})


def _numel(contents: Contents) -> int:
    return sum(map(math.prod, contents.shapes))


def _weight_bytes(unit: list[Contents]) -> int:
    return sum(_numel(contents) * contents.element.itemsize for contents in unit)
