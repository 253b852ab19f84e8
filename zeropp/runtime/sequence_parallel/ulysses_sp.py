"""Sequence parallelism and tiles, at DeepSpeed's import path."""

from zeropp.sequence.tiles.functions import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute

__all__ = ["TiledFusedLogitsLoss", "TiledMLP", "sequence_tiled_compute"]
