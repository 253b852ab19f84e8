"""`keep_checkpoints` removes what is older and zeropp's, and a save may stop at any line."""

import contextlib
import errno
import io
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import torch.distributed as dist
from ranks import Log
from safetensors.torch import load_file
from saved_runs import assert_same, start, weights
from storage import Storage, on_both_storages, on_each_line, save_with_weights

from zeropp.checkpoint.folder import open_checkpoint
from zeropp.cli.main import main
from zeropp.errors import CheckpointError
from zeropp.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

FIXTURES = Path(__file__).parent / "fixtures"


def keeping(count, config=None):
    config = config or tiny.config(3, {"gather_16bit_weights_on_model_save": True})
    return start(config | {"zeropp": config.get("zeropp", {}) | {"keep_checkpoints": count}})


def tags(directory):
    return sorted(str(p.parent.relative_to(directory)) for p in directory.rglob("manifest.json"))


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def keeps_the_newest(storage):
    engine, run = keeping(2, storage.config(3)), storage.own
    for tag, async_save in [("z", False), ("b", True), ("m", False), ("b", True), ("a", True)]:
        engine.save_checkpoint(run, tag, async_save=async_save)
    engine.wait_for_save()
    dist.barrier()
    assert sorted(os.listdir(run)) == ["a", "b", "latest"]
    for tag in "cde":
        engine.save_checkpoint(run, tag, save_latest=False)
    assert tags(run) == ["a", "d", "e"]
    with mock.patch("time.time_ns", return_value=5):  # a machine whose clock is far behind
        for tag in ("e", "f", "g"):
            save_with_weights(engine, run, tag)
    assert tags(run) == ["f", "g"]
    storage.load_whole()


@on_both_storages
def test_the_newest_stay_and_so_does_latest(ranks, tmp_path, node_local):
    ranks.run(2, keeps_the_newest, Storage(tmp_path, node_local))


def leaves_others_alone(run):
    engine = keeping(1)
    engine.save_checkpoint(run / "other-run", "first")
    engine.save_checkpoint(run, "first")
    shutil.copytree(run / "first", run / "best")
    shutil.copytree(FIXTURES / "zeropp/stage3/global_step3", run / "copy-of-an-old-one")
    shutil.copytree(FIXTURES / "deepspeed/stage2/global_step3", run / "global_step3")
    (run / "data").mkdir()
    for name in ("first/rng_state.pth", "first/model.safetensors", "data/manifest.json", "log"):
        (run / name).write_text("mine")
    ours = ("first/rank0-", "first/commit-", "first/manifest.json", "latest")
    theirs = {name: data for name, data in contents(run).items() if not name.startswith(ours)}

    for tag in ("epoch1/step1", "epoch2/step1", "epoch2/step2"):
        engine.save_checkpoint(run, tag)
    assert not (run / "epoch1").exists() and os.listdir(run / "epoch2") == ["step2"]
    assert {
        n: d for n, d in contents(run).items() if not n.startswith(("epoch2", "latest"))
    } == theirs

    (run / "link").symlink_to(run / "epoch2/step2")
    (run / "latest").write_text("link\n")
    engine.save_checkpoint(run, "epoch3/step1", save_latest=False)
    assert engine.load_checkpoint(run)[0] == str(run / "link")


def test_only_what_zeropp_wrote_there_is_removed(ranks, tmp_path):
    ranks.run(1, leaves_others_alone, tmp_path)


def after_releases_and_kills(run):
    for step in (9, 10):
        shutil.copytree(FIXTURES / "zeropp/stage3/global_step3", run / f"global_step{step}")
    engine = keeping(2)
    with mock.patch("zeropp.checkpoint.commit._commit", side_effect=KeyboardInterrupt):
        for tag in ("killed", "killed"):
            with pytest.raises(KeyboardInterrupt):
                engine.save_checkpoint(run, tag)
    assert len(os.listdir(run / "killed")) == 2 and len(tags(run)) == 2
    engine.save_checkpoint(run, "new")
    assert sorted(os.listdir(run)) == ["global_step10", "latest", "new"]
    engine.load_checkpoint(run, "global_step10")


def test_released_checkpoints_count_and_killed_saves_do_not(ranks, tmp_path):
    ranks.run(1, after_releases_and_kills, tmp_path)


def restored_from_a_backup(root):
    engine, run = keeping(1), root / "run"
    engine.save_checkpoint(run, "same")
    shutil.copytree(run, root / "backup", copy_function=os.link)
    tiny.train(engine, [0])
    engine.save_checkpoint(run, "same")
    shutil.copytree(root / "backup", run, dirs_exist_ok=True)
    engine.load_checkpoint(run)
    assert engine.global_steps == 0


def test_a_backup_copied_over_a_tag_is_what_loads(ranks, tmp_path):
    ranks.run(1, restored_from_a_backup, tmp_path)


class _Upload(io.FileIO):
    """Written from start to end, and unbuffered: a killed writer's file stays as far as it got."""

    def seek(self, *_):
        raise OSError(errno.EINVAL, "writes must be sequential")


@contextlib.contextmanager
def mounted_bucket(delete=True, overwrite=False):
    """Allows what Mountpoint for S3 does, by its documentation."""
    real_open = Path.open

    def refuse(code):
        return mock.Mock(side_effect=OSError(code, os.strerror(code)))

    def open_file(path, mode="r", *args, **kwargs):
        if mode in ("r", "rb"):
            return real_open(path, mode, *args, **kwargs)
        if path.exists() and not (overwrite and mode == "wb"):
            refuse(errno.EPERM)()
        return _Upload(path, mode)

    with (
        mock.patch.multiple(os, replace=refuse(errno.ENOSYS), rename=refuse(errno.ENOSYS)),
        mock.patch.object(Path, "unlink", Path.unlink if delete else refuse(errno.EPERM)),
        mock.patch.object(Path, "open", open_file),
    ):
        yield


def stops_at_each_line(root, mounted, tag, released):
    """Whatever is on disk between two lines is what a kill there would leave."""
    engine, run, states = keeping(1), root / "run", []
    if released:
        engine.load_checkpoint(shutil.copytree(FIXTURES / "zeropp/stage3", run))
    else:
        engine.save_checkpoint(run, "global_step3")
    old = weights(engine)
    tiny.train(engine, range(3))  # the rate warms up from zero

    def look(_):
        if (state := contents(run)) not in states:
            states.append(state)

    with mounted_bucket() if mounted else contextlib.nullcontext(), on_each_line(look):
        engine.save_checkpoint(run, tag)
    new, outcomes = weights(engine), []
    for index, state in enumerate(states):
        for name, data in state.items():
            (path := root / str(index) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        found = read(left := root / str(index))
        outcomes.append(torch.equal(found["gain"], new["gain"]))
        assert_same(found, new if outcomes[-1] else old)
        assert main(["inspect", str(left)]) == 0
        assert mounted or state["latest"]  # other programs read it too
        engine.save_checkpoint(left, "next")
        assert len(contents(left)) == 4, list(state)
    assert outcomes == sorted(outcomes) and len(set(outcomes)) == 2 and len(states) > 8


@pytest.mark.parametrize("released", [False, True], ids=["ours", "released"])
@pytest.mark.parametrize("tag", ["global_step3", "new"])
@pytest.mark.parametrize("mounted", [False, True], ids=["folder", "mounted"])
@pytest.mark.slow
def test_a_save_may_stop_at_any_line(ranks, tmp_path, mounted, tag, released):
    ranks.run(1, stops_at_each_line, tmp_path, mounted, tag, released)


def on_a_mount(run):
    engine = keeping(1)
    with mounted_bucket():
        for step, tag in enumerate(["same", "same", "new"]):
            tiny.train(engine, [step])
            engine.save_checkpoint(run, tag)
            for name in ("model.bin", "model.safetensors"):
                engine.save_16bit_model(run, name)
        out = run.with_name(f"out{dist.get_rank()}")
        assert main(["consolidate", str(run), str(out)]) == 0
    assert sorted(os.listdir(run)) == ["latest", "model.bin", "model.safetensors", "new"]
    exports = [load_file(folder / "model.safetensors") for folder in (run, out)]
    assert_same([*exports, torch.load(run / "model.bin")], [weights(engine)] * 3)

    with mounted_bucket(delete=False, overwrite=True), Log() as log:
        engine.save_checkpoint(run, "newer")
    assert dist.get_rank() or "is saved, but older files remain" in log.text
    message = "latest cannot be written.*files can be deleted.*is whole"
    with mounted_bucket(delete=False), pytest.raises(CheckpointError, match=message):
        engine.save_checkpoint(run, "newest")
    assert open_checkpoint(run).folder.name == "newer"


def test_a_mounted_bucket_takes_checkpoints_and_exports(ranks, tmp_path):
    ranks.run(2, on_a_mount, tmp_path / "run")
