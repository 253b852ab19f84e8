"""A user's script that trains until it fails, and says when it is under way.

With `--freeze`, rank 0 then stops between two steps.
"""

import itertools
import signal
import sys

import torch

import zeropp

model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024))
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = zeropp.initialize(model=model, optimizer=optimizer, config=config)
try:
    for step in itertools.count():
        engine.backward(engine(torch.ones(1, 1024, device=engine.device)).square().mean())
        engine.step()
        if step == 1:
            engine.set_timeout(2)
        if step == 2:
            engine.empty_partition_cache()  # ends the transfers that a step leaves running
            print("training", flush=True)
            if "--freeze" in sys.argv and engine.global_rank == 0:
                signal.raise_signal(signal.SIGSTOP)
finally:
    engine.destroy()
