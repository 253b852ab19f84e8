"""Ranks that each see one card, as SLURM starts them, use NCCL unless it is the same card."""

import os
import subprocess
import sys

import oracle
import pytest
import torch

SCRIPT = """
import os, sys, torch, oracle, zeropp
from stand_in import counting

folder, rank = sys.argv[1], int(os.environ["RANK"])
zeropp.init_distributed(init_method=f"file://{folder}/meet", rank=rank, world_size=2)
with counting() as counts:
    result = oracle.train_sharded(oracle.Stack, oracle.config(3), oracle.sgd)
assert counts.launches > 0
torch.save((result, counts.collectives), f"{folder}/{rank}")
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(("cards", "nccl"), [("23", True), ("22", False)], ids=["apart", "shared"])
def test_two_ranks_that_each_see_one_card(tmp_path, cards, nccl):
    job = os.environ | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, tmp_path],
            env=job | {"RANK": rank, "LOCAL_RANK": rank, "CUDA_VISIBLE_DEVICES": card},
        )
        for rank, card in zip("01", cards)
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results, collectives = zip(*(torch.load(tmp_path / rank) for rank in "01"))
    assert [count > 0 for count in collectives] == [nccl] * 2
    oracle.assert_same(results, oracle.train_plain(oracle.Stack, 2, oracle.config(3), oracle.sgd))
