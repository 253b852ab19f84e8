"""accelerate's own loop on zeropp against one plain PyTorch process."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, DeepSpeedPlugin
from hf_runs import start_afresh

from zeropp.errors import UsageError
from zeropp.integrations import ZeroppPlugin, enable

CLIP = 0.5


def problem():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-5)
    return model, optimizer, torch.randn(32, 5)


def loss_of(model, batch):
    return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def plain(epochs):
    model, optimizer, data = problem()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    norms = []
    for batch in data.split(8) * epochs:
        loss_of(model, batch).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return norms, model.state_dict()


def accelerated(plugin_class, options, save=None, load=None):
    start_afresh()
    enable()
    plugin = plugin_class(**options)
    accelerator = Accelerator(
        deepspeed_plugin=plugin,
        gradient_accumulation_steps=2,
        dataloader_config=DataLoaderConfiguration(split_batches=True),
    )
    model, optimizer, data = problem()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(data, batch_size=4)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if load:
        accelerator.load_state(load)
    norms = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), CLIP).item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
    state = accelerator.get_state_dict(model)
    accelerator.free_memory()
    return norms, state


@pytest.mark.parametrize(
    ("plugin", "options"),
    [
        (DeepSpeedPlugin, {"zero_stage": 1}),
        (ZeroppPlugin, {"zero_stage": 2, "offload_optimizer_device": "cpu"}),
        (ZeroppPlugin, {"zero_stage": 3}),
    ],
    ids=["1", "2 with offload", "3"],
)
@pytest.mark.slow
def test_accumulate_clip_save_and_load(pair, alone, tmp_path, plugin, options):
    norms, state = pair.run(accelerated, plugin, options, save=tmp_path)[0]
    torch.testing.assert_close((norms, dict(state)), plain(1), atol=1e-5, rtol=1e-5)
    expected_norms, expected = plain(2)
    for ranks in (pair, alone):
        norms, state = ranks.run(accelerated, plugin, options, load=tmp_path)[0]
        assert norms == pytest.approx(expected_norms[4:], rel=1e-4)
        torch.testing.assert_close(dict(state), expected, atol=1e-5, rtol=1e-5)


def with_cpu_true():
    start_afresh()
    with pytest.raises(UsageError, match="would ignore the DeepSpeed plugin"):
        Accelerator(cpu=True, deepspeed_plugin=ZeroppPlugin())


@pytest.mark.slow
def test_a_plugin_that_accelerate_would_ignore_is_refused(pair):
    pair.run(with_cpu_true)
