"""The changes that would shrink a job's activations, in the order of docs/long-sequences.md."""

import math
from collections.abc import Iterator
from typing import Any

from zeropp.errors import ConfigError, UsageError
from zeropp.estimate.activations import TILE_TOKENS
from zeropp.estimate.shrinking import Edits, edited
from zeropp.monitor.memory.job import Job
from zeropp.monitor.memory.state_advice import drive_of, instruction
from zeropp.plan.tensors import transformers_models
from zeropp.plan.tiled import token_wise_modules
from zeropp.sequence.fitness import check_modules
from zeropp.training.compiling import uses_cuda_graphs

_MICRO, _STEPS = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_OFFLOAD = "zeropp.offload_activations."
_LEAST_TILES = 8  # in a micro-batch, for tiles to free most of what they can


def activation_advice(job: Job, share: float, asked: int, recomputing: bool) -> Iterator[str]:
    """Yield them, the cheapest first. `share` is how much of the latest batch should fit.

    The allocation that failed `asked` for so many bytes, inside a checkpoint if `recomputing`.
    """
    _, model = next(transformers_models(job.module()), ("", None))  # more can be done for those
    if job.client() is None or (job.batch and not job.batch.trains):
        yield from _for_inference(job, share)
        return
    if not job.module().training and not (model and model.training):
        yield "The model is in eval mode. If this is an evaluation, run it under torch.no_grad()."
    yield from _smaller_batch(job, share, model)
    if model is not None:
        yield from _for_transformers(job, model, asked)
    elif not recomputing:
        yield "Recompute: call the model's blocks through torch.utils.checkpoint, if it does not."
    yield from _offload(job)
    if model is not None:
        yield from _sequence_parallel(job, model)
    yield "Make each sample smaller, as with shorter sequences."


def _for_inference(job: Job, share: float) -> Iterator[str]:
    if job.client() is None and job.batch and job.batch.trains:
        yield "This engine trains nothing. If no gradient passes through it, use torch.no_grad()."
    if job.batch and job.batch.shape and job.batch.shape[0] > 1:
        rows = max(int(job.batch.shape[0] * share), 1)
        yield f"Give this forward a batch of {rows:,} at a time, and raise that while it fits."
    yield "Make each sample smaller, as with shorter sequences."


def _smaller_batch(job: Job, share: float, model: Any) -> Iterator[str]:
    (micro, steps), shape = job.micro_batches, job.batch.shape if job.batch else ()
    # Sequences may come first, and a preference loss has two rows for each sample.
    if shape and shape[0] > 2 * micro and (model is not None or micro not in shape[1:2]):
        rows = max(int(shape[0] * share), 1)
        yield (
            f"The batch has {shape[0]:,} rows, although {_MICRO} is {micro}. Give the model "
            f"{rows:,} at a time, and accumulate the gradients."
        )
    elif micro > 1:
        size = max(n for n in range(1, max(int(micro * share), 1) + 1) if micro % n == 0)
        edits = {_MICRO: size, _STEPS: steps * micro // size}
        trainer = " (per_device_train_batch_size with Trainer)" * (model is not None)
        yield (
            f"{instruction(edits)}, and load batches of {size}{trainer}. A step keeps its "
            "samples." + " A larger size may fit too." * (job.fitted is None and 2 * size < micro)
        )


def _for_transformers(job: Job, model: Any, asked: int) -> Iterator[str]:
    if model.config._attn_implementation == "eager" and getattr(model, "_supports_sdpa", False):
        yield 'Load the model with attn_implementation="sdpa", or with flash attention.'
    tokens = math.prod(job.batch.shape[:2]) if job.batch else 0
    steps = [_recompute(model), _tiles(job, model, tokens)]
    # Recompute leaves the logits as they are, so if those did not fit, tiles come first.
    logits = tokens * getattr(model.config.get_text_config(), "vocab_size", 0)
    is_logits = any(math.isclose(asked, size * logits, rel_tol=0.02) for size in (2, 4))
    for step in reversed(steps) if asked and is_logits else steps:
        yield from step


def _recompute(model: Any) -> Iterator[str]:
    if any(getattr(each, "gradient_checkpointing", False) for each in model.modules()):
        if not model.training:
            yield "Call model.train(): in eval mode the model recomputes nothing."
    elif getattr(model, "supports_gradient_checkpointing", False):
        is_new = hasattr(model, "activation_checkpointing_enable")
        call = f"model.{'activation' if is_new else 'gradient'}_checkpointing_enable()"
        yield f"Recompute: call {call}" + ("." if model.training else " and model.train().")


def _tiles(job: Job, model: Any, tokens: int) -> Iterator[str]:
    has_tiles = model.get_output_embeddings() is not None or token_wise_modules(model)
    size = min(tokens // _LEAST_TILES, TILE_TOKENS) if tokens > 1 else TILE_TOKENS
    if has_tiles and size and job.config.zeropp.tile_tokens is None:
        yield from _if_accepted(job, {"zeropp.tile_tokens": size}, "to tile the logits and MLPs")


def _offload(job: Job) -> Iterator[str]:
    place = job.config.zeropp.offload_activations.device
    if place == "nvme" or uses_cuda_graphs(job.module()):
        return
    if job.device.type == "cpu":
        yield from offload_to_drive(job)
    elif place == "none":
        yield from _if_accepted(job, {_OFFLOAD + "device": "cpu"}, "to keep them on the host")


def offload_to_drive(job: Job) -> Iterator[str]:
    edits = {_OFFLOAD + "device": "nvme", _OFFLOAD + "nvme_path": drive_of(job.config)}
    yield from _if_accepted(job, edits, "to keep them in a file")


def _sequence_parallel(job: Job, model: Any) -> Iterator[str]:
    config, ranks = job.config, job.grid.data_size
    own = config.sequence_parallel_size
    size = next((n for n in range(2 * own, ranks + 1, own) if ranks % n == 0), None)
    if size is None or job.grid.model_size > 1 or config.zeropp.local_steps:
        return
    try:
        check_modules(model, size)
    except UsageError:
        return
    steps = job.micro_batches[1] * size // own
    why = "to share each sequence among ranks: see docs/sequence-parallel.md"
    yield from _if_accepted(job, {"sequence_parallel_size": size, _STEPS: steps}, why)


def _if_accepted(job: Job, edits: Edits, why: str) -> Iterator[str]:
    try:
        job.parse(edited(job.config.model_dump(exclude_unset=True), edits))
    except ConfigError:
        return
    yield f"{instruction(edits)}, {why}."
