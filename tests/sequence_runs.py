"""Tiny transformers models on slices of sequences, and the same training in one plain process."""

import dataclasses
import os

import oracle
import torch
import torch.distributed as dist
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import zeropp
from zeropp.runtime.sequence_parallel.ulysses_sp import (
    UlyssesSPAttentionHF,
    UlyssesSPDataLoaderAdapter,
)

FULL_SWEEP = bool(os.environ.get("ZEROPP_FULL_SWEEP"))
VOCABULARY = 40
TINY = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 24}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
GQA = TINY | {"num_key_value_heads": 2, "head_dim": 8}
MIXED = GQA | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}

# Each family's config, with a note of what it is here for.
FAMILIES = {
    "llama": GQA,
    "mistral": GQA | {"sliding_window": 5, "num_key_value_heads": 1},  # fewer of those than ranks
    "qwen2": GQA | {"num_attention_heads": 9, "num_key_value_heads": 3},  # neither divides
    "gemma2": MIXED | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gpt_oss": MIXED | BALANCED | {"num_local_experts": 4, "num_experts_per_tok": 2},  # sinks
    "gpt2": TINY | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},  # learnt positions
    "qwen3_moe": GQA
    | BALANCED
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "phi3": TINY | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12},
    "llama4_text": GQA  # chunks, and a temperature by a token's index
    | {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 0.5}
    | {"intermediate_size_mlp": 24, "num_local_experts": 2},
}
KINDS = "plain", "packed", "padded"
register = UlyssesSPAttentionHF.register_with_transformers


def build(family, **changes):
    unset_hf_deepspeed_config()  # which an earlier Trainer on these ranks may have left
    torch.manual_seed(0)
    settings = FAMILIES.get(family, GQA) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def draw(kind, number):
    """Batch `number`. Most lengths are uneven, one is below 4, and some prompts are long."""
    generator = torch.Generator().manual_seed(number)
    length = [23, 16, 3, 18, 21][number % 5]
    tokens = torch.randint(3, VOCABULARY, (2, length), generator=generator)
    index = torch.arange(length).expand(2, -1)
    batch = {
        "input_ids": tokens,
        "labels": tokens.masked_fill(index < number % 3 * length // 3, -100),
    }
    if kind == "packed":
        starts = torch.rand(2, length, generator=generator) < 0.15
        batch["position_ids"] = index - (index * starts).cummax(1).values
    if kind == "padded":  # on the left, and on the right with a hole before it
        real = torch.stack([index[0] >= length // 3, (index[0] < length * 0.8) & (index[0] != 4)])
        batch |= {"attention_mask": real.long(), "labels": batch["labels"].masked_fill(~real, -100)}
    return batch


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, lora)


def sgd(model):
    """Unclipped, so that a gradient of the wrong size shows."""
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, momentum=0.5)


def weights_of(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def farthest(ours, theirs):
    return max((ours[name] - theirs[name]).abs().max().item() for name in theirs)


@dataclasses.dataclass(frozen=True)
class Run:
    """Each step has four batches, whatever the layout."""

    family: str = "llama"
    kind: str = "packed"
    lora: bool = False
    recompute: str | None = None
    steps: int = 2

    def model(self):
        model = build(self.family)
        if self.recompute:
            model.gradient_checkpointing_enable({"use_reentrant": self.recompute == "reentrant"})
        return with_lora(model) if self.lora else model

    def in_one_process(self):
        model, losses = self.model(), []
        optimizer = sgd(model)
        for number in range(4 * self.steps):
            loss = model(**draw(self.kind, number)).loss
            (loss / 4).backward()
            losses.append(loss.item())
            if number % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
        return losses, weights_of(model)

    def start(self, size, stage, zero=None, **top):
        model = self.model()
        mpu = register(model, None, size, 2)
        config = oracle.config(stage, 4 * size // dist.get_world_size(), zero=zero, **top)
        return zeropp.initialize(None, model, sgd(model), mpu=mpu, config=config)[0]

    def advance(self, engine, steps):
        """Return the loss of each batch that this rank had a part in, by its number."""
        mpu, losses, ranks = engine.mpu, {}, dist.get_world_size()
        size = mpu.get_sequence_parallel_world_size() if mpu else 1
        numbers = range(4 * steps.start, 4 * steps.stop)
        loader = [draw(self.kind, number) for number in numbers[dist.get_rank() :: ranks]]
        shared = [n for n in numbers if n % ranks // size == dist.get_rank() // size]
        for number, batch in zip(shared, slices(loader, mpu) if mpu else loader, strict=True):
            if mpu:
                loss = engine(**batch, labels=batch["shift_labels"]).loss
                loss = mpu.sequence_mean(loss, batch["shift_labels"])
            else:
                loss = engine(**to_device(batch)).loss
            engine.backward(loss)
            engine.step()
            losses[number] = loss.item()
        return losses

    def on_slices(self, size, stage, zero=None, **top):
        engine = self.start(size, stage, zero, **top)
        return self.advance(engine, range(self.steps)), oracle.weights(engine)


def slices(loader, mpu):
    rank, group = mpu.get_sequence_parallel_rank(), mpu.get_sequence_parallel_group()
    return UlyssesSPDataLoaderAdapter(loader, rank, group, group.size(), oracle.device())


def to_device(batch):
    return {name: value.to(oracle.device()) for name, value in batch.items()}


def assert_same(results, expected):
    losses, weights = expected
    for own_losses, own_weights in results:
        for number, loss in own_losses.items():
            assert abs(loss - losses[number]) < 2e-5 * max(loss, 1), (number, loss, losses[number])
        assert farthest(own_weights, weights) < 2e-5
