"""The hooks that make a model's forward on a slice a part of its forward on the whole sequence.

Note [Slices and whole batches]
The same model trains on slices, and evaluates or generates on whole batches that each rank has for
itself. A batch from the loader is a slice, in any mode. A batch that a script cut by hand cannot be
told from a whole one, so it counts as a slice in training mode, or always without
`disable_in_eval`, unless it is one of `generate`'s or has labels that are yet to be shifted.
"""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zeropp.comm.collective import Action
from zeropp.comm.sequence_group import SequenceGroup
from zeropp.errors import UsageError
from zeropp.params.engine_manager import EngineManager
from zeropp.sequence import balance, fitness, redirects
from zeropp.sequence.attention import IN_PIECES, Mask, WholeMask
from zeropp.sequence.exchanges import sum_over
from zeropp.sequence.reach import Pattern
from zeropp.sequence.redirects import Forward, current, refuse
from zeropp.sequence.slices import IGNORED, Mark, Whole, marks
from zeropp.state.managers import manager_of
from zeropp.training.randomness import own_stream
from zeropp.training.runtime import Runtime

_CACHES = "cache", "past_key_values"
_USE_THE_LOADER = (
    "Take the batches from UlyssesSPDataLoaderAdapter, or from initialize(training_data=...), and "
    "pass on all their keys."
)
_PASS_THE_MPU = (
    "This {} is to run on slices of sequences, but its engine was not told so. Pass the mpu that "
    "register_with_transformers returns to initialize."
)


@dataclasses.dataclass(frozen=True)
class Settings:
    group: SequenceGroup
    disable_in_eval: bool
    adds_loss: bool  # whether a call with only `shift_labels` returns the whole sequence's loss
    in_engine: bool = False  # whether `initialize` has been told


# The hooks are plain functions that look their module up here, so those of a copy do nothing.
_settings: "weakref.WeakKeyDictionary[nn.Module, Settings | None]" = weakref.WeakKeyDictionary()
_traits: "weakref.WeakKeyDictionary[nn.Module, fitness.Traits]" = weakref.WeakKeyDictionary()


def hook(root: nn.Module, settings: Settings) -> None:
    """Let the transformers models in `root` run on slices, or refuse them."""
    models = [each for each in root.modules() if _is_text_model(each)]
    if not models:
        refuse(root, "it has no transformers model of text, whose attention zeropp could share out")
    fitness.check_modules(models[0], settings.group.size)
    redirects.install(root)
    for model in models:  # a script may call any of them
        _set(model, settings)


def keep_whole(root: nn.Module, trains: bool) -> None:
    """Make the models of an engine with no sequence parallelism refuse the loader's slices."""
    for model in filter(_is_text_model, root.modules()):
        settings = _settings.get(model)
        if settings and trains and not settings.in_engine:
            raise UsageError(_PASS_THE_MPU.format(type(model).__name__))
        if trains or not settings:
            _set(model, None)


def _set(model: nn.Module, settings: Settings | None) -> None:
    if model not in _settings:
        model.register_forward_pre_hook(_begin, with_kwargs=True, prepend=True)
        model.register_forward_hook(_end, always_call=True)
    _settings[model] = settings


def _is_text_model(module: Any) -> bool:
    """PEFT's wrappers answer for the model inside them."""
    is_model = hasattr(module, "get_input_embeddings") and hasattr(module, "config")
    return is_model and getattr(module, "main_input_name", None) == "input_ids"


@torch.compiler.disable
def _begin(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    running = current.forward
    if isinstance(running, _Sliced) and running.model is model:
        running.close()  # an interrupt such as Ctrl-C skipped `_end`
    if current.forward is not None or model not in _settings:
        return None
    named = zip(inspect.signature(type(model).forward).parameters, (model, *args), strict=False)
    inputs = {name: value for name, value in (*named, *kwargs.items()) if value is not None}
    known = (marks.get(value) for value in inputs.values() if isinstance(value, Tensor))
    mark = next(filter(None, known), None)
    if (settings := _settings[model]) is None and mark is not None:
        raise UsageError(_PASS_THE_MPU.format(type(model).__name__))
    # The models inside one that runs whole see too few of its arguments to decide again.
    if settings is None or (mark is None and current.whole not in (None, model)):
        return None
    current.whole = None
    if not _is_slice(model, inputs, mark, settings):
        current.whole = model
        return None
    if model not in _traits:
        _traits[model] = fitness.probe(model, settings.group.mesh.world.device)
    changes: dict[str, Any] = {"use_cache": False}  # with a cache, documents would go unnoticed
    adds_loss = settings.adds_loss and "labels" not in inputs and "shift_labels" in inputs
    if adds_loss:
        changes["labels"] = inputs["shift_labels"]
    _check_inputs(model, inputs | changes, mark)
    _Sliced(model, settings.group, inputs, mark, adds_loss).open()
    return args, kwargs | changes


@torch.compiler.disable
def _end(model: nn.Module, _: Any, output: Any) -> Any:
    running = current.forward
    if current.whole is model:
        current.whole = None
    if not isinstance(running, _Sliced) or running.model is not model:
        return None
    running.close()
    return None if output is None else running.finish(output)  # None if the forward raised


def _is_slice(model: Any, inputs: dict[str, Any], mark: Mark | None, settings: Settings) -> bool:
    """See Note [Slices and whole batches]."""
    kept = inputs.get("logits_to_keep", 0)
    if any(name in inputs for name in _CACHES) or isinstance(kept, Tensor) or kept:
        problem = "a cache or logits_to_keep, which only a whole sequence can have"
    elif mark is None and settings.disable_in_eval and not model.training:
        return False
    elif "position_ids" not in inputs:
        problem = "no position_ids"
    elif "labels" in inputs and "shift_labels" not in inputs and model.can_generate():
        problem = "labels but no shift_labels, which a slice must have as it ends mid-sequence"
    else:
        return True
    if mark is not None or (model.training and torch.is_grad_enabled()):
        raise UsageError(
            f"{type(model).__name__} trains on slices of sequences, but this batch has {problem}. "
            + _USE_THE_LOADER
        )
    return False


def _check_inputs(model: Any, inputs: dict[str, Any], mark: Mark | None) -> None:
    tokens, traits = inputs.get("input_ids", inputs.get("inputs_embeds")), _traits[model]
    if tokens is None:
        raise UsageError("A forward on a slice needs input_ids or inputs_embeds.")
    for name in inputs.keys() & {"position_ids", "attention_mask"}:
        shape = tuple(getattr(inputs[name], "shape", ()))
        if shape not in (tokens.shape[:2], (1, tokens.shape[1])):
            raise UsageError(
                f"On a slice, {name} must be a tensor of shape {tuple(tokens.shape[:2])}, as the "
                f"tokens are, and not {shape}. {_USE_THE_LOADER}"
            )
    if {"labels", "shift_labels"} <= inputs.keys() and not traits.takes_shift_labels:
        raise UsageError(
            f"The loss of {type(model).__name__} does not take shift_labels, so it would score the "
            "wrong tokens of a slice. Leave labels out, and compute the loss from the logits."
        )
    if mark and not mark.given_positions and not traits.counts_from_zero:
        raise UsageError(
            f"{type(model).__name__} has its own way to number positions, which a slice cannot "
            "follow. Have the collator put position_ids into each batch."
        )


def _runtime_of(module: nn.Module) -> Runtime | None:
    managers = map(manager_of, module.parameters())
    return next((each.runtime for each in managers if isinstance(each, EngineManager)), None)


def _follow_timeout(group: SequenceGroup, runtime: Runtime) -> None:
    """All models share the group, and `engine.set_timeout` may be called at any time."""
    group.mesh.control.timeout_seconds = runtime.model.mesh.control.timeout_seconds


def _reduce_passed_buckets(group: SequenceGroup, attention: nn.Module) -> None:
    """See Note [Exchanges among reductions]."""
    if runtime := _runtime_of(attention):
        _follow_timeout(group, runtime)
        homes = filter(None, map(runtime.model.homes.get, attention.parameters()))
        runtime.reach_exchange({home.unit for home in homes})


class _Sliced(Forward):
    def __init__(
        self,
        model: nn.Module,
        group: SequenceGroup,
        inputs: dict[str, Any],
        mark: Mark | None,
        adds_loss: bool,
    ) -> None:
        super().__init__(model)
        if runtime := _runtime_of(model):
            if runtime.model.gradients and runtime.model.mesh.grid.sequence_size != group.size:
                raise UsageError(_PASS_THE_MPU.format(type(model).__name__))
            _follow_timeout(group, runtime)
        rows, given = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"].shape[:2]
        self._is_filler = mark is not None and not mark.tokens
        length, mask = 0 if self._is_filler else given, inputs.get("attention_mask")
        mask = None if mask is None else mask[:, :length]
        self.whole = Whole.join(group, rows, inputs["position_ids"][:, :length], mask)
        # Given a count of labels, a model returns this rank's term of the loss, and not a mean.
        self._returns_term = "num_items_in_batch" in inputs
        self._labels = inputs["shift_labels"] if adds_loss else None
        self._stack = contextlib.ExitStack()

    def open(self) -> None:
        mesh = self.whole.group.mesh
        self._stack.enter_context(own_stream(mesh.world.device, mesh.control.rank))
        for module in self.names:
            if getattr(module, "rope_type", "default") != "default":
                self._show_last_position(module)
        current.forward = self

    def close(self) -> None:
        current.forward = None
        self._stack.close()

    def finish(self, output: Any) -> Any:
        group = self.whole.group
        if self._labels is not None:
            loss = output["loss"] if isinstance(output, dict) else output[0]
            if self._returns_term:
                loss = whole_sum(group, loss)
            else:
                loss = whole_mean(group, loss, self._labels)
            if isinstance(output, dict):
                output["loss"] = loss
            else:
                output = (loss, *output[1:])
        group.mesh.barrier(Action.LEAVE_SLICES())  # confirms the exchanges: Note [Agree once]
        return output

    def _show_last_position(self, rotary: nn.Module) -> None:
        """Some kinds of RoPE choose their frequencies by the highest position that they are given.

        So give `rotary` the whole sequence's as one more token, and drop that from its results.
        """
        highest = int(self.whole.positions.max())

        def longer(positions: Tensor) -> Tensor:
            return nn.functional.pad(positions, (0, 1), value=highest)

        def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
            if "position_ids" in kwargs:
                return args, kwargs | {"position_ids": longer(kwargs["position_ids"])}
            return (args[0], longer(args[1]), *args[2:]), kwargs

        def after(_: nn.Module, args: Any, output: Any) -> Any:
            if isinstance(output, Tensor):
                return output[..., :-1, :]
            return tuple(each[..., :-1, :] for each in output)

        self._stack.enter_context(rotary.register_forward_pre_hook(before, with_kwargs=True))
        self._stack.enter_context(rotary.register_forward_hook(after))

    def mask(self, pattern: Pattern, make: Callable[..., Any], given: dict[str, Any]) -> Mask:
        whole, embeds = self.whole, given["inputs_embeds"]
        padded = given["attention_mask"] is not None
        packed = not padded and given.get("position_ids") is not None
        implementation, compact = given["config"]._attn_implementation or "eager", None
        if implementation not in IN_PIECES:
            real = whole.real if padded else None
            of_whole = {
                "inputs_embeds": embeds[:, :1].expand(-1, sum(whole.lengths), -1),
                "attention_mask": None if real is None else real.to(embeds.device),
                "position_ids": whole.positions_on_device if packed else None,
                "block_sequence_ids": None,
            }
            compact = make(**{name: of_whole.get(name, value) for name, value in given.items()})
        return WholeMask(
            whole,
            self.names,
            functools.partial(_reduce_passed_buckets, whole.group),
            pattern,
            packed,
            padded,
            implementation,
            embeds.dtype,
            compact,
        )

    def balancing_loss(
        self, theirs: Any, gate_logits: Sequence[Tensor], top_k: int, mask: Tensor | None
    ) -> Tensor:
        if not balance.is_the_usual(theirs):
            refuse(self.model, "its load-balancing loss is of a kind that zeropp does not know")
        group = self.whole.group
        mask = gate_logits[0].new_zeros(len(gate_logits[0])) if self._is_filler else mask
        loss = balance.balancing_loss(
            lambda sums: sum_over(group, "the experts' loads", sums), gate_logits, top_k, mask
        )
        return loss / group.size if self._returns_term else loss


def whole_sum(group: SequenceGroup, term: Tensor) -> Tensor:
    """Return the sum of the ranks' terms, with the gradient of this rank's only. Collective."""
    return sum_over(group, "the loss", term.detach()) + (term - term.detach())


def whole_mean(group: SequenceGroup, mean: Tensor, shift_labels: Tensor) -> Tensor:
    """The same, from each rank's mean over its own labels, which is NaN if it has none."""
    count = (shift_labels != IGNORED).sum()
    total = sum_over(group, "the count of labels", count).clamp(min=1)
    return whole_sum(group, torch.where(count > 0, mean.float(), 0.0) * count / total)
