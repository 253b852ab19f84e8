"""All that an estimate needs to know of a model, and how to guess it from a parameter count."""

import itertools
import math
from typing import NamedTuple

from zeropp.config import Config
from zeropp.errors import UsageError
from zeropp.formats import FP32
from zeropp.plan.bucket import Contents
from zeropp.plan.tokens import ExpertLayer

ELEMENTWISE, OWNED = 0, 1  # the two optimizers of an outline: see Note [Owners]
_MOST_LAYERS = 1000


class Outline(NamedTuple):
    units: list[list[Contents]]  # the root's buckets, then each other unit's
    gathered_once: set[int]  # the units that stay gathered from forward into backward
    unsharded_bytes: int = 0  # of packed weights that are in no bucket
    expert_layers: tuple[ExpertLayer, ...] = ()  # those that expert parallelism can split

    @property
    def parameters(self) -> int:
        buckets = itertools.chain.from_iterable(self.units)
        return sum(math.prod(shape) for contents in buckets for shape in contents.shapes)


def layers_of_count(parameters: float) -> float:
    """Each layer has 12 × width² parameters, and the width is about 128 × the number of layers."""
    return math.pow(parameters / 12 / 128**2, 1 / 3)


def outline_of_count(
    parameters: float, config: Config, owned: bool = False, largest_layer: float | None = None
) -> Outline:
    """Equal layers; by default as many as a transformer of that size has.

    If they are `owned` they have its shapes too, and so only about that many parameters.
    """
    if not 1 <= parameters <= 1e15 or not (largest_layer is None or largest_layer >= 1):
        raise UsageError("A count of parameters must be from 1 to 1e15.")
    layers = parameters / largest_layer if largest_layer else layers_of_count(parameters)
    count, element = min(math.ceil(layers), _MOST_LAYERS), config.element or FP32

    def layer(size: int) -> Contents:
        if not owned:
            return Contents([(size,)], element, ELEMENTWISE)
        width = max(2, round(math.sqrt(size / 12)))
        return Contents([(width, width)] * 4 + [(width, 4 * width)] * 2, element, OWNED)

    units = [[layer((round(parameters) + index) // count)] for index in range(count)]
    return Outline([[], *units], gathered_once={0, count})


def with_adapters(base: Outline, parameters: float, config: Config, owned: bool) -> Outline:
    """`base` frozen, and that many trained parameters spread over its layers, as with LoRA."""
    layers = max(1, len(base.units) - 1)
    adapters = outline_of_count(parameters, config, owned, max(1, parameters / layers)).units[1:]
    units = [[contents._replace(optimizer=None) for contents in unit] for unit in base.units]
    for index, adapter in enumerate(adapters):
        units[-1 - index % layers] += adapter
    return base._replace(units=units)
