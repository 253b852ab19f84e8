"""The engine, at DeepSpeed's import path."""

from zeropp.engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
