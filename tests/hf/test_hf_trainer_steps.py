"""What happens inside a step of Trainer on zeropp, against the same Trainer under DDP."""

import functools

import pytest
import torch
import transformers
from hf_runs import PROBE, arguments, config_for, logged, samples
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

pytestmark = pytest.mark.slow


def make(pretrained, output, config, kind=Trainer, adapt=None, optimizers=None, **changes):
    args = arguments(output, config, max_steps=4, **changes)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    model = adapt(model) if adapt else model
    given = optimizers(model) if optimizers else (None, None)
    trainer = kind(model, args, train_dataset=samples(20), optimizers=given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    with torch.no_grad():
        return logged(trainer), trainer.model(PROBE.to(trainer.args.device)).logits.cpu()


def preempted(pretrained, output, config):
    """The request that SIGTERM's handler makes comes during the second step's forward."""

    def request(*_):
        manager.is_checkpoint_requested = trainer.state.global_step == 1

    trainer = make(pretrained, output, config, enable_jit_checkpoint=True)
    callbacks = trainer.callback_handler.callbacks
    (manager,) = (each.jit_manager for each in callbacks if isinstance(each, JITCheckpointCallback))
    hook = trainer.model.register_forward_pre_hook(request)
    trainer.train()
    hook.remove()
    torch.distributed.barrier()
    return train(make(pretrained, output, config), str(output / "checkpoint-1"))


def resumed_with_new_tokens(pretrained, output, config):
    """The second run starts with other rows for them, as if they were drawn at random."""

    def adapt(gain, model):
        model.resize_token_embeddings(32, mean_resizing=False)
        model.get_input_embeddings().weight.data[-3:] = gain * torch.eye(3, 32)
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))

    saving = {"save_strategy": "steps", "save_steps": 3}
    train(make(pretrained, output, config, adapt=functools.partial(adapt, 1), **saving))
    again = make(pretrained, output, config, adapt=functools.partial(adapt, 2))
    return train(again, str(output / "checkpoint-3"))


class Watching(TrainerCallback):
    def __init__(self):
        self.seen = []

    def look(self, model):
        weight = model.transformer.h[0].mlp.c_fc.weight
        self.seen.append([weight.sum().item(), weight.grad.norm().item()])
        return weight

    def on_pre_optimizer_step(self, *_, model, **__):
        self.look(model).grad.mul_(30)

    def on_optimizer_step(self, *_, model, **__):
        self.look(model)


def watched(pretrained, output, config):
    trainer = make(pretrained, output, config, optim="sgd", max_grad_norm=0.5)
    trainer.add_callback(callback := Watching())
    return train(trainer), callback.seen


class TwoLosses(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        for share in (0.1, 0.4):
            loss = share * self.compute_loss(model, self._prepare_inputs(inputs))
            self.accelerator.backward(loss)
        return loss.detach()


def own_training_step(pretrained, output, config):
    return train(make(pretrained, output, config, TwoLosses))


def given_scheduler(pretrained, output, config):
    def optimizers(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-5)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    return train(make(pretrained, output, config, optimizers=optimizers))


def as_it_comes(pretrained, output, config):
    return train(make(pretrained, output, config, weight_decay=0.0))


def without(key, config):
    return {name: value for name, value in config.items() if name != key}


ADAMW = {"type": "AdamW", "params": dict.fromkeys(["lr", "eps", "weight_decay"], "auto")}
SCRIPTS = [
    (preempted, config_for(2)),
    (resumed_with_new_tokens, config_for(3)),
    (watched, config_for(3)),
    (own_training_step, config_for(1)),
    (given_scheduler, config_for(3)),
    (as_it_comes, without("gradient_accumulation_steps", config_for(2)) | {"optimizer": ADAMW}),
]


@pytest.mark.parametrize(("script", "config"), SCRIPTS, ids=[each.__name__ for each, _ in SCRIPTS])
def test_a_script_gives_what_it_gives_under_ddp(pair, pretrained, tmp_path, script, config):
    expected = pair.run(script, pretrained, tmp_path / "ddp", None)[0]
    got = pair.run(script, pretrained, tmp_path / "ours", config)[0]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
