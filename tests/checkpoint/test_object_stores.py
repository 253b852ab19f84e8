"""Checkpoints on S3, through s3fs and a real server."""

import json
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import fsspec
import lossy_fixtures
import pytest
import s3
import tiny
import torch
import torch.distributed as dist
from ranks import Log
from s3 import Relay, bucket, s3_port  # noqa: F401
from safetensors.torch import load
from saved_runs import LOCO, THOROUGH, assert_same, resume, start, train_and_save, weights
from torch import nn

from zeropp.cli.main import main
from zeropp.errors import CheckpointError
from zeropp.utils import zero_to_fp32

# ruff: noqa: F811
pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
EXPORT = {"gather_16bit_weights_on_model_save": True}
read = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint


def saves_and_resumes(bucket):
    url, config = bucket.connect(), tiny.config(3, LOCO, zeropp={"keep_checkpoints": 1})
    unbroken = start(config)
    assert unbroken.load_checkpoint(url) == (None, None)
    expected = tiny.train(unbroken, range(9))[3:], weights(unbroken)
    train_and_save(config, url, steps=1)
    train_and_save(config, url, steps=2, tag="global_step3")
    saved = train_and_save(config, url, async_save=True)
    assert_same(resume(config, url), expected)
    assert unbroken.load_checkpoint(url)[0] == f"{url}/global_step3"
    return saved


def resume_from(bucket, config):
    return resume(config, bucket.connect(), steps=[])[1]


def test_a_run_resumes_bit_for_bit_and_on_other_ranks(ranks, bucket):
    saved = ranks.run(2, saves_and_resumes, bucket)[0]
    assert_same(ranks.run(3, resume_from, bucket, tiny.config(1))[2], saved)
    starts = [name.partition("-")[0] for name in sorted(bucket.files())]
    names = ["commit", "manifest.json", "rank0", "rank1"]
    assert starts == [*(f"global_step3/{name}" for name in names), "latest"]


def exports(bucket):
    engine = start(tiny.config(3, EXPORT))
    for name in ("whole.bin", "whole.safetensors"):
        engine.save_16bit_model(bucket.connect(), name)


def test_tools_read_and_write_urls(ranks, bucket, capsys):
    source, url = HERE / "fixtures/zeropp/stage3", bucket.connect()
    bucket.upload(source)
    assert main(["inspect", url]) == 0 and f"{url}/global_step3" in capsys.readouterr().out
    assert_same(read(f"{url}/global_step3/"), expected := read(source))
    system = fsspec.filesystem("s3", use_listings_cache=False)
    assert main(["consolidate", url, f"{url}/out"]) == 0
    assert_same(load(system.cat_file(f"{url}/out/model.safetensors")), expected)
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(url, f"{url}/out", "300B", True)
    places = json.loads(system.cat_file(f"{url}/out/model.safetensors.index.json"))["weight_map"]
    found = {name: load(system.cat_file(f"{url}/out/{at}"))[name] for name, at in places.items()}
    assert_same(found, expected)
    assert "out/model.safetensors" not in bucket.files()

    ranks.run(2, exports, bucket)
    assert_same(load(system.cat_file(f"{url}/whole.safetensors")), tiny.Tiny().state_dict())
    with system.open(f"{url}/whole.bin") as file:
        assert_same(torch.load(file), tiny.Tiny().state_dict())


def test_a_failed_consolidation_leaves_no_output(bucket, tmp_path, capsys):
    run = shutil.copytree(HERE / "fixtures/zeropp/stage3", tmp_path / "run")
    next(run.glob("*/rank1-*")).unlink()
    assert main(["consolidate", str(run), bucket.connect(), "--max-shard-size=300B"]) == 1
    assert "is missing" in capsys.readouterr().err and not bucket.files()
    assert not fsspec.filesystem("s3").list_multipart_uploads("runs")


@pytest.mark.parametrize("case", ["stage2", "stage3"])
def test_deepspeeds_checkpoints_are_read(bucket, case):
    bucket.upload(source := HERE / "fixtures/deepspeed" / case)
    assert_same(read(bucket.url), read(source))


def resumes_a_release(bucket, name):
    url = bucket.connect()
    found = lossy_fixtures.resume(name, url)
    (engine := lossy_fixtures.start(name)).load_checkpoint(url)
    engine.save_checkpoint(url)
    return found, lossy_fixtures.resume(name, url)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the hashes are of CPU ranks and gloo's sums")
@pytest.mark.parametrize("name", ["loco-stage2-fp16", "loco-deltas-format2"])
def test_checkpoints_of_both_releases_resume_and_are_saved_over(ranks, bucket, name):
    bucket.upload(source := lossy_fixtures.FOLDER / name)
    expected = json.loads((source / "expected.json").read_text())
    assert ranks.run(2, resumes_a_release, bucket, name) == [(expected, expected)] * 2
    assert not {path.name for path in source.glob("*/rank*")} & {
        Path(name).name for name in bucket.files()
    }


def wide(seed=0, layers=4, width=512):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))


def trained(model):
    engine = start(tiny.config(3, {"stage3_param_persistence_threshold": 0}), model=model)
    engine.backward(engine(torch.ones(3, model[0].in_features, device=engine.device)).sum())
    engine.step()
    return engine


def traffic(bucket, spool_bytes):
    with Relay(bucket.port) as relay, pytest.MonkeyPatch.context() as patch:
        patch.setattr("zeropp.checkpoint.spool.MAX_BYTES", spool_bytes)
        url, saver, loader = bucket.connect(relay.port), trained(wide()), trained(wide(1))
        saver.save_checkpoint(url)
        requests, received = relay.requests, relay.received
        loader.load_checkpoint(url)
        assert_same(weights(loader), weights(saver))
        return requests, relay.requests - requests, relay.received - received


@pytest.mark.parametrize(("spool_bytes", "times"), [(1 << 30, 1), (1_600_000, 1.5)])
def test_a_rank_downloads_only_its_own_share(ranks, bucket, spool_bytes, times):
    share = 4 * 512 * 512 * 12 / 4  # weights and two moments, on 4 ranks
    for rank, (saving, loading, size) in enumerate(ranks.run(4, traffic, bucket, spool_bytes)):
        print(
            f"rank {rank}: {saving} requests to save, {loading} to load {size / share:.3f} shares"
        )
        assert times <= size / share < times + 0.05
        assert rank == 0 or saving == 1


def fails_midway(bucket, cut_off):
    """Each file takes several parts, and the store goes away during the second."""
    with Relay(bucket.port) as relay, Log() as log:
        url, engine = bucket.connect(relay.port), trained(wide(layers=2, width=1200))
        fsspec.config.conf["s3"]["default_block_size"] = 5 << 20
        engine.save_checkpoint(url, "same")
        saved, engine = weights(engine), trained(wide(1, layers=2, width=1200))
        for async_save in (False, True) if THOROUGH else [len(cut_off) == 1]:
            relay.limit = relay.sent + (8 << 20) if dist.get_rank() in cut_off else relay.limit
            with pytest.raises(CheckpointError, match=f"{url}/same/rank.* cannot be written"):
                engine.save_checkpoint(url, "same", async_save=async_save)
                engine.wait_for_save()
            relay.limit = float("inf")
        engine.load_checkpoint(url)
        assert_same(weights(engine), saved)
        engine.save_checkpoint(url, "same")
        assert s3.SECRET not in log.text


@pytest.mark.parametrize("cut_off", [[1], [0, 1]], ids=["one", "all"])
@pytest.mark.sample("one")
def test_a_store_that_fails_in_mid_save_is_named_and_loses_nothing(ranks, bucket, cut_off):
    ranks.run(2, fails_midway, bucket, cut_off)
    assert len(bucket.files()) == 5


def is_refused(bucket, fault, faulty_ranks):
    engine = start(tiny.config(3, EXPORT))
    engine.save_checkpoint(url := bucket.connect())
    calls = [engine.save_checkpoint, engine.load_checkpoint]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and not listening
        if dist.get_rank() in faulty_ranks:
            bucket.connect(
                **{"port": deaf.getsockname()[1]} if fault == "port" else {fault: "x9y8z"}
            )
        for call in calls + [engine.save_16bit_model] * (0 in faulty_ranks):
            with pytest.raises(CheckpointError, match=f"{url}.* cannot be") as caught:
                call(url)
            printed = "".join(traceback.format_exception(caught.value))
            assert s3.SECRET not in printed and "x9y8z" not in printed
    assert engine.load_checkpoint(bucket.connect())[0]


@pytest.mark.parametrize(("fault", "where"), [("port", [0, 1]), ("port", [1]), ("secret", [0, 1])])
def test_a_store_that_is_unreachable_or_refuses_is_named_on_every_rank(ranks, bucket, fault, where):
    ranks.run(2, is_refused, bucket, fault, where)


EXITS_AT_ONCE = """
import sys, time, fsspec, s3, saved_runs, tiny
from zeropp.checkpoint import commit
url = s3.Bucket(int(sys.argv[2]), sys.argv[1]).connect()
settings = fsspec.config.conf["s3"]
# Each request then looks the host's name up, which takes a thread of a pool.
settings["endpoint_url"] = f"http://localhost:{sys.argv[2]}"
settings["config_kwargs"]["connector_args"] = {"use_dns_cache": False, "keepalive_timeout": 0.01}
write = commit._write_data
commit._write_data = lambda plan: time.sleep(1) or write(plan)
saved_runs.start(tiny.config(3)).save_checkpoint(url, async_save=True)
"""


def test_an_async_save_outlives_the_script(bucket):
    command = [sys.executable, "-c", EXITS_AT_ONCE, bucket.url, str(bucket.port)]
    subprocess.run(command, cwd=HERE, check=True)
    assert_same(read(bucket.connect()), tiny.Tiny().state_dict())


def save_once_more(directory, bucket):
    engine = start(tiny.config(3, zeropp={"keep_checkpoints": 1}))
    engine.save_checkpoint(bucket.connect() if bucket else directory, "last")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("where", ["folder", "s3"])
@pytest.mark.sample("s3")
def test_a_job_killed_at_random_moments_leaves_a_checkpoint(ranks, request, tmp_path, where):
    bucket = request.getfixturevalue("bucket") if where == "s3" else None
    directory, kills = bucket.url if bucket else str(tmp_path), 200 if THOROUGH else 3
    command = [sys.executable, HERE / "killed_jobs.py", directory, str(kills)]
    command += [str(bucket.port)] if bucket else []
    printed = subprocess.check_output(command, text=True)
    print(printed)
    assert f"{kills} kills" in printed
    ranks.run(1, save_once_more, directory, bucket)
    left = bucket.files() if bucket else [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(left) == 4, left
