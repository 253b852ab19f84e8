"""Every use of torch that its public API does not cover.

Any release of torch may change these. `self_check` tries the ones that training depends on, so
such a change is an error in `initialize` rather than a wrong gradient later.
"""

import contextlib
import functools
import gc
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, ClassVar, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _foreach_utils, _python_dispatch, _pytree
from torch.utils.checkpoint import CheckpointPolicy

from zeropp.errors import ZeroppError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Subclass = TypeVar("Subclass", bound=Tensor)

# Nested containers of tensors

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# Tensors and their memory

plain_tensor_behaviour = torch._C.DisableTorchFunctionSubclass  # skips `__torch_function__`
function_modes = torch.overrides._get_current_function_mode_stack  # those that are on, in a list
rebuild_tensor = torch._utils._rebuild_tensor_v3  # the function that `torch.save` names in a file


# Views that are made in here share no history with their base, which makes them quicker to make.
untracked_views = torch._C._AutoDispatchBelowADInplaceOrView
has_storage = torch._C._has_storage
# A number that is the same for all views of one buffer.
storage_id: Callable[[Tensor], int] = getattr(torch._C, "_storage_address", None)  # type: ignore[assignment]
# How many in-place operations autograd has seen on a tensor.
version: Callable[[Tensor], int] = operator.attrgetter("_version")


def holders(tensor: Tensor) -> int:
    """How many tensors share this one's memory, itself included."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def view_base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def with_own_storage(view: Tensor) -> Tensor:
    """A contiguous view of a flat buffer, with a storage object that covers only its own bytes."""
    start: Any = view.storage_offset() * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def leave_buffer(storages: list[torch.UntypedStorage]) -> None:
    """Move the tensors that are left on storages of `with_own_storage` to copies of those.

    torch 2.11 cannot give such a storage other memory, so the garbage collector finds them.
    """
    used = (each for each in storages if torch._C._storage_Use_Count(each._cdata) > 1)
    copies = {each._cdata: each.clone() for each in used}
    for tensor in gc.get_objects() if copies else ():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and has_storage(tensor)
        if is_plain and (copy := copies.get(storage_id(tensor))) is not None:
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(copy, *place)


# `tensor.data` as torch defines it, whatever a subclass has put in its place.
get_data: Callable[[Tensor], Tensor] = vars(torch._C.TensorBase)["data"].__get__
set_data: Callable[[Tensor, Tensor], None] = vars(torch._C.TensorBase)["data"].__set__


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Each Python object gets the other's values, gradient and place in autograd's graph."""
    torch._C._swap_tensor_impl(first, second)


# Whether a value is a tensor subclass made of other tensors, as torchao's quantized state is.
is_wrapper: Callable[[object], bool] = _python_dispatch.is_traceable_wrapper_subclass


def inner_names(wrapper: Any) -> list[str]:
    """The attributes in which a wrapper keeps those tensors."""
    names = wrapper.__tensor_flatten__()[0]
    return [name for name in names if isinstance(getattr(wrapper, name), Tensor)]


def map_inner(change: Callable[[Tensor], Tensor], wrapper: Any) -> Any:
    """A wrapper like this one, around what `change` makes of each tensor inside it."""
    names, settings = wrapper.__tensor_flatten__()
    inner = {name: change(getattr(wrapper, name)) for name in names}
    return type(wrapper).__tensor_unflatten__(inner, settings, wrapper.size(), wrapper.stride())


# Tensor subclasses that have no memory, and see every operator

DispatchMode = _python_dispatch.TorchDispatchMode  # sees every operator, on any tensor
no_torch_function: Any = torch._C._disabled_torch_function_impl
# What `torch.save` names for a tensor that is stored from the host and loads on its device.
rebuild_on_device = torch._utils._rebuild_device_tensor_from_cpu_tensor
rebuild_parameter = torch._utils._rebuild_parameter
rebuild_parameter_with_state = torch._utils._rebuild_parameter_with_state


def make_wrapper(
    kind: type[Subclass],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    like: Tensor | None,
) -> Subclass:
    """It is contiguous, or has the strides and the offset of `like`."""
    if torch.is_inference_mode_enabled():  # where torch could not make it a view of an older one
        with torch.inference_mode(False):
            return make_wrapper(kind, shape, dtype, device, like)
    place = () if like is None else (like.stride(), like.storage_offset())
    wrapper: Any = Tensor._make_wrapper_subclass(kind, shape, *place, dtype=dtype, device=device)  # type: ignore[misc]
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # or a C++ kernel would get a null pointer
    return cast(Subclass, wrapper)


def arguments_of(op: Any) -> tuple[tuple[str, ...], frozenset[str]]:
    """The names of an operator's arguments, and those of the ones that it writes to."""
    arguments = op._schema.arguments
    written = (each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    return tuple(each.name for each in arguments), frozenset(written)


def is_composite(op: Any) -> bool:
    return bool(op._can_decompose())


def call_by_names(op: Any, given: dict[str, Any], decompose: bool = False) -> Any:
    """`given` starts with the positional arguments. Operators cannot take `self` by keyword."""
    keywords = _keyword_only(op)
    args = [value for name, value in given.items() if name not in keywords]
    kwargs = {name: given[name] for name in keywords if name in given}
    return (op.decompose if decompose else op)(*args, **kwargs)


@functools.cache
def _keyword_only(op: Any) -> tuple[str, ...]:
    return tuple(each.name for each in op._schema.arguments if each.kwarg_only)


def finish_collective(result: Any) -> None:
    """Wait for the work among the results of one of `torch.distributed`'s operators."""
    for each in tree_flatten(result)[0]:
        if isinstance(each, torch.ScriptObject):
            _follow(dist.Work.unbox(each))


def allow_foreach(kind: type[Tensor]) -> None:
    """torch's clipping functions then make one call for all gradients of this type."""
    _foreach_utils._foreach_supported_types.append(kind)


_aten = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def watch_subclass_data(before: Callable[[Tensor, Tensor], None]) -> None:
    """Call `before(tensor, values)` at each `tensor.data = values` with a subclass on one side.

    No hook of a subclass sees that assignment. But it asks one operator whether the types fit,
    and only subclasses have the dispatch key under which this answers.
    """
    fits = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: Tensor, values: Tensor) -> Any:
        before(tensor, values)
        return fits.decompose(tensor, values)

    _aten.impl(fits, torch.compiler.disable(kernel), "PythonTLSSnapshot")


# Streams. The public functions spend ten times as long finding out which device is meant.


def current_stream(device: torch.device) -> torch.Stream:
    return torch._C._accelerator_getStream(device.index)


def raw_cuda_stream(index: int) -> int | None:
    """The current `cudaStream_t`, or None unless `index` is the current device."""
    is_current = torch._C._cuda_getDevice() == index
    return torch._C._cuda_getCurrentRawStream(index) if is_current else None


# Autograd


def without_autograd(function: Callable[[], Result]) -> Result:
    """Call it under `no_grad` and outside `inference_mode`, at a fraction of their cost."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return function()
    if not torch.is_grad_enabled():
        return function()
    torch._C._set_grad_enabled(False)
    try:
        return function()
    finally:
        torch._C._set_grad_enabled(True)


# `tensor.grad` as torch defines it, whatever a subclass has put in its place.
get_grad: Callable[[Tensor], Tensor | None] = vars(torch._C.TensorBase)["grad"].__get__
set_grad: Callable[[Tensor, Tensor | None], None] = vars(torch._C.TensorBase)["grad"].__set__
post_accumulate_hooks = operator.attrgetter("_post_accumulate_grad_hooks")


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Whether `register_hook` has given it any."""
    with plain_tensor_behaviour():
        return bool(leaf._backward_hooks)


def leaf_copied_to(tensor: Tensor) -> Tensor | None:
    """The leaf of which `Tensor.to` made `tensor`, as far as autograd has recorded that."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def autograd_is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_graph() -> int | None:
    """A number for the backward that this thread is in, which no other backward has."""
    graph = torch._C._current_graph_task_id()
    return None if graph == -1 else graph


def backward_reaches_all_leaves() -> bool:
    """Whether the running backward is a plain one: not `autograd.grad`, and with no `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def backward_will_accumulate(node: Any) -> bool:
    """Whether the running backward gives a gradient to the `.grad` of the leaf that has `node`."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # `autograd.grad` returns this leaf's gradient instead
        return False


def inside_autograd_node() -> bool:
    return torch._C._current_autograd_node() is not None


# Each thread numbers the nodes that it makes. A leaf's node has the largest number possible.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
# False inside the `forward` of a custom Function, unlike under a plain `no_grad`.
forward_ad_is_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled


@contextlib.contextmanager
def without_tensor_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Set aside the hooks that `register_hook` has given these tensors."""
    saved = [(table, dict(table)) for each in tensors if (table := each._backward_hooks)]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, every `backward` and `grad` enters autograd by `wrap(torch's function)`."""
    wrapped = wrap(torch.autograd._engine_run_backward)
    torch.autograd._engine_run_backward = torch.compiler.disable(wrapped, recursive=False)


def call_when_graph_ends(callback: Callable[[], None]) -> None:
    """Call from a backward hook; `callback` runs after the last node of that backward."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# How many owners in C++ a tensor has. Compare it with `sole_use_count`.
use_count: Callable[[Tensor], int] = vars(torch._C.TensorBase)["_use_count"]


@functools.cache
def sole_use_count() -> int:
    """The `use_count` that a node's pre-hook sees of a gradient that only autograd holds."""
    counts = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones(1, device="cpu", requires_grad=True)
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        node.register_prehook(lambda grads: counts.append(use_count(grads[0])))
        (2 * leaf).sum().backward()
    return counts[0]


Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # to pack, and to unpack
_push_hooks = torch._C._autograd._push_saved_tensors_default_hooks


def current_saved_tensor_hooks() -> Any:
    """The `Hooks` that autograd would use now, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@functools.cache
def wrap_saved_tensor_hooks(wrap: Callable[[Hooks, Hooks | None], Hooks]) -> None:
    """From now on, whoever opens saved-tensor hooks opens `wrap(those, the current ones)`."""

    def push(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        current = torch._C._autograd._top_saved_tensors_default_hooks(False)  # None in a trace
        _push_hooks(*wrap((pack, unpack), current))

    torch._C._autograd._push_saved_tensors_default_hooks = push  # type: ignore[assignment]


def is_save_on_cpu(hooks: Hooks) -> bool:
    names = ((getattr(h, "__module__", ""), getattr(h, "__qualname__", "")) for h in hooks)
    return all(m == "torch.autograd.graph" and n.startswith("save_on_cpu.") for m, n in names)


def saved_tensor_hooks_allowed() -> bool:
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


class CollectiveHook:
    """Until `remove`, `hook` runs before this thread's collectives of `torch.distributed`."""

    _threads: ClassVar[dict[Callable[[], None], int]] = {}

    def __init__(self, hook: Callable[[], None]) -> None:
        self._install()
        self._hook, self._threads[hook] = hook, threading.get_ident()

    def remove(self) -> None:
        self._threads.pop(self._hook, None)

    @classmethod
    @functools.cache
    def _install(cls) -> None:
        def checking(check: Callable[..., Any], *arguments: Any) -> Any:
            for hook, thread in list(cls._threads.items()):
                if thread == threading.get_ident():
                    hook()
            return check(*arguments)

        # torch has no such hook, but every collective first calls one of these.
        functions = vars(torch.distributed.distributed_c10d)
        for name in ("_check_single_tensor", "_check_tensor_list", "BarrierOptions"):
            functions[name] = functools.partial(checking, functions[name])


class SavedTensorHooks:
    """Like `saved_tensors_hooks`, but it can be opened and closed by two different functions."""

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        _push_hooks(pack, unpack)

    def remove(self) -> None:
        torch._C._autograd._pop_saved_tensors_default_hooks()


def outside_transforms(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hide a function's tensor operations from `torch.func` and from dispatch modes.

    They would wrap its buffers, or record its operations as if they were the model's.
    """

    @functools.wraps(function)
    def hidden(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (
            torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack()
        ):
            return function(*args, **kwargs)
        with pyfunctorch.temporarily_clear_interpreter_stack(), torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    return hidden


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """`torch.jit.trace` does not record the operations in here."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


_NO_SPAN = contextlib.nullcontext()


def span(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in a profile. Unless one is being taken, it costs far less than torch's own."""
    profiling = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if profiling else _NO_SPAN


@functools.cache
def around_batches(around: Callable[[Any, int], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, every `DataLoader` makes each batch inside `around(iterator, workers)`."""
    iterators: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    next_batch = iterators.__next__

    @functools.wraps(next_batch)
    def wrapped(iterator: Any) -> Any:
        with around(iterator, iterator._num_workers):
            return next_batch(iterator)

    iterators.__next__ = wrapped


@functools.cache
def around_dtensor_waits(around: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, eager code waits for each of DTensor's collectives inside `around()`."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    def wrap(wait: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
        @functools.wraps(wait)
        def wrapped(result: Any) -> Tensor:
            with _NO_SPAN if result.completed or torch.compiler.is_compiling() else around():
                return wait(result)

        return wrapped

    for name in ("wait", "trigger_wait"):
        setattr(AsyncCollectiveTensor, name, wrap(getattr(AsyncCollectiveTensor, name)))


# Modules and optimizers


def registries(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live tables of the module's own parameters and of its children."""
    return module._parameters, module._modules


def state_without_hooks(module: nn.Module, is_ours: Callable[[Any], bool]) -> dict[str, Any]:
    """What a copy of the module starts from, less the attributes and the hooks that are ours."""
    state = {
        name: each for name, each in type(module).__getstate__(module).items() if not is_ours(each)
    }
    tables = [name for name in vars(nn.Module()) if "_hooks" in name]
    ours = {key for name in tables for key, hook in state[name].items() if is_ours(hook)}
    for name in tables:  # some hold only flags, under the keys of the hooks
        state[name] = OrderedDict(item for item in state[name].items() if item[0] not in ours)
    return state


def has_call_hooks(module: nn.Module) -> bool:
    """Whether any hook, its own or a global one, sees the inputs or the outputs of its calls."""
    tables = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(vars(module)[name] or vars(nn.modules.module)["_global" + name] for name in tables)


def script_methods(module: nn.Module) -> list[str]:
    """The names of a script module's compiled methods that Python can call, wrapped or not."""
    names = module._c._method_names()  # type: ignore[union-attr, operator]
    return [name for name in names if hasattr(getattr(module, name, None), "schema")]


def has_child(module: nn.Module, name: str) -> bool:
    """Safe to ask from `__getattr__`, even of a copy whose attributes are not yet restored."""
    return name in vars(module).get("_modules", {})


_HOOK_TABLES = [
    f"_optimizer_{call}_{when}_hooks"
    for call in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def add_hook_tables(optimizer: Optimizer) -> None:
    """Let an optimizer take hooks although `Optimizer.__init__` was not called for it."""
    for name in _HOOK_TABLES:
        vars(optimizer).setdefault(name, OrderedDict())


def optimizer_hooks(optimizer: Optimizer | None, when: str) -> list[Callable[..., Any]]:
    """Those for a moment such as "step_pre". With no optimizer, those for the step of every one."""
    if optimizer is None:
        before = when == "step_pre"
        return [*(_global_optimizer_pre_hooks if before else _global_optimizer_post_hooks).values()]
    return list(getattr(optimizer, f"_optimizer_{when}_hooks").values())


@contextlib.contextmanager
def without_step_hooks(optimizer: Optimizer) -> Iterator[None]:
    """Set aside the optimizer's own, and those that torch calls for every optimizer."""
    tables: list[dict[int, Any]] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    tables += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def mark_stepped(optimizer: Any) -> None:
    """Schedulers warn if they are stepped before their optimizer, which they tell by this."""
    optimizer._opt_called = True


# Process groups


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def collectives_made(group: Any) -> int:
    """How many this rank has begun in `group`. Raises RuntimeError if a backend keeps no count."""
    backends = map(group._get_backend, group._device_types)
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def group_timeout(group: Any, device: torch.device) -> timedelta | None:
    """None for a backend that has no such option, such as MPI."""
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def group_devices(group: Any) -> list[torch.device]:
    return list(group._device_types)


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    if hasattr(group, "set_timeout"):  # public in recent versions of torch
        group.set_timeout(timeout)
    else:
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def new_own_group(ranks: list[int], device: torch.device) -> Any:
    """Return a connected process group of `ranks`, which include this one, numbered as listed.

    All ranks call it together, each for its own group. `new_group` would have each rank go through
    all the groups, with a split of the job's communicator for each, and until 2.13 it sorts ranks.
    """
    c10d = dist.distributed_c10d
    name: Any = f"{c10d._process_group_name(ranks, use_hashed_name=False)}-{ranks[0]}"
    place, backend = ranks.index(dist.get_rank()), dist.get_backend()
    options: dict[str, Any] = {"timeout": dist.default_pg_timeout, "device_id": device}
    group, _ = c10d._new_process_group_helper(
        len(ranks), place, ranks, backend, default_store(), name, **options
    )
    c10d._world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(ranks)}
    return group


@contextlib.contextmanager
def coalescing(group: Any, device: torch.device) -> Iterator[None]:
    """The group's sends and receives in here are launched as one."""
    group._start_coalescing(device)
    try:
        yield
    finally:
        _follow(group._end_coalescing(device))


# These queue on the current stream. The public functions' checks take longer than the launch.


def all_gather(group: Any, out: Tensor, own: Tensor) -> None:
    _follow(group._allgather_base(out, own, _on_this_stream("AllgatherOptions")))


def reduce_scatter(group: Any, out: Tensor, terms: Tensor) -> None:
    _follow(group._reduce_scatter_base(out, terms, _on_this_stream("ReduceScatterOptions")))


def all_to_all(group: Any, incoming: list[Tensor], outgoing: list[Tensor]) -> None:
    _follow(group.alltoall(incoming, outgoing, _on_this_stream("AllToAllOptions")))


def send(group: Any, tensor: Tensor, position: int) -> None:
    """Only while `coalescing`, or NCCL would make a communicator for each pair of ranks."""
    group.send([tensor], position, 0)


def receive(group: Any, tensor: Tensor, position: int) -> None:
    group.recv([tensor], position, 0)


@functools.cache
def _on_this_stream(kind: str) -> Any:
    options = getattr(dist.distributed_c10d, kind)()
    options.asyncOp = False
    return options


def _follow(work: Any) -> None:
    if work is not None:
        work.wait()


@functools.cache
def self_check() -> None:
    """Raise unless this version of torch answers the calls above as the engine expects."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            wrong = [name for name, holds in _observe().items() if not holds]
    except (AttributeError, TypeError) as error:
        wrong = [str(error)]
    if wrong:
        raise ZeroppError(
            f"torch {torch.__version__} has changed internals that zeropp relies on "
            f"({'; '.join(wrong)}). Install a version of torch that docs/install.md lists."
        )


def _observe() -> dict[str, bool]:
    buffer = torch.zeros(4, device="cpu")
    alone, view = holders(buffer), buffer[1:]
    view.add_(1)
    found = {
        "storages": has_storage(view) and storage_id(view) == storage_id(buffer),
        "counts of views": (alone, holders(buffer)) == (1, 2),
        "versions": version(buffer) == 1 and view_base(view) is buffer,
    }

    apart = with_own_storage(view)
    found["storages of views"] = apart.data_ptr() == view.data_ptr() and holders(apart) == 1

    swap_contents(buffer, view)
    found["swaps"] = (len(buffer), len(view)) == (3, 4)

    events: list[str] = []

    def pack(tensor: Tensor) -> Tensor:
        events.append("saved")
        return tensor.detach()

    def on_gradient(_: Tensor) -> None:
        if autograd_is_running() and inside_autograd_node():
            call_when_graph_ends(lambda: events.append("ended"))

    leaf = torch.ones(1, device="cpu", requires_grad=True)
    leaf.register_hook(on_gradient)
    found["casts"] = leaf_copied_to(leaf.double()) is leaf
    hooks = SavedTensorHooks(pack, lambda tensor: tensor)
    try:
        found["hooks on saved tensors"] = current_saved_tensor_hooks()[0] is pack
        loss = leaf.sin().sum()
    finally:
        hooks.remove()
    loss.backward()
    return found | {"autograd's callbacks": events == ["saved", "ended"] and sole_use_count() > 0}


# torch.compile. Dynamo takes seconds to import, so torch loads it when it is first named.


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of the hooks before and after the module's forward."""
    return module._forward_pre_hooks, module._forward_hooks


def graph_breaks_raise() -> contextlib.AbstractContextManager[Any]:
    """Unlike `fullgraph=True`, this does not change what dynamo tries to capture."""
    return torch._dynamo.error_on_graph_break(True)


def tracing_errors() -> tuple[type[Exception], ...]:
    """What dynamo raises under `graph_breaks_raise` where it would otherwise run code eagerly."""
    errors = torch._dynamo.exc
    return errors.Unsupported, errors.UserError, errors.UncapturedHigherOrderOpError


def is_recompile_limit(error: Exception) -> bool:
    """Whether one of `tracing_errors` says that dynamo will make no more graphs of a function."""
    return str(error).lstrip().startswith("Dynamo recompile limit exceeded")


@contextlib.contextmanager
def _configured(config: Any, **values: Any) -> Iterator[None]:
    """Like `config.patch`, which makes a class and leaks a context variable at every call."""
    before = {name: getattr(config, name) for name in values}
    try:
        for name, value in values.items():
            setattr(config, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(config, name, value)


def graphs_shared_by(modules: int) -> contextlib.AbstractContextManager[None]:
    """Dynamo's settings for a function through which that many like modules are called."""
    config = torch._dynamo.config
    limit = modules * config.recompile_limit  # each may need its own, as when it reads its index
    return _configured(
        config,
        recompile_limit=limit,
        accumulated_recompile_limit=max(limit, config.accumulated_recompile_limit),
        # Or a module with a hook inside would be given the graph of one without, and skip the hook.
        skip_nnmodule_hook_guards=False,
        # Or a checkpointed function that sets any Python state, as transformers' attention can,
        # would not compile. Now the state is set in forward, and not again in the recompute.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )


@contextlib.contextmanager
def weights_cast_again_in_backward(shapes: set[torch.Size]) -> Iterator[None]:
    """Graphs compiled in here save a weight for backward, and never a cast of it.

    By then torch has forgotten which inputs are parameters, so they are known by their `shapes`.
    Another input of such a shape is only cast once more than it need be.
    """
    passes, cache = torch._functorch.config, torch.compiler.config
    mark = functools.partial(_mark_casts_of_weights, shapes, passes.joint_custom_pass)
    # The pass is no part of the key under which inductor caches a graph on disk, but the tag is.
    with (
        _configured(passes, joint_custom_pass=mark),
        _configured(cache, cache_key_tag=f"{cache.cache_key_tag}+zeropp-recast"),
    ):
        yield


def _mark_casts_of_weights(
    shapes: set[torch.Size], users_pass: Any, joint: Any, inputs: Any
) -> Any:
    """`joint` is the graph of forward and backward together, before torch chooses what to save."""
    casts = torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default
    weights = {
        node
        for node in joint.graph.find_nodes(op="placeholder")
        if node.name.startswith("primals") and _fixed_shape(node.meta.get("val")) in shapes
    }
    for node in joint.graph.nodes:
        same_values = node.target in casts or getattr(node.target, "is_view", False)
        if same_values and node.args[0] in weights:
            weights.add(node)
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    return users_pass(joint, inputs) if users_pass else joint


def _fixed_shape(value: object) -> torch.Size | None:
    if isinstance(value, Tensor) and all(type(size) is int for size in value.shape):
        return value.shape
    return None


def uses_cuda_graphs(options: dict[str, Any]) -> bool:
    """Whether these arguments of `torch.compile` ask for them."""
    mode = options.get("mode") or "default"
    settings = options.get("options") or torch._inductor.list_mode_options().get(mode, {})
    return options["backend"] == "cudagraphs" or bool(settings.get("triton.cudagraphs"))


def dispatch_mode_stops_compiling() -> bool:
    return torch.utils._python_dispatch.any_torch_dispatch_mode_on_stack()
