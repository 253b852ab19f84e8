"""A bad argument raises, and nothing is written."""

import pytest
import torch

from zeropp.errors import UsageError
from zeropp.formats import message_bytes
from zeropp.ops.partition import decode, encode, fingerprint, pack, reassemble
from zeropp.ops.quant import Feedback, Received, accumulate, quantize
from zeropp.ops.step import ADAMW, LION, Segment, add_squared_norm, fused_step

ADAM = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.0}
FIRST = ADAMW.coefficients(ADAM, 1)


def floats(*shape):
    return torch.ones(shape)


def messages(*shape):
    return torch.ones(shape, dtype=torch.uint8)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def good_arguments(function):
    received, feedback = Received(messages(1, 272), 8), Feedback(messages(2, 144), 0.8)
    sources = {"values": floats(256), "received": received}
    return {
        quantize: sources
        | {"out": messages(2, 80), "bits": 4, "chunks": 2, "order": ints(1, 0)}
        | {"feedback": feedback},
        accumulate: sources | {"out": floats(128), "start": 128},
        pack: {"tensors": [floats(2, 3), floats(4)], "offsets": [0, 8], "out": floats(12)},
        reassemble: {"pieces": [floats(6), floats(4)], "offsets": [6, 0], "out": floats(12)},
        encode: {"values": floats(128), "out": messages(80), "bits": 4, "base": floats(128)},
        decode: {"messages": messages(2, 80), "out": floats(256), "bits": 4},
        fingerprint: {"values": floats(256), "out": ints(0, 0)},
        fused_step: {"rule": ADAMW, "segments": [Segment(0, 8, FIRST)]}
        | {"master": floats(8), "grad": floats(8), "state": [floats(8), floats(8)]}
        | {"copy": floats(8)},
        add_squared_norm: {"values": floats(8), "total": torch.zeros(1, dtype=torch.float64)},
    }[function]


def tensors_in(arguments):
    return [x for x in torch.utils._pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]


def assert_refused(function, arguments, message):
    readable = [x for x in tensors_in(arguments) if not x.is_meta and not x.is_sparse]
    before = [(x, x.clone()) for x in readable if x.untyped_storage().nbytes()]
    with pytest.raises(UsageError, match=message):
        function(**arguments)
    assert all(torch.equal(now, then) for now, then in before)


def released(tensor):
    view = tensor.new_ones(16 + tensor.numel())[16:].view(tensor.shape)
    view.untyped_storage().resize_(0)
    return view


SPOILERS = {
    "dtype": (lambda x: x.long(), "must be"),
    "stride": (lambda x: torch.stack([x, x], -1)[..., 0], "contiguous"),
    "device": (lambda x: x.to("meta"), "meta|total must be"),
    "layout": (lambda x: x.to_sparse(), "dense"),
    "memory": (released, "released"),
}


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize(
    "function",
    [quantize, accumulate, pack, reassemble, encode, decode, fingerprint, fused_step],
    ids=lambda function: function.__name__,
)
def test_every_tensor_is_checked(device, function, fault):
    spoil, message = SPOILERS[fault]
    with device:
        arguments = good_arguments(function)
    function(**arguments)
    for victim in tensors_in(arguments):
        spoilt = torch.utils._pytree.tree_map(
            lambda x, victim=victim: spoil(x) if x is victim else x, arguments
        )
        assert_refused(function, spoilt, message)


CASES = [
    (quantize, lambda: {"values": floats(255)}, "not whole groups"),
    (quantize, lambda: {"chunks": 0}, "do not split into 0"),
    (quantize, lambda: {"chunks": 4}, "size of a chunk is 64"),
    (quantize, lambda: {"bits": 5}, "Use 8, 4, 3 or 2"),
    (quantize, lambda: {"bits": 8}, "128 values at 8 bits take 144"),
    (quantize, lambda: {"order": ints(0)}, "out has 2 rows, but order has 1"),
    (quantize, lambda: {"out": messages(160)}, "2 dimensions"),
    (quantize, lambda: {"out": messages(161)[1:].view(2, 80)}, "16-byte boundary"),
    (quantize, lambda: {"out": messages(2, 81)[:, :80]}, "16-byte boundary"),
    (quantize, lambda: {"out": messages(80).expand(2, 80)}, "must not overlap"),
    (quantize, lambda: {"received": Received(floats(1, 128), None)}, "rows of 128 elements"),
    (quantize, lambda: {"received": Received(messages(1, 144), 8)}, "take 272"),
    (quantize, lambda: {"feedback": Feedback(messages(1, 144), 0.8)}, "error has 1 rows"),
    (quantize, lambda: {"feedback": Feedback(messages(2, 80), 0.8)}, "take 144"),
    (quantize, lambda: {"feedback": Feedback(messages(2, 144), 1.5)}, "beta is 1.5"),
    (quantize, lambda: {"feedback": Feedback(messages(2, 144), 0, float("nan"))}, "gain is nan"),
    (accumulate, lambda: {"start": 256}, "do not fit"),
    (accumulate, lambda: {"start": -128}, "do not fit"),
    (accumulate, lambda: {"start": 64}, "start is 64"),
    (accumulate, lambda: {"out": floats(100)}, "size of out is 100"),
    (pack, lambda: {"offsets": [0, 9]}, "do not fit"),
    (pack, lambda: {"offsets": [0, 2**63 - 1]}, "do not fit"),
    (pack, lambda: {"offsets": [0, 5]}, "before the last one ends"),
    (pack, lambda: {"offsets": [0]}, "2 tensors but 1 offsets"),
    (reassemble, lambda: {"offsets": [3, 0]}, "before the last one ends"),
    (reassemble, lambda: {"offsets": [6, -1]}, "do not fit"),
    (reassemble, lambda: {"offsets": [0]}, "2 pieces but 1 offsets"),
    (encode, lambda: {"base": floats(0)}, "base has 0 elements"),
    (encode, lambda: {"out": messages(66)}, "take 80"),
    (decode, lambda: {"out": floats(384)}, "2 messages do not share"),
    (decode, lambda: {"out": floats(512)}, "take 144"),
    (decode, lambda: {"messages": messages(0, 80)}, "0 messages do not share"),
    (fingerprint, lambda: {"out": ints(0)}, "values has 2 groups"),
    (fused_step, lambda: {"segments": [Segment(0, 4, FIRST), Segment(4, 5, FIRST)]}, "do not fit"),
    (fused_step, lambda: {"grad": floats(7)}, "gradient has 7 elements"),
    (fused_step, lambda: {"copy": floats(0)}, "copy has 0 elements"),
    (fused_step, lambda: {"state": [floats(8), floats(9)]}, "state has 9 elements"),
    (fused_step, lambda: {"rule": LION}, "keeps 1 state tensors, not 2"),
    (fused_step, lambda: {"threads": 0}, "threads is 0"),
    (add_squared_norm, lambda: {"total": floats(1)}, "one float64"),
    (add_squared_norm, lambda: {"values": floats(2, 4).t()}, "contiguous"),
    (add_squared_norm, lambda: {"values": ints(1)}, "must be float32"),
]


def test_sizes_offsets_and_settings_are_checked(device):
    for function, changes, message in CASES:
        with device:
            arguments = good_arguments(function) | changes()
        assert_refused(function, arguments, message)


@pytest.mark.parametrize("index", [2, -1])
def test_the_order_is_checked_on_the_cpu(index):
    assert_refused(quantize, good_arguments(quantize) | {"order": ints(0, index)}, "names chunk")


@pytest.mark.parametrize(("numel", "bits"), [(100, 4), (-128, 4), (128, 16)])
def test_there_is_no_size_for_an_impossible_message(numel, bits):
    with pytest.raises(UsageError):
        message_bytes(numel, bits)
