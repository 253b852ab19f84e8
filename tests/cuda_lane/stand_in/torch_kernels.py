"""Replaces each of torch's CUDA kernels by its twin: the CPU kernel, run on the same bytes.

All above the kernels stays real: dispatch, autograd, allocators, streams and copies over the bus.
"""

import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._decomp import decomposition_table

from stand_in.library import library
from stand_in.tensors import CPU, locate_faults, on_cpu, record_access

# These launch no kernel: they allocate, view, choose or call cudaMemcpyAsync.
_KEPT_REAL = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_reshape_alias",
    "as_strided",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
_TAKE_HOST_TENSORS = {"index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}
_TAKE_SEVERAL_DEVICES = ("_foreach_", "copy_")
# The dispatcher hands Python a number for a tensor that was made of one, and these refuse it back.
_REFUSE_NUMBERS = {"remainder", "fmod", "bitwise_and"}

_twins = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


class _Crossing:
    """Takes one call's arguments to the CPU, and its results back."""

    def __init__(self, name):
        self.name = name
        self.card = torch.device("cuda", torch._C._cuda_getDevice())
        self.devices = set()
        self.tensors = []  # (on the CPU, as given, whether it is written)

    def to_cpu(self, value, written):
        if isinstance(value, Tensor):
            if value.is_cuda:
                self.card = value.device
                self.devices.add(value.device)
                record_access(value, self.name, writes=written)
            elif value.dim() and self.name not in _TAKE_HOST_TENSORS:
                self.devices.add(value.device)
            self.tensors.append((on_cpu(value), value, written))
            return self.tensors[-1][0]
        if isinstance(value, (list, tuple)):
            return [self.to_cpu(item, written) for item in value]
        if isinstance(value, torch.device):
            self.card = self.card if value.index is None else value
            return CPU
        return None if isinstance(value, torch.Generator) else value  # see `_drawing_from`

    def check_devices(self):
        if len(self.devices) > 1 and not self.name.startswith(_TAKE_SEVERAL_DEVICES):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.name} got "
                + " and ".join(sorted(map(str, self.devices)))
            )

    def follow_resizes(self):
        """An `out=` argument that the CPU kernel resized has left the given tensor's bytes."""
        for alias, given, written in self.tensors:
            if written and alias.shape != given.shape:
                self._fill(given.resize_(alias.shape), alias)

    def to_card(self, value):
        if isinstance(value, Tensor):
            for alias, given, _ in self.tensors:
                if alias is value:
                    return given
            return self._fill(torch.empty_like(value, device=self.card), value)
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(self.to_card, value))
        return value

    def _fill(self, tensor, values):
        record_access(tensor, self.name, writes=True)
        on_cpu(tensor).copy_(values)
        return tensor


@contextmanager
def _drawing_from(generator):
    """Makes the CPU's generator follow a CUDA one. The numbers are not those of a GPU."""
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # the least that a CUDA kernel advances it
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        yield


def _generator_of(values, card):
    given = (value for value in values if isinstance(value, torch.Generator))
    return next(given, None) or torch.cuda.default_generators[card.index]


def _blocks_the_host(name, tags, args):
    """Whether the CUDA kernel reads a result back, as it must to know the size of its output."""
    if name in ("index", "_index_put_impl_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags


def _as_tensor(value, argument):
    if str(argument.type) == "Tensor" and isinstance(value, (int, float)):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value


def _compute(op, name, args, kwargs):
    """Calls the CPU kernel, making up for what only the CUDA one accepts."""
    if name in _REFUSE_NUMBERS:
        args = list(map(_as_tensor, args, op._schema.arguments))
    if name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float
        args = [args[0].float(), args[1], False]
    if name == "histc" and not args[0].is_floating_point():
        return op(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    if name.endswith("softmax_backward_data") and args[3] != args[0].dtype:
        return op(*args[:3], args[0].dtype).to(args[3])
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        op = decomposition_table.get(op, op)  # torch's own definition by simpler operators
    return op(*args, **kwargs)


def _hidden_from_compile(kernel):
    """torch.compile traces any Python that runs beneath it, and a real kernel has none."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


def _twin(op):
    name, schema, tags = op.overloadpacket.__name__, op._schema.arguments, set(op.tags)
    written = {each.name for each in schema if each.alias_info and each.alias_info.is_write}
    random = torch.Tag.nondeterministic_seeded in tags

    def run(*args, **kwargs):
        library.stand_in_count(b"launches", 1)
        with torch._C.DisableTorchFunction():
            crossing = _Crossing(name)
            cpu_args = [crossing.to_cpu(x, each.name in written) for x, each in zip(args, schema)]
            cpu_kwargs = {key: crossing.to_cpu(x, key in written) for key, x in kwargs.items()}
            crossing.check_devices()
            generator = random and _generator_of([*args, *kwargs.values()], crossing.card)
            with _drawing_from(generator) if random else nullcontext():
                result = _compute(op, name, cpu_args, cpu_kwargs)
            if _blocks_the_host(name, tags, args):
                torch.cuda.current_stream(crossing.card).synchronize()
            crossing.follow_resizes()
            result = crossing.to_card(result)
        locate_faults()
        return result

    return _hidden_from_compile(run)


def _copy_twin():
    """A copy on a card is a kernel. One over the bus is left to torch and cudaMemcpyAsync."""
    op = torch.ops.aten.copy_.default
    on_the_card = _twin(op)
    # `copy_` has one implementation for all devices, which the CPU's key still leads to.
    real = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    def run(target, source, non_blocking=False):
        with torch._C.DisableTorchFunction():
            if isinstance(source, Tensor) and target.is_cuda and source.is_cuda:
                return on_the_card(target, source)
            op.redispatch(real, target, source, non_blocking)
        locate_faults()
        return target

    return _hidden_from_compile(run)


def install(_torch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are being overridden
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = qualified.partition("::")
            base, _, overload = name.partition(".")
            if namespace == "aten" and base not in _KEPT_REAL:
                op = getattr(getattr(torch.ops.aten, base), overload or "default")
                _twins.impl(name, _twin(op), "CUDA", allow_override=True)
        _twins.impl("copy_", _copy_twin(), "CUDA", allow_override=True)
    # These have no twins, so torch must choose the plain kernels instead.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
