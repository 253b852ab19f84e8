"""Collectives as generators, so that those of several buckets can share their messages.

Note [Transfers]
Code that sends is a `Transfer`: a generator that yields each `Exchange` that it needs, and is
resumed when that is under way on the job queue. `together` runs several in lockstep, and gives a
link all of a round's exchanges at once. So LoRA's tiny buckets pay one latency between them, while
each keeps its own layout, codec and errors.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from zeropp.comm import stopwatch

Value = TypeVar("Value")


class Exchange(NamedTuple):
    send: Callable[[list[Any]], None]  # a link's method, which takes many exchanges' buffers
    channel: stopwatch.Channel
    buffers: Any


Transfer = Generator[Exchange, None, Value]


def together(transfers: Sequence[Transfer[Value]]) -> list[Value]:
    """Inside a job: carry out `transfers`, which must be the same on every rank."""
    if len(transfers) == 1:
        return [alone(transfers[0])]
    results: list[Any] = [None] * len(transfers)
    running = dict(enumerate(transfers))
    while running:
        batches: dict[Any, list[Any]] = {}
        for index in list(running):
            try:
                exchange = next(running[index])
            except StopIteration as end:
                results[index] = end.value
                del running[index]
            else:
                batches.setdefault(exchange[:2], []).append(exchange.buffers)
                del exchange  # or its buffers stay out of the pool for another round
        while batches:
            send, channel = next(iter(batches))
            with stopwatch.sending(channel):
                send(batches.pop((send, channel)))
    return results


def alone(transfer: Transfer[Value]) -> Value:
    while True:
        try:
            send, channel, buffers = next(transfer)
        except StopIteration as end:
            result: Value = end.value
            return result
        with stopwatch.sending(channel):
            send([buffers])
        del buffers  # or they stay out of the pool for another round
