"""Ordinary lines of PyTorch scripts that use gradients, optimizer state and saved weights.

Each takes a model and its optimizer between a backward and the step, and may return what it saw.
It must do the same to a sharded model on every rank as it does to a plain one in one process.
"""

import copy
import io
import pickle

import safetensors.torch
import torch
from torch import nn

ON_GRADIENTS, ON_STATE, ON_WEIGHTS = {}, {}, {}


def kind(table):
    def register(function):
        table[function.__name__] = function
        return function

    return register


def blocks(model):
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def with_grads(model):
    return [param for param in model.parameters() if param.grad is not None]


def grads(model):
    return [param.grad for param in with_grads(model)]


def fixed_noise(param):
    generator = torch.Generator().manual_seed(param.numel())
    return torch.randn(param.shape, generator=generator).to(param.device, param.dtype)


def through_a_file(value, **how):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **how)


# Gradients


@kind(ON_GRADIENTS)
def read_gradients(model, optimizer):
    return {
        name: p.grad if p.grad is None else p.grad.cpu().clone()
        for name, p in model.named_parameters()
    }


@kind(ON_GRADIENTS)
def log_gradients(model, optimizer):
    return [
        torch.tensor([g.norm().item(), g.abs().max().item(), g.mean().item(), g.sum().item()])
        for g in grads(model)
    ]


@kind(ON_GRADIENTS)
def flatten_gradients(model, optimizer):
    return torch.cat([grad.view(-1) for grad in grads(model)])


@kind(ON_GRADIENTS)
def gradients_to_numpy(model, optimizer):
    return [torch.tensor(grad.detach().float().cpu().numpy()) for grad in grads(model)]


@kind(ON_GRADIENTS)
def save_gradients(model, optimizer):
    return through_a_file(grads(model)), copy.deepcopy(grads(model))


@kind(ON_GRADIENTS)
def clip_norm(model, optimizer):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.05)


@kind(ON_GRADIENTS)
def clip_some_by_other_norms(model, optimizer):
    params = with_grads(model)
    return [
        nn.utils.clip_grad_norm_(params[::2], 0.01, norm_type=float("inf")),
        nn.utils.clip_grad_norm_(params[-2:], 0.1, norm_type=1, foreach=False),
    ]


@kind(ON_GRADIENTS)
def clip_values(model, optimizer):
    nn.utils.clip_grad_value_(model.parameters(), 0.01)


@kind(ON_GRADIENTS)
def scale_gradients(model, optimizer):
    for index, param in enumerate(with_grads(model)):
        if index % 2:
            param.grad.data.mul_(0.5)
        else:
            param.grad /= 4


@kind(ON_GRADIENTS)
def mask_gradients(model, optimizer):
    for param in with_grads(model):
        param.grad.mul_(fixed_noise(param) > 0)


@kind(ON_GRADIENTS)
def write_through_views(model, optimizer):
    for grad in grads(model):
        grad[:1].zero_()
        grad.view(-1)[-1] = 0.01
        if grad.dim() == 2:
            grad.t()[0].mul_(2)
            grad[:, -1] += grad[:, 0]
            grad[torch.tensor([0], device=grad.device)] = 0.02


@kind(ON_GRADIENTS)
def centre_gradients(model, optimizer):
    for grad in grads(model):
        grad.sub_(grad.mean(dim=-1, keepdim=True))


@kind(ON_GRADIENTS)
def decay_by_hand(model, optimizer):
    for param in with_grads(model):
        param.grad.add_(param.data, alpha=0.01)


@kind(ON_GRADIENTS)
def assign_from_gradients(model, optimizer):
    for index, param in enumerate(with_grads(model)):
        if index % 2:
            param.grad = 0.5 * param.grad + 0.01 * fixed_noise(param)
        else:
            param.grad.data = param.grad.data * 0.25


@kind(ON_GRADIENTS)
def assign_plain_tensors(model, optimizer):
    for param in [param for param in model.parameters() if param.requires_grad][::2]:
        param.grad = 0.01 * fixed_noise(param)


@kind(ON_GRADIENTS)
def drop_some_gradients(model, optimizer):
    for param in with_grads(model)[:-1:2]:
        param.grad = None


@kind(ON_GRADIENTS)
def zero_a_submodule(model, optimizer):
    blocks(model)[0].zero_grad()
    blocks(model)[-1].zero_grad(set_to_none=False)


@kind(ON_GRADIENTS)
def take_and_put_back(model, optimizer):
    taken = {param: param.grad for param in with_grads(model)}
    for param in taken:
        param.grad = None
    hidden = [param.grad is None for param in taken]
    for param, grad in taken.items():
        param.grad = grad
    return torch.tensor(hidden)


# Optimizer state


def entries(optimizer):
    """Of trained parameters. torch's Adagrad makes state for frozen ones too, and zeropp none."""
    params = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    return {param: optimizer.state[param] for param in params if param in optimizer.state}


def moments(optimizer):
    found = (value for own in entries(optimizer).values() for value in own.values())
    return [value for value in found if isinstance(value, torch.Tensor) and value.dim()]


def sorted_state(state):
    return [{key: torch.as_tensor(own[key]).float() for key in sorted(own)} for own in state if own]


@kind(ON_STATE)
def read_state(model, optimizer):
    return sorted_state(
        {k: v.cpu().clone() for k, v in own.items()} for own in entries(optimizer).values()
    )


@kind(ON_STATE)
def save_state(model, optimizer):
    state = through_a_file(optimizer.state_dict())["state"]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return sorted_state(state[index] for index in sorted(state) if params[index].requires_grad)


@kind(ON_STATE)
def damp_state(model, optimizer):
    for value in moments(optimizer):
        value.mul_(0.5)
        value[:1].mul_(0.5)


@kind(ON_STATE)
def replace_moments(model, optimizer):
    for index, own in enumerate(entries(optimizer).values()):
        for key in [key for key in own if key != "step"]:
            own[key] = (
                0.5 * own[key] if index % 2 else torch.full(own[key].shape, 0.01).to(own[key])
            )


@kind(ON_STATE)
def reset_counts(model, optimizer):
    for own in entries(optimizer).values():
        if "step" in own:
            own["step"].fill_(7)


@kind(ON_STATE)
def forget_some_state(model, optimizer):
    for param in (
        list(entries(optimizer))[::2] if not isinstance(optimizer, torch.optim.Adagrad) else ()
    ):
        del optimizer.state[param]


@kind(ON_STATE)
def reload_state(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    damp_state(model, optimizer)
    optimizer.load_state_dict(saved)
    optimizer.load_state_dict(optimizer.state_dict())


@kind(ON_STATE)
def move_state_to_the_host_and_back(model, optimizer):
    for own in entries(optimizer).values():
        for key, value in own.items():
            own[key] = value.cpu().to(value.device)


# Weights


@kind(ON_WEIGHTS)
def measure_parameters(model, optimizer):
    return [
        torch.tensor(
            [
                *t.shape,
                t.ndim,
                t.dim(),
                t.numel(),
                len(t),
                t.size(-1),
                *t.stride(),
                t.nbytes // t.itemsize,
            ]
        )
        for param in model.parameters()
        for t in (param, param.data, torch.zeros_like(param))
    ]


@kind(ON_WEIGHTS)
def save_state_dict(model, optimizer):
    return [
        dict(through_a_file(model.state_dict())),
        dict(pickle.loads(pickle.dumps(blocks(model)[0].state_dict()))),
        dict(copy.deepcopy(model.state_dict())),
    ]


@kind(ON_WEIGHTS)
def save_safetensors(model, optimizer):
    named = dict(blocks(model)[0].named_parameters())
    dicts = {name: param.detach() for name, param in named.items()}, named
    return [safetensors.torch.load(safetensors.torch.save(each)) for each in dicts]


@kind(ON_WEIGHTS)
def copy_modules(model, optimizer):
    copies = through_a_file(blocks(model)[0], weights_only=False), copy.deepcopy(model)
    return [dict(each.named_parameters()) for each in copies]


@kind(ON_WEIGHTS)
def swap_data_and_back(model, optimizer):
    backups = {param: param.data for param in model.parameters()}
    for param in backups:
        param.data = torch.zeros_like(param)
    seen = dict(through_a_file(model.state_dict()))
    for param, backup in backups.items():
        param.data = backup
    return seen


IDIOMS = ON_GRADIENTS | ON_STATE | ON_WEIGHTS


def seen_on_host(value):
    """What an idiom returned, as a flat list of plain fp32 tensors and Nones."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in seen_on_host(item)]
    return [None if value is None else torch.tensor(value.detach().float().tolist())]
