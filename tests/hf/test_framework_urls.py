"""A framework that is given a URL saves there and resumes, or refuses it at once."""

import os

import oracle
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from hf_runs import arguments, config_for, start_afresh
from lightning_runs import DEVICES, allowing_cpus
from test_lightning_checkpoints import L, Model, callbacks, loader, make_trainer, weights

from zeropp.errors import UsageError
from zeropp.integrations import ZeroppPlugin

pytestmark = pytest.mark.slow


def resume_lightning(url, cwd):
    with allowing_cpus(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        saving = callbacks.ModelCheckpoint(url, "{epoch}", save_top_k=-1)
        options = {"limit_val_batches": 0}
        trainer = make_trainer("deepspeed_stage_3", 2, callbacks=[saving], **options)
        trainer.fit(unbroken := Model(), loader())
        trainer = make_trainer("deepspeed_stage_3", 2, enable_checkpointing=False, **options)
        trainer.fit(resumed := Model(), loader(), ckpt_path=f"{url}/epoch=0.ckpt")
        assert torch.equal(weights(resumed), weights(unbroken))

        fabric = L.Fabric(**DEVICES, strategy="deepspeed_stage_3", precision="32-true")
        fabric.launch()
        model = oracle.Stack(depth=1)
        model, _ = fabric.setup(model, oracle.adamw(model))
        fabric.save(f"{url}/fabric", {"model": model, "step": 3})
        fabric.load(f"{url}/fabric", state := {"model": model, "step": 0})
        assert state["step"] == 3
    assert not os.listdir(cwd)


def test_lightning_resumes_from_a_url(pair, tmp_path):
    (cwd := tmp_path / "cwd").mkdir()
    # ModelCheckpoint itself takes "file://" for a part of a relative path.
    pair.run(resume_lightning, f"local://{tmp_path}/run", cwd)


def refusals(cwd):
    url = "memory://me:hunter2@bucket/run"
    refused = {"expected_exception": UsageError, "match": r"memory://\*\*\*@bucket/run is a URL"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        with pytest.raises(**refused):
            arguments(url, config_for(3))
        start_afresh()
        accelerator = Accelerator(deepspeed_plugin=ZeroppPlugin(config_for(3)))
        with pytest.raises(**refused):
            accelerator.save_state(url)
        named = ProjectConfiguration(url, automatic_checkpoint_naming=True)
        accelerator.project_configuration = named
        with pytest.raises(**refused):
            accelerator.save_state()
    assert not os.listdir(cwd)


def test_trainer_and_accelerate_refuse_a_url(pair, tmp_path):
    pair.run(refusals, tmp_path)
