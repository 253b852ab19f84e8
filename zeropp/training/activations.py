"""Keeping what backward will need off the device: a pair of saved-tensor hooks.

Note [Offloaded activations]
What moves is a storage, and it moves once nothing but autograd's graph refers to it. So views and
tensors that were saved twice move once, and come back with their strides and their aliasing.
Nothing can write to a storage while it is copied. And weights, buffers, caches and the script's
batch stay where they are, since moving them would free nothing.

Backward asks for tensors in about the reverse of the order in which they were saved, across
forwards too, and storages are prefetched in that order. The last ones of a forward, such as the
loss's, would have to come straight back. So a storage stays until later ones, of a quarter of its
size together, have been saved.

At stage 3 these hooks lie beneath those of `saved_tensors.py`, which keep the weights from them.
"""

import bisect
import inspect
import itertools
import operator
import weakref
from collections import deque

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from zeropp import torch_private
from zeropp.plan.policy import Place
from zeropp.state.arena import Arena, Room
from zeropp.state.movers import Copy, Mover

SMALLEST = 1 << 14  # bytes; a smaller storage is not worth a copy's launch
# These bound the host's work for each saved tensor.
_WATCHED = 32  # of the storages that are still in use, only the newest are looked at
_SCANNED, _COMPARED = 64, 8  # a prefetch looks at so many saved tensors, and so many storages


def modified_in_place(tensor: Tensor, saved_version: int) -> RuntimeError:
    """Autograd leaves this check to whoever hooks in."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an "
        f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)} is at "
        f"version {torch_private.version(tensor)}; expected version {saved_version} instead."
    )


class _Storage:
    """The memory of one or more saved tensors, which keep this object alive."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.due = 0  # it may leave once so many bytes have been saved in all
        self.saves: list[weakref.ref[_Saved]] = []
        self.streams: set[torch.Stream] = set()  # on which it was saved
        self.room: Room | None = None  # set once it has left
        self.copy: Copy | None = None  # set while it is on the device all the same
        self.reads = 0  # since it was last dropped from the device

    def leave_device(self) -> None:
        if self.copy is not None:
            self.copy.wait()
            self.copy = None

    def live_saves(self) -> "list[_Saved]":
        return [saved for ref in self.saves if (saved := ref()) is not None]


class _Saved:
    """What autograd keeps: the `tensor` itself, or else its `view` of a storage that has left."""

    __slots__ = ("__weakref__", "number", "storage", "tensor", "version", "view")
    view: tuple[torch.dtype, int, torch.Size, tuple[int, ...]]
    number: int  # larger for later ones; only those with a `storage` have one

    def __init__(self, tensor: Tensor) -> None:
        # An output that held its own node would never be freed. A parameter has none.
        self.tensor: Tensor | None = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
        self.version = torch_private.version(tensor)
        self.storage: _Storage | None = None  # set if it may leave


class Census:
    """Counts the storages that a forward saves, and the most that one node of its graph does."""

    def __init__(self) -> None:
        self.total = self.most_by_one_node = 0
        self._node = self._by_this_node = 0

    def count(self) -> None:
        node = torch_private.next_node_number()  # it stays the same while a node saves its tensors
        self._by_this_node = self._by_this_node + 1 if node == self._node else 1
        self._node, self.total = node, self.total + 1
        self.most_by_one_node = max(self.most_by_one_node, self._by_this_node)


class Offloader:
    def __init__(self, device: torch.device, place: Place) -> None:
        self._device, self.arena, self._mover = device, Arena(place), Mover(device, place)
        self._numbers, self._bytes_saved = itertools.count(), 0
        # Everything here is held weakly, so a graph that is dropped takes its activations along.
        self._saved: list[tuple[int, weakref.ref[_Saved]]] = []
        self._tidy_at = _SCANNED
        self._in_use: dict[int, weakref.ref[_Storage]] = {}  # by `storage_id`, the newest last
        self._leaving: deque[weakref.ref[_Storage]] = deque()
        self._fetched = weakref.WeakSet[_Storage]()
        self._graph: int | None = None
        self.census = Census()

    def hooks(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(*map(torch.compiler.disable, (self.pack, self.unpack)))

    # Forward

    @torch_private.outside_transforms
    def pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        # In backward this is a recompute, whose tensors are needed at once.
        if torch_private.autograd_is_running() or not self._is_movable(tensor):
            return saved
        key = torch_private.storage_id(tensor)
        known = self._in_use.pop(key, None)
        if (storage := known() if known else None) is None:
            storage = _Storage(tensor.untyped_storage().nbytes())
            self._bytes_saved += storage.nbytes
            self.census.count()
        self.send_idle()
        storage.saves.append(weakref.ref(saved))
        storage.streams |= self._mover.current_streams()
        storage.due = self._bytes_saved + storage.nbytes // 4
        saved.storage, self._in_use[key] = storage, weakref.ref(storage)
        self._note(saved)
        return saved

    def _is_movable(self, tensor: Tensor) -> bool:
        """Whether it is large, and its dtype, shape, strides and bytes are all there is to it."""
        if type(tensor) is not Tensor or tensor.device != self._device:
            return False
        if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return False
        if not torch_private.has_storage(tensor):
            return False
        if isinstance(torch_private.view_base(tensor), nn.Parameter):
            return False
        storage = tensor.untyped_storage()
        return storage.nbytes() >= SMALLEST and storage.resizable()  # else torch only borrows it

    def _note(self, saved: _Saved) -> None:
        saved.number = next(self._numbers)
        self._saved.append((saved.number, weakref.ref(saved)))
        if len(self._saved) >= self._tidy_at:
            self._saved = [entry for entry in self._saved if entry[1]()]
            self._in_use = {key: ref for key, ref in self._in_use.items() if ref()}
            self._tidy_at = 2 * len(self._saved) + _SCANNED

    @torch_private.outside_transforms
    def send_idle(self) -> None:
        """Start moving the storages that nothing but the graph refers to any more."""
        idle = []
        for key in list(itertools.islice(reversed(self._in_use), _WATCHED)):
            storage = self._in_use[key]()
            if storage is None or not (saves := storage.live_saves()):
                del self._in_use[key]
            elif storage.due <= self._bytes_saved and _holds_alone(saves):
                del self._in_use[key]
                idle.append((storage, saves))
        if idle:
            self._free_sent()
        for storage, saves in reversed(idle):
            self._send(storage, saves)

    def _send(self, storage: _Storage, saves: list[_Saved]) -> None:
        tensors = [saved.tensor for saved in saves if saved.tensor is not None]
        memory = torch.empty(0, dtype=torch.uint8, device=self._device)
        memory.set_(tensors[0].untyped_storage())
        storage.nbytes, storage.room = len(memory), self._take_room(len(memory))
        storage.copy = self._mover.send(memory, storage.room, storage.streams)
        self._leaving.append(weakref.ref(storage))
        for saved, tensor in zip(saves, tensors, strict=True):
            if torch_private.version(tensor) == saved.version:  # else it stays, for the error
                offset = int(tensor.storage_offset())
                saved.view = tensor.dtype, offset, tensor.shape, tensor.stride()
                saved.tensor = None

    def _take_room(self, size: int) -> Room:
        try:
            return self.arena.take(size)
        except RuntimeError as error:  # the host or the disk is full
            error.args = (
                f"{error}\nOffloaded activations take {self.arena.nbytes / 1e9:.3g} GB on this "
                "rank, and need more. Recompute makes them far smaller, and so do a smaller "
                "micro-batch and sequence parallelism: see docs/long-sequences.md.",
            )
            raise

    def _free_sent(self) -> None:
        """Free the device's memory of earlier copies, but leave the latest time to finish."""
        leaving = deque(s for ref in self._leaving if (s := ref()) and s.copy)
        excess = sum(s.nbytes for s in leaving) - max((s.nbytes for s in leaving), default=0)
        while excess > 0:
            storage = leaving.popleft()
            storage.leave_device()
            excess -= storage.nbytes
        self._leaving = deque(map(weakref.ref, leaving))

    # Backward

    @torch_private.outside_transforms
    def unpack(self, saved: _Saved) -> Tensor:
        if (tensor := saved.tensor) is not None:
            if torch_private.version(tensor) != saved.version:
                raise modified_in_place(tensor, saved.version)
            if saved.storage:
                self._prefetch(saved)
            return tensor
        storage = saved.storage
        assert storage is not None
        copy = self._fetch(storage)
        self._prefetch(saved)
        dtype, *geometry = saved.view
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        tensor.set_(copy.wait().untyped_storage(), *geometry)
        # Drop our reference after the last read, or a retained graph would fill the device again.
        storage.reads += 1
        if self._graph is None or storage.reads >= len(storage.saves):
            storage.copy, storage.reads = None, 0
        return tensor

    def _fetch(self, storage: _Storage) -> Copy:
        if storage.copy is None:
            assert storage.room is not None
            storage.copy = self._mover.fetch(storage.room, storage.nbytes)
            storage.saves = [ref for ref in storage.saves if ref()]
            self._fetched.add(storage)
        return storage.copy

    def _prefetch(self, saved: _Saved) -> None:
        """Fetch the next storages, until together they are half the size of any that comes soon."""
        graph, earlier_graph = torch_private.running_graph(), self._graph
        self._graph = graph
        if graph is None:
            return
        end = bisect.bisect_left(self._saved, saved.number, key=operator.itemgetter(0))
        next_ones: dict[_Storage, int] = {}
        for _, ref in reversed(self._saved[max(0, end - _SCANNED) : end]):
            other = ref()
            if (
                other
                and other.storage
                and other.storage.room
                and other.storage is not saved.storage
            ):
                next_ones[other.storage] = other.storage.nbytes
                if len(next_ones) == _COMPARED:
                    break
        if graph != earlier_graph:
            torch_private.call_when_graph_ends(self._drop_fetched)
            # One that was long in use, such as the embeddings, may have been among the last sent.
            while self._leaving:
                late = self._leaving.pop()()
                if late and late is not saved.storage and late not in next_ones:
                    late.leave_device()
        missing = max(next_ones.values(), default=0) / 2
        for storage, size in next_ones.items():
            if missing > 0:
                self._fetch(storage)
            missing -= size

    def _drop_fetched(self) -> None:
        """Free what was fetched for a part of the graph that backward did not reach."""
        if torch_private.inside_autograd_node():  # a nested graph has ended
            return
        for storage in list(self._fetched):
            storage.copy, storage.reads = None, 0
        self._fetched.clear()


def _holds_alone(saves: list[_Saved]) -> bool:
    """Whether no tensor but these refers to their storage."""
    assert saves[0].tensor is not None
    return torch_private.holders(saves[0].tensor) == len(saves)


def is_offloader(hooks: torch_private.Hooks) -> bool:
    return isinstance(getattr(inspect.unwrap(hooks[0]), "__self__", None), Offloader)
