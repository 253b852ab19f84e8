"""Typed wrappers of the native ops, and the optimizers built on them."""

from zeropp.ops import adagrad, adam, lion
from zeropp.ops.partition import instruction_set

__all__ = ["adagrad", "adam", "instruction_set", "lion"]
