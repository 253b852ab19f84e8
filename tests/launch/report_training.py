"""A user's script: it trains, and each rank prints where it was and what losses it had."""

import json
import os
import socket

import torch

import zeropp

torch.manual_seed(0)
with zeropp.zero.Init():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4)
engine, *_ = zeropp.initialize(model=model, optimizer=optimizer, config=config)

losses = []
for x in torch.randn(4, 4, 8, generator=torch.Generator().manual_seed(engine.global_rank)):
    x = x.to(engine.device)
    loss = (engine(x) - x.sum(1, keepdim=True)).square().mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())

names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
place = [socket.gethostname(), *(int(os.environ[name]) for name in names)]
report = {"place": place, "interface": os.environ.get("GLOO_SOCKET_IFNAME"), "losses": losses}
report["backend"] = torch.distributed.get_backend()
os.write(1, json.dumps(report).encode() + b"\n")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
