"""Draws what scripts put into `client_state`, and compares values by all that Python keeps."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import math
import pathlib
import types
import uuid

import numpy as np
import torch
from torch import Tensor, nn

Pair = collections.namedtuple("Pair", "a b")
Access = enum.Flag("Access", "read write")
Colour = enum.IntEnum("Colour", "red green")


class Odd(enum.Enum):
    MEAN = torch.tensor([0.4, 0.5])


class Fill(enum.Enum):
    ZERO = 0.0
    MISSING = math.nan
    BOTH = (math.nan, 1)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Box:
    value: object


def subclass(base):
    """Its constructor and `__setitem__` must not be needed."""

    def fail(*_):
        raise AssertionError("loading ran code")

    name = f"My{base.__name__}"
    globals()[name] = type(name, (base,), {"__init__": fail, "__setitem__": fail})
    return globals()[name]


class MyTensor(Tensor):
    pass


class MyParameter(nn.Parameter):
    pass


MINE = {
    base: subclass(base)
    for base in (dict, collections.OrderedDict, collections.defaultdict, list, set, tuple, str)
}
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128, torch.float64]
KEYS = [
    *(None, True, 7, -(2**70), 10**5000, 0.5, "a", "tensor", "\ud83d\ude00", "é\0", b"\xff"),
    *((1, ("x",)), frozenset({3}), Colour.red, Access.read | Access.write, Fill.MISSING, Fill.BOTH),
    *(pathlib.Path("a/b"), pathlib.PurePosixPath("c"), torch.bfloat16, torch.complex128, Odd.MEAN),
    *(decimal.Decimal("0.10"), uuid.UUID(int=5), datetime.date(2020, 2, 29), Frozen(3), int),
]
ATOMS = [
    *KEYS,
    *(math.nan, -math.inf, -0.0, complex(math.nan, -1), range(1, 9, 2), slice(None, 3)),
    *(np.float32(0.1), np.float64("nan"), np.uint8(3), np.bool_(True), np.datetime64("2020-01")),
    *(torch.Size([2, 0]), torch.device("cuda:1"), datetime.timedelta(1, 2, 3)),
]


def refused():
    """Each has state that a record cannot hold, or needs code to load."""

    @dataclasses.dataclass
    class Local:
        pass

    loop = []
    loop.append({"again": loop})
    return [
        *(print, lambda: 0, Colour, nn.ReLU(), object(), Local(), loop, torch.Generator()),
        *(collections.defaultdict(lambda: 1), np.array([None]), np.zeros(1, "i4,f4")),
        *(np.ma.masked_array([1], [True]), np.str_("a\0"), torch.empty(2, device="meta")),
        torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        torch.ones(2).max(0),
    ]


class Drawer:
    def __init__(self, rng, bad=()):
        self.rng, self.bad, self.drew_bad, self.made = rng, bad, False, []
        self.generator = torch.Generator().manual_seed(rng.randrange(2**31))

    def value(self, depth=4):
        rng = self.rng
        if self.bad and rng.random() < 0.02:
            self.drew_bad = True
            return rng.choice(self.bad)
        if self.made and rng.random() < 0.1:
            return rng.choice(self.made)
        kinds = [self.atom, self.tensor, self.array, *[self.container] * (3 if depth else 0)]
        value = rng.choice(kinds)(depth - 1)
        is_global = any(value is atom for atom in ATOMS)
        if depth and not is_global and hasattr(value, "__dict__") and rng.random() < 0.3:
            vars(value)[rng.choice(["_metadata", "note"])] = self.value(
                0 if self.bad else depth - 1
            )
        self.made.append(value)
        return value

    def atom(self, depth):
        return self.rng.choice(ATOMS)

    def array(self, depth):
        dtype = self.rng.choice(["f4", ">i2", "?", "U2", "c16", "m8[s]"])
        array = np.arange(6).reshape(2, 3).astype(dtype)
        return self.rng.choice([array, array.T, array[:0], array[0, 0, ...], bytearray(b"ab")])

    def tensor(self, depth):
        rng = self.rng
        earlier = [each for each in self.made if is_dense(each) and each.dim() and len(each)]
        if earlier and rng.random() < 0.4:
            base = as_plain(rng.choice(earlier))
        else:
            base = (3 * torch.randn(3, 4, generator=self.generator)).to(rng.choice(DTYPES))
        views = [base, base.T, base[1:], base[:, ::2], base[:0], base[:1].expand(2, -1), base.sum()]
        tensor = rng.choice(views)
        if tensor.dim() and rng.random() < 0.15:
            return tensor.to_sparse(layout=rng.choice([torch.sparse_coo, torch.sparse_csr]))
        grad = tensor.is_floating_point() and rng.random() < 0.5
        return nn.Parameter.__new__(
            rng.choice([Tensor, Tensor, nn.Parameter, MyTensor, MyParameter]), tensor, grad
        )

    def container(self, depth):
        rng = self.rng
        keys = rng.sample(KEYS, rng.randrange(4))
        base = rng.choice([*MINE, collections.deque, collections.Counter, Box, Pair, argparse])
        if base in (set, str):
            content = set(keys) if base is set else "text"
        elif base in (Box, Pair, argparse):
            fields = [self.value(depth) for _ in range(2)]
            spaces = argparse.Namespace, types.SimpleNamespace, collections.UserDict
            if base is argparse:
                return rng.choice(spaces)(a=fields[0], b=fields[1])
            return Pair(*fields) if base is Pair else rng.choice([Box, Frozen])(fields)
        elif issubclass(base, dict):
            factory = [rng.choice([None, list, collections.OrderedDict])]
            pairs = {key: self.value(depth) for key in keys}
            content = base(*factory * (base is collections.defaultdict), pairs)
        else:
            content = base(self.value(depth) for _ in keys)
        return as_mine(content) if base in MINE and rng.random() < 0.4 else content


def as_mine(content):
    base = type(content)
    if base in (tuple, str):
        return base.__new__(MINE[base], content)
    value = base.__new__(MINE[base])
    if base is collections.defaultdict:
        value.default_factory = content.default_factory
    if issubclass(base, dict):
        for key, item in content.items():
            base.__setitem__(value, key, item)
    else:
        base.__init__(value, content)
    return value


def as_plain(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def is_dense(value):
    return isinstance(value, Tensor) and value.layout == torch.strided


def assert_same(loaded, saved):
    """In types, values, order and attributes, and in what is one object or shares memory."""
    twins, tensors = {}, []

    def compare(ours, theirs):
        assert type(ours) is type(theirs)
        if isinstance(theirs, enum.Enum | type):
            assert ours is theirs
            return
        if isinstance(theirs, Tensor | np.ndarray | list | dict | set | Box):
            if id(theirs) in twins:
                assert twins[id(theirs)][0] is ours
                return
            twins[id(theirs)] = ours, theirs
        if isinstance(theirs, Tensor):
            assert ours.requires_grad == theirs.requires_grad and ours.is_leaf
            assert ours.layout == theirs.layout
            plain = [as_plain(each) for each in (ours, theirs)]
            torch.testing.assert_close(*(each.to_dense() for each in plain), rtol=0, atol=0)
            if is_dense(theirs) and theirs.numel() and theirs.dtype != torch.complex128:
                tensors.append(plain)
        elif isinstance(theirs, np.ndarray):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        elif isinstance(theirs, dict):
            compare(list(ours.items()), list(theirs.items()))
            assert getattr(ours, "default_factory", 0) is getattr(theirs, "default_factory", 0)
        elif isinstance(theirs, list | tuple | collections.deque):
            for pair in zip(ours, theirs, strict=True):
                compare(*pair)
        elif isinstance(theirs, Frozen):
            compare(ours.value, theirs.value)
        elif isinstance(theirs, set | frozenset | int | str):
            assert ours == theirs
        elif not hasattr(theirs, "__dict__"):
            assert repr(ours) == repr(theirs)
        if hasattr(theirs, "__dict__"):
            compare(list(vars(ours).items()), list(vars(theirs).items()))

    compare(loaded, saved)
    places = [[addresses(each) for each in pair] for pair in tensors]
    for ours, theirs in places:
        assert [bool(ours & o) for o, _ in places] == [bool(theirs & t) for _, t in places]


def addresses(tensor):
    offsets = torch.arange(tensor.untyped_storage().nbytes()).as_strided(
        tensor.shape, tensor.stride()
    )
    return set((tensor.data_ptr() + offsets * tensor.itemsize).flatten().tolist())
