"""Client and scheduler state comes back as it was, or is refused when saving."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import json
import math
import os
import pathlib
import random
import sys
import types

import drawn_values
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from zeropp.checkpoint.values import MAX_DEPTH, decode, encode
from zeropp.errors import CheckpointError

Pair = collections.namedtuple("Pair", "a b")
Access = enum.Flag("Access", "read write")
Colour = enum.IntEnum("Colour", "red green")


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    colour: Colour = Colour.green
    built = []

    def __post_init__(self):
        self.built.append(1)


class Attributes(dict):
    pass


def round_trip(value):
    text, tensors = encode(value, "client_state")
    return decode(text, lambda index: tensors[index].detach().clone().contiguous())


def test_drawn_values_come_back_or_are_refused_by_their_place():
    bad, refusals = drawn_values.refused(), 0
    for seed in range(int(os.environ.get("ZEROPP_CASES", "400"))):
        drawer = drawn_values.Drawer(random.Random(seed), bad if seed % 2 else ())
        value = {"run": drawer.value()}
        try:
            if drawer.drew_bad:
                refusals += 1
                with pytest.raises(CheckpointError, match=r"client_state\['run'\].* cannot be"):
                    encode(value, "client_state")
            else:
                drawn_values.assert_same(round_trip(value), value)
        except BaseException as error:
            raise AssertionError(f"seed {seed}") from error
    assert refusals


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
        [Access.read | Access.write, Access(0), Access.read, datetime.time(1, 2)],
        [Colour.red, Pair(1, Settings()), range(1, 9, 2), datetime.timedelta(1, 2, 3)],
        [
            datetime.date(2020, 2, 29),
            datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc),
        ],
        [random.getstate(), np.random.get_state(), np.random.default_rng(0).bit_generator.state],
    ],
)
def test_values_keep_their_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_loading_calls_no_constructor():
    value, built = Attributes(a=Settings()), len(Settings.built)
    loaded = round_trip(value)
    assert (type(loaded), loaded, len(Settings.built)) == (Attributes, value, built)


@pytest.mark.parametrize("name", ["this:Absent", "subprocess:Popen", "builtins:eval"])
@pytest.mark.parametrize(
    ("tag", "parts", "plain"),
    [
        ("enum", ["1"], "1"),
        ("namedtuple", [["1"]], ("1",)),
        ("dataclass", [{"dict": []}], {}),
        ("object", [None, {"dict": [["args", "ls"]]}], {"args": "ls"}),
        ("object", [["1"], {"dict": []}], ["1"]),
        ("global", [], None),
    ],
)
def test_a_class_that_is_absent_or_of_another_kind_gives_plain_data(name, tag, parts, plain):
    assert decode(json.dumps({tag: [name, *parts]}).encode(), None) == plain
    assert "this" not in sys.modules


@pytest.mark.parametrize("tag", ["dataclass", "dict subclass", "namedtuple", "defaultdict"])
def test_a_part_of_another_type_is_not_iterated_over(tag):
    part = {"SimpleNamespace": [{"dict": [["keys", 1]]}]}
    with pytest.raises(ValueError, match="a SimpleNamespace is in place of"):
        decode(json.dumps({tag: ["list", part]}).encode(), None)


def test_a_config_keeps_its_values_and_no_resolver_runs_after_loading(monkeypatch):
    library = pytest.importorskip("omegaconf").OmegaConf
    monkeypatch.setenv("TOKEN", "secret")
    config = library.create({"a": [1], "b": "${a.0}", "c": "${oc.env:TOKEN}", "d": "???"})
    config.e = "${oc.decode:'7'}"
    loaded = round_trip(config)
    assert (loaded.a, loaded.b, loaded.c, loaded.e) == ([1], 1, "${oc.env:TOKEN}", 7)
    assert library.is_missing(loaded, "d")


KEYS = st.none() | st.integers() | st.text(max_size=5) | st.tuples(st.integers(), st.binary())


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.recursive(
        KEYS | st.floats(), lambda v: st.lists(v) | st.tuples(v) | st.dictionaries(KEYS, v)
    )
)
@pytest.mark.slow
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


@pytest.mark.parametrize("value", [*drawn_values.refused(), Settings(colour=print)])
def test_the_rest_is_refused_by_its_place(value):
    with pytest.raises(CheckpointError, match=r"client_state\['run'\]\[1\].* cannot be saved: "):
        encode({"run": [0, value]}, "client_state")


def test_the_place_leads_through_attributes():
    state = torch.nn.Linear(1, 1).state_dict(keep_vars=True)
    state["bias"].notes = Settings({"hook": print})
    with pytest.raises(CheckpointError, match=r"^state\['bias'\]\.notes\.colour\['hook'\] cannot"):
        encode(state, "state")


class Meter:
    def __init__(self):
        self.total, self.rule = 3, math.sqrt


def test_what_torch_was_told_is_safe_comes_back():
    with pytest.raises(CheckpointError, match="add_safe_globals"):
        encode(Meter(), "client_state")
    with torch.serialization.safe_globals([Meter, math.sqrt]):
        drawn_values.assert_same(round_trip(Meter()), Meter())
        text, _ = encode(Meter(), "client_state")
    assert decode(text, None) == {"total": 3, "rule": None}


def test_a_part_of_a_config_keeps_its_references_to_the_rest():
    library = pytest.importorskip("omegaconf").OmegaConf
    root = library.create({"size": 3, "models": [{"width": "${size}", "depth": 1}]})
    edited = copy.deepcopy(root.models[0])
    edited.depth = 2
    assert round_trip(edited) == {"width": 3, "depth": 2}


def test_the_types_of_format_2_still_load():
    """As that release wrote them. It could not read the last two itself."""
    named = {"dict": [["colour", {"enum": [f"{__name__}:Colour", 1]}]]}
    record = [
        {"dataclass": [f"{__name__}:Settings", named]},
        {"namedtuple": [f"{__name__}:Pair", [1, 2]]},
        {"dict subclass": [f"{__name__}:Attributes", {"dict": [["a", 1]]}]},
        {"defaultdict": ["list", {"dict": []}]},
        {"enum": ["drawn_values:Fill", math.nan]},
        {"enum": ["drawn_values:Odd", {"tensor": 0}]},
    ]
    expected = [Settings(Colour.red), Pair(1, 2), Attributes(a=1), collections.defaultdict(list)]
    expected += [drawn_values.Fill.MISSING, drawn_values.Odd.MEAN]
    loaded = decode(json.dumps(record).encode(), lambda _: torch.tensor([0.4, 0.5]))
    assert [(type(each), repr(each)) for each in loaded] == [(type(e), repr(e)) for e in expected]


DOUBLING = [{"shared": [0, []]}, *({"shared": [n + 1, [{"same": n}] * 2]} for n in range(60))]
CALLABLE = {"object": [f"{__name__}:Settings", None, {"dict": []}]}
OUT_OF_RANGE = [
    "torch.sparse_coo",
    {"Size": [2]},
    {"tensor": 0},
    {"view": [{"tensor": 0}, 0, [1], [1]]},
]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (DOUBLING, "stand for over"),
        ({"view": [{"tensor": 0}, 0, [2**40], [0]]}, "larger than its storage"),
        ({"view": [{"tensor": 0}, 1, [1], [1]]}, "out of bounds"),
        ({"sparse": OUT_OF_RANGE}, "inconsistent with indices"),
        ({"defaultdict": [CALLABLE, {"dict": []}]}, "factory must be"),
        ({"bits": [{"dtype": ["torch.qint8"]}, {"Size": [8]}, {"tensor": 0}]}, "no scale"),
    ],
)
def test_a_record_that_would_exhaust_or_overrun_memory_or_call_code_is_refused(record, cause):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        decode(json.dumps(record).encode(), lambda _: torch.tensor([[5]]))
