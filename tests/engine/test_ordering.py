"""The engine's waits, against a queue that runs each job as late as the waits allow.

A side stream gives no promise beyond its events. Nor does this queue, and it fills every buffer
that the pool takes back with NaN. Each wait is then removed in turn, and that must change the
numbers or let gradients pile up. A crash proves nothing, so it fails the test.
"""

import ast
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
from torch.utils._pytree import tree_leaves

import zeropp
from zeropp import torch_private
from zeropp.checkpoint.local_state import local_state, restore_replicas
from zeropp.comm import job_queue
from zeropp.comm.mesh import Mesh
from zeropp.comm.world import current_world
from zeropp.state.bucket import Weights
from zeropp.state.gradients import reduce
from zeropp.torch_private import holders

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="real streams are tested instead")

SOURCE = Path(zeropp.__file__).parent
# `Mesh.wait` and `Mesh.drain` only pass a wait on. It belongs to whoever calls them.
RELAYS = {"job_queue.drain", "mesh.wait", "mesh.drain"}


def site_of(frame):
    return f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"


class HostileQueue(job_queue.JobQueue):
    """A wait at the site `ignored` still returns the job's result, as a stream's ticket does.

    To have that result the queue must run the job. So it fills the tensors in it with NaN, and
    puts their values back only at the next wait that is not ignored.
    """

    def __init__(self, pool, ignored):
        super().__init__()
        self.pool, self.ignored = pool, ignored
        self.jobs, self.unready = deque(), []
        self.most_reductions = 0
        self.sites = set()

    def submit(self, job, aside=False, uses=None):
        result = []
        self.jobs.append((job, result, self.called_by(reduce)))
        reductions = sum(is_reduction for _, _, is_reduction in self.jobs)
        self.most_reductions = max(self.most_reductions, reductions)

        def ticket():
            while not result:
                self.poison()
                earlier, its_result, _ = self.jobs.popleft()
                its_result.append(self._execute(earlier))
                del earlier
            self.poison()
            return result[0]

        return ticket

    @staticmethod
    def called_by(function):
        frame = sys._getframe()
        while frame and frame.f_code is not function.__code__:
            frame = frame.f_back
        return frame is not None

    def wait(self, ticket):
        frame = sys._getframe(1)
        while site_of(frame) in RELAYS:
            frame = frame.f_back
        site = site_of(frame)
        self.sites.add(site)
        if site != self.ignored:
            while self.unready:
                tensor, values = self.unready.pop()
                tensor.data.copy_(values)
            return super().wait(ticket)
        if not result_is_used(frame):
            return None
        result = super().wait(ticket)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                self.unready.append((tensor.data, tensor.clone()))
                tensor.data.fill_(torch.nan)
        return result

    def poison(self):
        for block in self.pool._blocks:
            if holders(block) == 1:
                block.fill_(0xFF)


def waits_in_the_source():
    """Every function that waits on the queue, and whether it uses the job's result."""
    found = {}
    for path in SOURCE.rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef):
                calls = [node for node in ast.walk(function) if is_wait(node, path)]
                bare = [node.value for node in ast.walk(function) if isinstance(node, ast.Expr)]
                if calls:
                    found[f"{path.stem}.{function.name}"] = any(c not in bare for c in calls)
    return {site: used for site, used in found.items() if site not in RELAYS}


def is_wait(node, path):
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    owner = ast.unparse(node.func.value)
    on_the_queue = owner.endswith(("mesh", "queue")) or (owner, path.stem) == ("self", "mesh")
    return on_the_queue and node.func.attr in (Mesh.wait.__name__, Mesh.drain.__name__)


WAITS = waits_in_the_source()


def result_is_used(frame):
    return WAITS[site_of(frame)]


def edit_in_place(model):
    with zeropp.zero.GatheredParameters(list(model.parameters())), torch.no_grad():
        model.blocks[0].up.weight.mul_(0.5)


def edit_on_one_rank(model):
    with zeropp.zero.GatheredParameters(model.head.bias, modifier_rank=1), torch.no_grad():
        if torch.distributed.get_rank() == 1:
            model.head.bias.add_(1)


def edit_in_forward(module, args):
    module.bias.data.add_(1)


def replace_a_gradient(engine, backward, batch):
    backward(engine(batch))
    engine.module.head.bias.grad = 2 * engine.module.head.bias.grad


def drop_a_stray_gradient(engine, backward, batch):
    """See Note [Stray gradients]. The first `backward` of a step finds nothing to keep."""
    engine(batch).backward()
    engine.zero_grad()
    if (grad := engine.module.head.bias.grad) is not None:
        grad.mul_(2)
    backward(engine(batch))


def exercise(engine):
    """Everything that waits on the queue, each followed by something that shows a missed wait."""
    model, runtime, seen = engine.module, engine._runtime, []

    def look_at_working_weights():
        current = [bucket for bucket in runtime.model.buckets if bucket.state is Weights.CURRENT]
        seen.extend(bucket.working.read().clone() for bucket in current)

    def look():
        model.eval()
        with torch.no_grad():
            seen.append(engine(oracle.draw(model, 9, 0)))
        look_at_working_weights()

    seen.append(torch.tensor(oracle.advance(engine, range(2))))
    look()
    for step, edit in enumerate([edit_in_place, edit_on_one_rank], 2):
        edit(model)
        seen.append(torch.tensor(oracle.advance(engine, [step])))
        look()
    with model.head.register_forward_pre_hook(edit_in_forward), torch.no_grad():
        engine(oracle.draw(model, 9, 0))
        seen.append(model.head.bias.clone())
        engine(oracle.draw(model, 9, 0))
        with zeropp.zero.GatheredParameters(model.parameters()):
            seen.append(model.head.bias.clone())
    zeropp.utils.safe_set_full_fp32_param(model.head.bias, torch.ones(17))
    look_at_working_weights()
    oracle.advance(engine, [4], loop=replace_a_gradient)
    oracle.advance(engine, [5], loop=drop_a_stray_gradient)
    seen.append(model.head.weight.detach().to("cpu", torch.float64))
    runtime.settled()
    look_at_working_weights()
    for name, store in local_state(runtime.model.buckets).items():
        if name.endswith("replica"):
            store.write(store.read() * 0.5)
    restore_replicas(runtime.model)
    look_at_working_weights()
    return seen + list(oracle.weights(engine).values())


OFFLOAD = {"offload_optimizer": CPU, "offload_param": CPU}
DELTAS = {"ranks_per_node": 1, "weight_delta_bits": 4}
SETTINGS = [
    config(2, zero=LOCO, zeropp=DELTAS),
    config(3, zero=OFFLOAD, bf16={"enabled": True}),
    config(3, 2, zero=LOCO | OFFLOAD, zeropp=DELTAS | {"cross_node_every": "step"}),
    config(1, 2, zero={"offload_optimizer": CPU}),
    config(0),
    config(2, zero={"offload_optimizer": CPU}, zeropp={"overlap_step": True}),
    config(2, optimizer={"type": "Lamb"}),
]


# These wait only on NCCL, only if ranks differ, or only with sequence parallelism.
NOT_REACHED = {"mesh.all_gather_numbers", "mover.await_guesses", "sequence_group.trade"}
NOT_REACHED |= {"mesh.together", "mesh.pull", "full_params._adopt", "unit._write_back"}
MOST_REDUCTIONS = 3  # two in flight, and the one that has just been queued


def run(settings, hostile, ignored=None):
    """What was seen, the most reductions ever queued, and the sites that waited."""
    world = current_world()
    queue = HostileQueue(world.pool, ignored) if hostile else world.queue
    with mock.patch.object(world, "queue", queue), separate_host_memory():
        with torch.no_grad(), zeropp.zero.Init():
            model = oracle.build(partial(Stack, depth=5, recompute="plain"), world.rank)
        optimizer = None if "optimizer" in settings else oracle.adamw(model)
        engine = zeropp.initialize(model=model, optimizer=optimizer, config=settings)[0]
        seen = exercise(engine)
    return (seen, queue.most_reductions, queue.sites) if hostile else seen


@pytest.fixture(scope="module")
def references(ranks):
    return [ranks.run(2, run, settings, False)[0] for settings in SETTINGS]


@pytest.fixture(scope="module")
def with_every_wait(ranks):
    return [ranks.run(2, run, settings, True)[0] for settings in SETTINGS]


@pytest.mark.slow
def test_the_latest_allowed_order_changes_no_bit(references, with_every_wait):
    sites, piles = set(), []
    for expected, (seen, most_reductions, waited) in zip(references, with_every_wait):
        torch.testing.assert_close(seen, expected, rtol=0, atol=0)
        sites |= waited
        piles.append(most_reductions)
    assert max(piles) == MOST_REDUCTIONS
    # The search of the source and the run must find the same waits.
    assert sites == WAITS.keys() - NOT_REACHED


# `Mesh.any` returns a flag from the host, which no order of streams can change. The next two
# matter only on NCCL, where test_lane_steady.py meets a race without them. The last makes the
# host wait, before it reads an offloaded piece, for copies that compute has waited for already.
# Here the host and compute are one.
UNSEEN_HERE = {"mesh.any", "mesh.all_gather_numbers", "runtime.step", "runtime._settle_gradients"}


@pytest.mark.parametrize("site", sorted(WAITS.keys() - UNSEEN_HERE - NOT_REACHED))
@pytest.mark.slow
def test_removing_a_wait_changes_the_result(ranks, references, with_every_wait, site):
    for settings, expected, (*_, waited) in zip(SETTINGS, references, with_every_wait):
        if site not in waited:
            continue
        seen, most_reductions, _ = ranks.run(2, run, settings, True, site)[0]
        ranks.stop()  # jobs may be left in the queue
        same = len(seen) == len(expected) and all(map(torch.equal, seen, expected))
        if most_reductions > MOST_REDUCTIONS or not same:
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

    def __enter__(self):
        self.calls.append(f"on {self.name}")

    def __exit__(self, *error):
        pass


def test_the_stream_queue_orders_by_events_and_keeps_inputs_alive(monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "Stream", lambda device, priority: FakeStream("side", calls))
    monkeypatch.setattr(torch_private, "current_stream", lambda _: FakeStream("compute", calls))
    queue = job_queue.StreamQueue(torch.device("cuda"))
    gradient = torch.ones(3)
    ticket = queue.submit(partial(torch.sum, gradient[:2]))
    assert calls == ["side waits for compute", "on side", "side records"]
    assert holders(gradient) == 2
    assert queue.wait(ticket) == 2 and calls[3:] == ["compute waits for the event"]
    queue.drain(host=True)
    assert calls[-1] == "host waits for side"
    queue.fence()
    assert calls[-1] == "compute waits for side"
