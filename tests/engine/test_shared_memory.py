"""The transport between the ranks of one host, on real processes."""

import gc
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Log

from zeropp.comm import shared_memory
from zeropp.comm.shared_memory import connect_host, ring_bytes
from zeropp.errors import UsageError
from zeropp.op_builder import SharedMemoryBuilder, builder

PATIENCE = 600  # seconds: longer than pytest's timeout, so a test that waits for it fails
DTYPES = [torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


@pytest.fixture(scope="module", autouse=True)
def built():
    SharedMemoryBuilder().load()


@pytest.fixture(scope="module", autouse=True)
def no_engines_memory(ranks):
    """Ranks that have trained hold shared memory of their own."""
    ranks.stop()


def all_gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=host_group())
    return values


def host_group(made={}):  # noqa: B006
    if dist.group.WORLD not in made:
        made.clear()
        made[dist.group.WORLD] = dist.new_group(backend="gloo")
    return made[dist.group.WORLD]


def connect(node=None):
    return connect_host(dist.get_rank(), node or range(dist.get_world_size()), all_gather)


def held():
    """This process's descriptors and mappings of shared memory."""
    names = Path("/proc/self/maps").read_text().splitlines()
    for fd in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            names.append(os.readlink(fd))
    return [name for name in names if "memfd:zeropp" in name]


def raises(match, memory, sends, receives, tag=0, seconds=PATIENCE):
    with pytest.raises(RuntimeError, match=match):
        memory.transfer(sends, receives, tag, seconds)


def exchange_at_random(first):
    """All ranks draw the same messages, and each sends and receives its own."""
    rank, size = dist.get_rank(), dist.get_world_size()
    memory = connect(range(first, size) if rank >= first else range(first))
    if memory is None:
        return 0
    draw, ring, checked = random.Random(size), ring_bytes(len(memory.ranks)), 0
    noise = torch.frombuffer(bytearray(draw.randbytes(3 * ring)), dtype=torch.uint8)
    for tag in range(40):
        sends, receives, expected = [], [], []
        for _ in range(draw.randrange(4 * size)):
            source, to = draw.sample(memory.ranks, 2)
            near = draw.choice([0, 0, 64, 100_000, ring // 2, ring - 64, ring, 2 * ring])
            dtype = draw.choice([*DTYPES, None])
            width = dtype.itemsize if dtype else 1
            length = max(near + draw.randint(-70, 70), 0) // width * width
            start = draw.randrange(ring // 2) // width * width
            values = noise[start : start + length]
            if rank == source:
                sends.append((to, values.view(dtype) if dtype else values.numpy().tobytes()))
            if rank == to:
                raw = bytearray(length + 16)  # the end shows a write past the message
                whole = torch.frombuffer(raw, dtype=torch.uint8)
                landing = whole[:length].view(dtype) if dtype else memoryview(raw)[:length]
                receives.append((source, landing))
                expected.append((raw, values.numpy().tobytes() + bytes(16)))
        if draw.choice(memory.ranks) == rank:
            time.sleep(0.002)  # so that the others fill their rings and sleep
        memory.transfer(sends, receives, tag, PATIENCE)
        assert all(raw == wanted for raw, wanted in expected), tag
        checked += len(expected)
    return checked


@pytest.mark.parametrize(("size", "first"), [(2, 0), (3, 0), (5, 0), (5, 2)])
def test_random_exchanges_arrive_intact_and_in_order(ranks, size, first):
    assert min(ranks.run(size, exchange_at_random, first)) > 20


def take_turns():
    memory, rank = connect(), dist.get_rank()
    message = [(1 - rank, bytearray(2 * ring_bytes(2)))]
    for turn in range(60):
        if turn % 4 // 2 == rank:
            time.sleep(0.005)
        memory.transfer(*((message, []) if turn % 2 == rank else ([], message)), 0, PATIENCE)
    all_gather(None)
    start = time.thread_time()
    time.sleep(0.5 * rank)
    memory.transfer([(1 - rank, b"")], [(1 - rank, bytearray())], 0, PATIENCE)
    return time.thread_time() - start


def test_a_waiting_rank_sleeps(ranks):
    for busy in ranks.run(2, take_turns):
        assert busy < 0.05  # CPU time, of a wait ten times as long


def lose_a_peer(pipe, rank, fault):
    def all_gather(value):
        pipe.send(value)
        return [value, pipe.recv()][:: -1 if rank else 1]

    memory = connect_host(rank, range(2), all_gather)
    if rank == 0:  # the rank that made the memory
        if fault == "killed, with a child" and os.fork() == 0:
            pipe.poll(PATIENCE)
            os._exit(0)
        memory.transfer([(1, b"last words")], [], 0, PATIENCE)
        os.kill(os.getpid(), signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
    time.sleep(0.3)
    last_words = bytearray(10)
    memory.transfer([], [(0, last_words)], 0, PATIENCE)
    assert last_words == b"last words"
    start = time.monotonic()
    if fault == "frozen":
        raises("Rank 0 timed out", memory, [], [(0, last_words)], seconds=0.5)
        assert time.monotonic() - start >= 0.5
    elif fault == "killed, while written to":
        raises("Rank 0 died", memory, [(0, bytes(ring_bytes(2)))], [])
    else:
        raises("Rank 0 died", memory, [], [(0, last_words)])
    assert held() == []


@pytest.mark.parametrize(
    "fault", ["killed", "killed, with a child", "killed, while written to", "frozen"]
)
def test_a_lost_peer_is_an_error_and_leaves_nothing(fault):
    context, before = multiprocessing.get_context("forkserver"), set(os.listdir("/dev/shm"))
    pipes = context.Pipe()
    victim, survivor = (
        context.Process(target=lose_a_peer, args=(pipe, rank, fault))
        for rank, pipe in enumerate(pipes)
    )
    for process, pipe in zip((victim, survivor), pipes):
        process.start()
        pipe.close()
    survivor.join(2 * PATIENCE)
    for process in (victim, survivor):
        process.kill()
        process.join()
    assert survivor.exitcode == 0
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "zeropp" in name]


def receive_slowly():
    memory, message = connect(), bytearray(1)
    if dist.get_rank() == 0:
        memory.transfer([], [(1, message)] * 6, 0, 1.0)
        return
    for _ in range(6):
        time.sleep(0.25)
        memory.transfer([(0, message)], [], 0, PATIENCE)


def test_progress_restarts_the_timeout(ranks):
    ranks.run(2, receive_slowly)


def meet_a_wrong_header(length, tag):
    memory, landing = connect(), bytearray(8)
    if dist.get_rank() == 0:
        memory.transfer([(1, b"x" * length)], [], tag, PATIENCE)
        raises("Rank 1 died or closed", memory, [], [(1, landing)])
    else:
        said = f"Rank 0 sent {length} bytes with tag {tag} .* expected 8 bytes with tag 0"
        raises(said, memory, [], [(0, landing)])
        raises("a transfer in it failed", memory, [], [(0, bytearray(length))], tag)
    assert landing == bytes(8)
    all_gather(None)


@pytest.mark.parametrize(("length", "tag"), [(8, 1), (0, 0), (9, 0)])
def test_a_wrong_header_ends_the_link_on_both_sides(ranks, length, tag):
    ranks.run(2, meet_a_wrong_header, length, tag)


def pass_bad_buffers():
    memory, rank = connect(), dist.get_rank()
    peer, released = 1 - rank, torch.ones(4)
    released.untyped_storage().resize_(0)
    for error, match, bad in [
        (UsageError, "contiguous", (peer, torch.ones(4, 4).t())),
        (UsageError, "released", (peer, released)),
        (UsageError, "not a peer", (rank, bytearray(1))),
        (UsageError, "not a peer", (2, bytearray(1))),
        (UsageError, "not a peer", (-1, bytearray(1))),
        (BufferError, "not writable", (peer, b"x")),
    ]:
        with pytest.raises(error, match=match):
            memory.transfer([(peer, b"never sent")], [bad], 0, PATIENCE)
    heard = bytearray(1)
    memory.transfer([(peer, bytes([rank]))], [(peer, heard)], 0, PATIENCE)
    return heard[0]


def test_a_bad_buffer_is_refused_before_anything_is_sent(ranks):
    assert ranks.run(2, pass_bad_buffers) == [1, 0]


def end_it(how):
    memory, waiting = connect(), [(1, bytearray(1))]
    assert len(held()) == 2
    if dist.get_rank() == 1:
        raises("Rank 0 died or closed", memory, [], [(0, bytearray(1))])
    elif how == "close":
        memory.close()
        memory.close()
    elif how == "collect":
        del memory
    elif how == "close from another thread":
        threading.Timer(0.2, memory.close).start()
        raises("closed during a transfer", memory, [], waiting)
    else:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            memory.transfer([], waiting, 0, PATIENCE)
        signal.signal(signal.SIGINT, before)
    assert held() == []
    all_gather(None)


@pytest.mark.parametrize("how", ["close", "collect", "close from another thread", "Ctrl-C"])
def test_ending_gives_back_the_memory_and_tells_the_peer(ranks, how):
    ranks.run(2, end_it, how)


EXIT_DURING_A_TRANSFER = """
import os, signal, threading, time
from zeropp.op_builder import SharedMemoryBuilder

class SlowToExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

native = SharedMemoryBuilder().load()
fd, (exited, alive), (joined, join) = native.create_file("zeropp"), os.pipe(), os.pipe()
rank = int(os.fork() == 0)
rings = native.Rings(fd, 0, 2, rank, 4096)
if rank:
    os.close(alive)
    os.write(join, b"1")
    os.read(exited, 1)
    os._exit(0)
os.read(joined, 1)
threading.Thread(target=rings.transfer, args=([], [(1, bytearray(1))], 0, 20), daemon=True).start()
time.sleep(0.05)
slow = SlowToExit()
"""


@pytest.mark.slow
def test_python_exits_cleanly_while_a_daemon_thread_waits():
    run = subprocess.run([sys.executable, "-c", EXIT_DURING_A_TRANSFER], capture_output=True)
    assert run.returncode == 0, run.stderr


def connect_with_a_fault(fault, faulty_rank, folder):
    """Two nodes of two ranks, and one of one."""
    rank = dist.get_rank()
    node = range(rank // 2 * 2, min(rank // 2 * 2 + 2, 5))
    gc.collect()
    host_group()

    def from_elsewhere(value):
        values = all_gather(value)
        if hasattr(value, "path"):  # the path leads to another job's memory, or to nothing
            path = values[0].path if fault == "another file" else f"{folder}/missing"
            values[2] = values[2]._replace(path=path)
        return values

    with Log() as log, ExitStack() as faults:
        if rank == 4:
            load = faults.enter_context(mock.patch.object(shared_memory, "SharedMemoryBuilder"))
        elif rank == faulty_rank and fault == "switch":
            faults.enter_context(mock.patch.dict(os.environ, ZEROPP_SHARED_MEMORY="0"))
        elif rank == faulty_rank and fault == "compiler":
            faults.enter_context(mock.patch.dict(builder._loaded, clear=True))
            faults.enter_context(mock.patch.object(SharedMemoryBuilder, "_find", lambda _: None))
            faults.enter_context(mock.patch.dict(os.environ, CXX=f"{folder}/g++"))
        elif rank == faulty_rank and fault == "limit":
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            faults.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        misled = rank == faulty_rank and fault in ("another file", "no file")
        memory = connect_host(rank, node, from_elsewhere if misled else all_gather)
    assert rank != 4 or not load.called
    assert memory is not None or held() == []
    return memory and memory.ranks, log.text


@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [
        ("switch", 2, None),
        ("switch", 3, None),
        ("compiler", 3, "Rank 3 cannot load the shared_memory op (shared_memory must be compiled"),
        ("limit", 2, "Rank 2 cannot make shared memory ([Errno 27]"),
        ("no file", 3, "Rank 3 cannot open rank 2's memory ([Errno 2]"),
        ("another file", 3, "is another file here"),
    ],
)
@pytest.mark.slow
def test_a_node_falls_back_as_one_and_says_why_once(ranks, tmp_path, fault, rank, cause):
    joined, logs = zip(*ranks.run(5, connect_with_a_fault, fault, rank, tmp_path))
    assert joined == (range(2), range(2), None, None, None)
    lines = "".join(logs).splitlines()
    assert len(lines) == (cause is not None)
    assert all(cause in line and "ZEROPP_SHARED_MEMORY=0" in line for line in lines)
