"""Idle cards take a program's real launches, and do none of its work."""

import os
import subprocess
import sys

SCRIPT = """
import os, sys, torch, zeropp
from stand_in import counting
from zeropp.cli.demo_model import GPT

rank = int(os.environ["RANK"])
zeropp.init_distributed(init_method=f"file://{sys.argv[1]}/meet", rank=rank, world_size=2)
config = {"train_batch_size": 2, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}}
engine = zeropp.initialize(model=GPT(), config=config)[0]
tokens = torch.randint(256, (1, 8), device="cuda")
with counting() as step:
    engine.backward(engine(tokens, tokens))
    engine.step()
assert step.launches > 50 and step.collectives > 0

values = torch.ones(4).cuda()
with counting() as counts, torch.cuda.stream(torch.cuda.Stream()):
    values.add_(1)  # races the copy
assert counts.launches == 1
assert torch.ones(4).copy_(values).tolist() == [0] * 4

torch.distributed.all_reduce(values)
if rank == 0:
    torch.distributed.all_reduce(values)  # no peer joins this one
torch.distributed.destroy_process_group()
"""


def test_idle_cards_launch_but_neither_compute_nor_wait_for_peers(tmp_path):
    job = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "CUDA_LANE_IDLE": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, tmp_path], env=job | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
