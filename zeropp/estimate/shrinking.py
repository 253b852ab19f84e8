"""The least change to a running job's settings that brings its state down to a given size."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zeropp.config import Config
from zeropp.config.keys import ZERO
from zeropp.errors import ConfigError, UntestedOptimizerError, ZeRORuntimeException
from zeropp.estimate.configs import CONSENTS, Settings

Edits = dict[str, Any]  # values under their dotted keys. None removes a key

ANY_DRIVE = "/mnt/nvme"  # stands for a folder that only the user knows
_PLACES = ["none", "cpu", "nvme"]
_WORTH_TELLING = 0.03  # the least share of the state that an edit must free


class Remedy(NamedTuple):
    edits: Edits
    config: Config  # with the edits made
    nbytes: int  # of its state


def edited(settings: Settings, edits: Edits) -> Settings:
    settings = dict(settings)
    for key, value in edits.items():
        block, _, inner = key.partition(".")
        settings[block] = edited(settings.get(block) or {}, {inner: value}) if inner else value
    return settings


class Search:
    def __init__(
        self,
        config: Config,
        parse: Callable[[Settings], Config],
        measure: Callable[[Config], int],
    ) -> None:
        """`parse` raises whatever `initialize` would, and `measure` gives the state's bytes."""
        self._config, self._parse, self._measure = config, parse, measure
        self._settings = config.model_dump(exclude_unset=True)
        self.nbytes = measure(config)

    def attempt(self, edits: Edits) -> Remedy | None:
        """Return `edits` with any consents that they need, or None if they would be refused."""
        try:
            config = self._parse(edited(self._settings, edits))
            return Remedy(edits, config, self._measure(config))
        except (ZeRORuntimeException, UntestedOptimizerError) as error:
            return self.attempt(edits | CONSENTS[type(error)])
        except ConfigError:
            return None

    def helps(self, remedy: Remedy, beside: int) -> bool:
        return remedy.nbytes < (1 - _WORTH_TELLING) * beside

    def least_change(self, target: float, extras: list[Edits], nvme_path: str) -> Remedy | None:
        """Return the first exact settings that meet `target`, or else those that come nearest.

        As in `recommend`, all sharding is tried before each further offload. `extras` are further
        ways to shard, which depend on the model.
        """
        best = Remedy({}, self._config, self.nbytes)
        steps = [{}, *_shardings(self._config), *extras]
        for offload in _offloads(self._config, nvme_path):
            taken: list[Edits] = []
            for step in steps:
                if (remedy := self.attempt(_joined([*taken, step, *offload]))) is None:
                    continue
                taken.append(step)
                if self.helps(remedy, best.nbytes):
                    best = self._pruned([*taken, *offload], remedy)
                    if best.nbytes <= target:
                        return best
        return best if best.edits else None

    def _pruned(self, steps: list[Edits], whole: Remedy) -> Remedy:
        """Leave out the steps that free next to nothing, as a higher stage does on one rank."""
        best = whole
        for step in reversed(steps):
            others = [each for each in steps if each is not step]
            without = self.attempt(_joined(others))
            if without and not self.helps(whole, without.nbytes):
                steps, best = others, without
        return best


def _joined(steps: list[Edits]) -> Edits:
    return functools.reduce(operator.or_, steps, {})


def _shardings(config: Config) -> Iterator[Edits]:
    """Yield each way to shard further than `config` does, the cheapest in traffic first."""
    zero, ours = config.zero_optimization, config.zeropp
    if ours.cross_node_every == "step":
        yield {"zeropp.cross_node_every": "micro_batch"}
    yield from ({ZERO + "stage": stage} for stage in range(zero.stage + 1, 4))
    if zero.zero_hpz_partition_size > 1:
        yield {ZERO + "zero_hpz_partition_size": None}
    if ours.weight_delta_bits:  # at stage 3 they need a replica in each node
        yield {"zeropp.weight_delta_bits": None}
    groups = {"zeropp.shard_size": ours.shard_size, ZERO + "mics_shard_size": zero.mics_shard_size}
    if config.shard_size(1) and not ours.local_steps:
        yield {key: None for key, size in groups.items() if size not in (None, 0, -1)}
    if zero.prefetch_bucket_size:
        yield {ZERO + "prefetch_bucket_size": 0}


def _offloads(config: Config, nvme_path: str) -> Iterator[list[Edits]]:
    """Yield the edits for each degree of offload. None brings back what is offloaded already."""

    def move(name: str, place: str) -> Edits:
        offload = getattr(config.zero_optimization, name)
        if _PLACES.index(place) <= _PLACES.index(offload.device):
            return {}
        folder = {f"{ZERO}{name}.nvme_path": nvme_path} if place == "nvme" else {}
        return {f"{ZERO}{name}.device": place} | folder

    degrees = [("none", "none"), ("cpu", "none"), ("cpu", "cpu"), ("nvme", "none")]
    # The last is all the NVMe that an optimizer with no kernel can use.
    for state, weights in [*degrees, ("nvme", "nvme"), ("cpu", "nvme")]:
        yield [move("offload_optimizer", state), move("offload_param", weights)]
