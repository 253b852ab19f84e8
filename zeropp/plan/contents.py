"""Which of a unit's parameters share a bucket."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence

from torch import nn

from zeropp.config import Config
from zeropp.formats import BYTE, FP32, Element
from zeropp.plan.bucket import Contents
from zeropp.plan.grid import Placement
from zeropp.plan.layout import full_shape
from zeropp.plan.packed import is_plain, shardable_parts
from zeropp.plan.splits import Split


def sort_into_buckets(
    params: Sequence[nn.Parameter],
    optimizer_of: Callable[[nn.Parameter], int | None],
    stays_fp32: Callable[[nn.Parameter], bool],
    config: Config,
    placement_of: Callable[[nn.Parameter], Placement] = lambda _: Placement.REPLICATED,
    experts: Container[nn.Parameter] = frozenset(),
    splits: Mapping[nn.Parameter, Split] | None = None,
) -> list[Contents]:
    """Return one bucket for each dtype and optimizer, with frozen parameters apart.

    Replicated parameters are kept apart from split ones, so that all rows of the grid quantize them
    alike, and their copies stay equal. At stage 3, one more bucket has the bytes of the packed
    weights. Each tensor of `experts` has its own, and those with `splits` are kept apart too: see
    Note [Split buckets].
    """
    kinds, apart, splits = defaultdict(list), [], splits or {}
    for param in filter(is_plain, params):
        precise = stays_fp32(param)
        element = FP32 if precise else config.element or Element.of(param.dtype)
        kind = element, optimizer_of(param), precise, placement_of(param)
        if param in experts:
            apart.append(Contents([full_shape(param)], *kind, (param,), holds_experts=True))
        else:
            kinds[kind, param in splits].append(param)
    found = []
    for (kind, is_split), alike in kinds.items():
        shapes = [splits[param].shape_of(0) if is_split else full_shape(param) for param in alike]
        found.append(Contents(shapes, *kind, tuple(alike), holds_parts=is_split))
    if config.releases_parameters and (parts := shardable_parts(params)):
        in_bytes = [(full_shape(part).numel() * part.element_size(),) for part in parts]
        found.append(Contents(in_bytes, BYTE, None, True, params=tuple(parts)))
    return found + apart
