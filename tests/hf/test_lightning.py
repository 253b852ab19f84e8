"""Lightning's Trainer and Fabric, with their DeepSpeed strategy, against their DDP strategy."""

import dataclasses
import enum
import functools

import oracle
import pytest
import torch
from lightning_runs import DEVICES, SAMPLES, allowing_cpus
from ranks import Log

pytestmark = pytest.mark.slow

L = pytest.importorskip("lightning")
OmegaConf = pytest.importorskip("omegaconf").OmegaConf


class Decay(enum.Enum):
    HALVING = 0.5


@dataclasses.dataclass
class Schedule:
    decay: Decay = Decay.HALVING
    every: int = 2


class Model(L.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(settings)
        self.net, self.losses, self.schedule = None, [], Schedule()
        self.example_input_array = SAMPLES[:2]

    def configure_model(self):
        if self.net is None:
            self.net = oracle.build(functools.partial(oracle.Stack, self.hparams.model.depth), 0)

    def forward(self, tokens):
        return self.net(tokens)

    def training_step(self, tokens):
        loss = self(tokens)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, tokens):
        self.log("held_out", self(tokens), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, eps=1e-4)
        schedule = self.schedule.every, self.schedule.decay.value
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, *schedule)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["schedule"] = self.schedule

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["schedule"] == Schedule()


def hydra_settings():
    return OmegaConf.create({"model": {"depth": 3, "lr": 0.01}, "lr": "${model.lr}"})


def make_trainer(strategy, folder, epochs=2):
    every_epoch = L.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False}
    steps = {"max_epochs": epochs, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    return L.Trainer(**DEVICES, **quiet, **steps, strategy=strategy, callbacks=[every_epoch])


def fit(strategy, folder, resume=None):
    from lightning.pytorch.utilities.model_summary import DeepSpeedSummary, ModelSummary

    with allowing_cpus():
        model, trainer = Model(hydra_settings()), make_trainer(strategy, folder)
        loaders = [torch.utils.data.DataLoader(SAMPLES, 4) for _ in range(2)]
        trainer.fit(model, *loaders, ckpt_path=resume, weights_only=False)
        summary = (DeepSpeedSummary if strategy.endswith("3") else ModelSummary)(model)
        shown = summary.total_parameters, summary.out_sizes, len(str(summary)) > 0
        (scores,) = trainer.validate(model, loaders[1], verbose=False)
    return model.losses, scores["held_out"], shown


def convert(folder, file):
    with allowing_cpus():
        from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

        convert_zero_checkpoint_to_fp32_state_dict(folder, file)
    model = Model.load_from_checkpoint(file, "cpu", weights_only=False)
    return model.state_dict(), OmegaConf.to_container(model.hparams, resolve=True)


@pytest.fixture(scope="module")
def ddp(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    return *pair.run(fit, "ddp", folder)[0], folder


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_gives_ddps_losses_resumes_and_converts(pair, alone, ddp, tmp_path, stage):
    strategy = f"deepspeed_stage_{stage}"
    losses, held_out, summary = pair.run(fit, strategy, tmp_path)[0]
    assert len(losses) == 10 and summary == ddp[2]
    assert [*losses, held_out] == pytest.approx([*ddp[0], ddp[1]], rel=1e-5)

    resumed = pair.run(fit, strategy, tmp_path / "again", tmp_path / "epoch=0.ckpt")[0]
    assert resumed[:2] == (losses[5:], held_out)

    weights, settings = alone.run(convert, tmp_path / "epoch=1.ckpt", tmp_path / "one.ckpt")[0]
    expected = torch.load(ddp[3] / "epoch=1.ckpt", "cpu", weights_only=False)["state_dict"]
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=1e-5)
    assert settings == {"model": {"depth": 3, "lr": 0.01}, "lr": 0.01}


class Hooked(Model):
    """It reads, edits and clips the gradients where Lightning has hooks for that."""

    def on_before_optimizer_step(self, optimizer):
        self.losses.append(L.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"].item())
        self.net.head.weight.grad.mul_(3)

    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.01, "norm" if self.global_step % 2 else "value")

    def on_train_batch_end(self, outputs, batch, index):
        if index == 1:
            self.losses.append(self.net.head.weight.grad.norm().item())


def fit_hooked(strategy):
    """Four steps, of which the third is short, and what tearing down then sends."""

    class Counting(L.Callback):
        def on_train_end(self, trainer, module):
            self.before = sent()

    def sent():
        return trainer.strategy.model.stats()["bytes_inside_node"] if strategy != "ddp" else 0

    with allowing_cpus():
        model, counting = Hooked(hydra_settings()), Counting()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        steps = {"max_steps": 4, "accumulate_grad_batches": 2, "limit_val_batches": 0}
        trainer = L.Trainer(**DEVICES, **quiet, **steps, strategy=strategy, callbacks=[counting])
        trainer.fit(model, torch.utils.data.DataLoader(SAMPLES, 4))
    return [*model.losses, sent() - counting.before]


def test_hooks_around_a_step_do_what_they_do_under_ddp(pair):
    expected = pair.run(fit_hooked, "ddp")[0]
    assert pair.run(fit_hooked, "deepspeed_stage_3")[0] == pytest.approx(expected, rel=1e-5)


class FromTemplate(L.LightningModule):
    """As Hydra's templates build one: its optimizer is an argument."""

    def __init__(self, optimizer, schedule):
        super().__init__()
        self.save_hyperparameters()
        self.net = oracle.build(oracle.Stack, 0)

    def training_step(self, tokens):
        return self.net(tokens)

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


def fit_template(folder):
    with allowing_cpus(), Log() as log:
        model = FromTemplate(functools.partial(torch.optim.Adam, lr=0.1), Schedule(every=7))
        trainer = make_trainer("deepspeed_stage_2", folder, epochs=1)
        trainer.fit(model, torch.utils.data.DataLoader(SAMPLES, 4))
        trainer.save_checkpoint(folder / "after.ckpt")  # Lightning has torn the strategy down
        _, saved = trainer.strategy.model.load_checkpoint(folder / "epoch=0.ckpt")
    return saved["hyper_parameters"], log.text


def test_a_hyperparameter_that_is_code_is_left_out_and_named(pair, tmp_path):
    saved, said = pair.run(fit_template, tmp_path)[0]
    assert saved == {"schedule": Schedule(every=7)}
    assert "leave out the hyperparameter optimizer" in said


def run_fabric(stage, folder, resume=False):
    with allowing_cpus():
        strategy = L.fabric.strategies.DeepSpeedStrategy(stage=stage) if stage else "ddp"
        fabric = L.Fabric(**DEVICES, strategy=strategy)
        fabric.launch()
        with fabric.init_module():
            model = oracle.build(oracle.Stack, 0)
        model, optimizer = fabric.setup(model, oracle.adamw(model))
        state = {"model": model, "optimizer": optimizer, "step": 0, "settings": hydra_settings()}
        if resume:
            fabric.load(folder / "saved", state)
        losses = []
        while state["step"] < 4:
            loss = model(oracle.draw(model.module, state["step"], fabric.global_rank))
            fabric.backward(loss)
            limit = {"clip_val": 0.01} if state["step"] % 2 else {"max_norm": 0.1}
            fabric.clip_gradients(model, optimizer, **limit)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            state["step"] += 1
            if state["step"] == 2:
                fabric.save(folder / "saved", state)
    return losses


def convert_fabrics(folder, file):
    with allowing_cpus():
        from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

        return convert_zero_checkpoint_to_fp32_state_dict(folder, file)


@pytest.mark.parametrize("stage", [2, 3])
def test_fabric_gives_ddps_losses_resumes_and_converts(pair, alone, tmp_path, stage):
    expected = pair.run(run_fabric, 0, tmp_path / "ddp")[0]
    losses = pair.run(run_fabric, stage, tmp_path)[0]
    assert losses == pytest.approx(expected, rel=1e-5)
    assert pair.run(run_fabric, stage, tmp_path, resume=True)[0] == losses[2:]
    converted = alone.run(convert_fabrics, tmp_path / "saved", tmp_path / "one.ckpt")[0]
    saved = torch.load(tmp_path / "ddp/saved", "cpu", weights_only=False)
    torch.testing.assert_close(converted["state_dict"], dict(saved["model"]), rtol=0, atol=1e-5)
    assert (converted["step"], converted["settings"].lr) == (2, 0.01)
