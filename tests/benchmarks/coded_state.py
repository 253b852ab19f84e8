"""Held-out loss of the demo's GPT with optimizer state in 32 and in 8 bits, on one rank.

    python coded_state.py [BITS...]

With a spike, the gradient of every 64th weight is a million times larger in one early step.
"""

import itertools
import sys
from pydoc_data.topics import topics

import torch

import zeropp
from zeropp.cli.demo_model import GPT

STEPS, BATCH, SPIKE_STEP = 300, 16, 20
RATES = {"AdamW": 3e-3, "Lion": 1e-3}


def held_out_loss(optimizer, bits, spike):
    torch.manual_seed(0)
    model = GPT()
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 0,
        "optimizer": {"type": optimizer, "params": {"lr": RATES[optimizer]}},
        "zeropp": {"optimizer_state_bits": bits},
    }
    engine, *_ = zeropp.initialize(model=model, model_parameters=model.parameters(), config=config)
    text = torch.tensor(list("".join(topics.values()).encode()), device=engine.device)
    windows = text.unfold(0, model.context + 1, model.context)
    windows = windows[torch.randperm(len(windows))]
    for step, batch in enumerate(windows[: STEPS * BATCH].split(BATCH)):
        engine.optimizer.param_groups[0]["lr"] = RATES[optimizer] * (1 - step / STEPS)
        engine.backward(engine(batch[:, :-1], batch[:, 1:]))
        for param in model.parameters() if spike and step == SPIKE_STEP else ():
            grad = zeropp.utils.safe_get_full_grad(param).clone()
            grad.view(-1)[::64] *= 1e6
            zeropp.utils.safe_set_full_grad(param, grad)
        engine.step()
    with torch.no_grad():
        return engine(windows[-512:, :-1], windows[-512:, 1:]).item()


if __name__ == "__main__":
    for optimizer, spike, bits in itertools.product(RATES, (0, 1), sys.argv[1:] or (32, 8)):
        loss = held_out_loss(optimizer, int(bits), spike)
        print(f"{optimizer}, {'a' if spike else 'no'} spike, {bits} bits: {loss:.3f}", flush=True)
