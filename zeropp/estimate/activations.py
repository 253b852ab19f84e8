"""The ways to make activations smaller, and what each takes for a model known only by its size."""

from typing import NamedTuple

from zeropp.config import Config
from zeropp.estimate.outline import GUESSED_VOCABULARY, layers_of_count, width_of_count

TILE_TOKENS = 4096  # enough for a GPU's matrix products to run at their full rate


class Batch(NamedTuple):
    """A micro-batch. With sequence parallelism its group shares it."""

    sequences: int
    length: int


class Way(NamedTuple):
    """What is done about activations."""

    recompute: bool = False
    tile_tokens: int | None = None
    offload: str = "none"  # or "cpu" or "nvme"
    group: int = 1  # the ranks that share a sequence
    tensors: int = 1  # the ranks that share each split layer

    @property
    def name(self) -> str:
        offload = {"none": "", "cpu": "offload", "nvme": "offload to NVMe"}[self.offload]
        parts = ["recompute" * self.recompute, "tiles" * bool(self.tile_tokens), offload]
        parts.append(f"sequence parallelism over {self.group}" * (self.group > 1))
        parts.append(f"tensor parallelism over {self.tensors}" * (self.tensors > 1))
        return ", ".join(filter(None, parts)) or "all kept"


class Activations(NamedTuple):
    """For one rank's forward and backward."""

    device: int  # bytes at the peak, without the weights' gradients
    offloaded: int
    attention_flops: float  # for a token's forward, on this rank's heads


def way_of(config: Config) -> Way:
    """Recompute is the model's setting, so no config shows it."""
    ours, sizes = config.zeropp, (config.sequence_parallel_size, config.tensor_size)
    return Way(False, ours.tile_tokens, ours.offload_activations.device, *sizes)


def ladder(own: Way, on_nvme: bool, group: int | None = None) -> list[Way]:
    """`own`, and then with recompute, tiles and offload added in turn.

    A larger `group` is a last resort, so its ladder starts with recompute and tiles.
    """
    tiled = own._replace(recompute=True, tile_tokens=own.tile_tokens or TILE_TOKENS)
    places = ["cpu"] * (own.offload == "none") + ["nvme"] * on_nvme
    ways = [tiled, *(tiled._replace(offload=place) for place in places)]
    if group not in (None, own.group):
        ways = [way._replace(group=group) for way in ways]
    else:
        ways = [own, own._replace(recompute=True), *ways]
    return list(dict.fromkeys(ways))


def guess(parameters: float, itemsize: int, batch: Batch, way: Way) -> Activations:
    """For a Llama of that many parameters. The factors are what tracing Llama 8B finds."""
    layers, width = layers_of_count(parameters), width_of_count(parameters)
    tokens = batch.sequences * -(-batch.length // way.group)
    state = width * itemsize  # a token's input to a layer
    tile = min(way.tile_tokens or tokens, tokens)
    part = 1 / way.tensors  # of what lies between a layer's split products
    if tile < tokens:
        layer = tokens * (10 + 3 * part) * state + tile * 10 * part * state
        head = (tile * itemsize + (4 + itemsize) * width) * GUESSED_VOCABULARY + 3 * tokens * state
    else:
        layer = tokens * (10 + 23 * part) * state
        head = tokens * (12 * GUESSED_VOCABULARY + 4 * state)
    kept = tokens * layers * state * (1 if way.recompute else 8 + 15 * part)
    offloaded = kept * (way.offload != "none")
    device = kept - offloaded + max(layer, head)
    return Activations(round(device), round(offloaded), 2 * batch.length * width * layers * part)
