"""The engine's waits, against a lane that runs each job as late as the waits allow.

A side stream gives no promise beyond its events. Nor does this lane, and it fills every buffer
that the pool takes back with NaN. Each wait is then removed in turn, and something must break.
"""

import ast
import contextlib
import sys
from collections import deque
from functools import partial
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
from oracle import LOCO, Stack, config
from staging import CPU, separate_host_memory
from test_training import edit_in_place, edit_on_one_rank

import zeropp
from zeropp.comm import lane as lanes
from zeropp.comm.pool import holders
from zeropp.comm.world import current_world

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="real streams are tested instead")


class HostileLane(lanes.Lane):
    def __init__(self, pool, ignored):
        super().__init__()
        self.pool, self.ignored = pool, ignored
        self.queue = deque()

    def submit(self, job):
        result = []
        self.queue.append((job, result))
        reductions = sum("GradientFlow" in queued.__qualname__ for queued, _ in self.queue)
        assert reductions <= 3, "whole gradients pile up"

        def ticket():
            while not result:
                self.poison()
                earlier, its_result = self.queue.popleft()
                its_result.append(self._execute(earlier))
                del earlier
            self.poison()
            return result[0]

        return ticket

    def wait(self, ticket):
        frame = sys._getframe(1)
        while frame.f_code.co_filename == lanes.__file__:
            frame = frame.f_back
        site = f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"
        return None if site == self.ignored else super().wait(ticket)

    def poison(self):
        for block in self.pool._blocks:
            if holders(block) == 1:
                block.fill_(0xFF)


def exercise(engine):
    """Everything that waits on the lane, each followed by something that shows a missed wait."""
    model, seen = engine.module, []

    def look():
        model.eval()
        with torch.no_grad():
            seen.append(engine(oracle.draw(model, 9, 0)))
        seen.extend(bucket.kept.clone() for bucket in engine._model.buckets)

    seen.append(torch.tensor(oracle.advance(engine, range(2))))
    look()
    for step, edit in enumerate([edit_in_place, edit_on_one_rank], 2):
        seen.append(torch.tensor(oracle.advance(engine, [step], between=edit)))
        look()
    zeropp.utils.safe_set_full_fp32_param(model.head.bias, torch.ones(17))
    seen.extend(bucket.kept.clone() for bucket in engine._model.buckets if not bucket.stale)
    oracle.advance(engine, [4])
    engine._model.settle()
    seen.extend(bucket.kept.clone() for bucket in engine._model.buckets)
    state = engine._model.local_state()
    for name in state:
        if name.endswith("replica"):
            state[name].mul_(0.5)
    engine._model.local_state_restored()
    seen.extend(bucket.kept.clone() for bucket in engine._model.buckets)
    return seen + list(oracle.weights(engine).values())


OFFLOAD = {"offload_optimizer": CPU, "offload_param": CPU}
DELTAS = {"ranks_per_node": 1, "weight_delta_bits": 4}
SETTINGS = [
    config(2, zero=LOCO, zeropp=DELTAS),
    config(3, zero=OFFLOAD, bf16={"enabled": True}),
    config(3, 2, zero=LOCO | OFFLOAD, zeropp=DELTAS | {"cross_node_every": "step"}),
    config(1, 2, zero={"offload_optimizer": CPU}),
    config(0),
]


def run(settings, hostile, ignored=None):
    world = current_world()
    lane = HostileLane(world.pool, ignored) if hostile else world.lane
    with mock.patch.object(world, "lane", lane), separate_host_memory():
        with torch.no_grad(), zeropp.zero.Init():
            model = oracle.build(partial(Stack, recompute="plain"), world.rank)
        engine = zeropp.initialize(model=model, optimizer=oracle.adamw(model), config=settings)[0]
        return exercise(engine)


@pytest.fixture(scope="module")
def references(ranks):
    return [ranks.run(2, run, settings, False)[0] for settings in SETTINGS]


def waits_in_the_source():
    """Every function that waits on the lane, so that a new wait cannot go untested."""
    found = set()
    for path in Path(zeropp.__file__).parent.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            source = ast.unparse(function) if isinstance(function, ast.FunctionDef) else ""
            if any(f"lane.{call}(" in source for call in ("wait", "drain")):
                found.add(f"{path.stem}.{function.name}")
    return sorted(found)


def test_the_latest_allowed_order_changes_no_bit(ranks, references):
    for settings, expected in zip(SETTINGS, references):
        torch.testing.assert_close(ranks.run(2, run, settings, True)[0], expected, rtol=0, atol=0)


def differs(settings, site, expected):
    with contextlib.suppress(RecursionError, AssertionError):
        torch.testing.assert_close(run(settings, True, site), expected, rtol=0, atol=0)
        return False
    return True


@pytest.mark.parametrize("site", waits_in_the_source())
def test_removing_a_wait_breaks_something(ranks, references, site):
    for settings, expected in zip(SETTINGS, references):
        if ranks.attempt(2, differs, settings, site, expected)[0]:
            ranks.stop()
            return
    pytest.fail(f"nothing depends on the wait in {site}")


class FakeStream:
    def __init__(self, name, calls):
        self.name, self.calls = name, calls

    def wait_stream(self, other):
        self.calls.append(f"{self.name} waits for {other.name}")

    def record_event(self):
        self.calls.append(f"{self.name} records")
        return "the event"

    def wait_event(self, event):
        self.calls.append(f"{self.name} waits for {event}")

    def synchronize(self):
        self.calls.append(f"host waits for {self.name}")


def test_the_stream_lane_orders_by_events_and_keeps_inputs_alive():
    calls = []
    api = mock.Mock(
        Stream=lambda device, priority: FakeStream("side", calls),
        current_stream=lambda device: FakeStream("compute", calls),
        stream=lambda stream: contextlib.nullcontext(calls.append(f"on {stream.name}")),
    )
    with mock.patch("torch.get_device_module", return_value=api):
        lane = lanes.StreamLane(torch.device("cuda"))
    gradient = torch.ones(3)
    ticket = lane.submit(partial(torch.sum, gradient[:2]))
    assert calls == ["side waits for compute", "on side", "side records"]
    assert holders(gradient) == 2
    assert lane.wait(ticket) == 2 and calls[3:] == ["compute waits for the event"]
    lane.drain(host=True)
    assert calls[-1] == "host waits for side"
