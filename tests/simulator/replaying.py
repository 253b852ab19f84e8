"""Plays records on virtual clocks: one for each rank's host, and one for each of its streams.

Note [Ranks that were not recorded]
They are taken to be in step with the recorded ones. So nobody waits for them, and the recorded
ranks of a node stand for all of it in their use of its network.
"""

from collections import Counter, defaultdict

from simulator import records, traffic
from simulator.events import Bandwidth, Signal, Simulation
from simulator.rates import Rates
from simulator.timelines import Span, Timeline


class Task(Signal):
    """Work on a stream. As a signal, it is its end."""

    def __init__(self, name):
        super().__init__()
        self.name, self.begun = name, Signal()


class Cluster:
    """What the ranks share."""

    def __init__(self, recorded, rates):
        self.simulation, self.rates = Simulation(), rates
        self.recorded = {record.rank for record in recorded}
        self.messages = defaultdict(Signal)
        self._bandwidths, self._arrived, self._complete = {}, Counter(), defaultdict(Signal)

    def use(self, owner, rate, way, amount):
        """Return the signal that `amount` has passed through one of the `Rates` of `owner`."""
        if (key := (owner, rate, way)) not in self._bandwidths:
            self._bandwidths[key] = Bandwidth(self.simulation, getattr(self.rates, rate))
        return self._bandwidths[key].use(amount)

    def arrive(self, meeting, ranks):
        """Return the signal that all the recorded `ranks` have arrived at `meeting`."""
        self._arrived[meeting] += 1
        if self._arrived[meeting] == len(self.recorded.intersection(ranks)):
            self.simulation.fire(self._complete[meeting])
        return self._complete[meeting]


class Rank:
    def __init__(self, record, cluster):
        self.record, self._cluster = record, cluster
        self._simulation, self._rates = cluster.simulation, cluster.rates
        self.spans, self.step_ends, self.unfinished = [], [], {}
        # The tasks that a stream's next one must follow, and those that an event stands for.
        self._streams, self._events = defaultdict(list), defaultdict(list)
        self._latest_of_communicator, self._latest_collective = {}, None
        self._numbers = Counter()
        self._node = record.rank // record.ranks_per_node
        neighbours = sum(map(self._is_near, cluster.recorded))
        self._stands_for = record.ranks_per_node / neighbours

    def _is_near(self, rank):
        return rank // self.record.ranks_per_node == self._node

    def _numbered(self, *key):
        """Tell this use of `key` from earlier ones. The peers number theirs in the same way."""
        self._numbers[key] += 1
        return *key, self._numbers[key]

    def host(self):
        for entry in self.record.entries:
            self.unfinished["the host"] = entry
            match entry:
                case records.Kernel():
                    yield self._simulation.after(entry.launches * self._rates.launch)
                    self._queue(entry.stream, entry.name, self._compute(entry))
                case records.Copy():
                    yield self._simulation.after(self._rates.launch)
                    name = "copy to the host" if entry.to_host else "copy from the host"
                    self._queue(entry.stream, name, self._copy(entry))
                case records.Collective():
                    yield self._simulation.after(self._rates.launch)
                    self._queue_collective(entry)
                case records.StepEnd():
                    self._queue(entry.stream, "the step's end", self._end_step(entry.stream))
                case records.RecordEvent():
                    self._events[entry.event] = self._streams[entry.stream]
                case records.WaitEvent():
                    tasks = dict.fromkeys(self._streams[entry.stream] + self._events[entry.event])
                    self._streams[entry.stream] = [task for task in tasks if task.time is None]
                case records.HostWait():
                    yield from self._block("wait for the card", self._awaited(entry))
                case records.HostMessages():
                    yield from self._block("meet other hosts", self._exchange(entry))
                case records.HostMeeting():
                    yield from self._block("meet other hosts", self._meet(entry))
        self.unfinished.pop("the host", None)

    def _awaited(self, wait):
        if wait.event is not None:
            return self._events[wait.event]
        if wait.stream is not None:
            return self._streams[wait.stream]
        return [task for tasks in self._streams.values() for task in tasks]

    def _block(self, name, signals):
        start = self._simulation.now
        yield from signals
        self.spans.append(Span(None, name, start, self._simulation.now))

    def _message_seconds(self, peer):
        return self._rates.near_message if self._is_near(peer) else self._rates.far_message

    def _meet(self, entry):
        yield self._cluster.arrive(self._numbered("hosts", entry.ranks), entry.ranks)
        yield self._simulation.after(entry.messages * max(map(self._message_seconds, entry.ranks)))

    def _exchange(self, entry):
        simulation, cluster, rank = self._simulation, self._cluster, self.record.rank
        seconds = self._message_seconds
        for peer in entry.to:
            message = cluster.messages[self._numbered(rank, peer)]
            simulation.later(seconds(peer), lambda message=message: simulation.fire(message))
        return [
            cluster.messages[self._numbered(peer, rank)]
            if peer in cluster.recorded
            else simulation.after(seconds(peer))
            for peer in entry.sources
        ]

    def _queue(self, stream, name, work, also_after=()):
        task, earlier = Task(name), self._streams[stream]
        self._streams[stream] = [task]

        def process():
            self.unfinished[task] = name
            pending = [each for each in earlier if each.time is None]
            yield from pending
            yield from also_after
            self._simulation.fire(task.begun)
            yield from work
            self._simulation.fire(task)
            cause = max(pending, key=lambda each: each.time).name if pending else "the host"
            self.spans.append(Span(stream, name, task.begun.time, task.time, cause))
            del self.unfinished[task]

        self._simulation.start(process())
        return task

    def _compute(self, kernel):
        amounts = {"arithmetic": kernel.flops, "memory": kernel.nbytes}
        rank = self.record.rank
        yield from [self._cluster.use(rank, rate, None, n) for rate, n in amounts.items() if n]

    def _copy(self, copy):
        yield self._cluster.use(self.record.rank, "pcie", copy.to_host, copy.nbytes)

    def _end_step(self, stream):
        self.step_ends.append((stream, self._simulation.now))
        yield from ()

    def _queue_collective(self, entry):
        calls, rank = entry.calls, self.record.rank
        loads = Counter()
        for call in calls:
            loads.update(traffic.loads(call, rank, self.record.ranks_per_node))
        meetings = [(self._numbered(call.communicator, call.ranks), call.ranks) for call in calls]
        crosses = not all(self._is_near(each) for call in calls for each in call.ranks)

        def work():
            yield from [self._cluster.arrive(*meeting) for meeting in meetings]
            rates = self._rates
            yield self._simulation.after(rates.network_latency if crosses else rates.nvlink_latency)
            yield from [
                self._cluster.use(self._node, link, way, nbytes * self._stands_for)
                if link == "network"
                else self._cluster.use(rank, link, way, nbytes)
                for (link, way), nbytes in loads.items()
            ]

        # A communicator runs its calls in order, whichever streams they are on.
        names, latest = {call.communicator for call in calls}, self._latest_of_communicator
        after = [latest[name] for name in names if name in latest]
        if self.record.ordered_launches and self._latest_collective:
            after.append(self._latest_collective.begun)
        task = self._queue(entry.stream, _name_of(calls, crosses), work(), after)
        self._latest_collective = task
        latest.update(dict.fromkeys(names, task))


def _name_of(calls, crosses):
    kinds = "/".join(sorted({call.kind for call in calls}))
    sent = [call for call in calls if call.kind != "Recv"] or calls
    megabytes = sum(call.nbytes for call in sent) / 1e6
    return f"{kinds} of {megabytes:,.0f} MB {'across nodes' if crosses else 'in the node'}"


def replay(recorded, rates=Rates()):  # noqa: B008 (it is immutable)
    """Return the `Timeline` of a list of records, each of another rank of one job."""
    cluster = Cluster(recorded, rates)
    ranks = [Rank(record, cluster) for record in recorded]
    for rank in ranks:
        cluster.simulation.start(rank.host())
    cluster.simulation.run()
    if stuck := [rank for rank in ranks if rank.unfinished]:
        places = (f"rank {r.record.rank} at {next(iter(r.unfinished.values()))}" for r in stuck)
        raise RuntimeError(f"These records deadlock: {'; '.join(places)}")
    return Timeline(
        {rank.record.rank: rank.spans for rank in ranks},
        {rank.record.rank: rank.step_ends for rank in ranks},
    )
