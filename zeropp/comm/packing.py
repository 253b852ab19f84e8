"""Making one NCCL call of a batch of small all-gathers or reduce-scatters.

torch's present NCCL back end launches each collective alone, even while it is coalescing. So the
small ones are copied side by side into one buffer, which has a row for each rank.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Call = tuple[Tensor, Tensor]  # an output and an input, both flat
Launch = Callable[[Tensor, Tensor], None]

# From this size on, a copy takes a GPU about as long as the launch that it would save.
_ALONE_FROM_BYTES = 16 * 2**20


def all_gather(launch: Launch, calls: Sequence[Call], ranks: int) -> None:
    if small := _launch_large(launch, calls):
        own = torch.cat([part.view(torch.uint8) for _, part in small])  # bytes, so dtypes can mix
        rows = own.new_empty(ranks, len(own))
        launch(rows.view(-1), own)
        _unpack(rows, [whole.view(torch.uint8).view(ranks, -1) for whole, _ in small])


def reduce_scatter(launch: Launch, calls: Sequence[Call], ranks: int) -> None:
    for dtype in dict.fromkeys(total.dtype for total, _ in calls):
        if small := _launch_large(launch, [call for call in calls if call[0].dtype == dtype]):
            rows = torch.cat([terms.view(ranks, -1) for _, terms in small], dim=1)
            totals = torch.empty_like(rows[0])
            launch(totals, rows.view(-1))
            _unpack(totals, [total for total, _ in small])


def _launch_large(launch: Launch, calls: Sequence[Call]) -> list[Call]:
    """Launch the calls that gain nothing from packing, and return the others."""
    small = []
    for call in calls:
        if len(calls) > 1 and max(each.nbytes for each in call) < _ALONE_FROM_BYTES:
            small.append(call)
        else:
            launch(*call)
    if len(small) == 1:
        launch(*small.pop())
    return small


def _unpack(packed: Tensor, parts: list[Tensor]) -> None:
    """Cut `packed` along its last dimension into `parts`, in one kernel."""
    sizes = [part.shape[-1] for part in parts]
    torch.split_with_sizes_copy(packed, sizes, packed.dim() - 1, out=parts)
