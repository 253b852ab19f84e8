"""NVMe offload and the overlapped step change no bit, and a failing disk stops every rank."""

import errno
import gc
import os
import threading
import time
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import LOCO, Stack, config
from ranks import Log

import zeropp
from zeropp.config import load_config
from zeropp.errors import ConfigError, RankError
from zeropp.optim import fused_updater
from zeropp.optim.factory import check_optimizer
from zeropp.state import disk, file_store
from zeropp.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}  # it overflows
SMALLEST = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}
# Each has the settings of zero_optimization, those of zeropp, and the rest.
MODES = {
    "fp32": ({}, {}, {}),
    "fp16": ({}, {}, FP16),
    "LoCo and deltas": (LOCO, {"weight_delta_bits": 4, "ranks_per_node": 1}, BF16),
    "smallest": ({}, {"optimizer_state_bits": 8}, SMALLEST),
}
# The stage, where the optimizer and the weights go, and overlap_step.
PLACES = [
    (1, "nvme", "none", None),
    (2, "nvme", "none", True),
    (2, "cpu", "none", True),
    (3, "cpu", "none", None),
    (3, "nvme", "cpu", False),
    (3, "none", "nvme", None),
    (3, "nvme", "nvme", None),
]


def settings_for(folder, stage, optimizer="none", weights="none", overlap=None, mode="fp32"):
    zero, ours, top = MODES[mode]
    places = {"offload_optimizer": optimizer, "offload_param": weights}
    places = {key: {"device": on, "nvme_path": str(folder)} for key, on in places.items()}
    decay = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9}}
    ours = ours | {"overlap_step": overlap}
    return config(stage, 2, 0.5, zero | places, zeropp=ours, scheduler=decay, **top)


def start(settings, make=Stack):
    file_store.WINDOW = 256  # several for each bucket, which share pages
    return oracle.start(make, settings)


def train_with_a_resume(settings, folder):
    engine = start(settings)
    norms = oracle.advance(engine, range(4))
    engine.save_checkpoint(folder)
    engine = start(settings)
    engine.load_checkpoint(folder)
    norms += oracle.advance(engine, range(4, 7))
    moment = safe_get_full_optimizer_state(engine.module.head.weight, "exp_avg_sq").cpu()
    return repr(norms), engine.skipped_steps, oracle.weights(engine) | {"moment": moment}


def train_plainly(settings):
    engine = start(settings)
    norms = oracle.advance(engine, range(7))
    moment = safe_get_full_optimizer_state(engine.module.head.weight, "exp_avg_sq").cpu()
    return repr(norms), engine.skipped_steps, oracle.weights(engine) | {"moment": moment}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("places", PLACES, ids=str)
@pytest.mark.slow
@pytest.mark.sample
def test_no_bit_changes(ranks, tmp_path, places, mode):
    norms, skipped, weights = ranks.run(2, train_plainly, settings_for("", places[0], mode=mode))[0]
    assert (0 < skipped < 6) == (mode == "fp16")
    for found in ranks.run(2, train_with_a_resume, settings_for(tmp_path, *places, mode), tmp_path):
        torch.testing.assert_close(found[2], weights, rtol=0, atol=0)
        assert found[:2] == (norms, skipped)


class Editing(Stack):
    def run(self, x):
        def shrink(module, args):
            module.weight.data.mul_(0.5)

        with self.blocks[1].norm.register_forward_pre_hook(shrink):
            return super().run(x)


def edit_between_steps(model, step):
    with zeropp.zero.GatheredParameters(model.head.bias), torch.no_grad():
        model.head.bias.add_(step)


def train_with_edits(settings):
    with zeropp.zero.Init(config=settings, enabled=settings["zero_optimization"]["stage"] == 3):
        model = oracle.build(Editing, 0)
    engine = zeropp.initialize(model=model, optimizer=oracle.adamw(model), config=settings)[0]
    return oracle.advance(engine, range(3), between=edit_between_steps), oracle.weights(engine)


@pytest.mark.parametrize("mode", ["fp32", "fp16"])
@pytest.mark.parametrize("places", [PLACES[1], *PLACES[-2:]], ids=str)
@pytest.mark.sample
@pytest.mark.slow
def test_edits_reach_the_masters(ranks, tmp_path, places, mode):
    plain, offloaded = (settings_for(tmp_path, *each, mode=mode) for each in (places[:1], places))
    for settings in (plain, offloaded):
        settings["fp16"] = {"enabled": mode == "fp16", "loss_scale": 8}
    expected = ranks.run(2, train_with_edits, plain)[0]
    oracle.assert_same(ranks.run(2, train_with_edits, offloaded), expected, tolerance=0)


def hold_the_step(settings, reader):
    """The step is let go only by a timer, so a read that did not wait would find old values."""
    engine, go, step = start(settings), threading.Event(), fused_updater.fused_step
    head = engine.module.head.weight

    def held_step(*args, **kwargs):
        assert threading.current_thread() is not threading.main_thread()
        go.wait()
        step(*args, **kwargs)

    read = {
        "forward": lambda: engine(oracle.draw(engine.module, 9, 0)),
        "master": lambda: safe_get_full_fp32_param(head),
        "state": lambda: safe_get_full_optimizer_state(head, "exp_avg"),
        "state_dict": lambda: torch.clone(engine.module.state_dict()["head.weight"]),
        "inner state_dict": lambda: engine.module.blocks[2].up.state_dict()["weight"] * 1,
    }[reader]
    oracle.advance(engine, range(2))
    oracle.weights(engine)  # which waits for the last of those steps
    overlaps = engine._runtime.model.policy.overlaps_step
    with mock.patch.object(fused_updater, "fused_step", held_step if overlaps else step):
        oracle.advance(engine, range(2, 3))
        engine.zero_grad()
        engine.optimizer.param_groups[0]["lr"] = 9
        threading.Timer(0.1, go.set).start()
        with torch.no_grad():
            return read().cpu()


@pytest.mark.parametrize("reader", ["forward", "master", "state", "state_dict", "inner state_dict"])
@pytest.mark.parametrize("stage", [2, 3])
def test_step_returns_first_and_reads_wait_for_it(ranks, stage, reader):
    expected = ranks.run(2, hold_the_step, settings_for("", stage), reader)
    found = ranks.run(2, hold_the_step, settings_for("", stage, "cpu", overlap=True), reader)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def open_files(folder):
    links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if os.path.exists(link) and str(folder) in os.readlink(link)]


def count_traffic(settings, folder):
    engine = start(settings)
    oracle.advance(engine, range(2))
    stats, listed, held = engine.stats(), os.listdir(folder), len(open_files(folder))
    written = []
    submit = disk.Disk._submit

    def noting(self, offset, pages, writes=True):
        written.append(writes)
        return submit(self, offset, pages, writes)

    with torch.no_grad():
        engine(oracle.draw(engine.module, 0, 0))
        with mock.patch.object(disk.Disk, "_submit", noting):
            engine(oracle.draw(engine.module, 0, 0))
            engine.empty_partition_cache()
    zeropp.utils.safe_set_full_fp32_param(engine.module.head.bias, torch.zeros(17))
    del engine
    gc.collect()
    torch.distributed.barrier()
    for _ in range(100):  # the server lets go of the stores once all ranks have dropped theirs
        gc.collect()
        if not open_files(folder):
            break
        time.sleep(0.1)
    return stats, listed, held, written, open_files(folder)


def test_all_is_in_a_file_that_has_no_name_and_ends_with_the_engine(ranks, tmp_path):
    settings = settings_for(tmp_path, 3, "nvme", "nvme") | BF16
    stats, listed, held, written, left = ranks.run(2, count_traffic, settings, tmp_path)[0]
    assert stats["bytes_on_nvme"] == 9 * stats["memory"]["weights"] < stats["bytes_moved_on_nvme"]
    assert (listed, held, left) == ([], 2, [])
    assert written and not any(written)  # a forward only reads


def break_the_disk(settings, folder, fault):
    engine = start(settings)
    oracle.advance(engine, range(2))
    oracle.weights(engine)
    if dist.get_rank() == 1:
        for link in open_files(folder):
            if fault == "short read":
                os.truncate(link, 0)
            else:
                os.dup2(os.open("/dev/full", os.O_RDWR), int(os.path.basename(link)))
    try:
        oracle.advance(engine, range(2, 5))
    except RankError as error:
        with pytest.raises(RankError):
            engine.save_checkpoint(folder / "half a step")
        return str(error)


@pytest.mark.parametrize(("fault", "cause"), [("short read", "shorter"), ("full", "No space left")])
@pytest.mark.parametrize("places", [PLACES[0], PLACES[-1]], ids=str)
@pytest.mark.slow
def test_a_failing_disk_is_an_error_on_every_rank(ranks, tmp_path, places, fault, cause):
    settings = settings_for(tmp_path, *places)
    settings["zeropp"]["ranks_per_node"] = 1 if fault == "full" else 2
    settings["gradient_accumulation_steps"] = 1
    messages = ranks.run(2, break_the_disk, settings, tmp_path, fault)
    ranks.stop()
    for message in messages:
        assert f"{tmp_path}/zeropp-rank1-" in message and cause in message


def start_on(settings, free=None, direct=True):
    refusal = None if direct else OSError(errno.EINVAL, "Invalid argument")
    opening = mock.patch.object(disk, "_open_direct", side_effect=refusal, wraps=disk._open_direct)
    room = mock.patch("shutil.disk_usage", return_value=mock.Mock(free=free or 2**40))
    model = oracle.build(Stack, 0)
    with Log() as log, opening, room:
        try:
            engine = zeropp.initialize(model=model, optimizer=oracle.adamw(model), config=settings)
        except ConfigError as error:
            assert model.head.weight.shape == (17, 13)
            return str(error)
    oracle.advance(engine[0], range(2))
    return log.text


def test_the_folder_is_looked_at_before_the_model_changes(ranks, tmp_path):
    def said(folder, **how):
        return ranks.run(2, start_on, settings_for(folder, 3, "nvme", "nvme"), **how)[0]

    (tmp_path / "file").touch()
    assert "cannot hold a file" in said(tmp_path / "file")
    assert "GB free, and this node's ranks need" in said(tmp_path, free=1000)
    assert said(tmp_path, direct=False).count("refuses direct I/O") == 1
    said(tmp_path / "new $(folder)/inner")
    assert (tmp_path / "new $(folder)/inner").is_dir()


def test_an_optimizer_with_no_kernel_is_refused(tmp_path):
    model = Stack()
    settings = load_config(settings_for(tmp_path, 3, "nvme"), 1)
    with pytest.raises(ConfigError, match='"nvme" needs zeropp\'s fused step, which SGD'):
        check_optimizer(settings, oracle.sgd(model), from_client=True)
