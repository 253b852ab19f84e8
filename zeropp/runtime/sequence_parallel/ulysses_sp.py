"""Sequence parallelism and tiles, at DeepSpeed's import path."""

from zeropp.sequence.loader import UlyssesSPDataLoaderAdapter
from zeropp.sequence.tiles.functions import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute
from zeropp.sequence.ulysses import UlyssesSPAttentionHF

__all__ = [
    "TiledFusedLogitsLoss",
    "TiledMLP",
    "UlyssesSPAttentionHF",
    "UlyssesSPDataLoaderAdapter",
    "sequence_tiled_compute",
]
