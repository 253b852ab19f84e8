"""Format 2, in which each rank lists its own local state, and the limits on an index's size."""

import contextlib
import shutil
from unittest import mock

import lossy_fixtures
import pytest
import tiny
from safetensors import safe_open
from saved_runs import LOCO, assert_same, in_format_2, resume, start, train_and_save, weights
from storage import Storage, on_both_storages

from zeropp.checkpoint.folder import open_checkpoint
from zeropp.cli.main import main
from zeropp.errors import CheckpointError

FIXTURE = lossy_fixtures.FOLDER / "loco-deltas-format2"


def resumes_from_format_2(storage):
    config = storage.config(3, LOCO)
    unbroken = start(config)
    expected = tiny.train(unbroken, range(9))[3:], weights(unbroken)
    for async_save in (False, True):
        with in_format_2():
            train_and_save(config, storage.own, async_save=async_save)
        assert open_checkpoint(storage.own).indexes
        assert_same(resume(config, storage.own), expected)


@on_both_storages
@pytest.mark.slow
def test_format_2_resumes_bit_for_bit(ranks, tmp_path, node_local):
    ranks.run(2, resumes_from_format_2, Storage(tmp_path, node_local))


def test_format_2_loads_on_other_ranks_and_small_checkpoints_have_no_index(ranks, tmp_path):
    old, new = (Storage(tmp_path / name, node_local=False) for name in ("old", "new"))
    config, folders = old.config(3, LOCO), [each.disks[0] / "run" for each in (old, new)]
    ranks.run(2, train_and_save, config, folders[0])
    ranks.run(2, resumes_from_format_2, new)
    assert not open_checkpoint(folders[0]).indexes
    assert_same(*(ranks.run(1, resume, config, folder) for folder in folders))


def test_a_rank_reads_no_index_but_its_own(tmp_path, capsys):
    assert main(["inspect", str(FIXTURE)]) == 0 and "format 2" in capsys.readouterr().out
    checkpoint = open_checkpoint(shutil.copytree(FIXTURE, tmp_path / "run"))
    assert not checkpoint.section("local/")
    with safe_open(checkpoint.files[1], "pt") as file:
        for key, stored in checkpoint.local(1).items():
            assert_same(stored.whole().view(-1), file.get_tensor(f"local/1/{key}@0"))
    checkpoint.files[1].write_bytes(checkpoint.files[1].read_bytes()[:-1] + b"x")

    damaged = open_checkpoint(tmp_path / "run")
    kinds = {key.rpartition("/")[2] for key in damaged.local(0)}
    assert kinds == {"replica", "error0", "error_gains"}
    with pytest.raises(CheckpointError, match="indexes/1 fails its checksum"):
        damaged.local(1)
    assert main(["inspect", str(tmp_path / "run")]) == 1


def test_inspect_verifies_what_only_an_index_lists(tmp_path, capsys):
    checkpoint = open_checkpoint(shutil.copytree(FIXTURE, tmp_path / "run"))
    piece = next(iter(checkpoint.local(1).values())).pieces[0]
    data = bytearray(piece.extent.path.read_bytes())
    data[piece.offset] ^= 1
    piece.extent.path.write_bytes(data)
    assert main(["inspect", str(tmp_path / "run")]) == 1
    assert "altered: local/1/engine" in capsys.readouterr().err


def over_the_limit(storage):
    engine = start(storage.config(3, LOCO))
    engine.save_checkpoint(storage.own.with_name("fits"), "a")
    size = (storage.own.with_name("fits") / "a/manifest.json").stat().st_size
    # A manifest that is one byte too long, and then a rank's index that is too long.
    for limit, form in ((size - 1, contextlib.nullcontext()), (100, in_format_2())):
        with (
            form,
            mock.patch("zeropp.checkpoint.manifest.MAX_BYTES", limit),
            mock.patch("zeropp.checkpoint.commit._write_data") as write,
            pytest.raises(CheckpointError, match=f"limit of {limit:,}, so nothing was written"),
        ):
            engine.save_checkpoint(storage.own)
        assert not write.called and not storage.own.exists()


@on_both_storages
def test_limits_are_checked_before_data_is_written(ranks, tmp_path, node_local):
    ranks.run(2, over_the_limit, Storage(tmp_path, node_local))
