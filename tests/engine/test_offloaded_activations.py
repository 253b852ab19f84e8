"""Offloaded activations change no bit, leave the device, and come back ahead of their use."""

import contextlib
import copy
import errno
import gc
import os
import pickle
import random
from functools import partial
from unittest import mock

import oracle
import pytest
import torch
from oracle import Block, Stack, sgd
from ranks import Log
from staging import CPU, separate_host_memory
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from wide_cases import wide

from zeropp import torch_private
from zeropp.config import load_config
from zeropp.errors import ConfigError, UsageError
from zeropp.integrations.names import recompute
from zeropp.plan.policy import Place
from zeropp.state.arena import Arena
from zeropp.state.movers import Mover
from zeropp.training import activation_hooks, activations

HOST = Place("cpu", offloaded=True)
KB = 1 << 10


@contextlib.contextmanager
def watching():
    """Storages of any size may move. Yields the bytes of each one that is sent, and fetched."""
    sent, fetched, send, fetch = [], [], Mover.send, Mover.fetch
    with (
        separate_host_memory(),
        mock.patch.object(activations, "SMALLEST", 1),
        mock.patch.object(Mover, "send", lambda *a: sent.append(len(a[1])) or send(*a)),
        mock.patch.object(Mover, "fetch", lambda *a: fetched.append(a[2]) or fetch(*a)),
    ):
        yield sent, fetched


# The hooks alone


def offloader():
    return activations.Offloader(torch.device("cpu"), HOST)


def chain(x, depth, seen=None):
    """Each link saves its input alone, which is a little larger than the one before."""
    for _ in range(depth):
        x = torch.cat([x, x[:1]])
        if seen is not None:
            seen.append(StorageWeakRef(x.untyped_storage()))
        x = x.sin()
    return x.sum()


def alive(refs):
    return [index for index, ref in enumerate(refs) if not ref.expired()]


def test_all_but_the_last_few_leave_the_device():
    x, seen = torch.randn(8 * KB, requires_grad=True), []
    with offloader().hooks():
        loss = chain(x, 12, seen)
    assert alive(seen) == [9, 10, 11]
    assert torch.equal(*(torch.autograd.grad(each, x)[0] for each in (loss, chain(x, 12))))


def test_a_large_one_at_the_end_stays_although_small_ones_follow():
    x = torch.randn(8 * KB, requires_grad=True)
    with watching() as (sent, _), offloader().hooks():
        loss = x.repeat(64).sin().sum() + chain(x, 6)
        assert max(sent) < 2 * x.nbytes
        loss = loss + chain(x, 12)
        assert max(sent) == 64 * x.nbytes


def test_each_is_fetched_once_and_before_backward_asks_for_it_across_forwards():
    x, ours, ahead = torch.randn(8 * KB, requires_grad=True), offloader(), []
    unpack = ours.unpack

    def noting(saved):
        ahead.append(saved.tensor is not None or saved.storage.copy is not None)
        return unpack(saved)

    with watching() as (sent, fetched), saved_tensors_hooks(ours.pack, noting):
        (chain(x, 6) + chain(x[100:], 6)).backward()
    assert len(sent) == 11 and fetched == sent[::-1][2:] and ahead == [True] * 12


def test_a_retained_graph_does_not_fill_the_device_again():
    x, ours, most = torch.randn(8 * KB, requires_grad=True), offloader(), []
    unpack = ours.unpack

    def on_device():
        return sum(storage.copy is not None for storage in ours._fetched)

    with saved_tensors_hooks(ours.pack, lambda saved: most.append(on_device()) or unpack(saved)):
        middle = chain(x, 6) * x
        loss = chain(middle, 6)
    first = torch.autograd.grad(loss, x, retain_graph=True)[0]
    torch.autograd.grad(loss, middle, retain_graph=True)  # it stops short of what it prefetched
    assert max(most) == 1 and on_device() == 0
    assert torch.equal(first, torch.autograd.grad(loss, x)[0])


class Spy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen, *tensors):
        ctx.save_for_backward(*tensors)
        ctx.seen = seen
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.seen += ctx.saved_tensors
        return grad, None, *[None] * len(ctx.seen)


def views_of(whole):
    cut = whole[3:, 5::2].t(), whole[1].expand(4, -1), whole.view(torch.int16)[:, 1:], whole[:0]
    return [whole, whole, *cut]


def test_views_and_tensors_saved_twice_move_once_and_keep_their_layout():
    x, seen, values = torch.randn(8 * KB, requires_grad=True), [], torch.randn(101, 77)
    with watching() as (sent, fetched), offloader().hooks():
        chain(Spy.apply(x, seen, *views_of(values.clone())), 5).backward()
    assert sent.count(values.nbytes) == fetched.count(values.nbytes) == 1
    assert len({tensor.untyped_storage().data_ptr() for tensor in seen}) == 1
    for ours, theirs in zip(seen, views_of(values), strict=True):
        assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
        assert torch.equal(ours, theirs)


def test_what_is_more_than_its_bytes_or_is_used_elsewhere_stays():
    x, seen, held = torch.randn(8 * KB, requires_grad=True), [], torch.randn(999)

    def odd():
        ones = torch.ones(999)
        borrowed = torch.frombuffer(bytearray(b"\1" * 999 * 4), dtype=torch.int32)
        return (ones * 1j).conj(), (ones * 1j).conj().imag, ones.to_sparse(), borrowed, held[1:]

    with watching() as (sent, _), offloader().hooks():
        loss = chain(Spy.apply(x, seen, *odd()), 5)
        held.data.zero_()  # which plain PyTorch's backward would see
        loss.backward()
    assert min(sent) > x.nbytes
    torch.testing.assert_close(seen, list(odd()), rtol=0, atol=0)


def test_an_edit_in_place_is_refused_as_in_plain_pytorch():
    x = torch.randn(8 * KB, requires_grad=True)
    with offloader().hooks():
        loss = chain(x.exp().mul_(2), 5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_varying_lengths_and_forgotten_forwards_take_bounded_room():
    ours, lengths, most = offloader(), random.Random(0), 64 * KB
    gc.disable()
    try:
        for step in range(60):
            x = torch.ones(lengths.randrange(4 * KB, most) if step else most, requires_grad=True)
            with ours.hooks():
                loss = chain(x, 8)
            if step % 3:
                loss.backward()
    finally:
        gc.enable()
    assert 0 < ours.arena.nbytes <= 2 * 8 * 4 * most  # the last graph lives until the next is made
    assert len(ours._saved) < 100 and len(ours._in_use) < 100


def test_an_arena_never_gives_out_the_same_byte_twice():
    arena, draw, rooms, peak = Arena(HOST), random.Random(0), {}, 0
    for mark in range(1, 200):
        size = draw.randrange(1, 900 * KB)
        rooms[mark] = arena.take(size)
        assert 0 <= sum(piece.nbytes for piece in rooms[mark].pieces) - size < 4 * KB
        for piece in rooms[mark].pieces:
            piece.resident().fill_(mark)
        peak = max(peak, sum(piece.nbytes for room in rooms.values() for piece in room.pieces))
        while len(rooms) > draw.randrange(12):
            mark = draw.choice(list(rooms))
            assert all((piece.read() == mark).all() for piece in rooms.pop(mark).pieces)
    assert arena.nbytes < 2 * peak


# Engines


class Fused(Block):
    """It saves views of one storage, one tensor twice, and a mask of dropout."""

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = torch.cat([hidden[..., :14] * hidden[..., 15:], hidden[..., 14:] ** 2], -1)
        return x + self.down(nn.functional.dropout(hidden * hidden.sigmoid(), 0.1))


class Varying(Stack):
    def __init__(self, recompute=None):
        super().__init__(depth=6, block=Fused, recompute=recompute)

    def batch(self, generator):
        length = int(torch.randint(3, 40, (), generator=generator))
        return torch.randint(17, (4, length), generator=generator)


def twice(forward, backward, batch):
    loss = forward(batch)
    backward(loss, retain_graph=True)
    backward(loss * 2)


def several(forward, backward, batch):
    first, _unused, second = forward(batch), forward(batch[1:]), forward(batch[:2])
    forward(batch)
    backward(first + second)


def offloading(settings, device, folder=None):
    return settings | {"zeropp": {"offload_activations": {"device": device, "nvme_path": folder}}}


def train_both_ways(make, settings, device, folder, loop=oracle.one_backward):
    runs = []
    with watching() as (sent, fetched):
        for each in (settings, offloading(settings, device, folder)):
            runs.append(oracle.train_sharded(make, each, sgd, steps=2, loop=loop))
    assert sent and fetched and torch_private.current_saved_tensor_hooks() is None
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [oracle.one_backward, twice, several])
@pytest.mark.parametrize("device", ["cpu", "nvme"])
@pytest.mark.parametrize("recompute", [None, "reentrant", "plain"])
@pytest.mark.parametrize("stage", [wide(0), wide(1), 2, 3])
def test_training_changes_by_no_bit(ranks, tmp_path, stage, recompute, device, loop):
    make = partial(Varying, recompute)
    ranks.run(2, train_both_ways, make, oracle.config(stage, 2), device, str(tmp_path), loop)


def train_on_nvme(folder):
    with watching() as (_, fetched):
        trained = oracle.train_sharded(Stack, offloading(oracle.config(3), "nvme", folder), sgd)
    assert fetched
    return trained


def test_training_is_plain_pytorchs(ranks, tmp_path):
    expected = oracle.train_plain(Stack, 2, oracle.config(3), sgd)
    oracle.assert_same(ranks.run(2, train_on_nvme, str(tmp_path)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [wide(2), 3])
def test_compiled_blocks(ranks, tmp_path, stage):
    settings = oracle.config(stage, compile={"enabled": True, "backend": "aot_eager"})
    ranks.run(1, train_both_ways, Stack, settings, "nvme", str(tmp_path))


def sent_by_a_forward(stage, call):
    with watching() as (sent, _):
        engine = oracle.start(partial(Stack, 6), offloading(oracle.config(stage), "cpu"))
        engine.backward(call(engine.module, oracle.draw(engine.module, 0, 0)))
    assert torch_private.current_saved_tensor_hooks() is None
    return sent


def whole(model, tokens):
    return model(tokens)


def by_parts(model, tokens):
    return model.forward(tokens)


def interrupted(model, tokens):
    hook = model.head.register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        model(tokens)
    hook.remove()
    return model(tokens)


def under_own_hooks(model, tokens):
    with torch.autograd.graph.save_on_cpu():
        return model(tokens)


def recomputed_whole(model, tokens):
    return checkpoint(model, tokens, use_reentrant=False)


def on_copies(model, tokens):
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    return sum(each(tokens) for each in copies)


class Embedding(Stack):
    """Like transformers' models, it holds its embeddings until it returns, and has no loss."""

    def forward(self, tokens):
        embeddings = self.embed(tokens)
        self.embeddings = StorageWeakRef(embeddings.untyped_storage())
        return self.run(embeddings).sum()


def embeddings_are_gone_in_backward():
    with watching():
        engine = oracle.start(
            partial(Embedding, 12, recompute="plain"), offloading(oracle.config(2), "cpu")
        )
        model, gone = engine.module, []
        model.blocks[9].up.weight.register_hook(lambda _: gone.append(model.embeddings.expired()))
        engine.backward(engine(oracle.draw(model, 0, 0)))
    return gone


def test_what_a_module_held_until_it_returned_leaves_too(ranks):
    assert ranks.run(2, embeddings_are_gone_in_backward) == [[True]] * 2


@pytest.mark.slow
def test_which_calls_offload(ranks):
    sent = partial(ranks.run, 1, sent_by_a_forward)
    assert sent(0, whole) == sent(3, whole) != [[]]  # so no weight is among them
    assert sent(0, by_parts) == sent(3, by_parts) != [[]]
    assert sent(2, interrupted) != [[]]
    assert sent(3, under_own_hooks) == sent(3, recomputed_whole) == sent(2, on_copies) == [[]]


def as_one_graph(model, tokens):
    return torch.compile(model, backend="aot_eager")(tokens)


def block_by_block(model, tokens):
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return model(tokens)


def said_by_a_forward(call):
    with Log() as log:
        sent_by_a_forward(2, call)
    return "".join(line for line in log.text.splitlines() if "offload_activations" in line)


@pytest.mark.slow
def test_a_forward_that_cannot_be_offloaded_says_why(ranks):
    said = partial(ranks.run, 1, said_by_a_forward)
    assert said(whole) == said(block_by_block) == [""]
    assert "one compiled graph" in said(as_one_graph)[0]
    assert "other saved-tensor hooks" in said(under_own_hooks)[0]


class Checkpointing(Stack):
    def run(self, x):
        for block in self.blocks:
            x = recompute.checkpoint(block, x)
        return x


def in_a_block(forward, backward, batch):
    with recompute.CheckpointHiddenStatesOffload(min_offload_bytes=0):
        backward(forward(batch))


def train_by_deepspeeds_names(way):
    make, settings, loop = partial(Checkpointing, 6), oracle.config(3), oracle.one_backward
    with watching() as (_, fetched), mock.patch.dict(recompute._settings, clear=True):
        if way == "key":
            settings["activation_checkpointing"] = {"cpu_checkpointing": True}
        recompute.configure(None, checkpoint_in_cpu=way == "configure")
        trained = oracle.train_sharded(make, settings, loop=in_a_block if way == "block" else loop)
    activation_hooks._host_offloader.cache_clear()
    assert fetched
    return trained


@pytest.mark.slow
@pytest.mark.parametrize("way", ["key", "configure", "block"])
def test_deepspeeds_names(ranks, way):
    expected = oracle.train_plain(partial(Stack, 6), 2, oracle.config(3))
    oracle.assert_same(ranks.run(2, train_by_deepspeeds_names, way), expected)


@pytest.mark.parametrize(
    ("value", "ours", "device"),
    [
        (True, {}, "cpu"),
        ("true", {"pin_memory": False}, "cpu"),
        (False, {}, "none"),
        ("auto", {}, "none"),
        (True, {"device": "none"}, "none"),
        (True, {"device": "nvme", "nvme_path": "."}, "nvme"),
    ],
)
def test_cpu_checkpointing_is_the_same_setting(value, ours, device):
    settings = oracle.config(
        2, activation_checkpointing={"cpu_checkpointing": value, "profile": False}
    )
    loaded = load_config(settings | {"zeropp": {"offload_activations": ours}}, 1)
    assert loaded.zeropp.offload_activations.device == device


def test_mistakes_in_the_config():
    with pytest.raises(ConfigError, match=r"offload_activations\.nvme_path is missing"):
        load_config(offloading(oracle.config(2), "nvme"), 1)
    with pytest.raises(ConfigError, match="cpu_checkpointing is .maybe."):
        load_config(oracle.config(2, activation_checkpointing={"cpu_checkpointing": "maybe"}), 1)


def said_at_the_start(folder):
    with pytest.raises(ConfigError, match="cannot hold a file"):
        oracle.start(Stack, offloading(oracle.config(2), "nvme", folder))
    engine = oracle.start(Stack, offloading(oracle.config(2), "nvme", os.path.dirname(folder)))
    with pytest.raises(UsageError, match="fixed addresses"):
        engine.compile("cudagraphs")
    with Log() as log:
        oracle.start(Stack, oracle.config(2, zeropp={"offload_activations": CPU}))
    return log.text


def test_what_cannot_work_is_told_at_once(ranks, tmp_path):
    (file := tmp_path / "file").touch()
    (said,) = ranks.run(1, said_at_the_start, str(file))
    assert ("offload_activations has no effect" in said) != torch.cuda.is_available()


def fill_the_disk(folder):
    engine = oracle.start(Stack, offloading(oracle.config(2), "nvme", folder))
    full = mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left"))
    with watching(), full if engine.global_rank else contextlib.nullcontext():
        oracle.advance(engine, range(1))


@pytest.mark.slow
def test_a_full_disk_stops_every_rank_and_says_why(ranks, tmp_path):
    other, own = ranks.attempt(2, fill_the_disk, str(tmp_path))
    assert str(tmp_path) in other.message and "No space left" in other.message
    assert "No space left" in own.message and "Offloaded activations take" in own.message
