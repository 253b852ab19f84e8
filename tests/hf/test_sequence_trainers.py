"""Sequence parallelism as accelerate, Trainer and TRL ask for it, against one process."""

import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig
from hf_runs import arguments, config_for, logged, start_afresh
from sequence_runs import FAMILIES, FULL_SWEEP, build, draw, farthest, weights_of
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

import zeropp.integrations
from zeropp.errors import UsageError
from zeropp.utils import safe_get_full_fp32_param

pytestmark = pytest.mark.slow

SGD = {"optim": "sgd", "learning_rate": 0.05, "weight_decay": 0, "max_grad_norm": 0}
SGD |= {"lr_scheduler_type": "constant", "warmup_steps": 0, "train_sampling_strategy": "sequential"}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """It has a window, sinks and a load-balancing loss."""
    folder = tmp_path_factory.mktemp("experts")
    build("gpt_oss").save_pretrained(folder)
    return folder


def whole_weights(model):
    return {name: safe_get_full_fp32_param(p).cpu() for name, p in model.named_parameters()}


def on_host(model):
    return {name: weight.cpu() for name, weight in weights_of(model).items()}


def in_one_process(model, batches, per_step):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.05)
    for number, batch in enumerate(batches, 1):
        (model(**batch, use_cache=False).loss / per_step).backward()
        if number % per_step == 0:
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def first(rows):
    return rows[0]


def train(folder, output, numbers, steps, stage=None, size=1, by_config=False, resume=None):
    """With no `stage`, it is transformers' Trainer alone."""
    config = stage and config_for(stage) | {"zero_allow_untested_optimizer": True}
    asked = {"parallelism_config": ParallelismConfig(sp_size=size)} if stage else {}
    if by_config:
        config, asked = config | {"sequence_parallel_size": size}, {}
    args = arguments(
        output,
        config,
        **SGD | asked,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=steps,
        max_steps=3,
        save_strategy="steps" if stage else "no",
        save_steps=1,
        remove_unused_columns=False,
    )
    data = [draw("padded", number) for number in numbers]  # their numbers of labels differ
    model = AutoModelForCausalLM.from_pretrained(folder)
    trainer = Trainer(model, args, first, data, [draw("padded", 0)] * 4)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    trainer.evaluate()
    losses = logged(trainer)["loss"] + logged(trainer)["eval_loss"]
    return losses, whole_weights(model) if stage else on_host(model)


def trainers_order(ranks, size):
    """Rank r loads batches r, r + ranks, ..., and a group takes those of its ranks in turn."""
    groups = ranks // size
    return [
        turn // size * ranks + group * size + turn % size
        for turn in range(12)
        for group in range(groups)
    ]


@pytest.mark.parametrize(
    ("ranks", "size", "stage", "by_config"),
    [(4, 2, 3, True)] + FULL_SWEEP * [(2, 2, 2, False), (4, 4, 1, False)],
)
def test_trainer_trains_evaluates_and_resumes(
    hf_ranks, experts, tmp_path, ranks, size, stage, by_config
):
    order, start = trainers_order(ranks, size), (train, experts, tmp_path)
    ((expected_losses, expected),) = hf_ranks.run(1, *start, order, 3 * ranks // size)
    for resume in (None, str(tmp_path / "checkpoint-1")):  # in the middle of a group's turns
        runs = hf_ranks.run(ranks, *start, sorted(order), 3, stage, size, by_config, resume)
        for losses, weights in runs:
            assert farthest(weights, expected) < 2e-5
            assert losses == pytest.approx(expected_losses, rel=1e-4)


def smooth_labels(folder, output):
    config = config_for(1) | {"sequence_parallel_size": 2}
    args = arguments(output, config, label_smoothing_factor=0.1)
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(folder), args, first, [draw("plain", 0)])
    with pytest.raises(UsageError, match="does not apply label_smoothing_factor"):
        trainer.train()


def test_a_loss_that_trainer_would_ignore_is_refused(pair, experts, tmp_path):
    pair.run(smooth_labels, experts, tmp_path)


def with_accelerate():
    start_afresh()
    zeropp.integrations.enable()
    config = config_for(3) | {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    accelerator = Accelerator(
        deepspeed_plugin=zeropp.integrations.ZeroppPlugin(hf_ds_config=config),
        parallelism_config=ParallelismConfig(sp_size=2),
        gradient_accumulation_steps=2,
    )
    model, data = build("llama"), [draw("packed", number) for number in range(4)]
    loader = torch.utils.data.DataLoader(data, collate_fn=first)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    engine, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(engine):
            loss = engine(**batch, labels=batch["shift_labels"]).loss
            accelerator.backward(engine.mpu.sequence_mean(loss, batch["shift_labels"]))
            optimizer.step()
            optimizer.zero_grad()
    return whole_weights(model)


def test_accelerate(pair):
    expected = in_one_process(build("llama"), [draw("packed", number) for number in range(4)], 2)
    assert all(farthest(weights, expected) < 2e-5 for weights in pair.run(with_accelerate))


def fine_tune_packed(family, pretrained, output, steps, stage=None, size=1):
    import trl
    from datasets import Dataset

    zeropp.integrations.enable()
    model, seen = build(family), []
    args = arguments(
        output,
        stage and config_for(stage) | {"zero_allow_untested_optimizer": True},
        trl.SFTConfig,
        **SGD,
        parallelism_config=stage and ParallelismConfig(sp_size=size),
        gradient_accumulation_steps=steps,
        max_steps=2,
        bf16=False,
        packing=True,
        max_length=15,
        router_aux_loss_coef=FAMILIES[family].get("router_aux_loss_coef", 0.0),
    )
    texts = [draw("plain", n)["input_ids"][0, : 2 + n * 5 % 9].tolist() for n in range(48)]
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    labels = [[-100] * (n % len(text)) + text[n % len(text) :] for n, text in enumerate(texts)]
    data = Dataset.from_dict({"input_ids": texts, "labels": labels})
    trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    step = trainer.training_step

    def record(model, inputs, *args):
        documents = int((inputs["position_ids"] == 0).sum())
        seen.append((documents, int((inputs.get("labels", inputs["input_ids"]) != -100).sum())))
        return step(model, inputs, *args)

    trainer.training_step = record
    trainer.train()
    return seen, whole_weights(model) if stage else on_host(model)


@pytest.mark.parametrize(
    ("family", "ranks", "size", "stage"),
    [("qwen3_moe", 2, 2, 3)] + FULL_SWEEP * [("mistral", 4, 2, 2), ("gpt_oss", 4, 4, 1)],
)
def test_trls_sft_with_packing(hf_ranks, pretrained, tmp_path, family, ranks, size, stage):
    pytest.importorskip("trl")
    start = fine_tune_packed, family, pretrained, tmp_path
    ((seen, expected),) = hf_ranks.run(1, *start, 2 * ranks // size)
    documents, labels = zip(*seen, strict=True)
    assert min(documents) > 2 and len(set(labels)) > 2
    runs = hf_ranks.run(ranks, *start, 2, stage, size)
    assert all(farthest(weights, expected) < 2e-5 for _, weights in runs)
