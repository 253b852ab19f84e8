"""What convergence.py trains. A model takes windows of tokens and returns their mean loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

PRETRAINED = "distilbert/distilgpt2"


class Task(NamedTuple):
    title: str
    tokenize: Callable
    build: Callable
    steps: int
    warmup: int
    rates: dict  # by optimizer: the best of those tried for exact training
    weight_decay: float
    batch: int  # windows a step, on all ranks together
    context: int
    held_out_windows: int


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        seen = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class CharacterGPT(nn.Module):
    def __init__(self, vocabulary, context, width=96, layers=3):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, width // 32) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, windows):
        x = self.tokens(windows[:, :-1]) + self.positions(torch.arange(windows.shape[1] - 1))
        return next_token_loss(self.head(self.norm(self.blocks(x))), windows)


class Pretrained(nn.Module):
    def __init__(self, vocabulary, context):
        from transformers import AutoModelForCausalLM

        super().__init__()
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        self.model = AutoModelForCausalLM.from_pretrained(PRETRAINED, **no_dropout)

    def forward(self, windows):
        return next_token_loss(self.model(windows[:, :-1], use_cache=False).logits, windows)


def next_token_loss(logits, windows):
    return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def characters(text):
    return torch.tensor(list(text.encode())).unique(return_inverse=True)[1]


def subwords(text):
    from transformers import AutoTokenizer

    return torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids)


TASKS = {
    "gpt": Task(
        "Character GPT from scratch",
        characters,
        CharacterGPT,
        steps=1000,
        warmup=100,
        rates={"AdamW": 0.012, "Muon": 0.02},
        weight_decay=0.1,
        batch=48,
        context=64,
        held_out_windows=1728,
    ),
    "distilgpt2": Task(
        "distilgpt2 fine-tuned",
        subwords,
        Pretrained,
        steps=200,
        warmup=20,
        rates={"AdamW": 1e-4},
        weight_decay=0.01,
        batch=2,
        context=64,
        held_out_windows=48,
    ),
}
