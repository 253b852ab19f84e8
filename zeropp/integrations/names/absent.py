"""Names of features that zeropp lacks. Scripts import them up front, so only their use raises."""

from collections.abc import Callable
from typing import Any, NoReturn

from zeropp.errors import UsageError


def function(feature: str, advice: str = "Keep DeepSpeed for this run") -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"zeropp stands in for DeepSpeed here, and lacks {feature}. {advice}.")

    return refuse


def kind(name: str, feature: str, advice: str) -> type:
    """A class, for `isinstance` and registries."""
    return type(name, (), {"__init__": function(feature, advice)})
