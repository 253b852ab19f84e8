"""Simulated time for a GPU job: record its calls on idle cards, then replay them on virtual clocks.

docs/gpu.md says how to use it, and what it assumes. Recording needs the CUDA lane. Replaying
needs only Python, so one record serves for any number of rates.
"""

from simulator.jobs import record, restart_with_recorder, steps
from simulator.rates import Rates
from simulator.replaying import replay

__all__ = ["Rates", "record", "replay", "restart_with_recorder", "steps"]
