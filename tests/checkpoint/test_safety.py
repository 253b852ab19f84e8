"""A save that stops loses nothing, and a load that cannot finish changes nothing."""

import contextlib
import errno
import itertools
import os
import re
import resource
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import fuzz_readers
import pytest
import tiny
import torch
import torch.distributed as dist
from saved_runs import LOCO, assert_same, start, train_and_save, weights
from storage import Storage, on_both_storages, save_with_weights

from zeropp.checkpoint import files, manifest
from zeropp.checkpoint.folder import open_checkpoint
from zeropp.cli.main import main
from zeropp.errors import CheckpointError

STAGE_3 = Path(__file__).parent / "fixtures/zeropp/stage3"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STAGE_3, tmp_path / "run")


def rank_file(run, rank=1):
    return next(run.glob(f"*/rank{rank}-*"))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def flip_moment(run):
    piece = open_checkpoint(run).moments()["blocks.1.2.weight"]["exp_avg"].pieces[-1]
    flip(piece.extent.path, piece.offset)


def edit_manifest(old, new, sign=False):
    def edit(run):
        path = run / "global_step3/manifest.json"
        text = path.read_bytes().replace(old, new, 1)
        fuzz_readers.sign(path, text.partition(b"\n")[2]) if sign else path.write_bytes(text)

    return edit


DAMAGE = {
    r"rank1-\w+.safetensors is truncated": lambda run: os.truncate(rank_file(run), 2000),
    r"rank1-\w+.safetensors is missing": lambda run: rank_file(run).unlink(),
    "altered: optimizer/exp_avg/blocks.1.2.weight fails": flip_moment,
    "altered: its header fails": lambda run: flip(rank_file(run), 30),
    "manifest.json is truncated or altered": edit_manifest(b'"stage":3', b'"stage":2'),
    "format version 4.*Upgrade": edit_manifest(b'"version": 1', b'"version": 4'),
    "manifest.json is damaged.*name": edit_manifest(b'"rank1-', b'"../rank1-', sign=True),
    "manifest.json is missing": lambda run: (run / "global_step3/manifest.json").unlink(),
    "cannot be a tag": lambda run: (run / "latest").write_text("../run/global_step3"),
}


def refuses(config, run, message, model=None, **options):
    engine = start(config, seed=1, model=model)
    before = weights(engine)
    with pytest.raises(CheckpointError, match=message):
        engine.load_checkpoint(run, **options)
    assert_same(weights(engine), before)
    assert engine.global_steps == 0


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_fails_on_every_rank_before_any_change(ranks, run, message, capsys):
    DAMAGE[message](run)
    ranks.run(2, refuses, tiny.config(3), run, message)
    assert main(["inspect", str(run)]) == 1
    assert "Verified" not in capsys.readouterr().out


def mismatches(run):
    config = tiny.config(2)
    wider, longer, shorter = tiny.Tiny(), tiny.Tiny(), tiny.Tiny()
    wider.blocks[0][2] = torch.nn.Linear(28, 6)
    longer.more = torch.nn.Linear(1, 1)
    del shorter.gain
    shapes = r"another model: blocks.0.2.weight is \[6, 28\] here and \[5, 28\] there"
    refuses(config, run, shapes, wider, load_module_strict=False)
    refuses(config, run, "lacks more.weight, more.bias", longer)
    refuses(config, run, "no place for gain", shorter)
    refuses(config, run, "no such folder", tag="global_step4")
    for kind in ("Lion", "SGD"):
        other = {"optimizer": {"type": kind, "params": {"lr": 0.1}}}
        refuses(config | other | {"zero_allow_untested_optimizer": True}, run, "another optimizer")
    stepwise = {"scheduler": {"type": "StepLR", "params": {"step_size": 2}}}
    refuses(config | stepwise, run, "another scheduler")


def test_another_model_optimizer_or_scheduler_is_refused(ranks, run):
    ranks.run(2, mismatches, run)


def bad_saves(directory):
    engine = start(tiny.config(3))
    for tag in ("../out", "/tmp/out", "", ".", "latest", "a\n"):
        with pytest.raises(CheckpointError, match="cannot be a tag"):
            engine.save_checkpoint(directory, tag)
    with pytest.raises(CheckpointError, match=r"client_state\['hook'\] cannot.*on rank 1"):
        engine.save_checkpoint(directory, client_state={"hook": print if dist.get_rank() else 0})
    assert not directory.exists()


def test_what_could_not_be_loaded_is_not_saved(ranks, tmp_path):
    ranks.run(2, bad_saves, tmp_path / "run")


def disk_fails_on(rank, storage):
    directory, export = storage.own, {"gather_16bit_weights_on_model_save": True}
    saved = train_and_save(storage.config(3), directory, async_save=True)
    before = sorted(directory.rglob("*"))
    engine = start(storage.config(3, export), seed=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        for tag, async_save in [("global_step3", False), ("new", False), ("global_step3", True)]:
            with pytest.raises(CheckpointError, match=f"cannot be written.*on rank {rank}"):
                engine.save_checkpoint(directory, tag, async_save=async_save)
                engine.wait_for_save()
        if rank == 0:
            with pytest.raises(CheckpointError, match="pytorch_model.bin cannot be written"):
                engine.save_16bit_model(directory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    engine.load_checkpoint(directory)
    assert_same(weights(engine), saved)
    assert sorted(directory.rglob("*")) == before


@pytest.mark.parametrize("rank", [0, 1])
@on_both_storages
def test_a_failed_write_is_raised_everywhere_and_leaves_nothing(ranks, tmp_path, node_local, rank):
    ranks.run(2, disk_fails_on, rank, Storage(tmp_path, node_local))


def each_write_fails(storage):
    engine, creating, errors = start(storage.config(3, LOCO)), files.creating, []
    places = [(0, "commit-"), *itertools.product((0, 1), ("manifest.json", "latest"))]
    for (rank, name), tag in itertools.product(places, ("same", "new")):

        @contextlib.contextmanager
        def fail(path, rank=rank, name=name):
            with creating(path) as file:
                if dist.get_rank() == rank and name in path.name:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                yield file

        if rank == 1 and not storage.node_local:
            break
        save_with_weights(engine, storage.own, "same")
        tiny.train(engine, [0])
        with mock.patch.object(files, "creating", fail), pytest.raises(CheckpointError) as caught:
            save_with_weights(engine, storage.own, tag)
        errors.append(message := str(caught.value))
        assert re.search(rf"{name}\S* cannot be written: No space.*on rank {rank}", message)
        assert storage.load_whole()["step"] in (engine.global_steps - 1, engine.global_steps)
        if "The checkpoint itself is whole" in message:
            assert storage.load_whole(tag)["step"] == engine.global_steps
        else:
            assert storage.load_whole()["step"] == engine.global_steps - 1
    return errors


@on_both_storages
@pytest.mark.slow
def test_a_failed_commit_on_any_node_leaves_a_checkpoint(ranks, tmp_path, node_local):
    errors = ranks.run(2, each_write_fails, Storage(tmp_path, node_local))[0]
    # Only the first two stop before the commit.
    assert ["is whole" in error for error in errors] == [False] * 2 + [True] * (len(errors) - 2)


def fill_disk(storage, disk):
    engine, outcomes = start(storage.config(3, LOCO)), []
    save_with_weights(engine, storage.own, "same")
    committed = 0
    for pages in range(12):
        tiny.train(engine, [pages])
        if dist.get_rank() == 0:
            (disk / "filler").write_bytes(b"")
            (disk / "filler").write_bytes(
                bytes(max(0, shutil.disk_usage(disk).free - pages * 4096))
            )
        try:
            save_with_weights(engine, storage.own, f"new{pages}" if pages % 3 else "same")
            committed = engine.global_steps
        except CheckpointError as error:
            outcomes.append(str(error))
        assert storage.load_whole()["step"] in (committed, engine.global_steps)
    return outcomes, committed


@on_both_storages
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint(ranks, tmp_path, node_local):
    storage = Storage(tmp_path, node_local)
    (disk := storage.disks[-1]).mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        errors, committed = ranks.run(2, fill_disk, storage, disk)[0]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert committed and all("No space left" in error for error in errors)
    assert "safetensors" in errors[0] and any(".json" in error for error in errors)


def test_manifests_past_the_limits_are_refused_at_once(run):
    path = run / "global_step3/manifest.json"
    fuzz_readers.sign(path, b'"tensors":' + b"[" * 10**6)
    with pytest.raises(CheckpointError, match="recursion limit"):
        open_checkpoint(run)
    os.truncate(path, 1 << 40)  # sparse
    with pytest.raises(CheckpointError, match=f"limit of {manifest.MAX_BYTES}"):
        open_checkpoint(run)


def test_a_manifest_cannot_claim_more_than_its_files_hold(run):
    path = run / "global_step3/manifest.json"
    tree = fuzz_readers.read_manifest(path)
    entry = tree["tensors"]["weights/gain"]
    entry.update(shape=[1000], pieces=[[i, *entry["pieces"][0][1:]] for i in range(1000)])
    fuzz_readers.write_manifest(path, tree)
    with pytest.raises(CheckpointError, match="do not add up"):
        open_checkpoint(run)


@pytest.mark.parametrize("kind", ["zeropp", "current", "deepspeed"])
@pytest.mark.slow
def test_fuzzed_checkpoints_give_only_our_errors(ranks, kind):
    outcomes, _ = ranks.run(1, fuzz_readers.fuzz, kind, range(60))[0]
    assert outcomes[0] and outcomes[4]  # some are refused by every use, and some by none
