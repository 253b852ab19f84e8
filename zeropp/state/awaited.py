"""Below stage 3: parameters whose memory does not have their values yet.

Note [Awaited parameters]
After an overlapped step, say, a parameter's new values are still on their way. Until they are in
place it has another class, which makes any use of them wait. Then it is a plain parameter again.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from zeropp import torch_private
from zeropp.state import uses

_WAIT = "_zeropp_wait"


class Awaited:
    plain_class: type[nn.Parameter]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if uses.is_bookkeeping(func) or uses.name_of(func) in uses.SHAPE_QUERIES:
            with torch_private.plain_tensor_behaviour():
                return func(*args, **kwargs)
        wait_for(torch_private.tree_flatten((args, kwargs))[0])
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        wait_for([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        wait_for([self])
        return self.__reduce_ex__(protocol)


@functools.cache
def _awaited_class(plain: type[nn.Parameter]) -> type[nn.Parameter]:
    # The plain class comes first, since `__class__` can only change between equal layouts.
    names = "__torch_function__", "__deepcopy__", "__reduce_ex__"
    ours = {name: vars(Awaited)[name] for name in names}
    ours["__new__"] = lambda _, *args, **kwargs: plain(*args, **kwargs)  # for `type(param)(data)`
    return type(plain.__name__, (plain, Awaited), ours | {"plain_class": plain})


def hold(params: Iterable[nn.Parameter], wait: Callable[[], None]) -> None:
    """Make the next use of any of `params` call `wait`.

    `wait` must call `let_go` on that parameter, or raise. It must not keep autograd's nodes alive:
    the garbage collector cannot see through them.
    """
    for param in params:
        vars(param)[_WAIT] = wait
        if not isinstance(param, Awaited):
            param.__class__ = _awaited_class(type(param))


def let_go(params: Iterable[nn.Parameter]) -> None:
    """Undo `hold`, which turns `params` into plain parameters again."""
    for param in params:
        if isinstance(param, Awaited):
            param.__class__ = param.plain_class  # type: ignore[assignment]
            del vars(param)[_WAIT]


def wait_for(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Awaited):
            vars(value)[_WAIT]()
