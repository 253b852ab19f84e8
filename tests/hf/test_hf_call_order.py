"""Any order of Trainer's calls gives DDP's results, and accelerate's `prepare` may be repeated."""

import pytest
import torch
from accelerate import Accelerator
from hf_runs import arguments, config_for, logged, samples, start_afresh
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback

from zeropp.errors import UsageError
from zeropp.integrations import ZeroppPlugin

pytestmark = pytest.mark.slow

AUTO = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
LENGTHS = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": AUTO}}
SCHEDULE = {"scheduler": {"type": "WarmupDecayLR", "params": LENGTHS}}


def call_in_order(pretrained, folder, config, calls, own_optimizer=False):
    args = arguments(folder, config, max_steps=2, warmup_steps=0, weight_decay=0.0)
    model, optimizers = AutoModelForCausalLM.from_pretrained(pretrained), (None, None)
    if own_optimizer:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        optimizers = optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    data = {"train_dataset": samples(16), "eval_dataset": samples(4, seed=1)}
    trainer = Trainer(model, args, **data, optimizers=optimizers)
    trainer.remove_callback(PrinterCallback)
    found = []
    for call in calls.split():
        if call == "train":
            if config is None:  # after an evaluation accelerate would not wrap the model in DDP
                vars(model).pop("_is_accelerate_prepared", None)
            trainer.train()
            found.append(logged(trainer)["loss"])
            args.max_steps += 1
        elif call == "evaluate":
            found.append(trainer.evaluate()["eval_loss"])
        elif call == "predict":
            found.append(trainer.predict(samples(4)).metrics["test_loss"])
        elif call == "another":  # Trainer has the model for a while
            vars(model).pop("_is_accelerate_prepared", None)
            other = Trainer(model, arguments(folder, config, max_steps=1), **data)
            other.remove_callback(PrinterCallback)
            other.train()
        elif call == "free":
            trainer.accelerator.free_memory()
        else:
            trainer.save_model()
            trainer.accelerator.wait_for_everyone()
            found.append(load_file(folder / "model.safetensors")["transformer.ln_f.bias"].clone())
            trainer.accelerator.wait_for_everyone()
    return found


CALLS = "save evaluate train save predict train free evaluate save train"


@pytest.fixture(scope="module")
def ddp(pair, pretrained, tmp_path_factory):
    return pair.run(call_in_order, pretrained, tmp_path_factory.mktemp("ddp"), None, CALLS)[0]


@pytest.mark.parametrize(
    "config",
    [
        config_for(2),
        config_for(3),
        config_for(3, offload_optimizer={"device": "cpu"}) | OPTIMIZER,
    ],
    ids=["stage 2", "stage 3", "the config's optimizer"],
)
@pytest.mark.sample("stage 3", "the config's optimizer")
def test_trainers_calls_in_any_order(pair, pretrained, tmp_path, ddp, config):
    found = pair.run(call_in_order, pretrained, tmp_path, config, CALLS)[0]
    torch.testing.assert_close(found, ddp, rtol=1e-4, atol=1e-5)


def test_a_trainer_goes_on_after_another_has_trained_its_model(pair, pretrained, tmp_path):
    calls = "train another save another evaluate train"
    expected, found = (
        pair.run(call_in_order, pretrained, tmp_path, config, calls)[0]
        for config in (None, config_for(3))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def set_the_batch_size_under_trainer(pretrained, folder):
    class Doubling(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.deepspeed.set_train_batch_size(2 * trainer.deepspeed.train_batch_size())

    args = arguments(folder, config_for(2), max_steps=2)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    trainer = Trainer(model, args, train_dataset=samples(16), callbacks=[Doubling()])
    with pytest.raises(UsageError, match="Set gradient_accumulation_steps"):
        trainer.train()


def test_a_batch_size_that_trainer_cannot_follow_is_refused(pair, pretrained, tmp_path):
    pair.run(set_the_batch_size_under_trainer, pretrained, tmp_path)


def test_the_scripts_optimizer_and_scheduler_carry_on(pair, pretrained, tmp_path):
    expected, found = (
        pair.run(call_in_order, pretrained, tmp_path, config, "evaluate train train save", True)[0]
        for config in (None, config_for(3))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def schedule_lengths(pretrained, folder):
    args = arguments(folder, config_for(2) | OPTIMIZER | SCHEDULE, max_steps=3)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    trainer = Trainer(model, args, train_dataset=samples(16), eval_dataset=samples(4))
    trainer.remove_callback(PrinterCallback)
    trainer.evaluate()
    found = []
    for args.max_steps in (3, 4):
        trainer.train()
        found.append(
            (trainer.lr_scheduler.scheduler.total_num_steps, max(logged(trainer)["learning_rate"]))
        )
    return found, {float(own["step"]) for own in trainer.optimizer.state.values()}


def test_the_configs_schedule_starts_again_with_each_calls_length(pair, pretrained, tmp_path):
    found = pair.run(schedule_lengths, pretrained, tmp_path)[0]
    assert found == ([(3, pytest.approx(0.01)), (4, pytest.approx(0.01))], {7})


def phases(stage, folder):
    """With no stage, plain PyTorch. All ranks have the same batch."""
    start_afresh()
    torch.manual_seed(0)
    raw = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    batch, adam = torch.randn(4, 5), torch.optim.Adam(raw.parameters(), 0.05, eps=1e-5)
    config = config_for(stage) | {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0}
    accelerator = stage and Accelerator(deepspeed_plugin=ZeroppPlugin(hf_ds_config=config))
    prepare = accelerator.prepare if stage else lambda *objects: objects
    losses = []

    def train(model, optimizer):
        for _ in range(2):
            loss = model(batch.to(raw[0].weight.device)).square().mean()
            accelerator.backward(loss) if stage else loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    train(*(first := prepare(raw, adam)))
    assert prepare(*first) == first
    train(*first)
    second = prepare(raw, adam)
    train(*first)
    if stage:
        accelerator.free_memory()
    train(*(third := prepare(*second)))
    last = prepare(third[0], torch.optim.SGD(raw.parameters(), 0.1, 0.9))
    train(*last)
    if stage:
        with pytest.raises(UsageError, match="newer engine.*prepare the optimizer"):
            third[1].step()
        accelerator.save_state(folder)
        assert [path.name for path in folder.iterdir() if path.is_dir()] == ["pytorch_model"]
        accelerator.load_state(folder)
    train(*last)
    return losses


@pytest.mark.parametrize("stage", [2, 3])
def test_preparing_again_loses_no_training(pair, tmp_path, stage):
    expected = pair.run(phases, 0, tmp_path)[0]
    assert pair.run(phases, stage, tmp_path)[0] == pytest.approx(expected, rel=1e-4)
