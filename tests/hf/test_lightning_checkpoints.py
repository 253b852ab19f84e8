"""Lightning's callbacks that hold a copy of the model, and any order of a Trainer's calls."""

import oracle
import pytest
import torch
from lightning_runs import DEVICES, SAMPLES, allowing_cpus

import zeropp

pytestmark = pytest.mark.slow

L = pytest.importorskip("lightning")
callbacks = L.pytorch.callbacks

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
AVERAGES = {
    "mean": callbacks.WeightAveraging,
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.5),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.02, 1, annealing_epochs=2),
}


class Model(L.LightningModule):
    def __init__(self, normed=False):
        super().__init__()
        self.net, self.seen = oracle.build(lambda: oracle.Stack(depth=2), 0), []
        if normed:  # then SWA ends with an epoch of no backward
            self.net.blocks.append(torch.nn.BatchNorm1d(SAMPLES.shape[1]))
        self.net.head.register_forward_hook(doubled)

    def training_step(self, tokens):
        return self.net(tokens)

    def validation_step(self, tokens):
        self.seen.append(self.net(tokens).item())

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["state_dict"].keys() == self.state_dict().keys()


def doubled(module, args, output):
    return 2 * output


def loader():
    return torch.utils.data.DataLoader(SAMPLES[:16], 4)


def make_trainer(strategy, epochs, **options):
    return L.Trainer(**DEVICES, **QUIET, strategy=strategy, max_epochs=epochs, **options)


def weights(model):
    with zeropp.zero.GatheredParameters(model.parameters()):
        return torch.cat([param.detach().cpu().flatten().float() for param in model.parameters()])


def average(strategy, kind, folder, precision="32-true"):
    """The weights of an unbroken run, of a resumed one, and of a checkpoint that is evaluated."""
    found = []
    with allowing_cpus():
        for resume in (None, folder / "epoch=1.ckpt"):
            saving = callbacks.ModelCheckpoint(folder / str(resume or ""), "{epoch}", save_top_k=-1)
            own = [AVERAGES[kind](), saving][: 1 if resume else 2]
            options = {"precision": precision, "enable_checkpointing": not resume}
            model = Model(normed=kind == "swa")
            trainer = make_trainer(strategy, 3, callbacks=own, num_sanity_val_steps=0, **options)
            trainer.fit(model, loader(), loader(), ckpt_path=resume)
            found.append(weights(model))
        model = Model(normed=kind == "swa")
        trainer = make_trainer(strategy, 1, **options)
        trainer.test(model, loader(), ckpt_path=folder / "epoch=1.ckpt", verbose=False)
    return *found, weights(model)


@pytest.mark.parametrize(
    ("kind", "stages"), [("mean", [1, 3]), ("ema", [2]), ("swa", [2, 3])], ids=AVERAGES
)
@pytest.mark.every_case
def test_an_average_of_the_weights_resumes_as_under_ddp(pair, tmp_path, kind, stages):
    expected = pair.run(average, "ddp", kind, tmp_path / "ddp")[0]
    for stage in stages:
        found = pair.run(average, f"deepspeed_stage_{stage}", kind, tmp_path / str(stage))[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_resuming_an_average_in_bf16_keeps_the_masters(pair, tmp_path):
    unbroken, resumed, _ = pair.run(average, "deepspeed_stage_3", "ema", tmp_path, "bf16-mixed")[0]
    assert torch.equal(unbroken, resumed)


def call_in_order(strategy, calls, folder):
    """Each checkpoint is resumed by a new Trainer at the end, which shows the optimizer's state."""
    found, saved = [], []
    with allowing_cpus():
        model, options = Model(), {"enable_checkpointing": False, "limit_val_batches": 1}
        trainer = make_trainer(strategy, 0, **options)
        for call in calls.split():
            if call == "fit":
                trainer.fit_loop.max_epochs += 1
                trainer.fit(model, loader(), loader())
            elif call == "save":
                saved.append(folder / f"{len(saved)}.ckpt")
                trainer.save_checkpoint(saved[-1])
            elif call == "test_first":
                trainer.test(model, loader(), ckpt_path=saved[0], verbose=False)
            else:
                getattr(trainer, call)(model, loader())
            found.append(weights(model))
        for path in saved:
            make_trainer(strategy, 3, **options).fit(new := Model(), loader(), ckpt_path=path)
            found.append(weights(new))
    return found, torch.tensor(model.seen)


@pytest.mark.parametrize(
    "calls",
    ["fit test save predict fit validate save", "validate fit save fit test_first save"],
    ids=["fit first", "validate first"],
)
@pytest.mark.every_case
def test_any_order_of_calls_gives_ddps_results(pair, tmp_path, calls):
    expected = pair.run(call_in_order, "ddp", calls, tmp_path / "ddp")[0]
    for stage in (2, 3):
        found = pair.run(call_in_order, f"deepspeed_stage_{stage}", calls, tmp_path / str(stage))[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


class Watched(Model):
    def on_load_checkpoint(self, checkpoint):
        """With no `state_dict()`, which would take the mean."""

    def on_train_end(self):
        self.own = weights(self)


def fit_with_local_steps(stage, folder):
    """This group's last weights in runs that are unbroken, saved and resumed, and the model's."""
    ours = {"ranks_per_node": 1, "local_steps": {"every": 3, "bits": 8}}
    config = {"zero_optimization": {"stage": stage}, "zeropp": ours}
    saving = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    found = []
    with allowing_cpus():
        for own, resume in (([], None), ([saving], None), ([], folder / "epoch=0.ckpt")):
            strategy, model = L.pytorch.strategies.DeepSpeedStrategy(config=config), Watched()
            trainer = make_trainer(strategy, 2, callbacks=own, enable_checkpointing=bool(own))
            trainer.fit(model, loader(), ckpt_path=resume)
            found.append(model.own)
        found.append(weights(model))
        trainer.test(model, loader(), verbose=False)
    return found


@pytest.mark.parametrize("stage", [2, 3])
def test_checkpoints_keep_each_groups_weights_and_fit_ends_on_their_mean(pair, tmp_path, stage):
    first, second = pair.run(fit_with_local_steps, stage, tmp_path)
    assert not torch.equal(first[0], second[0])
    for unbroken, saved, resumed, after in (first, second):
        assert torch.equal(saved, unbroken) and torch.equal(resumed, unbroken)
        torch.testing.assert_close(after, (first[0] + second[0]) / 2)
