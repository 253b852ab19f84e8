"""A user's Trainer script: each rank prints where it was and what losses were logged."""

import json
import os
import socket

import torch
from transformers import PrinterCallback, Trainer

from zeropp.integrations import TrainingArguments


class Model(torch.nn.Sequential):
    def forward(self, x):
        return {"loss": (super().forward(x) - x.sum(1, keepdim=True)).square().mean()}


config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 3}}
quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
settings = {"per_device_train_batch_size": 4, "max_steps": 4, "learning_rate": 0.05}
args = TrainingArguments("output", deepspeed=config, logging_steps=1, **settings, **quiet)
torch.manual_seed(0)
model = Model(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
trainer = Trainer(model, args, train_dataset=[{"x": x} for x in torch.randn(32, 8)])
trainer.remove_callback(PrinterCallback)
trainer.train()

place = [socket.gethostname(), args.process_index, args.world_size, args.local_process_index]
losses = [float(row["loss"]) for row in trainer.state.log_history if "loss" in row]
report = {"place": place, "interface": os.environ.get("GLOO_SOCKET_IFNAME"), "losses": losses}
assert type(trainer.model_wrapped).__module__.startswith("zeropp")
os.write(1, json.dumps(report).encode() + b"\n")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
