"""MMEngine's runner with its DeepSpeed strategy, against plain PyTorch."""

from importlib import import_module
from importlib.util import find_spec

import oracle
import pytest
import torch

import zeropp.integrations

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("mmengine"), reason="MMEngine is not installed"),
]

ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def layer():
    return oracle.build(lambda: torch.nn.Linear(4, 4), 0)


def fit(stage, folder, epochs, resume=None):
    zeropp.integrations.enable()
    from mmengine.model import BaseModel
    from mmengine.registry import OPTIMIZERS
    from mmengine.runner import FlexibleRunner

    class Net(BaseModel):
        def __init__(self):
            super().__init__()
            self.layer = layer()

        def forward(self, x, mode):
            return {"loss": self.layer(x.to(oracle.device())).square().mean()}

    # Each strategy registers DeepSpeed's optimizers, and MMEngine refuses a second time.
    for name in [
        name for name, kind in OPTIMIZERS.module_dict.items() if "zeropp" in kind.__module__
    ]:
        del OPTIMIZERS.module_dict[name]
    zeropp.init_distributed()
    runner = FlexibleRunner(
        model=(net := Net()),
        work_dir=str(folder),
        experiment_name=f"{folder.name}-{epochs}",  # each has a history of its own
        strategy={"type": "DeepSpeedStrategy", "config": oracle.config(stage)},
        launcher="pytorch",
        train_dataloader={
            "dataset": [{"x": row} for row in ROWS],
            "batch_size": 4,
            "sampler": {"type": "DefaultSampler", "shuffle": False},
            "collate_fn": {"type": "default_collate"},
        },
        optim_wrapper={"type": "DeepSpeedOptimWrapper", "optimizer": {"type": "AdamW", "lr": 0.05}},
        param_scheduler={"type": "MultiStepLR", "milestones": [1, 3], "by_epoch": False, "end": 9},
        train_cfg={"by_epoch": True, "max_epochs": epochs},
        load_from=resume,
        resume=bool(resume),
        log_level="ERROR",
    )
    runner.train()
    with zeropp.zero.GatheredParameters(net.parameters()):
        weight = net.layer.weight.detach().cpu().clone()
    return weight, runner.message_hub.get_scalar("train/loss").data[0].size


def plain():
    model = layer()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    for batch in ROWS.split(8) * 2:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return model.weight.detach()


@pytest.fixture(scope="module", autouse=True)
def yapf_grammar():
    """MMEngine imports yapf, whose first import writes a cache that ranks would race for."""
    import_module("yapf")


@pytest.mark.parametrize("stage", [1, 3])
def test_a_resumed_run_has_its_weights_and_its_history(pair, tmp_path, stage):
    pair.run(fit, stage, tmp_path, 1)
    weight, losses = pair.run(fit, stage, tmp_path, 2, str(tmp_path / "epoch_1.pth"))[0]
    torch.testing.assert_close(weight, plain(), rtol=0, atol=1e-6)
    assert losses == 4
