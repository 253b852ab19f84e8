"""`wall_clock_breakdown` on NCCL: it times by events, and the host waits no more for that."""

import oracle
import pytest
import torch
from oracle import Stack, config
from stand_in import counting

MODES = {
    "stage 2": config(2, 2),
    "stage 3, two tracks": config(
        3, zero={"zero_hpz_partition_size": 2}, zeropp={"ranks_per_node": 2}
    ),
}


def waits_of_steps(settings):
    """Step 7 has a verdict, and the others only a line."""
    engine = oracle.start(Stack, settings | {"wall_clock_breakdown": True})
    oracle.advance(engine, range(3))
    batches = [oracle.draw(engine, 3, 0)] * 5 * engine.gradient_accumulation_steps()
    with counting() as counts:
        for batch in torch.utils.data.DataLoader(batches, batch_size=None):
            engine.backward(engine(batch))
            engine.step()
    engine.destroy()
    return counts.host_waits, engine.stats()["speed"], engine._monitor._speed._unjudged


@pytest.mark.parametrize("mode", MODES)
def test_a_step_with_a_report_still_waits_for_the_device_once(ranks, mode):
    size = 4 if "tracks" in mode else 2
    for waits, speed, steps_since_verdict in ranks.run(size, waits_of_steps, MODES[mode]):
        assert (waits, steps_since_verdict) == (5, 1)
        parts = [speed[f"{part}_seconds"] for part in ("forward", "backward", "step", "loader")]
        assert min(parts) > 0 and 0 < speed["communication_seconds"] < speed["total_seconds"]
        assert sum(parts) + speed["elsewhere_seconds"] == pytest.approx(speed["total_seconds"])
