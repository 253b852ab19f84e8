"""What a pass over the model has freed does not stay resident, however small its layers are."""

import ctypes
import re
from pathlib import Path

import oracle
import pytest
import torch
from torch import nn

import zeropp

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA has host memory of its own")

MODEL = 128 << 20  # bytes, in layers of 4 MB: the C heap serves blocks of up to 32 MB
WIDTH = 1024


def layers(count=32, width=WIDTH):
    def block():
        return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    return nn.Sequential(*(block() for _ in range(count)))


def settings_for(folder, device):
    place = {"device": device, "nvme_path": str(folder), "buffer_count": 1}
    zero = {"offload_optimizer": place, "offload_param": place}
    return oracle.config(3, zero=zero, optimizer={"type": "Lion"})


def train(engine, width=WIDTH):
    engine.backward(engine(torch.ones(1, width, device=engine.device)).sum())
    engine.step()


class Meter:
    """Resident memory in models, above that of a process which has run a tiny engine."""

    def __init__(self, settings):
        train(zeropp.initialize(model=layers(2, 8), config=settings)[0], 8)
        torch.empty(30 << 20, dtype=torch.uint8)  # freeing this has the heap serve smaller blocks
        ctypes.CDLL(None).malloc_trim(0)  # of what earlier tests left
        self._base, self.now, self.peak = self._read("VmRSS"), {}, {}
        self.note("start")

    def _read(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def note(self, phase):
        self.now[phase] = (self._read("VmRSS") - self._base) / MODEL
        if phase != "start":
            self.peak[phase] = (self._read("VmHWM") - self._base) / MODEL
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak


def whole_run(folder):
    meter = Meter(settings := settings_for(folder, "nvme"))
    with zeropp.zero.Init(config=settings):
        model = layers()
    meter.note("Init")
    for param in model.parameters():  # as from_pretrained loads
        with zeropp.zero.GatheredParameters(param, modifier_rank=0):
            param.data.copy_(torch.full(param.shape, 1e-3))
    meter.note("pretrained")
    engine = zeropp.initialize(model=model, config=settings)[0]
    meter.note("initialize")
    for _ in range(2):
        train(engine)
    meter.note("steps")
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    meter.note("checkpoint")
    return meter.now, meter.peak


@pytest.mark.slow
def test_on_nvme_the_model_is_never_resident(ranks, tmp_path):
    ((now, peak),) = ranks.run(1, whole_run, tmp_path)
    assert max(now["Init"], now["pretrained"], now["initialize"]) < 0.4, now
    assert max(peak.values()) < 0.75, peak  # the step's windows take more than a few such layers


def build_whole_and_shard(folder, by):
    meter, model = Meter(settings := settings_for(folder, "nvme")), layers()
    if by == "Init":
        zeropp.zero.Init(module=model, config=settings)
    else:
        zeropp.initialize(model=model, config=settings)
    meter.note("sharded")
    return meter.now["sharded"]


@pytest.mark.parametrize("by", ["Init", "initialize"])
@pytest.mark.slow
def test_a_model_that_was_built_whole_leaves_memory(ranks, tmp_path, by):
    assert ranks.run(1, build_whole_and_shard, tmp_path, by)[0] < 0.4


def shard_in_memory(folder):
    meter = Meter(settings := settings_for(folder, "cpu"))
    with zeropp.zero.Init(config=settings):
        model = layers()
    meter.note("Init")
    engine = zeropp.initialize(model=model, config=settings)[0]
    meter.note("initialize")
    return meter.peak, sum(engine.stats()["memory"].values()) / MODEL


@pytest.mark.slow
def test_in_host_memory_a_rank_has_little_more_than_its_shards(ranks, tmp_path):
    for peak, held in ranks.run(2, shard_in_memory, tmp_path):
        assert peak["Init"] < 0.5 + 0.4, peak
        assert peak["initialize"] < held + 0.4, (peak, held)
