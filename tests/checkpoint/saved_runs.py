"""What the checkpoint tests run on real ranks."""

import os
from unittest import mock

import tiny
import torch

import zeropp
from zeropp.runtime.lr_schedules import WarmupDecayLR
from zeropp.utils import safe_get_full_fp32_param

THOROUGH = bool(os.environ.get("ZEROPP_THOROUGH"))  # every case, rather than a sample
BF16 = {"bf16": {"enabled": True}}
LOCO = {"zero_quantized_gradients": True, "zeropp_loco_param": {"err_beta": 0.8, "reset_T": 4}}


def start(config, seed=0, model=None, **arguments):
    model = model or tiny.Tiny(seed)
    if "optimizer" in config and not arguments:
        arguments = {"model_parameters": tiny.groups(model)}
    return zeropp.initialize(model=model, config=config, **arguments)[0]


def in_format_2():
    """Inside this context a small checkpoint is written as a large one is."""
    return mock.patch("zeropp.checkpoint.data_file.MAX_LOCAL_PIECES", 0)


def weights(engine):
    """The most precise whole values of the state dict, read without the checkpoint code."""
    found = {name: buffer.cpu().clone() for name, buffer in engine.module.named_buffers()}
    for name, param in engine.module.named_parameters(remove_duplicate=False):
        if param.requires_grad:
            found[name] = safe_get_full_fp32_param(param).cpu().clone()
        else:
            with zeropp.zero.GatheredParameters(param):
                found[name] = param.detach().cpu().clone()
    return found


def widened(state):
    return {name: t.float() if t.is_floating_point() else t for name, t in state.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def train_and_save(config, folder, steps=3, **options):
    engine = start(config)
    tiny.train(engine, range(steps))
    engine.save_checkpoint(folder, **options)
    engine.wait_for_save()
    return weights(engine)


def resume(config, folder, steps=range(3, 9), **options):
    engine = start(config, seed=1)
    engine.load_checkpoint(folder, **options)
    return tiny.train(engine, steps), weights(engine)


def plain_run(steps):
    """One PyTorch process on the whole batch: the losses, the model and the optimizer."""
    model = tiny.Tiny()
    optimizer = torch.optim.AdamW(tiny.groups(model), eps=1e-5)
    scheduler = WarmupDecayLR(optimizer, **tiny.config(0)["scheduler"]["params"])
    losses = []
    for step in range(steps):
        loss = model(tiny.batch(step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model, optimizer
