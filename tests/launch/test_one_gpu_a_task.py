"""`srun --gpus-per-task=1`, on two GPUs or on the CUDA lane's stand-ins for them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from two_hosts import output_of, slurm_task

TRAIN = Path(__file__).with_name("report_training.py")


def train(cards):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = os.environ | {"MASTER_PORT": str(free.getsockname()[1])}
    tasks = [
        subprocess.Popen(
            [sys.executable, TRAIN],
            env=job | slurm_task(number, 0, number, "2", 2) | {"CUDA_VISIBLE_DEVICES": card},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number, card in enumerate(cards)
    ]
    try:
        return [json.loads(output_of(task)[0].splitlines()[-1]) for task in tasks]
    finally:
        for task in tasks:
            task.kill()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs, or tests/cuda_lane/run")
def test_tasks_that_each_see_one_gpu_train_over_nccl_as_cpu_ranks_do():
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
    for on_gpu, on_cpu in zip(train(cards), train(["", ""])):
        assert (on_gpu["backend"], on_cpu["backend"]) == ("nccl", "gloo")
        assert on_gpu["losses"] == pytest.approx(on_cpu["losses"], rel=1e-4)
