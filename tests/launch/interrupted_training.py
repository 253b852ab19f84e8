"""A user's script that resumes from `latest`, and meets the mishaps that its arguments name.

`handler:3` has the launcher get SIGTERM in step 3, and saves from a handler's flag. `saving:3` and
`async:3` have no handler, and get it in the middle of that step's save. `killed:3` loses the last
rank in that step, on the first attempt.
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

STEPS, EVERY = 10, 2


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4)


def loss_of(model, step, rows=slice(None)):
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(step))[rows]
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def unbroken_weights():
    model, optimizer = build()
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return model.state_dict()


def terminate_launcher():
    if dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getppid(), signal.SIGTERM)


def slow_down_the_next_write():
    def fsync(descriptor, real=os.fsync):
        os.fsync = real
        terminate_launcher()
        time.sleep(2)
        real(descriptor)

    os.fsync = fsync


def main(mishap, at):
    import deepspeed

    asked = []
    if mishap == "handler":
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    model, optimizer = build()
    config = {"train_batch_size": 8, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    rank, size = engine.global_rank, engine.world_size
    if os.path.exists("run/latest"):
        engine.load_checkpoint("run")
    if rank == 0:
        print(engine.global_steps)
    for step in range(engine.global_steps + 1, STEPS + 1):
        now = mishap if step == at and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else None
        engine.backward(loss_of(engine, step, slice(rank, None, size)))
        if now == "killed" and rank == size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if now == "handler":
            terminate_launcher()
            while not asked:
                time.sleep(0.05)
        engine.step()
        if now in ("saving", "async"):
            slow_down_the_next_write()
        if now or step % EVERY == 0:
            engine.save_checkpoint("run", async_save=now == "async")
        if now == "handler":
            sys.exit()
        while now:  # SIGTERM must still end the rank
            time.sleep(0.05)
    engine.save_16bit_model(".", "weights.pt")


if __name__ == "__main__":
    name, _, number = sys.argv[-1].partition(":")
    main(name, int(number))
