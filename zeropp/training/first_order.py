"""Refusing a second derivative through a backward that records no graph.

torch's `once_differentiable` puts its error on a node that leads to no input. `autograd.grad`
visits only the nodes that lead to the inputs it was asked for, so it skips that one, and a
Hessian-vector product would silently lack every term that passes through it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from zeropp.errors import UsageError

_Backward = Callable[..., Any]


def first_order_only(feature: str) -> Callable[[_Backward], _Backward]:
    """Decorate the `backward` of an autograd function that belongs to `feature`."""

    def decorate(backward: _Backward) -> _Backward:
        @functools.wraps(backward)
        def checked(*args: Any) -> Any:
            if torch.is_grad_enabled():  # as autograd leaves it only for `create_graph=True`
                raise UsageError(
                    f"{feature} has no second derivative. Leave out create_graph=True, or turn "
                    f"{feature.lower()} off."
                )
            return backward(*args)

        return checked

    return decorate
