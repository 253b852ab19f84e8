"""Checkpoints that the real DeepSpeed wrote, read without it."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from saved_runs import plain_run

from zeropp.checkpoint import archive
from zeropp.checkpoint.folder import open_checkpoint
from zeropp.errors import CheckpointError
from zeropp.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

FIXTURES = Path(__file__).parent / "fixtures" / "deepspeed"
CASES = sorted(path.name for path in FIXTURES.iterdir())
RANK_1 = "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.mark.parametrize("case", CASES)
def test_weights_are_the_ones_deepspeed_had(case):
    state = get_fp32_state_dict_from_zero_checkpoint(FIXTURES / case)
    expected = load_file(FIXTURES / case / "expected.safetensors")
    if "no-frozen" in case:
        del expected["blocks.1.0.weight"], expected["blocks.1.0.bias"]
    widened = {name: t.float() if t.is_floating_point() else t for name, t in expected.items()}
    torch.testing.assert_close(state, widened, rtol=0, atol=0)
    assert state["head.weight"] is state["embed.weight"]


@pytest.mark.parametrize("case", CASES)
def test_moments_are_those_of_plain_pytorch(case):
    _, model, optimizer = plain_run(3)
    checkpoint = open_checkpoint(FIXTURES / case)
    moments, scalars = checkpoint.moments(), checkpoint.records["optimizer_scalars"]()
    tolerance = 0.1 if "16" in case or "elastic" in case else 1e-4
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert moments.keys() == trained.keys()
    for name, param in trained.items():
        assert scalars[name] == {"step": 3}
        for key in ("exp_avg", "exp_avg_sq"):
            expected = optimizer.state[param][key]
            assert (moments[name][key].whole() - expected).norm() < tolerance * expected.norm()


def test_client_state_keeps_data():
    state = open_checkpoint(FIXTURES / "stage2").records["client/0"]()
    assert torch.equal(state.pop("grid"), torch.arange(6).reshape(2, 3).t())
    np.testing.assert_array_equal(state.pop("seen"), np.arange(3, dtype=np.uint32), strict=True)
    assert state == {"epoch": 7, "best": 0.25, "args": argparse.Namespace(lr=0.02)}


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_that_a_file_names_is_called(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "stage2", tmp_path / "run")
    path = tmp_path / "run/global_step3/mp_rank_00_model_states.pt"
    torch.save(torch.load(path, weights_only=False) | {"trap": MakesFolder(tmp_path / "ran")}, path)
    said = []
    monkeypatch.setattr("zeropp.checkpoint.archive.warn", said.append)
    state = open_checkpoint(tmp_path / "run").records["client/0"]()
    assert "trap" not in state and state["epoch"] == 7
    assert not (tmp_path / "ran").exists()
    assert "'trap'" in said[0] and "mkdir" in said[0]


def test_archives_agree_with_torch(tmp_path):
    base = torch.randn(4, 6, 2, 3)
    tagged = torch.ones(3)
    tagged.ds_id = 1
    tensors = [
        *(
            base,
            base[1:3],
            base[:, 2],
            base.to(memory_format=torch.channels_last),
            base[0, 0, 0, 1],
        ),
        *(base.bfloat16(), base.to(torch.float8_e4m3fn), base > 0, torch.empty(0, 3), tagged),
        *(torch.arange(3).expand(2, 3), torch.nn.Parameter(base)),
    ]
    torch.save(tensors, tmp_path / "file.pt")
    for stored, tensor in zip(archive.read(tmp_path / "file.pt"), tensors, strict=True):
        assert stored.dtype == tensor.dtype
        assert torch.equal(stored.whole().double(), tensor.double())


def flip_master(run):
    extent = open_checkpoint(run).weight("blocks.1.2.weight").pieces[-1].extent
    data = bytearray(extent.path.read_bytes())
    data[extent.offset] ^= 1
    extent.path.write_bytes(data)


@pytest.mark.parametrize("case", ["stage2", "stage3"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / RANK_1).unlink(), "saved by 2 ranks"),
        (lambda run: (run / RANK_1.replace("rank_1", "rank_0")).unlink(), "file of rank 0"),
        (lambda run: os.truncate(run / RANK_1, 3000), "rank_1_mp_rank_00_optim_states.pt is dam"),
        (flip_master, "optim_states.pt is altered"),
        (lambda run: (run / "global_step3/mp_rank_01_model_states.pt").touch(), "tensor or pipe"),
        (lambda run: (run / "global_step3/offloaded_tensors").mkdir(), "NVMe"),
        (lambda run: (run / "global_step3/layer_0_expert_1_mp_rank_00.pt").touch(), "expert"),
        (lambda run: [p.unlink() for p in run.glob("*/*optim*")], "stage 0"),
    ],
)
def test_damage_is_named(tmp_path, case, damage, message):
    shutil.copytree(FIXTURES / case, tmp_path / "run")
    damage(tmp_path / "run")
    with pytest.raises(CheckpointError, match=message):
        get_fp32_state_dict_from_zero_checkpoint(tmp_path / "run")
