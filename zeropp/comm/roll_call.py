"""What the ranks learn about each other through the store, before any backend is started."""

import itertools
import json
import os
import socket
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zeropp import log
from zeropp.comm.interfaces import is_own, resolve


class _Answer(NamedTuple):
    host: str
    card: str | None
    master: str | None  # the address at which this rank reaches the master, if it is elsewhere


class Roll(NamedTuple):
    """Rank 0's summary of all ranks' answers, of which every rank gets a copy."""

    hosts: list[str]  # in the order of their first ranks
    why_not_nccl: str | None
    master: str | None  # the master's address as other nodes know it; None if all ranks are on it


def call_roll(store: dist.Store, rank: int, size: int, device: torch.device, master: str) -> Roll:
    """Rank 0 reads every rank's answer and replies with a summary, so no rank reads all of them.

    What has been read is deleted: torchrun keeps its store when it restarts a job on other nodes.
    """
    store = dist.PrefixStore("zeropp/roll_call", store)
    seen_at = None if is_own(master) else resolve(master)
    store.set(f"answer/{rank}", json.dumps(_Answer(socket.gethostname(), _card(device), seen_at)))
    if rank == 0:
        answers = [_Answer(*_take(store, f"answer/{other}")) for other in range(size)]
        summary = json.dumps(_summarize(answers))
        for other in range(size):
            store.set(f"roll/{other}", summary)
    return Roll(*_take(store, f"roll/{rank}"))


def _take(store: dist.Store, key: str) -> Any:
    value = json.loads(store.get(key))
    store.delete_key(key)
    return value


def _card(device: torch.device) -> str | None:
    """Return a unique name for the GPU. Its index is not: a rank that sees one card calls it 0."""
    if device.type != "cuda":
        return None
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
    name = str(torch.cuda.get_device_properties(device).uuid)
    if not name.strip("0-"):  # this runtime gives no UUID, so use the card's number on its node
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        name = visible.split(",")[device.index] if visible else str(device.index)
    return f"GPU {name} of {host}"


def _summarize(answers: list[_Answer]) -> Roll:
    hosts = list(dict.fromkeys(answer.host for answer in answers))
    if len(list(itertools.groupby(answer.host for answer in answers))) > len(hosts):
        log.warn_once(
            "The ranks of a node are not numbered one after another, so more bytes cross nodes "
            "than need to. Fill one node after another, as `mpirun --map-by slot` does."
        )
    master = next((answer.master for answer in answers if answer.master), None)
    return Roll(hosts, _why_not_nccl(answers), master)


def _why_not_nccl(answers: list[_Answer]) -> str | None:
    rank_of_card: dict[str, int] = {}
    for rank, answer in enumerate(answers):
        if answer.card is None:
            return f"Rank {rank}, on {answer.host}, has no GPU"
        if rank_of_card.setdefault(answer.card, rank) != rank:
            return f"Ranks {rank_of_card[answer.card]} and {rank} share {answer.card}"
    return None
