"""The ways in which scripts edit the weights of an `oracle.Stack` between steps."""

import oracle
import torch
from oracle import Stack
from torch import nn

from zeropp import utils
from zeropp.zero import GatheredParameters


def edit_in_place(model, step):
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(0.5)
    model.head.bias.data.add_(0.25)
    model.blocks[0].norm.weight.data = torch.full((13,), 0.75).to(model.head.bias)
    nn.init.constant_(model.blocks[2].down.bias, 0.125)


def edit_on_one_rank(model, step):
    editor = torch.distributed.get_world_size() - 1 if torch.distributed.is_initialized() else None
    with GatheredParameters({model.blocks[1].up.weight, model.head.bias}, modifier_rank=editor):
        if editor is None or torch.distributed.get_rank() == editor:
            model.blocks[1].up.weight.data.mul_(0.5)
            model.head.bias.data.fill_(0.25)


def edit_then_run(model, step):
    editor = 0 if torch.distributed.is_initialized() else None
    with GatheredParameters(model.blocks[1].up.weight, modifier_rank=editor), torch.no_grad():
        if editor is None or torch.distributed.get_rank() == editor:
            model.blocks[1].up.weight.data.fill_(0.1)
        model(oracle.draw(model, 0, 0))
        utils.safe_get_full_fp32_param(model.head.bias)


def edit_inside_forward(model, step):
    hook = model.blocks[1].up.register_forward_pre_hook(lambda *_: edit_on_one_rank(model, step))
    with torch.no_grad():
        model(oracle.draw(model, 0, 0))
    hook.remove()


def edit_through_kept_views(model, step):
    first_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    rows = [block.up.weight.detach()[-1] for block in model.blocks]
    logged = [block.down.weight.detach()[0] for block in model.blocks]
    logged = logged if first_rank else None
    for row in rows:
        row.zero_()
    assert not any(block.up.weight.detach()[-1].any() for block in model.blocks)


def edit_by_setter(model, step):
    value = torch.linspace(-1, 1, 377).view(29, 13)
    if torch.distributed.is_initialized():
        utils.safe_set_full_fp32_param(model.blocks[1].up.weight, value)
    else:
        model.blocks[1].up.weight.data.copy_(value)


def edit_by_loading(model, step):
    model.load_state_dict(oracle.build(Stack, 7 + step).state_dict())
