"""The sharded step, loss scaling, schedules and the optimizer guards."""
