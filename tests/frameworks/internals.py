"""Calls into the parts of a framework that zeropp adapts and that no recipe can reach on a CPU.

run.py starts this in the framework's environment: internals.py FRAMEWORK FOLDER
"""

import copy
import json
import sys
import types
from pathlib import Path
from unittest import mock

import torch

import zeropp.integrations

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0,
    "bf16": {"enabled": False},
    "zero_optimization": {"stage": 3},
}


def llamafactory(folder):
    """Its v1 trainer calls only `backward`, and must get the run that it has without DeepSpeed."""
    from llamafactory.v1.plugins.trainer_plugins.distributed.deepspeed import DeepSpeedEngine

    (file := folder / "v1.json").write_text(json.dumps(CONFIG))
    plugin = DeepSpeedEngine({"config_file": str(file)}, num_micro_batch=2)
    plain = torch.nn.Linear(3, 3)
    runs = []
    for model in (plain, copy.deepcopy(plain)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        runs.append((model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)))
    (_, optimizer, scheduler), engine = runs[0], plugin.prepare(*runs[1])[0]
    for step in torch.randn(3, 2, 3):
        for number, batch in enumerate(step):
            plugin.accelerator.sync_gradients = number == 1
            plugin.backward(engine(batch).square().sum())
            plain(batch).square().sum().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    torch.testing.assert_close(plugin.accelerator.get_state_dict(engine), dict(plain.state_dict()))


def swift(folder):
    """GRPO's offloading for a rollout goes to the engine."""
    import deepspeed
    from swift.rlhf_trainers.rollout_mixin import RolloutTrainerMixin

    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    trainer = types.SimpleNamespace(deepspeed=engine, optimizer=engine.optimizer)
    with mock.patch.object(engine._runtime, "park", wraps=engine._runtime.park) as park:
        RolloutTrainerMixin.offload_optimizer(trainer)
    RolloutTrainerMixin.load_optimizer(trainer)
    assert park.call_count == 1 and not RolloutTrainerMixin.offload_model(trainer, model)


if __name__ == "__main__":
    zeropp.integrations.enable()
    {"llamafactory": llamafactory, "swift": swift}[sys.argv[1]](Path(sys.argv[2]))
