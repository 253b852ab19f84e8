"""accelerate scripts with the plugin, against the same scripts without it."""

import functools
import math
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from hf_runs import start_afresh
from ranks import Log
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from zeropp.errors import UsageError
from zeropp.integrations import ZeroppPlugin

pytestmark = pytest.mark.slow

UNCLIPPED = {"gradient_clipping": 0}
ADAMW = {"lr": 0.05, "eps": 0.1, "weight_decay": 0.1}


def start(config, **options):
    start_afresh()
    plugin = {"deepspeed_plugin": ZeroppPlugin(hf_ds_config=config)} if config else {}
    accelerator = Accelerator(cpu=not (config or torch.cuda.is_available()), **plugin, **options)
    torch.manual_seed(0)
    return accelerator


def config_at(stage, **top):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    return {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero} | top


def network():
    return nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 4))


def with_sgd(accelerator):
    model = network()
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.5))


def batches(accelerator, count):
    """Large enough that the default limit of 1 would clip."""
    generator = torch.Generator().manual_seed(accelerator.process_index)
    return 5 * torch.randn(count, 4, 4, generator=generator).to(accelerator.device)


def loss_of(model, batch):
    return (model(batch) - batch).square().mean()


def weights(accelerator, *models):
    states = [accelerator.get_state_dict(model) or {} for model in models]
    return [[tensor.cpu() for tensor in state.values()] for state in states]


def two_backwards(config):
    accelerator = start(config)
    model, optimizer = with_sgd(accelerator)
    for first, second in batches(accelerator, 6).split(2):
        accelerator.backward(loss_of(model, first))
        accelerator.backward(loss_of(model, second))
        optimizer.step()
        optimizer.zero_grad()
    optimizer.step()  # with no gradients
    assert getattr(model, "global_steps", 3) == 3
    return weights(accelerator, model)


def a_plain_backward(config):
    accelerator = start(config, gradient_accumulation_steps=2)
    model, optimizer = with_sgd(accelerator)
    for batch in batches(accelerator, 4):
        with accelerator.accumulate(model):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    return weights(accelerator, model)


def a_dropped_batch(config):
    accelerator = start(config)
    model, optimizer = with_sgd(accelerator)
    seen = []
    for number, batch in enumerate(batches(accelerator, 3)):
        accelerator.backward(loss_of(model, batch))
        if number != 1:
            optimizer.step()
        seen.append([param.grad.norm().item() for param in model.parameters()])
        optimizer.zero_grad()
        assert all(param.grad is None for param in model.parameters())
    return seen, weights(accelerator, model)


def two_models(config):
    accelerator = start(config, gradient_accumulation_steps=2)
    teacher = accelerator.prepare(network()) if config else network().to(accelerator.device)
    (encoder, first), (decoder, second) = with_sgd(accelerator), with_sgd(accelerator)
    for batch in batches(accelerator, 4):
        with accelerator.accumulate(encoder, decoder):
            with torch.no_grad():
                target = teacher(batch)
            accelerator.backward((decoder(encoder(batch)) - target).square().mean())
            for optimizer in (first, second):
                optimizer.step()
                optimizer.zero_grad()
    return weights(accelerator, encoder, decoder)


def a_gan_in_one_call(config):
    accelerator = start(config)
    models = network(), network()
    optimizers = [torch.optim.AdamW(model.parameters(), **ADAMW) for model in models]
    schedulers = [ExponentialLR(each, rate) for each, rate in zip(optimizers, (0.9, 0.7))]
    prepared = accelerator.prepare(*schedulers, *models, *optimizers[::-1])
    *schedulers, generator, critic, for_critic, for_generator = prepared
    for batch in batches(accelerator, 3):
        fake = generator(batch)
        for_critic.zero_grad()
        accelerator.backward(critic(torch.cat([fake.detach(), batch])).diff(dim=0).mean())
        for_critic.step()
        for_generator.zero_grad()
        accelerator.backward(-critic(fake).mean())
        for_generator.step()
        for scheduler in schedulers:
            scheduler.step()
    return weights(accelerator, generator, critic)


def accumulate(accelerator, model, data, *stepped):
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            for each in stepped:
                each.step()
            stepped[0].zero_grad()


def a_ramp(config):
    """It ends with an epoch of five batches, so with a short step."""
    accelerator = start(config, gradient_accumulation_steps=2)
    model, optimizer = with_sgd(accelerator)
    scheduler = accelerator.prepare(ExponentialLR(optimizer, 0.9))
    accumulate(accelerator, model, batches(accelerator, 4), optimizer, scheduler)
    accelerator.gradient_accumulation_steps = 4
    loader = accelerator.prepare(torch.utils.data.DataLoader(torch.randn(40, 4), 4))
    accumulate(accelerator, model, loader, optimizer, scheduler)
    assert not config or (model.global_steps, model.gradient_accumulation_steps()) == (4, 4)
    return scheduler.get_last_lr(), weights(accelerator, model)


def a_tensor_outside_the_model(config):
    accelerator = start(config, gradient_accumulation_steps=2)
    model, gain = network(), torch.ones((), device=accelerator.device, requires_grad=True)
    optimizers = torch.optim.SGD(model.parameters(), 0.01), torch.optim.SGD([gain], 0.01)
    model, *optimizers = accelerator.prepare(model, *optimizers)
    for batch in batches(accelerator, 4):
        with accelerator.accumulate(model):
            accelerator.backward(gain * loss_of(model, batch))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return gain.item(), weights(accelerator, model)


def clipping(config):
    accelerator = start(config, gradient_accumulation_steps=2)
    model, optimizer = with_sgd(accelerator)
    params = list(model.parameters())
    ways = [
        lambda: accelerator.clip_grad_norm_(model.parameters(), 2.0),
        lambda: accelerator.clip_grad_norm_(params, 0.5),
        lambda: accelerator.clip_grad_norm_(params, math.inf),
        lambda: accelerator.clip_grad_norm_(params[:2], 2.0),
        lambda: accelerator.clip_grad_norm_(params, 2.0, norm_type=math.inf),
        lambda: accelerator.clip_grad_value_(params, 0.7),
        lambda: None if config else accelerator.clip_grad_norm_(params, 1.0) is None or None,
    ]
    norms = []
    for batch in batches(accelerator, 2 * len(ways)):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if accelerator.sync_gradients:
                norm = ways[len(norms)]()
                norms.append(norm if norm is None else norm.cpu())
            optimizer.step()
            optimizer.zero_grad()
    return norms, weights(accelerator, model)


def a_dummy_scheduler(config):
    """It counts updates, as a scheduler does without the plugin if batches are split."""
    accelerator = start(config, gradient_accumulation_steps=2)
    model, build = network(), functools.partial(ExponentialLR, gamma=0.8)
    if config:
        optimizer = DummyOptim(model.parameters())
        scheduler = DummyScheduler(optimizer, lr_scheduler_callable=build)
    else:
        accelerator.dataloader_config.split_batches = True
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        scheduler = build(optimizer)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accumulate(accelerator, model, batches(accelerator, 4), optimizer)
    accumulate(accelerator, model, batches(accelerator, 4), optimizer, scheduler)
    return scheduler.get_last_lr(), weights(accelerator, model)


def no_dummy_for_the_configs_optimizer(config):
    accelerator = start(config)
    model = network()
    optimizer = None if config else torch.optim.AdamW(model.parameters(), **ADAMW)
    model, optimizer = accelerator.prepare(model, optimizer)
    for batch in batches(accelerator, 2):
        accelerator.backward(loss_of(model, batch))
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return weights(accelerator, model)


def state_from_before_prepare(config):
    accelerator = start(config)
    model = network().to(accelerator.device)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    loss_of(model, torch.ones(4, device=accelerator.device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    model, optimizer = accelerator.prepare(model, optimizer)
    accumulate(accelerator, model, batches(accelerator, 2), optimizer)
    return weights(accelerator, model)


IN_CONFIG = UNCLIPPED | {"optimizer": {"type": "AdamW", "params": ADAMW}}
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
SCRIPTS = [
    (two_backwards, UNCLIPPED),
    (a_plain_backward, UNCLIPPED),
    (a_dropped_batch, UNCLIPPED),
    (two_models, UNCLIPPED),
    (a_gan_in_one_call, UNCLIPPED),
    (a_ramp, UNCLIPPED),
    (a_ramp, UNCLIPPED | {"gradient_accumulation_steps": 1}),
    (a_ramp, UNCLIPPED | {"gradient_accumulation_steps": 2}),
    (a_tensor_outside_the_model, UNCLIPPED),
    (clipping, {}),
    (clipping, {"gradient_clipping": "auto"}),
    (a_dummy_scheduler, IN_CONFIG),
    (no_dummy_for_the_configs_optimizer, IN_CONFIG),
    (state_from_before_prepare, UNCLIPPED | OFFLOAD),
]


@pytest.mark.parametrize(("script", "top"), SCRIPTS, ids=[each.__name__ for each, _ in SCRIPTS])
def test_a_script_gives_what_it_gives_without_the_plugin(pair, script, top):
    expected = pair.run(script, None)[0]
    for stage in (1, 2, 3):
        got = pair.run(script, config_at(stage, **top))[0]
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-6)


def overflow_once(dummy):
    schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
    fp16 = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}
    accelerator = start(config_at(2, fp16=fp16, **{"scheduler": schedule} if dummy else {}))
    model, other = network(), with_sgd(accelerator)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = DummyScheduler(optimizer) if dummy else ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    skipped = []
    for batch, gain in zip(batches(accelerator, 3), (1, math.inf, 1)):
        accelerator.backward(gain * loss_of(model, batch.half()).float())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        skipped.append(accelerator.optimizer_step_was_skipped)
    assert (other[0].optimizer.loss_scale, model.optimizer.loss_scale) == (16, 8)
    return skipped, scheduler.state_dict()["last_batch_iteration" if dummy else "last_epoch"]


@pytest.mark.parametrize(("dummy", "position"), [(False, 4), (True, 1)])
def test_a_scheduler_waits_for_a_step_that_overflowed(pair, dummy, position):
    assert pair.run(overflow_once, dummy)[0] == ([False, True, False], position)


def never_step():
    accelerator = start(config_at(1))
    model, _ = with_sgd(accelerator)
    with Log() as log, mock.patch("zeropp.integrations.updates._PATIENCE", 3):
        for batch in batches(accelerator, 4):
            accelerator.backward(loss_of(model, batch))
    return log.text


def test_a_script_that_leaves_the_update_to_backward_is_told(pair):
    assert pair.run(never_step)[0].count("the update is made by optimizer.step()") == 1


def prepare_wrongly():
    accelerator = start(config_at(2))
    model = network()
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in model[::2]]
    with pytest.raises(UsageError, match="2 optimizers for one Sequential"):
        accelerator.prepare(model, *optimizers)
    accelerator.prepare(model)
    with pytest.raises(UsageError, match="prepared apart"):
        accelerator.prepare(optimizers[0])


def test_optimizers_that_would_step_nothing_are_refused(pair):
    pair.run(prepare_wrongly)
