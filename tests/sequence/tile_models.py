"""Tiny transformers models for the tests of tiles, and ways to compare them with untiled ones."""

import contextlib

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VOCABULARY = 53  # no other dimension has this size
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True}
EXPERTS |= {"router_aux_loss_coef": 0.5}
PAIR = {"vocab_size": VOCABULARY, "d_model": 16, "decoder_start_token_id": 0}
FAMILIES = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"tie_word_embeddings": True},
    "gemma2": GROUPED | {"final_logit_softcapping": 1.5},
    "olmo2": GROUPED,
    "granite": GROUPED | {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "cohere": GROUPED | {"logit_scale": 0.4},
    "phi": SIZES,
    "gpt2": SIZES,
    "bloom": SIZES,
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen2_moe": EXPERTS
    | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 24},
    "gpt_oss": EXPERTS | {"num_local_experts": 4},
    "t5": PAIR | {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
}


def pretrained(family, dropout=0.0, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(family, **(FAMILIES.get(family, SIZES) | sizes))
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, dropout)
    head = {"t5": "Seq2SeqLM", "bert": "MaskedLM"}.get(family, "CausalLM")
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


class Language(nn.Module):
    """For the oracle. Lengths differ between micro-batches, so ranks have 1 to 5 tiles of 6."""

    def __init__(self, family="llama", recompute=None, lora=False):
        super().__init__()
        self.model = pretrained(family)
        if recompute:
            reentrant = {"use_reentrant": recompute == "reentrant"}
            self.model.activation_checkpointing_enable(reentrant)
        if lora:
            import peft

            targets = ["q_proj", "up_proj", "down_proj", "lm_head"]
            adapters = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
            self.model = peft.get_peft_model(self.model, adapters)

    def batch(self, generator):
        length = (13, 3, 7, 10)[generator.initial_seed() % 1000 % 4]
        tokens = torch.randint(3, VOCABULARY, (2, length), generator=generator)
        labels = tokens.clone()
        labels[0, : length // 2] = -100
        return {"input_ids": tokens, "labels": labels}

    def forward(self, batch):
        return self.model(**batch, use_cache=False).loss


class Watch(TorchDispatchMode):
    """Counts the work of matrix products, and finds the most tokens that any logits had."""

    flops = tokens = 0
    makers = frozenset()  # the operators that allocated a tile's logits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.flops += 2 * result.numel() * args[-1].shape[0]
        for tensor in tree_leaves(result):
            is_real = type(tensor) is torch.Tensor and not tensor.is_meta
            if is_real and tensor.shape[-1:] == (VOCABULARY,) and tensor.shape != (16, VOCABULARY):
                self.tokens = max(self.tokens, tensor.numel() // VOCABULARY)
                if tensor.numel() > VOCABULARY and not func.is_view:
                    self.makers |= {func.overloadpacket.__name__}
        return result


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}


def autocast(dtype):
    return torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext()
