"""Makes a CPU run treat host memory as apart from its device, as a GPU run does."""

from unittest import mock

CPU = {"device": "cpu"}


def separate_host_memory():
    return mock.patch("zeropp.plan.policy.has_own_memory", lambda device: True)
