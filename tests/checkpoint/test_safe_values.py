"""Client and scheduler state comes back as it was, or is refused when saving."""

import argparse
import collections
import enum
import math
import pathlib
import random
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from zeropp.checkpoint.values import MAX_DEPTH, decode, encode
from zeropp.errors import CheckpointError


def round_trip(value):
    text, tensors = encode(value, "client_state")
    return decode(text, tensors.__getitem__)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**100, -math.inf, math.nan, -0.0, "\ud800é", b"\0\xff", 1 - 2j],
        {"tensor": 0, 1: (2,), (3, None): {"dict": []}},
        [collections.Counter({3: 2}), collections.OrderedDict(b=1, a=2), {1}, frozenset({2})],
        [collections.defaultdict(list, a=[1]), collections.deque([1], 4)],
        [argparse.Namespace(lr=0.1), types.SimpleNamespace(a=()), pathlib.Path("a/b")],
        [torch.Size([2]), torch.bfloat16, torch.device("cuda:1"), torch.get_rng_state()],
        [np.float32(0.1), np.float64(0.1), np.int64(3), np.bool_(True), np.str_("a")],
        [np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(["ab"]), np.array(1, ">i2")],
        [random.getstate(), np.random.get_state(), np.random.default_rng(0).bit_generator.state],
    ],
)
def test_values_keep_their_types(value):
    assert repr(round_trip(value)) == repr(value)


KEYS = st.none() | st.integers() | st.text(max_size=5) | st.tuples(st.integers(), st.binary())


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.recursive(
        KEYS | st.floats(), lambda v: st.lists(v) | st.tuples(v) | st.dictionaries(KEYS, v)
    )
)
def test_any_nesting_comes_back(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {1: v}, lambda v: (v,)])
def test_whatever_depth_is_saved_can_be_loaded(wrap):
    value = 0
    for _ in range(MAX_DEPTH + 1):
        value = wrap(value)
    assert round_trip(value) == value
    with pytest.raises(CheckpointError, match="nests over"):
        encode(wrap(value), "client_state")


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: np.cos(step / 10)),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [2]
        ),
    ],
)
def test_torch_schedulers(make):
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    scheduler = make(optimizer)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert repr(round_trip(scheduler.state_dict())) == repr(scheduler.state_dict())


@pytest.mark.parametrize(
    "value",
    [
        print,
        torch.nn.ReLU(),
        enum.IntEnum("Colour", "red").red,
        collections.namedtuple("Pair", "a b")(1, 2),
        collections.defaultdict(lambda: 1),
        np.array([object()]),
        torch.eye(2).to_sparse(),
    ],
)
def test_the_rest_is_refused_by_its_place(value):
    with pytest.raises(CheckpointError, match=r"client_state\['run'\]\[1\] cannot be saved"):
        encode({"run": [0, value]}, "client_state")
