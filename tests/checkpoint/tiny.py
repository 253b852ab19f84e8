"""The model and data of the checkpoint tests. The fixtures were written with them: keep them."""

import torch
from torch import nn

VOCABULARY, WIDTH, BATCH = 11, 5, 12


class Tiny(nn.Module):
    """Odd sizes, a tied head, a frozen layer, a parameter smaller than the world, buffers."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))
            for hidden in (28, 3)
        )
        self.blocks[1][0].requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("order", torch.randperm(VOCABULARY))
        self.register_buffer("serial", torch.tensor(2**40 + 1 + seed))

    def forward(self, tokens):
        hidden = self.embed(self.order[tokens])
        hidden = hidden + self.shift.to(hidden.dtype)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.head(hidden * self.gain).float()
        return nn.functional.cross_entropy(logits, (tokens * 3 + 1) % VOCABULARY)


def groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) > 1]
    rest = [p for p in trained if all(p is not matrix for matrix in matrices)]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]


def batch(step, rank=0, world=1):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (BATCH,), generator=generator).chunk(world)[rank]


def config(stage, zero=None, **more):
    return {
        "train_batch_size": BATCH,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "eps": 1e-5, "torch_adam": True}},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 4, "total_num_steps": 20},
        },
        "zero_optimization": {"stage": stage, **(zero or {})},
        **more,
    }


def train(engine, steps):
    """Runs the given steps on either library's engine; returns the losses of the whole batch."""
    losses = []
    for step in steps:
        loss = engine(batch(step, engine.global_rank, engine.world_size).to(engine.device))
        engine.backward(loss)
        engine.step()
        total = loss.detach().clone()
        torch.distributed.all_reduce(total)
        losses.append(total.item() / engine.world_size)
    return losses
