"""Sequence parallelism and tiles, at DeepSpeed's import path."""

__all__: list[str] = []
