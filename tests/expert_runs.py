"""Tiny mixtures of experts of transformers, as models for `oracle`."""

import oracle
import pytest
import torch
from sequence_runs import BALANCED, FULL_SWEEP, GQA, MIXED, VOCABULARY, build
from torch import nn

TWO_OF_8 = {"num_experts_per_tok": 2, "intermediate_size": 16}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4, "head_dim": 4}
# Some tensors fill their buckets exactly, and some need padding: see Note [Edges].
FAMILIES = {
    "qwen3_moe": GQA | BALANCED | TWO_OF_8 | {"num_experts": 8, "moe_intermediate_size": 8},
    "mixtral": GQA | BALANCED | TWO_OF_8 | {"num_local_experts": 4, "intermediate_size": 13},
    "olmoe": GQA | BALANCED | TWO_OF_8 | {"num_experts": 12, "num_experts_per_tok": 3},
    "gpt_oss": MIXED | BALANCED | TWO_OF_8 | {"num_local_experts": 4, "intermediate_size": 1},
    "deepseek_v3": GQA
    | LATENT
    | TWO_OF_8
    | {"n_routed_experts": 8, "moe_intermediate_size": 9, "n_group": 2, "topk_group": 2}
    | {"first_k_dense_replace": 1, "num_hidden_layers": 3},
}


wide = pytest.mark.skipif(not FULL_SWEEP, reason="set ZEROPP_FULL_SWEEP=1")


def some(usual, every):
    """The cases of a parametrized test: `every` one in a full sweep."""
    return list(every if FULL_SWEEP else usual)


def config(stage, size, *args, **kwargs):
    block = {"enabled": True, "autoep_size": size}
    return oracle.config(stage, *args, expert_parallel=block, **kwargs)


def language_model(family, **changes):
    settings = FAMILIES[family] | {"initializer_range": 0.1, "experts_implementation": "eager"}
    return build(family, **settings | changes)


def starve(_, args):
    """Send the tokens of the last half of the experts, and so of some ranks, to the first half."""
    states, chosen, weights = args
    return states, chosen // 2, weights


class Mixture(nn.Module):
    def __init__(self, family="qwen3_moe", starves=False, recompute=None, lora=False, **changes):
        super().__init__()
        self.lm = language_model(family, **changes)
        for name, module in self.lm.named_modules():
            if name.endswith(".experts") and starves:
                module.register_forward_pre_hook(starve)
            for bias in (p for p in module.parameters(recurse=False) if name.endswith(".experts")):
                nn.init.normal_(bias, std=0.1)
        if recompute:
            self.lm.gradient_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
        if lora:
            self.lm = with_lora(self.lm)

    def batch(self, generator):
        """Ranks get different numbers of tokens."""
        length = 2 + generator.initial_seed() % 4 * 3
        return torch.randint(3, VOCABULARY, (2, length), generator=generator)

    def forward(self, tokens):
        return self.lm(input_ids=tokens, labels=tokens).loss


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    experts = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False
    )
    return get_peft_model(model, lora)


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, momentum=0.5)
