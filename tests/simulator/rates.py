"""The speeds that a replay assumes. None was measured here."""

from typing import NamedTuple

GBIT = 1e9 / 8  # in bytes


class Rates(NamedTuple):
    """By default, nodes of H100s. Rates are per second, and hold for each direction of a link."""

    arithmetic: float = 650e12  # FLOPs of a card
    memory: float = 3e12  # bytes that a card reads and writes
    nvlink: float = 370e9  # bytes between a card and the others of its node
    pcie: float = 25e9  # bytes between a card and its host
    network: float = 400 * GBIT  # bytes between a node and the others, shared by all its cards

    launch: float = 10e-6  # the host's seconds for a kernel, a copy or a collective
    nvlink_latency: float = 20e-6  # of a collective inside a node
    network_latency: float = 50e-6  # of a collective across nodes
    near_message: float = 20e-6  # of a message between the hosts of two ranks in a node
    far_message: float = 200e-6  # and in two nodes
