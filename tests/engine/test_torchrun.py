"""A job under torchrun ends whole when one rank fails with collectives in flight."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys
import oracle, torch, zeropp

zeropp.init_distributed()
engine = oracle.start(oracle.Stack, oracle.config(3, zero=oracle.LOCO))
oracle.advance(engine, range(2))
os.write(1, b"%d\\n" % os.getpid())
torch.distributed.barrier()

def fail(*_):
    raise ValueError("planted in " + sys.argv[1])

if engine.global_rank == 1:
    layer = engine.module.blocks[1].up
    hooks = {"forward": layer.register_forward_hook, "backward": layer.register_full_backward_hook}
    hooks[sys.argv[1]](fail)
oracle.advance(engine, range(2, 3))
"""


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_rank_that_raises_ends_the_job_and_leaves_no_orphan(tmp_path, phase):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    job = subprocess.run(
        [*launch, "--nproc-per-node=2", tmp_path / "train.py", phase],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        capture_output=True,
        text=True,
    )
    assert job.returncode != 0 and f"ValueError: planted in {phase}" in job.stderr
    ranks = job.stdout.split()
    assert len(ranks) == 2 and not any(Path("/proc", pid).exists() for pid in ranks)
