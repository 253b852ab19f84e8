"""If a rank stalls or dies anywhere in a save or a load, the others raise RankError in time."""

import os
import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist
from saved_runs import LOCO, THOROUGH, start
from storage import Storage

from zeropp.errors import RankError

pytestmark = pytest.mark.slow

TIMEOUT = 1

CALLS = {
    "save": lambda engine, run: engine.save_checkpoint(run),
    "async": lambda engine, run: (
        engine.save_checkpoint(run, async_save=True),
        engine.wait_for_save(),
    ),
    "load": lambda engine, run: engine.load_checkpoint(run),
    "export": lambda engine, run: engine.save_16bit_model(run),
}
COMMIT = ["check", "write_data", "commit", "publish", "write_copy", "tidy"]
PLACES = [  # the call, and the function before which a rank stops
    ("save", "checkpoint.saving._offer"),
    ("save", "checkpoint.saving._rank_0s"),
    *((call, f"checkpoint.commit._{name}") for call in ("save", "async") for name in COMMIT),
    ("async", "checkpoint.background._connect"),
    ("async", "checkpoint.background.Control.connect"),
    ("load", "checkpoint.loading.find_tag"),
    ("load", "checkpoint.loading._choose"),
    *(("load", f"checkpoint.loading._Loader.{n}") for n in ("verify", "load_weights", "load_rest")),
    ("export", "checkpoint.weights._gather"),
]
QUICK = [
    ("async", "checkpoint.background._connect", 0, "stalls"),
    ("async", "checkpoint.background.Control.connect", 1, "dies"),
    ("async", "checkpoint.commit._write_data", 1, "stalls"),
    ("load", "checkpoint.loading._Loader.verify", 0, "stalls"),
]
EVERY = [(*place, rank, end) for place in PLACES for rank in (0, 1) for end in ("stalls", "dies")]


def one_rank_stops(storage, call, place, victim, end):
    engine = start(storage.config(3, LOCO | {"gather_16bit_weights_on_model_save": True}))
    engine.save_checkpoint(storage.own)
    engine.set_timeout(TIMEOUT)
    noticed = storage.root / "noticed"

    def stop(*_, **__):
        while end == "stalls" and not noticed.exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        with mock.patch(f"zeropp.{place}", stop), pytest.raises(RankError):
            CALLS[call](engine, storage.own)
        stop()  # it has itself given up on the thread that stands still
    with pytest.raises(RankError, match="stopped answering"):
        CALLS[call](engine, storage.own)
    noticed.touch()


@pytest.mark.parametrize(("call", "place", "victim", "end"), EVERY if THOROUGH else QUICK)
def test_every_wait_ends(ranks, tmp_path, call, place, victim, end):
    """A stall lasts until it is noticed, so a wait without the timeout would hang this test."""
    ranks.stop()  # only a process's first asynchronous save connects
    storage = Storage(tmp_path, node_local=True)
    failure = ranks.attempt(2, one_rank_stops, storage, call, place, victim, end)[1 - victim]
    assert failure is None
