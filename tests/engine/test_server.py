"""A rank's server gives weights only to its job, and outlives whatever reaches its port.

A longer run: ZEROPP_CASES=20000 pytest tests/engine/test_server.py -s
"""

import contextlib
import json
import os
import random
import socket
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import Log

from zeropp.comm import server as server_module
from zeropp.comm.ballots import Ballots, Unanswered, name_of
from zeropp.comm.collective import Action
from zeropp.comm.pulls import Answer, Pulls, Request
from zeropp.comm.script import Script
from zeropp.comm.server import Server, as_line
from zeropp.comm.tally import Party, Tally

CASES = int(os.environ.get("ZEROPP_CASES", "150"))
WEIGHTS = torch.arange(1000.0)
SECONDS = 60  # for which any answer is awaited
ODD = [None, True, -1, 2**64, 1e308, "", "\ud800", [], {}, [[]], {"": None}]
PULL = ["weights", {name_of(range(2)): 0}, 0, [10]]


@pytest.fixture
def rank(monkeypatch):
    """Rank 0 of two, on loopback. The test plays the other."""
    monkeypatch.setattr(server_module, "gloo_address", lambda: "127.0.0.1")
    device, unhandled = torch.device("cpu"), []
    server = Server(device, lambda own: [own])
    server.loop.set_exception_handler(lambda _, context: unhandled.append(context))
    script = SimpleNamespace(collectives=int, is_this_thread=False)
    ballots = Ballots(server, script, 0)
    ballots.add(range(2))
    pulls = Pulls(server, ballots, 0, device, bool)

    async def source(count):
        return Answer(None, [WEIGHTS[:count]])

    offer = pulls.offer("weights", range(2))
    offer.add(source)
    server.start()
    yield SimpleNamespace(
        server=server,
        contact=server._contacts[0],
        ballots=ballots,
        pull=lambda: pulls.pull(offer, [Request(0, 0, [1000])], SECONDS)[0].tensors[0],
    )
    pulls.close()
    server.close()
    assert unhandled == []  # each would have printed a traceback


def reply_to(contact, message):
    """Return all that the server says, until it hangs up."""
    reply = b""
    with socket.create_connection((contact.host, contact.port), SECONDS) as connection:
        with contextlib.suppress(OSError):
            connection.sendall(message)
            connection.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            while more := connection.recv(1 << 16):
                reply += more
    return reply


def damaged(items, rng):
    """A line of JSON with one odd item, or with odd bytes."""
    if rng.random() < 0.6:
        tree = node = json.loads(json.dumps(items))
        at = rng.randrange(len(node))
        while isinstance(node[at], list | dict) and node[at] and rng.random() < 0.6:
            node = node[at]
            at = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[at] = rng.choice(ODD)
        return as_line(*tree)
    line = bytearray(as_line(*items))
    at = rng.randrange(len(line))
    line[at : at + rng.choice([0, 1, 9])] = rng.choice([rng.randbytes(3), b"[" * 5000, b"\n", b""])
    return bytes(line)


def test_a_stranger_is_told_nothing(rank):
    secret, request = rank.contact.secret, as_line("pulls") + as_line(*PULL)
    assert WEIGHTS[:10].numpy().tobytes() in reply_to(rank.contact, secret + request)
    with contextlib.ExitStack() as silent, Log() as log:
        for _ in range(20):
            silent.enter_context(socket.create_connection(rank.contact[:2], SECONDS))
        for seed in range(CASES):
            rng = random.Random(seed)
            nearly = bytearray(secret)
            nearly[rng.randrange(len(secret))] ^= 1 << rng.randrange(8)
            junk = rng.randbytes(rng.choice([0, 31, 32, 100_000]))
            opening = rng.choice(
                [nearly, b"x" + secret, rank.contact.proof, junk, b"GET / HTTP/1.1"]
            )
            assert reply_to(rank.contact, opening + request * rng.randrange(2)) == b""
        assert torch.equal(rank.pull(), WEIGHTS)
    assert not log.text


def test_a_damaged_pull_ends_only_its_connection(rank):
    with Log() as log:
        for seed in range(CASES):
            rng, lines = random.Random(seed), [as_line("pulls"), as_line(*PULL)]
            at = rng.random() < 0.8
            lines[at] = damaged(json.loads(lines[at]), rng)
            reply_to(rank.contact, rank.contact.secret + b"".join(lines))
    assert "could not handle a message" in log.text
    assert torch.equal(rank.pull(), WEIGHTS)


def test_a_pull_that_is_given_up_is_forgotten(rank):
    """It asks for a step that this rank has not come to, and so would be kept for ever."""
    request = as_line("weights", {name_of(range(2)): 5}, 0, [10])
    assert reply_to(rank.contact, rank.contact.secret + as_line("pulls") + request)[32:] == b""


@pytest.mark.parametrize("seed", range(max(CASES // 50, 8)))
def test_a_damaged_vote_is_an_error_at_once_or_harmless(rank, seed):
    name, outcome = name_of(range(2)), []

    def hold():
        with contextlib.suppress(Unanswered):
            rank.ballots.hold(range(2), Action.START(), 0, 0, True, 100 * SECONDS, bool)
        outcome.append("ended")

    (caller := threading.Thread(target=hold, daemon=True)).start()
    while not rank.ballots.has_caller:
        time.sleep(0.001)
    party = Party(0, 0, 1, 1, 0, 0.0, 2.0, name)
    vote = damaged(["tally", Tally({"call": party}, {name: (0, 0)}, [], {})], random.Random(seed))
    reply_to(rank.contact, rank.contact.secret + as_line("ballots", name, 1) + vote)
    caller.join(SECONDS)
    assert outcome == ["ended"]
    assert torch.equal(rank.pull(), WEIGHTS)


def test_the_script_is_found_on_condas_python(monkeypatch):
    """Those builds lack what glibc 2.17 lacks, such as `os.memfd_create`."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    script = Script(counts_sends=True)

    class Group:
        def __getattr__(self, _):
            raise LookupError(script.call())

    with pytest.raises(LookupError, match="get_group_size|barrier"):
        dist.barrier(Group())
    assert script.call() is None
