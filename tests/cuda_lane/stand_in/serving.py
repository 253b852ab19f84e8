"""Tells the race detector of the one pair of accesses that zeropp leaves unordered on purpose.

A stage-3 rank writes its part of each gathered unit back, which changes nothing unless a module has
edited it. Its server may copy the same weights for a peer meanwhile: see Note [Pulls]. The server's
copies must still be ordered after every other write.
"""

import functools

from stand_in.library import library

_ORDINARY, _WRITES_BACK, _SERVES = range(3)


def _in_role(owner, name, role):
    method = vars(owner)[name]

    @functools.wraps(method)
    def call(*args):
        library.stand_in_take_role(role)
        try:
            return method(*args)
        finally:
            library.stand_in_take_role(_ORDINARY)

    setattr(owner, name, call)


def install(bucket_kinds):
    from zeropp.comm.server import Server

    _in_role(Server, "_run", _SERVES)
    for kind in (bucket_kinds.Bucket, bucket_kinds.QuantizedBucket):
        _in_role(kind, "write_back_now", _WRITES_BACK)
