"""The result of a replay: when everything ran, and what the compute stream waited for."""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Span(NamedTuple):
    stream: int | None  # None is the host
    name: str
    start: float
    end: float
    cause: str = ""  # the last thing that it had to wait for


class Timeline(NamedTuple):
    spans: dict[int, list[Span]]  # by rank
    step_ends: dict[int, list[tuple[int, float]]]  # by rank: the compute stream, and the time

    def _measured(self, rank):
        """The compute stream, and the stretch and number of the steps that count.

        The first step of several does not: it starts with no work queued, unlike a steady one.
        """
        ends = self.step_ends[rank]
        stream, end = ends[-1]
        return (stream, ends[0][1], end, len(ends) - 1) if len(ends) > 1 else (stream, 0, end, 1)

    @property
    def seconds(self):
        """Of a step, on the slowest rank."""
        return max((end - start) / n for _, start, end, n in map(self._measured, self.spans))

    def _computed(self, rank):
        rank = min(self.spans) if rank is None else rank
        stream, start, end, count = self._measured(rank)
        spans = [s for s in self.spans[rank] if s.stream == stream and start <= s.start <= end]
        return [span for span in spans if span.end <= end], start, count

    def idle(self, rank=None):
        """The seconds a step for which the compute stream stood idle, by what it waited for."""
        spans, reached, count = self._computed(rank)
        found = Counter()
        for span in spans:
            if span.start > reached:
                found[span.cause] += (span.start - reached) / count
            reached = span.end
        return found

    def busy(self, rank=None):
        """The seconds a step of each kind of work on the compute stream."""
        spans, _, count = self._computed(rank)
        found = Counter()
        for span in spans:
            found[span.name] += (span.end - span.start) / count
        return +found

    def write_trace(self, path):
        """Write a Chrome trace, for chrome://tracing or Perfetto."""
        events = []
        for rank, spans in self.spans.items():
            names = {None: "host", self._measured(rank)[0]: "compute stream"}
            for span in spans:
                names.setdefault(span.stream, f"stream {len(names) - 1}")
            rows = {stream: row for row, stream in enumerate(names)}
            label = {"ph": "M", "pid": rank}
            events.append(label | {"name": "process_name", "args": {"name": f"simulated {rank=}"}})
            events += [
                label | {"name": "thread_name", "tid": rows[stream], "args": {"name": name}}
                for stream, name in names.items()
            ]
            events += [
                {"ph": "X", "pid": rank, "tid": rows[span.stream], "name": span.name}
                | {"ts": span.start * 1e6, "dur": (span.end - span.start) * 1e6}
                | {"args": {"after": span.cause}}
                for span in spans
            ]
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps({"traceEvents": events}))
