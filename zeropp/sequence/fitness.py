"""Finding out whether a model gives on slices what it would on the whole sequence.

Note [Probing a model]
That holds if only attention mixes tokens, and only `position_ids` says where a token is. A config
and a list of modules show the usual exceptions early. Any other shows in three forwards of a few
tokens, with an attention that mixes nothing. In the first, one token is NaN, and no other may
become so: unlike a comparison of outputs, that needs no tolerance in any precision.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeropp.sequence import redirects
from zeropp.sequence.attention import Core, Mask
from zeropp.sequence.reach import Pattern
from zeropp.sequence.redirects import Forward, refuse
from zeropp.sequence.slices import IGNORED

_TOKENWISE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
_MIXERS = nn.Conv1d, nn.RNNBase, nn.BatchNorm1d
_TOKENS, _POISONED = 7, 3


def check_config(config: Any, size: int, model: Any = None) -> None:
    text, named = config.get_text_config(), config if model is None else model
    if config.is_encoder_decoder:
        refuse(named, "its decoder attends over another sequence than its own")
    if others := set(getattr(text, "layer_types", None) or ()) - _TOKENWISE_LAYERS:
        refuse(named, f"its layers of type {sorted(others)} mix tokens outside attention")
    if getattr(text, "layerdrop", 0):
        refuse(named, "with layerdrop, a group's ranks would skip different layers")
    heads = getattr(text, "num_attention_heads", None)
    if heads is None:
        refuse(named, "it has no attention heads to share among the ranks")
    if isinstance(heads, int) and heads < size:
        refuse(named, f"its {heads} attention heads are too few for a group of {size} ranks")


def check_modules(model: Any, size: int) -> None:
    check_config(model.config, size, model)
    for name, module in model.get_decoder().named_modules():  # and not a tower for images or audio
        if isinstance(module, _MIXERS):
            refuse(model, f"{name}, a {type(module).__name__}, mixes tokens outside attention")
    homes = [h for h in redirects.homes_of(model) if h["__name__"] != "transformers.modeling_utils"]
    if not any("ALL_ATTENTION_FUNCTIONS" in home for home in homes):
        refuse(model, "it does not use transformers' attention interface")


class Traits(NamedTuple):
    takes_shift_labels: bool  # whether its loss reads them in place of `labels`
    counts_from_zero: bool  # whether padding counts in the positions that it makes by itself


def probe(model: Any, device: torch.device) -> Traits:
    """Refuse `model` unless it is fit: see Note [Probing a model]. Collective at stage 3."""
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.full((1, _TOKENS), vocabulary // 2, device=device)
    counted = torch.arange(_TOKENS, device=device)[None]

    first = _Probe(model, poisons=True)
    output = _main_tensor(first.run(input_ids=tokens, position_ids=counted))
    if first.spreader is not None:
        kind = type(first.spreader).__name__
        refuse(model, f"{first.names[first.spreader]}, a {kind}, mixes tokens outside attention")
    if output is None or output.shape[:2] != tokens.shape or output.ndim < 3:
        refuse(model, "it has no output for each token, as it pools them or adds some of its own")
    if not first.queries:
        refuse(model, "it does not use transformers' attention interface")

    second, labels = _Probe(model), {}
    if model.can_generate():
        labels = {"labels": torch.full_like(tokens, IGNORED), "shift_labels": tokens}
    loss = second.run(input_ids=tokens, position_ids=counted * 0 + 2, **labels).get("loss")
    if not _alike(second.queries[0][:, :, -1], second.queries[0][:, :, 0]):
        refuse(model, "it takes a token's position from its index, and not from position_ids")

    third = _Probe(model)
    third.run(input_ids=tokens, attention_mask=(counted >= _POISONED).long())
    counts_from_zero = _alike(third.queries[0][:, :, -1], first.queries[0][:, :, -1])
    return Traits(loss is not None and bool(loss > 0), counts_from_zero)


def _main_tensor(output: Any) -> Tensor | None:
    """Return the first tensor of a module's output that is not a loss."""
    values = output.values() if isinstance(output, dict) else output
    values = values if isinstance(output, dict | tuple | list) else [output]
    return next((each for each in values if isinstance(each, Tensor) and each.ndim), None)


def _alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two queries differ by no more than rounding. Another position changes far more."""
    return bool((ours.float() - theirs.float()).norm() <= theirs.float().norm() / 64)


class _Probe(Forward, Mask):
    def __init__(self, model: nn.Module, poisons: bool = False) -> None:
        super().__init__(model)
        self._poisons = poisons
        self.queries: list[Tensor] = []
        self.spreader: nn.Module | None = None  # the first module to give other tokens a NaN

    def run(self, **inputs: Any) -> Any:
        model: Any = self.model
        with contextlib.ExitStack() as stack:
            for module in self.names:
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                if self._poisons:
                    stack.enter_context(module.register_forward_hook(self._look))
            if self._poisons:
                stack.enter_context(model.get_input_embeddings().register_forward_hook(_poison))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(setattr, redirects.current, "forward", None)
            redirects.current.forward = self
            try:
                return model(**inputs, use_cache=False, return_dict=True)
            except (AttributeError, TypeError) as error:
                said = str(error).replace(type(self).__name__, "mask")
                refuse(model, f"it does not just pass positions and masks to attention ({said})")

    def _look(self, module: nn.Module, _: Any, output: Any) -> None:
        output = _main_tensor(output)
        if output is not None and output.shape[:2] == (1, _TOKENS) and self.spreader is None:
            poisoned = output.isnan().reshape(_TOKENS, -1).any(dim=1).tolist()
            self.spreader = module if sum(poisoned) > poisoned[_POISONED] else None

    def mask(self, pattern: Pattern, make: Callable[..., Any], given: dict[str, Any]) -> Mask:
        return self

    def attend(
        self, core: Core, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kw: Any
    ) -> Tensor:
        name = self.names[module]
        if {(each.ndim, each.shape[-2]) for each in (query, key, value)} != {(4, _TOKENS)}:
            refuse(self.model, f"{name} does not have one query and one key for each token")
        for argument, given in kw.items():
            per_head = isinstance(given, Tensor) and (given.ndim > 2 or given.is_floating_point())
            if per_head and argument not in ("s_aux", "position_ids"):
                refuse(self.model, f"{name} gives attention a {argument}, which cannot be cut")
        self.queries.append(query)
        own = (value + key.mean(-1, keepdim=True)).mean(1, keepdim=True)
        return (own + query.mean(-1, keepdim=True)).transpose(1, 2).contiguous()

    def balancing_loss(
        self, theirs: Any, gate_logits: Sequence[Tensor], top_k: int, mask: Tensor | None
    ) -> Tensor:
        return gate_logits[0].new_zeros(())


def _poison(module: nn.Module, _: Any, embeddings: Tensor) -> Tensor:
    embeddings = embeddings.clone()
    embeddings[:, _POISONED] = torch.nan
    return embeddings
