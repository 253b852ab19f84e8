"""The options of saving and loading, on two ranks."""

import ctypes
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed as dist
from ranks import Log
from safetensors.torch import load_file
from saved_runs import BF16, LOCO, assert_same, resume, start, train_and_save, weights, widened
from storage import Storage, on_both_storages
from torch import nn

import zeropp
from zeropp.checkpoint.folder import open_checkpoint
from zeropp.cli.main import main
from zeropp.errors import CheckpointError
from zeropp.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

UNITS = {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
FROZEN = {"blocks.1.0.weight", "blocks.1.0.bias"}


def on_two_ranks(check):
    """Makes a test of a function of a folder, which every rank runs."""

    def test(ranks, tmp_path):
        ranks.run(2, check, tmp_path)

    return test


def export_all_ways(config, folder):
    engine = start(config)
    tiny.train(engine, range(2))
    engine.save_checkpoint(folder)
    assert engine.save_16bit_model(folder) and engine.save_16bit_model(folder, "live.safetensors")
    engine.save_16bit_model(folder, "trained.bin", exclude_frozen_parameters=True)
    return weights(engine), engine._zero3_consolidated_16bit_state_dict()


@pytest.mark.parametrize("precision", [{}, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.slow
def test_exports_load_strictly_and_exactly(ranks, tmp_path, stage, precision):
    config = tiny.config(stage, UNITS, **precision)
    (expected, gathered), (_, elsewhere) = ranks.run(2, export_all_ways, config, tmp_path)
    assert main(["consolidate", str(tmp_path), str(tmp_path / "out")]) == 0
    copy = tiny.Tiny(seed=1)
    copy.load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=True)
    assert_same(copy.state_dict(), widened(expected))

    dtype = torch.bfloat16 if precision else torch.float32
    working = {
        n: t if n in dict(copy.named_buffers()) else t.to(dtype) for n, t in expected.items()
    }
    assert elsewhere is None
    assert_same(gathered, working)
    assert_same(torch.load(tmp_path / "pytorch_model.bin", mmap=True), working)
    assert_same(load_file(tmp_path / "live.safetensors"), working)
    assert torch.load(tmp_path / "trained.bin").keys() == working.keys() - FROZEN


def adapters_alone(folder):
    config = tiny.config(3, {"zero_quantized_nontrainable_weights": True}, **BF16)
    saved = train_and_save(config, folder, exclude_frozen_parameters=True)
    checkpoint = open_checkpoint(folder)
    assert checkpoint.frozen_excluded
    assert not [key for key in checkpoint.tensors if "blocks.1.0" in key]
    engine = start(config, seed=1)
    before = weights(engine)
    with pytest.raises(CheckpointError, match="lacks blocks.1.0.weight.*without frozen"):
        engine.load_checkpoint(folder)
    engine.load_checkpoint(folder, load_module_strict=False)
    assert_same(weights(engine), saved | {name: before[name] for name in FROZEN})


test_frozen_parameters_can_be_left_out = on_two_ranks(adapters_alone)


def parts(folder):
    saved = train_and_save(tiny.config(2), folder, tag=5)

    def loaded(**options):
        engine = start(tiny.config(3), seed=1)
        assert engine.load_checkpoint(folder, 5, **options) == (str(folder / "5"), {})
        assert_same(weights(engine), saved)
        moment = zeropp.utils.safe_get_full_optimizer_state(engine.module.gain, "exp_avg")
        scheduled = engine.lr_scheduler.last_batch_iteration == 2
        assert (engine.get_lr()[0] > 0) == scheduled
        return bool(moment.any()), scheduled, engine.global_steps

    assert loaded() == (True, True, 3)
    assert loaded(load_optimizer_states=False) == (False, True, 3)
    assert loaded(load_lr_scheduler_states=False) == (True, False, 3)
    assert loaded(load_module_only=True) == (False, False, 0)

    evaluator = start({"train_batch_size": 2, "zero_optimization": {"stage": 3}}, seed=1)
    evaluator.load_checkpoint(folder / "5")
    assert_same(evaluator._zero3_consolidated_16bit_state_dict() or saved, saved)

    def double_gain(src, dst):
        dst.load_state_dict(src | {"gain": 2 * src["gain"]})

    for stage in (1, 3):
        engine = start(tiny.config(stage), seed=1)
        engine.load_checkpoint(folder, custom_load_fn=double_gain)
        assert_same(weights(engine), saved | {"gain": 2 * saved["gain"]})


test_parts_load_separately = on_two_ranks(parts)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.notes = nn.Linear(3, 3), nn.BatchNorm1d(3), None
        self.codes = nn.Parameter(torch.randint(99, (4,), dtype=torch.uint8), requires_grad=False)
        self.nothing, self.scalar = nn.Parameter(torch.ones(0, 3)), nn.Parameter(torch.randn(()))
        self.register_buffer("mask", torch.rand(2, 3).t() > 0.5)
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, inputs):
        return self.norm(self.linear(inputs) * self.scalar).sin().sum()

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def own_state(folder):
    rank = dist.get_rank()
    engine = start(tiny.config(3), model=Stateful())
    torch.manual_seed(rank)
    engine.backward(engine(torch.randn(4, 3, device=engine.device)))
    engine.step()
    engine.module.notes = {"seen": torch.arange(3), "name": "a"}
    rng = torch.get_rng_state()
    engine.save_checkpoint(folder, "each", {"rng": rng, "rank": rank})
    engine.save_checkpoint(folder, "first", {"epoch": 2} if rank == 0 else None, save_latest=False)

    other = start(tiny.config(1), model=Stateful())
    _, client = other.load_checkpoint(folder)
    assert client["rank"] == rank and torch.equal(client["rng"], rng)
    assert_same(dict(other.module.named_buffers()), dict(engine.module.named_buffers()))
    assert torch.equal(other.module.codes, engine.module.codes)
    assert other.module.notes.keys() == {"seen", "name"} and other.module.notes["name"] == "a"
    assert_same(other.module.notes["seen"], torch.arange(3))
    assert other.load_checkpoint(folder, "first")[1] == {"epoch": 2}
    if rank == 0:
        main(["consolidate", str(folder), str(folder / "out"), "--format", "bin"])
        copy = Stateful()
        copy.load_state_dict(torch.load(folder / "out/pytorch_model.bin"), strict=True)
        found, expected = copy.state_dict(), other.module.state_dict()
        assert found.pop("_extra_state")["name"] == expected.pop("_extra_state")["name"]
        assert_same(copy.notes["seen"], torch.arange(3))
        assert_same(found, {name: tensor.cpu() for name, tensor in expected.items()})


test_each_rank_gets_its_own_buffers_and_client_state = on_two_ranks(own_state)


def node_local(folder):
    rank = dist.get_rank()
    for stage in (0, 3):
        settings = {"zeropp": {"ranks_per_node": 1}, "checkpoint": {"use_node_local_storage": True}}
        own = folder / f"stage{stage}-node{rank}"
        with pytest.raises(CheckpointError, match="cannot see the file of rank 1.*node_local"):
            train_and_save(tiny.config(stage), own, steps=0)
        config = tiny.config(stage, **settings)
        saved = train_and_save(config, own, steps=2, async_save=True)
        engine = start(config, seed=1)
        engine.load_checkpoint(own)
        assert_same(weights(engine), saved)
        if rank == 1:
            if stage == 3:
                with pytest.raises(CheckpointError, match="copy every node's files"):
                    get_fp32_state_dict_from_zero_checkpoint(own)
            shutil.copytree(folder / f"stage{stage}-node0", own, dirs_exist_ok=True)
            assert_same(get_fp32_state_dict_from_zero_checkpoint(own), saved)


test_node_local_storage = on_two_ranks(node_local)


def differing_buffers(storage):
    rank, engine = dist.get_rank(), start(storage.config(0))
    engine.module.shift = torch.full((rank + 1,), float(rank), device=engine.device)
    engine.module.serial.fill_(rank)
    engine.save_checkpoint(storage.own, "a", {"epoch": 2} if rank == 0 else None)
    engine.module.shift += 5
    assert engine.load_checkpoint(storage.own)[1] == {"epoch": 2}
    assert engine.module.shift.tolist() == [rank] * (rank + 1) and engine.module.serial == rank
    # At stage 0 each node's disk has a whole model, and it must be the same one.
    exported = get_fp32_state_dict_from_zero_checkpoint(storage.own)
    assert exported["shift"].tolist() == [0] and exported["serial"] == 0
    engine.save_checkpoint(storage.own, "b")
    with pytest.raises(CheckpointError, match="Ranks see different checkpoints"):
        engine.load_checkpoint(storage.own, "ab"[rank])


@on_both_storages
def test_each_rank_resumes_with_its_buffers_and_rank_0s_are_exported(ranks, tmp_path, node_local):
    ranks.run(2, differing_buffers, Storage(tmp_path, node_local))


def two_nodes_of_two(folder):
    own = folder / f"node{dist.get_rank() // 2}"
    settings = {"zeropp": {"ranks_per_node": 2}, "checkpoint": {"use_node_local_storage": True}}
    for stage in range(4):
        config = tiny.config(stage, LOCO if stage else {}, **settings)
        saving = start(config)
        tiny.train(saving, range(3))
        saving.save_checkpoint(own)
        suffixes = sorted(file.suffix for file in (own / "global_step3").iterdir())
        manifests = 2 if dist.get_rank() < 2 else 1  # the first node has the commit file too
        assert suffixes == [".json"] * manifests + [".safetensors"] * 2
        assert_same(resume(config, own), (tiny.train(saving, range(3, 9)), weights(saving)))


@pytest.mark.slow
def test_nodes_of_several_ranks_resume_from_their_own_disks(ranks, tmp_path):
    ranks.run(4, two_nodes_of_two, tmp_path)


def local_on_one_disk(folder):
    config = Storage(folder, node_local=True).config(3)
    for steps in (1, 2):
        saved = train_and_save(config, folder, steps, tag="same")
    assert len(list((folder / "same").iterdir())) == 4
    assert_same(get_fp32_state_dict_from_zero_checkpoint(folder), saved)


test_node_local_storage_may_be_shared_after_all = on_two_ranks(local_on_one_disk)


def messages(folder):
    rank = dist.get_rank()
    engine = start(tiny.config(2, gradient_accumulation_steps=2))
    with Log() as log:
        assert engine.load_checkpoint(folder / "nowhere") == (None, None)
        engine.save_checkpoint(folder, f"by-{rank}")
        assert "middle" not in log.text
        tiny.train(engine, range(1))
        engine.save_checkpoint(folder, "middle")
    if rank == 0:
        assert re.search("nothing was loaded.*different tags.*are not saved", log.text, re.S)
    assert sorted(path.name for path in folder.iterdir()) == ["by-0", "latest", "middle"]
    strict = start(tiny.config(2, checkpoint={"tag_validation": "Fail"}))
    with pytest.raises(CheckpointError, match="different tags"):
        strict.save_checkpoint(folder, f"by-{rank}")
    with pytest.raises(CheckpointError, match="Ranks see different checkpoints"):
        strict.load_checkpoint(folder, ["by-0", "middle"][rank])


test_what_may_surprise_is_said = on_two_ranks(messages)


def in_background(folder):
    engine = start(tiny.config(3, LOCO))
    tiny.train(engine, range(2))
    saved, client = weights(engine), {"seen": torch.zeros(2)}
    engine.save_checkpoint(folder, client_state=client, async_save=True)
    client["seen"] += 1
    tiny.train(engine, range(2, 4))
    while not (folder / "latest").exists():  # with no further call into the engine
        time.sleep(0.01)
    assert not engine.load_checkpoint(folder)[1]["seen"].any()
    assert_same(weights(engine), saved)


test_an_async_save_commits_by_itself_what_was_there = on_two_ranks(in_background)

EXITS_AT_ONCE = """
import sys, time, tiny, saved_runs, torch
from zeropp.checkpoint import commit
write = commit._write_data
commit._write_data = lambda plan: time.sleep(1) or write(plan)
saved_runs.start(tiny.config(3)).save_checkpoint(sys.argv[1], async_save=True)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_an_async_save_outlives_the_script(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = ["--no-python", sys.executable, "-c", EXITS_AT_ONCE, tmp_path]
    subprocess.run([*launch, *script], cwd=Path(__file__).parent, check=True)
    assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path), tiny.Tiny().state_dict())


@pytest.mark.slow
def test_a_script_whose_last_async_save_failed_exits_with_a_failure(tmp_path):
    (tmp_path / "file").touch()
    script = [sys.executable, "-c", EXITS_AT_ONCE, tmp_path / "file" / "folder"]
    ended = subprocess.run(script, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "in the background failed" in ended.stderr and "Traceback" not in ended.stderr


M_MMAP_THRESHOLD = -3


def peak_growth(action):
    def kilobytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    action()
    return (kilobytes("VmHWM") - before) << 10


def memory(folder):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # so that resident means in use
    model = nn.Sequential(*(nn.Linear(1024, 2048, bias=False) for _ in range(10)))
    engine = start(tiny.config(3, UNITS), model=model)
    actions = [engine.save_checkpoint, engine.load_checkpoint, engine.save_16bit_model]
    for action in actions:
        action(folder)  # the first use imports things, and touches the rings of shared memory
    return [peak_growth(lambda: action(folder)) for action in actions]  # noqa: B023


@pytest.mark.slow
def test_memory_grows_by_a_unit_at_most(ranks, tmp_path):
    unit = 1024 * 2048 * 4
    ranks.stop()  # old ranks have freed memory to spare
    growths = ranks.run(2, memory, tmp_path)
    ranks.stop()
    for saving, loading, exporting in growths:
        print(f"units: saving {saving / unit:.2f}, loading {loading / unit:.2f}")
        assert max(saving, loading) <= unit
        assert exporting <= 2 * unit + (1 << 20)  # it holds one while it gathers the next
