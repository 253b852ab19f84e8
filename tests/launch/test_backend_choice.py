"""NCCL is chosen whenever no two ranks share a GPU, however few GPUs each can see."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from two_hosts import output_of

import zeropp

# Two real ranks meet once for each case. Only the GPUs and the backend are made up.
MEET = """
import json, os, sys, types
from unittest import mock
import torch, torch.distributed as dist
import zeropp

for host, uuids, variables in json.loads(sys.argv[1]):
    gpus = {
        "is_available": lambda: bool(uuids),
        "device_count": lambda: len(uuids),
        "get_device_properties": lambda device: types.SimpleNamespace(uuid=uuids[device.index]),
        "set_device": mock.Mock(),
    }
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.multiple(torch.cuda, **gpus),
        mock.patch("socket.gethostname", return_value=host),
        mock.patch.object(dist, "init_process_group") as start,
    ):
        zeropp.init_distributed()
    chosen = [call.args[0].index for call in gpus["set_device"].call_args_list]
    print(json.dumps([start.call_args.args[0], *chosen]), flush=True)
"""
NO_UUID = "00000000-0000-0000-0000-000000000000"


def rank(*uuids, host="a", visible=""):
    return [host, uuids, {"CUDA_VISIBLE_DEVICES": visible}]


# Both ranks, then the backend and the GPU that each chooses.
CASES = [
    (rank("A", "B"), rank("A", "B"), [["nccl", 0], ["nccl", 1]]),
    (rank("A"), rank("A"), [["gloo", 0], ["gloo", 0]]),
    (rank("A"), rank("B"), [["nccl", 0], ["nccl", 0]]),  # srun --gpus-per-task=1
    (rank("A"), rank(), [["gloo", 0], ["gloo"]]),
    (rank(NO_UUID, visible="2"), rank(NO_UUID, visible="3"), [["nccl", 0], ["nccl", 0]]),
    (rank(NO_UUID, visible="2"), rank(NO_UUID, visible="2"), [["gloo", 0], ["gloo", 0]]),
    (rank(NO_UUID), rank(NO_UUID, host="b"), [["nccl", 0], ["nccl", 0]]),
]


@pytest.mark.slow
def test_the_backend_follows_the_gpus_in_use_at_each_meeting():
    # One store for all meetings, as torchrun keeps one across restarts.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    job |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "DS_ACCELERATOR": "cuda"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", MEET, json.dumps([case[number] for case in CASES])],
            env=os.environ | job | {"RANK": str(number), "LOCAL_RANK": str(number)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in range(2)
    ]
    try:
        (first, warnings), (second, _) = map(output_of, processes)
    finally:
        for process in processes:
            process.kill()
    chosen = [list(map(json.loads, pair)) for pair in zip(first.splitlines(), second.splitlines())]
    assert chosen == [case[2] for case in CASES]
    assert "Ranks 0 and 1 share GPU A of a" in warnings and "Rank 1, on a, has no GPU" in warnings


def test_get_accelerator_follows_ds_accelerator_as_the_engine_does(monkeypatch):
    accelerator = zeropp.get_accelerator()
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        for name, backend in [("cuda", "nccl"), ("cpu", "gloo")]:
            monkeypatch.setenv("DS_ACCELERATOR", name)
            assert accelerator.device_name() == name
            assert accelerator.communication_backend_name() == backend
