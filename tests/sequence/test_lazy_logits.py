"""Whatever a caller does with lazy logits gives what it would with plain ones."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import Log
from tile_models import VOCABULARY, Watch, autocast
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from zeropp.errors import UsageError
from zeropp.sequence.tiles.head import HeadForward

TILE = 4
LABELS = torch.arange(3 * 7).view(3, 7) * 5 % VOCABULARY
MASKED = LABELS.masked_fill(LABELS % 3 == 0, -100)
SPREAD = torch.linspace(0.5, 2, VOCABULARY)


def head_and_hidden(tiled):
    torch.manual_seed(0)
    head, hidden = nn.Linear(16, VOCABULARY), torch.randn(3, 7, 16, requires_grad=True)
    if tiled:
        HeadForward(head).start(TILE)
    return head, hidden


def outcome(read, tiled, dtype=None):
    head, hidden = head_and_hidden(tiled)
    with Watch() as watch:
        with autocast(dtype):
            result = read(head(hidden))
        if result.requires_grad:
            (result.float().sin().sum() * 0.7).backward()
    return (result, hidden.grad, head.weight.grad, head.bias.grad), watch.tokens


def compare(read):
    """Returns the most tokens that any logits had."""
    expected, (found, tokens) = outcome(read, False)[0], outcome(read, True)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    return tokens


def loss(logits, labels=MASKED, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten(), **options)


def entropy(logits):
    log_probabilities = F.log_softmax(logits, dim=-1)
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


def smoothed(logits):
    from transformers.trainer_pt_utils import LabelSmoother

    return LabelSmoother(0.2)({"logits": logits}, MASKED, shift_labels=True)


def with_no_grad_first(logits):
    with torch.no_grad():
        largest = (logits * 2).amax(-1, keepdim=True)
    return (logits - largest).exp().sum(2)


IN_TILES = {
    "mean": loss,
    "sum": lambda x: loss(x, reduction="sum"),
    "none": lambda x: loss(x, reduction="none"),
    "smoothing": lambda x: loss(x, label_smoothing=0.1),
    "class weights": lambda x: loss(x, weight=SPREAD, label_smoothing=0.1),
    "module": lambda x: nn.CrossEntropyLoss(reduction="none")(x.transpose(1, 2), MASKED),
    "shifted": lambda x: loss(x[..., :-1, :].contiguous(), MASKED[:, 1:]),
    "masked": lambda x: loss(x[LABELS > 9], LABELS[LABELS > 9]),
    "chosen rows": lambda x: loss(x[torch.tensor([2, 0]), 1:], LABELS[:2, 1:]),
    "fewer classes": lambda x: loss(x[..., 2:50], LABELS % 48),
    "saved result": lambda x: loss(x.tanh()),
    "double": lambda x: loss(x.double()),
    "two losses": lambda x: loss(x) + 0.1 * x.logsumexp(dim=-1).pow(2).mean(),
    "operands": lambda x: loss(2 - x * SPREAD / (1 + LABELS[..., None]) + torch.tensor(1.0)),
    "own statistic": lambda x: loss(x / x.square().mean() - x.logsumexp(-1, keepdim=True)),
    "gather": lambda x: x.log_softmax(-1).gather(-1, LABELS[..., None]),
    "pairs": lambda x: torch.sub(*(half.logsumexp(-1) for half in x[:2].chunk(2))),
    "each sequence": lambda x: torch.stack([loss(row, y) for row, y in zip(x, LABELS)]),
    "accuracy": lambda x: x.detach().argmax(dim=-1),
    "largest": lambda x: x.max(2).values + torch.topk(x, 3)[0].sum(-1),
    "entropy": entropy,
    "detached part": lambda x: (x.softmax(-1).detach() * x).sum(-1),
    "no_grad first": with_no_grad_first,
    "last token": lambda x: x[:, -1].to(copy=True, dtype=torch.float32).cumsum(0),
    "one answer": lambda x: x[:, -1, 5].float().sigmoid() + x[0, 0, 1].item(),
    "transposed tokens": lambda x: x.transpose(0, 1)[1::2].sum(-1),
    "recomputed": lambda x: checkpoint(lambda y: loss(y * 2), x, use_reentrant=False),
    "Trainer's smoothing": pytest.param(smoothed, marks=pytest.mark.slow),
}


def cases(table):
    wrapped = {k: v if hasattr(v, "marks") else pytest.param(v) for k, v in table.items()}
    return [pytest.param(*v.values, marks=v.marks, id=k) for k, v in wrapped.items()]


@pytest.mark.slow
@pytest.mark.parametrize("read", cases(IN_TILES))
def test_these_never_make_the_logits_whole(read):
    assert compare(read) <= TILE


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def edited_through_a_view(logits):
    earlier, flat = logits * 2, logits.view(-1, VOCABULARY)
    logits[1, -1].float().t().add_(1)
    logits[0, :2].mul_(3)
    logits[:, :, 5] = -1.0
    logits /= 2
    return flat + earlier.flatten(0, 1)


def with_a_hook(logits):
    logits.register_hook(lambda grad: 2 * grad)
    return loss(logits)


WHOLE = {
    "along tokens": lambda x: x.softmax(1),
    "concatenated": lambda x: torch.cat([x, x[:1]]),
    "flat": lambda x: x.view(-1)[5:99] * 2,
    "one class": lambda x: x[..., 3] + x[:, :, [1, 2]].sum(-1),
    "by label": lambda x: x[0][torch.arange(7), LABELS[0]],
    "soft labels": lambda x: F.cross_entropy(x[0], SPREAD.softmax(0).expand(7, -1)),
    "a teacher's": lambda x: (x - torch.ones(3, 7, VOCABULARY)).sum(-1),
    "custom Function": lambda x: Cube.apply(x[:, 1:] / 2),
    "reentrant": lambda x: checkpoint(loss, x, use_reentrant=True),
    "edits": edited_through_a_view,
    "hook": with_a_hook,
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "list": lambda x: torch.tensor(x.tolist()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "copied out": lambda x: torch.zeros(3, 7, VOCABULARY).copy_(x),
}


@pytest.mark.parametrize("read", cases(WHOLE))
def test_these_make_them_whole_and_say_so(read):
    with Log() as said:
        assert compare(read) > 4 * TILE
    assert "needs all the logits at once" in said.text


STEPS = [
    lambda x: x * 1.5,
    lambda x: torch.tanh(x) + x,
    lambda x: x.double(),
    lambda x: x[:, 1:],
    lambda x: x[..., 1:],
    lambda x: x.transpose(0, 1),
    lambda x: x.contiguous(),
    lambda x: x.reshape(1, -1, x.shape[-1]),
    lambda x: x[torch.arange(len(x)).flip(0)],
    lambda x: x.log_softmax(-1),
    lambda x: x - x.detach() / 2,
    lambda x: x - x.amax(-1, keepdim=True),
    lambda x: x[:1].expand(2, -1, -1),
    lambda x: x.clone().mul_(2),
    lambda x: x.flip(1),
]
ENDS = [
    lambda x: x.logsumexp(-1),
    lambda x: loss(x, torch.arange(x.shape[:-1].numel())),
    lambda x: x.cos(),
]


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, database=None)
@given(st.lists(st.sampled_from(STEPS), max_size=5), st.sampled_from(ENDS))
def test_drawn_chains_of_operations(steps, end):
    def read(logits):
        for each in steps:
            logits = each(logits) if each(torch.ones(logits.shape)).numel() else logits
        return end(logits)

    compare(read)


@pytest.mark.parametrize("read", [loss, entropy, lambda x: (x * 2).mean(), lambda x: x + SPREAD])
def test_autocast_gives_the_dtypes_and_values_that_it_would(read):
    found, expected = (outcome(read, tiled, torch.bfloat16)[0] for tiled in (True, False))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.05)


def test_they_keep_their_values_when_weights_and_hidden_states_change():
    head, hidden = head_and_hidden(tiled=True)
    scale = torch.tensor(2.0)
    logits, expected = head(hidden) * scale, 2 * F.linear(hidden, head.weight, head.bias)
    for each in (head.weight, head.bias, hidden, scale):
        each.data.zero_()
    torch.testing.assert_close(logits, expected)


def test_dropping_them_frees_the_copy_of_the_weight_while_the_loss_lives():
    head, hidden = head_and_hidden(tiled=True)
    gc.disable()
    try:
        logits = head(hidden)
        weight = weakref.ref(logits.source.term.operands[1].values.untyped_storage())
        kept = loss(logits.float())
        del logits
        assert weight() is None and kept.requires_grad
    finally:
        gc.enable()


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_gradient_of_a_tile_takes_the_place_of_its_logits(reduction):
    head, hidden = head_and_hidden(tiled=True)
    head, hidden = head.bfloat16(), hidden.bfloat16()
    with Watch() as watch:
        loss(head(hidden).float(), reduction=reduction).sum().backward()
    assert watch.makers == {"addmm"}


def test_a_kept_graph_gives_the_same_gradients_again():
    head, hidden = head_and_hidden(tiled=True)
    logits = head(hidden)
    total = loss(logits) + loss(logits, reduction="none").sum()
    first = torch.autograd.grad(total, [hidden, head.weight], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, [hidden, head.weight]), first)


def test_what_tiles_cannot_give_is_refused():
    head, hidden = head_and_hidden(tiled=True)
    logits = head(hidden)
    with pytest.raises(UsageError, match="A label is 53"):
        loss(logits, LABELS * 0 + VOCABULARY)
    with pytest.raises(UsageError, match="no second derivative"):
        torch.autograd.grad(loss(logits), hidden, create_graph=True)
    with pytest.raises(UsageError, match="retain_grad cannot see the gradient"):
        logits.retain_grad()
    logits.div_(2)
    with pytest.raises(UsageError, match="edited in place"):
        Cube.apply(logits).sum().backward()
