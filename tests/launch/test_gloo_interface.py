"""The network interface that gloo is given, on a host with docker0, cable and ib0."""

import json
import sys

import pytest

pytestmark = pytest.mark.slow

CHOOSE = """
import json, os, sys
from unittest import mock
import torch.distributed as dist
import zeropp

# A script that has started torch.distributed itself, as one of four ranks.
with mock.patch.multiple(dist, is_initialized=lambda: 1, get_world_size=lambda: 4, get_rank=int):
    for variables in json.loads(sys.argv[1]):
        with mock.patch.dict(os.environ, {"DS_ACCELERATOR": "cpu"} | variables, clear=True):
            zeropp.init_distributed()
            print(os.environ.get("GLOO_SOCKET_IFNAME"))
"""
OTHER_HOST = {"MASTER_ADDR": "gpu08"}
CASES = [
    (OTHER_HOST, "cable"),
    ({"MASTER_ADDR": "10.1.0.1"}, "ib0"),
    ({"MASTER_ADDR": "gpu09", "LOCAL_WORLD_SIZE": "2"}, "cable"),  # its own name is loopback
    ({"MASTER_ADDR": "gpu09", "LOCAL_WORLD_SIZE": "4"}, "None"),
    ({"MASTER_ADDR": "localhost"}, "None"),
    (OTHER_HOST | {"GLOO_SOCKET_IFNAME": "mine"}, "mine"),
    *(
        (OTHER_HOST | {"NCCL_SOCKET_IFNAME": setting}, chosen)
        for setting, chosen in {
            "^lo,docker0": "cable",
            "^docker,cab": "ib0",
            "^=cab,docker0": "cable",
            "^=cable": "ib0",
            "ib": "ib0",
            "=ib0": "ib0",
            "=ib,docker0": "docker0",
            "ib,cable": "cable",
            "eth": "cable",
        }.items()
    ),
]


def test_gloo_follows_the_route_to_the_master_within_what_nccl_is_allowed(hosts):
    add = "link add ib0 type veth peer name ib1\naddress add 10.1.0.2/24 dev ib0\n"
    (hosts.folder / "add").write_text(add + "link set ib0 up\nlink set ib1 up\n")
    hosts.run("gpu09", "ip", "-batch", "add")
    try:
        cases = json.dumps([variables for variables, _ in CASES])
        stdout, stderr = hosts.run("gpu09", sys.executable, "-c", CHOOSE, cases)
    finally:
        hosts.run("gpu09", "ip", "link", "delete", "ib0")
    assert stdout.split() == [chosen for _, chosen in CASES]
    assert stderr.count("leaves none of the interfaces of gpu09") == 1
