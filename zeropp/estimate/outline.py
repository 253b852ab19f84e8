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
GUESSED_VOCABULARY = 128_000
_MOST_LAYERS = 1000


class Outline(NamedTuple):
    units: list[list[Contents]]  # the root's buckets, then each other unit's
    gathered_once: set[int]  # the units that stay gathered from forward into backward
    unsharded_bytes: int = 0  # of packed weights that are in no bucket
    expert_layers: tuple[ExpertLayer, ...] = ()  # those that expert parallelism can split
    exchanged: int = 0  # by a tensor group: see `tensors.exchanged_values`

    @property
    def parameters(self) -> int:
        buckets = itertools.chain.from_iterable(self.units)
        return sum(math.prod(shape) for contents in buckets for shape in contents.shapes)


def layers_of_count(parameters: float) -> float:
    """Each layer has 12 × width² parameters, and the width is about 128 × the number of layers."""
    return math.pow(parameters / 12 / 128**2, 1 / 3)


def width_of_count(parameters: float) -> float:
    """A Llama has 14 × width² parameters for each layer, with its share of the embeddings."""
    return math.sqrt(parameters / layers_of_count(parameters) / 14)


def outline_of_count(
    parameters: float, config: Config, owned: bool = False, largest_layer: float | None = None
) -> Outline:
    """Equal layers; by default as many as a transformer of that size has.

    If they are `owned` they have its shapes too, and so only about that many parameters. Tensor
    parallelism splits all of a layer, and sends what it does for a Llama.
    """
    if not 1 <= parameters <= 1e15 or not (largest_layer is None or largest_layer >= 1):
        raise UsageError("A count of parameters must be from 1 to 1e15.")
    layers = parameters / largest_layer if largest_layer else layers_of_count(parameters)
    count, element = min(math.ceil(layers), _MOST_LAYERS), config.element or FP32
    parts = config.tensor_size

    def layer(size: int) -> Contents:
        width = max(2, round(math.sqrt(size / 12)))
        shapes = [(width, width)] * 4 + [(width, 4 * width)] * 2 if owned else [(size,)]
        own = [(-(-rows // parts), *others) for rows, *others in shapes]
        return Contents(own, element, OWNED if owned else ELEMENTWISE, holds_parts=parts > 1)

    units = [[layer((round(parameters) + index) // count)] for index in range(count)]
    all_reduces = (7 if config.compile.enabled else 4) * count + 2  # with the embedding and head
    summed = all_reduces * round(width_of_count(parameters))
    exchanged = (2 * summed + GUESSED_VOCABULARY) * (parts > 1)
    return Outline([[], *units], gathered_once={0, count}, exchanged=exchanged)


def with_adapters(base: Outline, parameters: float, config: Config, owned: bool) -> Outline:
    """`base` frozen, and that many trained parameters spread over its layers, as with LoRA."""
    layers = max(1, len(base.units) - 1)
    adapters = outline_of_count(parameters, config, owned, max(1, parameters / layers)).units[1:]
    units = [[contents._replace(optimizer=None) for contents in unit] for unit in base.units]
    for index, adapter in enumerate(adapters):
        units[-1 - index % layers] += adapter
    return base._replace(units=units)
