"""The network interface that gloo is given."""

import os
from unittest import mock

import pytest

from zeropp.comm import bootstrap


@pytest.mark.parametrize(("for_nccl", "chosen"), [("", "eth0"), ("ib", "ib0"), ("^ib", "eth0")])
def test_gloo_is_kept_off_loopback_between_nodes(for_nccl, chosen):
    routes = "Iface Destination\nib0 0000A8C0\neth0 00000000\n"
    launcher = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "first-node"}
    with (
        mock.patch.dict(os.environ, launcher | {"NCCL_SOCKET_IFNAME": for_nccl}, clear=True),
        mock.patch("socket.gethostbyname", return_value="127.0.1.1"),
        mock.patch("pathlib.Path.read_text", return_value=routes),
    ):
        bootstrap._choose_gloo_interface()
        assert os.environ["GLOO_SOCKET_IFNAME"] == chosen
