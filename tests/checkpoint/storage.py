"""Where two ranks save: to one folder, or as two nodes that each have a disk of their own."""

import contextlib
import io
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch.distributed as dist
from saved_runs import LOCO, assert_same, start, weights

from zeropp.checkpoint import commit, files, folder
from zeropp.cli.main import main

on_both_storages = pytest.mark.parametrize("node_local", [False, True], ids=["shared", "local"])


@contextlib.contextmanager
def on_each_line(action):
    """Calls `action(place)` before each line of the code that changes files."""

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (commit.__file__, files.__file__, folder.__file__):
            return None
        if event == "line":
            action((frame.f_code.co_name, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def save_with_weights(engine, directory, tag, **more):
    """The client state says what a load must yield."""
    client_state = {"weights": weights(engine), "step": engine.global_steps, **more}
    engine.save_checkpoint(directory, tag, client_state)


@dataclass
class Storage:
    root: Path
    node_local: bool

    @property
    def disks(self):
        return [self.root / f"disk{node}" for node in range(1 + self.node_local)]

    @property
    def own(self):
        return self.disks[dist.get_rank() if self.node_local else 0] / "run"

    def config(self, stage, zero=None):
        checkpoint = {"use_node_local_storage": self.node_local}
        return tiny.config(stage, zero, zeropp={"ranks_per_node": 1}, checkpoint=checkpoint)

    def names(self, tag):
        """Those in the tag's folder, disk by disk."""
        return [sorted(p.name for p in (disk / "run" / tag).iterdir()) for disk in self.disks]

    def merge(self, into):
        """This rank's own disk is copied last, so the two ranks try both orders."""
        for disk in sorted(self.disks, key=lambda disk: disk == self.own.parent):
            shutil.copytree(disk / "run", into, dirs_exist_ok=True)
        return into

    def load_whole(self, tag=None):
        """Resumes, and verifies every byte. Returns the client state."""
        engine = start(self.config(3, LOCO), seed=9)
        _, client_state = engine.load_checkpoint(self.own, tag)
        assert_same(weights(engine), client_state["weights"])
        assert engine.global_steps == client_state["step"]
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            assert main(["inspect", self.merge(scratch)]) == 0
        dist.barrier()
        return client_state
