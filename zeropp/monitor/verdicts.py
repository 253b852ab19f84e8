"""From every rank's times to what holds the run up. Figures in, findings out.

Note [Who is to blame]
Ranks meet many times a step, so all of them take equally long, and those that are *not* at fault
show the longest waits. A rank is therefore judged by its own time: in its loader, in its script and
in compute, each against the typical rank's. The link is judged by the time of its calls, taking
for each call the rank that spent least in it, as that one waited for nobody.

Evaluations, saves and recompiles make single steps long, so a mean leaves out the longest step.
Batches that are grouped by length make a step long or short for all ranks at once. So a rank's time
is set against the others' in the same step, and it counts as slow only if it lags by more in most
steps than they do in most.
"""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zeropp.comm.stopwatch import Channel

# The least that is worth a finding: shares of a step, and seconds that noise does not reach.
_RANK_SHARE, _LOADER_SHARE, _LINK_SHARE, _LEAST_SECONDS = 0.15, 0.1, 0.25, 0.02
_UNEVEN = 1.25  # the most work as a multiple of the mean
_MOST_NAMED = 4


def steady_mean(seconds: Sequence[float]) -> float:
    """A median would miss a loader whose eight workers all deliver late at every eighth step."""
    return statistics.fmean(sorted(seconds)[:-1])


class RankTimes(NamedTuple):
    """One rank's seconds in each recent step, or in a typical one."""

    host: str
    compute: Sequence[float]  # in forward, backward and step, less the waits
    script: Sequence[float]  # outside those, less the waits and the saves
    loader: float
    communication: float  # that compute waited for
    in_links: float  # in its links' calls, whether compute waited or not
    workers: int = 0  # of its loader
    tokens: float = 0  # a step; 0 if unknown
    longest_batch: float = 1  # in tokens, as a multiple of its mean
    expert_imbalance: float = 1
    spare_bytes: float = float("inf")  # on its device

    @property
    def step(self) -> float:
        own = statistics.median(self.compute) + statistics.median(self.script)
        return own + self.loader + self.communication


class Finding(NamedTuple):
    cause: str  # "loader", "script", "compute", "link" or "uneven"
    ranks: list[int]  # the worst first; empty if it concerns all alike
    hosts: list[str]
    seconds: float  # that it costs a step
    text: str
    settings: tuple[dict[str, Any], ...] = ()  # each can be merged into the config


# Given the busiest channel and its seconds a step: what to append, and the settings that it names.
LinkAdvice = Callable[[Channel, float], tuple[str, tuple[dict[str, Any], ...]]]


def judge(
    ranks: Sequence[RankTimes],
    links: Mapping[Channel, float],
    last_batch: float,
    advise: LinkAdvice,
) -> list[Finding]:
    """Return the findings, the costliest first. See Note [Who is to blame].

    `links` has each channel's own seconds a step. `last_batch` is the loader's seconds a step on
    whichever rank was slowest in that step.
    """
    judgement = _Judgement(ranks)
    found = [*judgement.loaders(last_batch)]
    # With tensor parallelism, or a script's own collectives, a rank that waits for a late peer
    # seems busy itself. So the first cause that names ranks is the only one.
    if not any(each.ranks for each in found):
        found += [*judgement.scripts()] or judgement.computes()
    found += judgement.link(links, advise)
    return sorted(found or judgement.uneven(links), key=lambda each: -each.seconds)


class _Judgement:
    def __init__(self, ranks: Sequence[RankTimes]) -> None:
        self._ranks = ranks
        self._step = self._typical(lambda each: each.step)
        self._usual_wait = statistics.median_high(each.communication for each in ranks)
        self._least_wait = min(each.communication for each in ranks)
        self._late_in_compute = self._late_in([each.compute for each in ranks])

    def _typical(self, figure: Callable[[RankTimes], float]) -> float:
        return statistics.median_low(map(figure, self._ranks))

    def _matters(self, seconds: float, share: float) -> bool:
        return seconds >= max(share * self._step, _LEAST_SECONDS)

    def _cost(self, seconds: float) -> str:
        return f"{1000 * seconds:,.0f} ms of a {1000 * self._step:,.0f} ms step"

    def _blame(self, cause: str, excess: dict[int, float], fault: str) -> Finding:
        late = sorted(excess, key=lambda rank: -excess[rank])
        hosts = [self._ranks[rank].host for rank in late]
        names = [f"rank {r} on {host}" for r, host in zip(late[:_MOST_NAMED], hosts, strict=False)]
        if rest := hosts[_MOST_NAMED:]:
            where = rest[0] if len(set(rest)) == 1 else f"{len(set(rest))} hosts"
            names.append(f"{len(rest)} more on {where}")
        first = f" The slowest is rank {late[0]}." * (len(late) > 1)
        text = f"The others wait {self._cost(excess[late[0]])} for {', '.join(names)}.{first}"
        return Finding(cause, late, hosts, excess[late[0]], f"{text} {fault}")

    def loaders(self, last_batch: float) -> Iterator[Finding]:
        usual = self._typical(lambda each: each.loader)
        excess = {rank: each.loader - usual for rank, each in enumerate(self._ranks)}
        if late := {r: s for r, s in excess.items() if self._matters(s, _LOADER_SHARE)}:
            worst = self._ranks[max(late, key=late.__getitem__)]
            fault = f"Its data loader is slow. {_more_workers(worst.workers)}"
            yield self._blame("loader", late, f"{fault} Check that host's disk and cores too.")
        else:  # each loader may stall seldom, and yet some loader does in every step
            usual = max(last_batch, usual)
        if self._matters(usual, _LOADER_SHARE):
            workers = int(self._typical(lambda each: each.workers))
            text = f"Training waits {self._cost(usual)} for the data loader."
            yield Finding("loader", [], [], usual, f"{text} {_more_workers(workers)}")

    def _late_in(self, seconds: list[Sequence[float]]) -> dict[int, float]:
        """The ranks whose rows of `seconds` are steadily longer, and so wait less than others."""
        steps = np.array(seconds)
        lags = np.sort(steps - np.median(steps, axis=0))
        # Quartiles, but further out while there are so few steps that chance would single one out.
        outliers = max(lags.shape[1] // 4 - 1, 0)
        lows, middles = lags[:, outliers].tolist(), np.median(lags, axis=1).tolist()
        high, usual = map(statistics.median_low, (lags[:, ~outliers].tolist(), middles))
        return {
            rank: excess
            for rank, each in enumerate(self._ranks)
            if self._matters(lows[rank] - high, _RANK_SHARE)
            and self._usual_wait - each.communication >= (excess := middles[rank] - usual) / 2
        }

    def scripts(self) -> Iterator[Finding]:
        late = self._late_in([each.script for each in self._ranks])
        # A slow device also slows what a script computes itself, such as its loss.
        if late := {rank: s for rank, s in late.items() if s > self._late_in_compute.get(rank, 0)}:
            fault = (
                "Its script spends that outside the engine's forward, backward and step. Look for "
                "logging, evaluation or loading that only it does, and do that less often."
            )
            yield self._blame("script", late, fault)

    def computes(self) -> Iterator[Finding]:
        if not (late := self._late_in_compute):
            return
        worst = self._ranks[max(late, key=late.__getitem__)]
        tokens = self._typical(lambda each: each.tokens)
        if tokens and worst.tokens >= (1 + _RANK_SHARE) * tokens:
            fault = f"It gets {worst.tokens / tokens:.1f} times their tokens. {_EVEN_BATCHES}"
        else:
            fault = (
                "It computes more slowly. Look on that host for a throttled GPU or another process "
                "on its GPU or cores, or leave the host out."
            )
            if worst.expert_imbalance >= _UNEVEN:
                fault += f" Or its experts are the busiest. {_even_experts(worst.expert_imbalance)}"
        yield self._blame("compute", late, fault)

    def _wait_for_links(self, links: Mapping[Channel, float]) -> float:
        """What would be left of the waits if all ranks came to each call at once."""
        busy = sum(links.values())
        punctual = self._typical(lambda each: each.communication - max(each.in_links - busy, 0))
        return max(min(busy, self._least_wait, punctual), 0)

    def link(self, links: Mapping[Channel, float], advise: LinkAdvice) -> list[Finding]:
        if not self._matters(seconds := self._wait_for_links(links), _LINK_SHARE):
            return []
        busiest = max(links, key=links.__getitem__)
        where = "between nodes" if busiest.crosses_nodes else "inside a node"
        advice, settings = advise(busiest, links[busiest])
        text = f"The link {where} is the limit: every rank waits {self._cost(seconds)} for it."
        return [Finding("link", [], [], seconds, text + advice, settings)]

    def uneven(self, links: Mapping[Channel, float]) -> list[Finding]:
        seconds = self._least_wait - self._wait_for_links(links)
        batch = self._typical(lambda each: each.longest_batch)
        experts = self._typical(lambda each: each.expert_imbalance)
        if not self._matters(seconds, _LINK_SHARE) or max(batch, experts) < _UNEVEN:
            return []
        why = f"Micro-batches have up to {batch:.1f} times the mean of tokens. {_EVEN_BATCHES}"
        text = f"The ranks wait {self._cost(seconds)} for each other in turn."
        text += f" {why if batch >= experts else _even_experts(experts)}"
        return [Finding("uneven", [], [], seconds, text)]


_EVEN_BATCHES = "Pack the sequences, or group them by length so that all ranks get as many."


def _even_experts(imbalance: float) -> str:
    return (
        f"The busiest rank's experts get {imbalance:.1f} times the mean of tokens: weigh the "
        "router's balancing loss more, or lower expert_parallel.autoep_size."
    )


def _more_workers(workers: int) -> str:
    return (
        f"Raise the DataLoader's num_workers from {workers} (dataloader_num_workers in Trainer), "
        "or prepare the data before training."
    )
