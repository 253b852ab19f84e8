"""Tiny language models of transformers under tensor parallelism, as models for `oracle`."""

import oracle
import torch
from sequence_runs import GQA, TINY, build, sgd, with_lora
from torch import nn

# No size divides the vocabulary or the MLP's width, so the last parts are short.
UNEVEN = {"vocab_size": 41, "intermediate_size": 25, "initializer_range": 0.1}
FAMILIES = {
    "llama": ("llama", GQA | {"attention_bias": True, "mlp_bias": True}),
    "tied llama": ("llama", GQA | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", GQA),  # whose norms of queries and keys see only a rank's heads
    "gemma": ("gemma", GQA),  # whose embedding scales what it looks up
    "phi3": ("phi3", TINY | {"rope_parameters": None, "original_max_position_embeddings": 4096}),
    "phi": ("phi", TINY | {"qk_layernorm": True}),  # whose plans leave those norms out
    "cohere": ("cohere", GQA | {"use_qk_norm": True}),
    "wide": ("qwen3", GQA | {"num_key_value_heads": 4}),  # for a size of 4
}


def config(stage, size, *args, **kwargs):
    return oracle.config(stage, *args, tensor_parallel={"autotp_size": size}, **kwargs)


def language_model(family, **changes):
    kind, settings = FAMILIES[family]
    model = build(kind, **settings | UNEVEN | changes)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(bias, std=0.1)
    return model


class Language(nn.Module):
    def __init__(self, family="qwen3", recompute=None, lora=False, **changes):
        super().__init__()
        seed = torch.initial_seed()
        self.lm = language_model(family, **changes)
        if recompute:
            self.lm.gradient_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
        if lora:
            self.lm = with_lora(self.lm)
        for param in self.parameters() if seed else ():  # `oracle.start` seeds each rank apart
            param.detach().add_(seed)

    def batch(self, generator):
        length = 2 + generator.initial_seed() % 4 * 3
        return torch.randint(3, 41, (2, length), generator=generator)

    def forward(self, tokens):
        return self.lm(input_ids=tokens, labels=tokens).loss


def advance(engine, steps, **how):
    return oracle.advance(engine, steps, sharing=engine._grid.tensor_size, **how)


def train_split(make, settings, optimizer=sgd, steps=3, **how):
    engine = oracle.start(make, settings, optimizer)
    return advance(engine, range(steps), **how), oracle.weights(engine)


def check(ranks, count, make, settings, optimizer=sgd, **how):
    results = ranks.run(count, train_split, make, settings, optimizer, **how)
    batches = count // settings["tensor_parallel"]["autotp_size"]
    oracle.assert_same(results, oracle.train_plain(make, batches, settings, optimizer, **how), 2e-5)
