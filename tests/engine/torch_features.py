"""What `torch.autograd`, `torch.func`, `torch.jit` and `torch.nn.utils` can do to a network.

Each feature takes a network and its input, and returns a tensor that the loss is made from.
"""

import copy
import io
from functools import partial

import torch
from torch import autograd, func, nn
from torch.autograd import forward_ad, functional
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils import checkpoint, flop_counter

WIDTH = 5


def _needing_grad(x):
    return x if x.requires_grad else x.clone().requires_grad_()


def _total(tensors):
    return sum(tensor.square().sum() for tensor in tensors)


# torch.autograd


def grad_of_input(net, x):
    x = _needing_grad(x)
    y = net(x)
    return y + autograd.grad(y.sum(), x, retain_graph=True)[0]


def gradient_penalty(net, x):
    x = _needing_grad(x)
    y = net(x)
    return y + autograd.grad(y.sum(), x, create_graph=True)[0]


def grad_of_weights(net, x):
    y = net(x)
    return y * _total(autograd.grad(y.mean(), list(net.parameters()), retain_graph=True))


def second_order_of_weights(net, x):
    y = net(x)
    return y + _total(autograd.grad(y.mean(), list(net.parameters()), create_graph=True))


def grad_of_edges(net, x):
    y = net(x)
    edges = [autograd.graph.get_gradient_edge(param) for param in net.parameters()]
    return y * _total(autograd.grad(y.mean(), edges, retain_graph=True))


def materialized_grads(net, x):
    """The zeros for a weight that the output does not depend on have that weight's shape."""
    y = net[0](x)
    grads = autograd.grad(
        y.mean(), list(net.parameters()), retain_graph=True, materialize_grads=True
    )
    return net(x) * (_total(grads) + sum(grad.numel() for grad in grads) / 100)


def batched_grads(net, x):
    x = _needing_grad(x)
    y = net(x)
    seeds = torch.stack([torch.ones_like(y), y.detach()])
    return y + autograd.grad(y, x, seeds, retain_graph=True, is_grads_batched=True)[0].sum(0)


def jacobian(net, x):
    return functional.jacobian(net, x, create_graph=True)


def vectorized_jacobian(net, x):
    return functional.jacobian(net, x, create_graph=True, vectorize=True)


def hessian(net, x):
    return net(x) + functional.hessian(lambda x: net(x).square().sum(), x).mean()


def functional_jvp(net, x):
    return sum(functional.jvp(net, x, torch.ones_like(x), create_graph=True))


def hessian_vector_product(net, x):
    return functional.hvp(lambda x: net(x).square().mean(), x, x.detach(), create_graph=True)[1]


def dual_numbers(net, x):
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(net(forward_ad.make_dual(x, torch.ones_like(x)))))


def saved_on_cpu(net, x):
    with autograd.graph.save_on_cpu():
        return net(x)


def mutation_of_saved_tensors(net, x):
    with autograd.graph.allow_mutation_on_saved_tensors():
        x = _needing_grad(x).clone()
        y = net(x)
        return y.detach() + autograd.grad(y.sum(), x)[0]


def anomaly_detection(net, x):
    with autograd.set_detect_anomaly(True):
        return net(x)


def inference_first(net, x):
    with torch.inference_mode():
        target = net(x + 1)
    return net(x) - target.clone()


def profiled(net, x):
    with autograd.profiler.profile():
        return net(x)


# Dispatch modes, which see every operation


def counted_flops(net, x):
    with flop_counter.FlopCounterMode(display=False) as counter:
        y = net(x)
    return y * counter.get_total_flops() / 1000


def _recompute_all_but(kept, net, x):
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, kept)
    return checkpoint.checkpoint(net, x, use_reentrant=False, context_fn=contexts)


def selective_recompute(net, x):
    return _recompute_all_but([torch.ops.aten.addmm.default], net, x)


def views_kept_for_recompute(net, x):
    return _recompute_all_but([torch.ops.aten.t.default], net, x)


def another_default_device(net, x):
    with torch.device("meta"):
        return net(x)


# torch.func


def vmap(net, x):
    return func.vmap(net)(x)


def jvp(net, x):
    return sum(func.jvp(net, (x,), (torch.ones_like(x),)))


def jacfwd(net, x):
    return func.jacfwd(net)(x)


def func_grad(net, x):
    return func.grad(lambda x: net(x).square().sum())(x)


def vjp(net, x):
    y, pull_back = func.vjp(net, x)
    return y + pull_back(torch.ones_like(y))[0]


def jacrev(net, x):
    return func.jacrev(net)(x)


def func_hessian(net, x):
    return func.hessian(lambda x: net(x).square().sum())(x)


def functionalize(net, x):
    return func.functionalize(net)(x)


def functional_call(net, x):
    return func.functional_call(net, {name: 2 * p for name, p in net.named_parameters()}, x)


def functional_call_with_own_weights(net, x):
    return func.functional_call(net, dict(net.named_parameters()), x)


def per_sample_gradients(net, x):
    def loss(weights, sample):
        return func.functional_call(net, weights, sample).mean()

    weights = {name: param.detach() for name, param in net.named_parameters()}
    return net(x) * _total(func.vmap(func.grad(loss), (None, 0))(weights, x).values())


def jvp_along_weights(net, x):
    weights = dict(net.named_parameters())
    tangents = {name: torch.ones_like(param) for name, param in weights.items()}
    return sum(func.jvp(lambda w: func.functional_call(net, w, x), (weights,), (tangents,)))


def weight_read_under_a_transform(net, x):
    return net(x) + sum(func.jvp(lambda x: x @ net[1].linear.weight, (x,), (x,)))


def ensemble(net, x):
    weights, _ = func.stack_module_state(list(net))
    return net(x) + func.vmap(lambda w: func.functional_call(net[0], w, x))(weights).sum(0)


# torch.jit


def traced(net, x):
    return torch.jit.trace(net, x, check_trace=False)(x)


def traced_function(net, x):
    return torch.jit.trace(lambda x, weight: x @ weight, (x, x.T))(net(x), net[0].linear.weight)


def scripted(net, x):
    return torch.jit.script(net)(x)


def scripted_function(net, x):
    return torch.jit.script(_product)(net(x), net[0].linear.weight)


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


def forked(net, x):
    return torch.jit.wait(torch.jit.fork(net, x))


def exported(net, x):
    return net(x) + torch.export.export(net, (x.detach(),)).module()(x).detach()


# torch.nn.utils, and copies


def to_vector(net, x):
    return net(x) + nn.utils.parameters_to_vector(net.parameters()).square().mean()


def from_vector(net, x):
    vector = nn.utils.parameters_to_vector(net.parameters()).detach()
    nn.utils.vector_to_parameters(vector.clamp(-0.3, 0.3), net.parameters())
    return net(x)


def total_norm(net, x):
    return net(x) * nn.utils.get_total_norm(net.parameters()) / 10


def deep_copy(net, x):
    return net(x) - copy.deepcopy(net)(x + 1).detach()


def pickled(net, x):
    file = io.BytesIO()
    torch.save(net[0].linear.weight.clone(), file)
    file.seek(0)
    return net(x) @ torch.load(file).detach()


def pruned(net, x):
    if not prune.is_pruned(net):
        prune.l1_unstructured(net[1].linear, "weight", 0.5)
    return net(x)


def pruned_globally(net, x):
    if not prune.is_pruned(net):
        layers = [(layer.linear, "weight") for layer in net]
        prune.global_unstructured(layers, prune.L1Unstructured, amount=0.5)
    return net(x)


def pruned_for_good(net, x):
    prune.remove(prune.l1_unstructured(net[1].linear, "weight", 0.5), "weight")
    return net(x)


def parametrized(net, x):
    if not parametrize.is_parametrized(net[1].linear):
        parametrize.register_parametrization(net[1].linear, "weight", nn.Tanh())
    with parametrize.cached():
        return net(net(x))


def spectral_norm(net, x):
    if not parametrize.is_parametrized(net[1].linear):
        torch.manual_seed(0)
        parametrizations.spectral_norm(net[1].linear)
    return net.eval()(x)


def weight_norm(net, x):
    if not parametrize.is_parametrized(net[1].linear):
        parametrizations.weight_norm(net[1].linear)
    return net(x)


FEATURES = {
    name: value
    for name, value in list(globals().items())
    if getattr(value, "__module__", None) == __name__ and not name.startswith("_")
}
