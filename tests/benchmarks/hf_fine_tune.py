"""Fine-tune distilgpt2 with Trainer under DDP and under zeropp, and compare what they log.

    zeropp launch --num_gpus 2 tests/benchmarks/hf_fine_tune.py TEXT_FILE

The script names only `deepspeed`, so DeepSpeed's launcher or torchrun runs it on the real one.
--save and --against then compare the two libraries.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_callback import PrinterCallback

LOCO = {"zero_quantized_gradients": True, "zeropp_loco_param": {"err_beta": 0.8, "reset_T": 1024}}
MODES = {
    "ddp": None,
    "stage2": {"stage": 2},
    "stage3": {"stage": 3},
    "loco": {"stage": 3, **LOCO},
}
AUTO = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def record_float64_norms(trainer):
    """Under DDP, Trainer logs a norm that torch summed in fp32. This sums the same gradients."""
    norms, clip = [], trainer.accelerator.clip_grad_norm_

    def measure_and_clip(parameters, *args, **kwargs):
        parameters = list(parameters)
        norms.append(sum(p.grad.double().square().sum() for p in parameters).sqrt().item())
        return clip(parameters, *args, **kwargs)

    trainer.accelerator.clip_grad_norm_ = measure_and_clip
    return norms


def fine_tune(options, zero, samples, output):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    args = TrainingArguments(
        output,
        deepspeed=zero and {**dict.fromkeys(AUTO, "auto"), "zero_optimization": zero},
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        adam_epsilon=1e-5,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = AutoModelForCausalLM.from_pretrained(options.model, **no_dropout)
    trainer = Trainer(model, args, train_dataset=samples[32:], eval_dataset=samples[:32])
    trainer.remove_callback(PrinterCallback)
    float64_norms = None if zero else record_float64_norms(trainer)
    trainer.train()
    steps = [row for row in trainer.state.log_history if "loss" in row]
    run = {name: [float(row[name]) for row in steps] for name in ("loss", "grad_norm")}
    return run | {"eval_loss": trainer.evaluate()["eval_loss"], "float64_norm": float64_norms}


def largest_gap(values, reference):
    return max(abs(a - b) for a, b in zip(values, reference, strict=True))


def difference(run, reference):
    loss, norm = (largest_gap(run[name], reference[name]) for name in ("loss", "grad_norm"))
    text = f"loss {loss:.1e}, gradient norm {norm:.3e}"
    if reference["float64_norm"]:
        text += f" ({largest_gap(run['grad_norm'], reference['float64_norm']):.3e} from float64)"
    return f"{text}, evaluation loss {100 * (run['eval_loss'] / reference['eval_loss'] - 1):+.3f}%"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=12, help="on 2 ranks; the last is short")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--save", type=Path, help="write what was logged here")
    parser.add_argument("--against", type=Path, help="compare each mode with a saved run")
    parser.add_argument("--local_rank")
    options = parser.parse_args()

    count, length = 32 + 8 * options.steps - 4, 32
    text = options.text.read_text()[: 10 * count * length]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text).input_ids)
    samples = [{"input_ids": x, "labels": x} for x in tokens[: count * length].view(count, length)]
    runs, first_rank = {}, os.environ.get("RANK", "0") == "0"
    for mode in options.modes:
        with tempfile.TemporaryDirectory() as output:
            run = runs[mode] = fine_tune(options, MODES[mode], samples, output)
        reference = json.loads(options.against.read_text())[mode] if options.against else None
        if first_rank:
            compared = difference(run, reference or runs[options.modes[0]])
            print(
                f"{mode}: evaluation loss {run['eval_loss']:.5f}; largest differences: {compared}"
            )
    if options.save and first_rank:
        options.save.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
