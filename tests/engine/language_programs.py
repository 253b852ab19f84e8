"""Programs of tiny transformers models, for what needs those: tiles and the kinds of parallelism.

They take their settings and actions from programs.py, and language_players.py plays them.
"""

import functools
import random
from typing import NamedTuple

import programs
from programs import OPTIMIZERS, WEIGHTS, WITH_PARTNER, Program

VOCABULARY, HEADS = 24, 4


class Language(NamedTuple):
    family: str = "llama"
    layers: int = 2
    key_value_heads: int = 2
    experts: int = 0
    experts_a_token: int = 2
    tied: bool = False
    lora: bool = False
    frozen: tuple[str, ...] = ()  # parts of names
    recompute: str | None = None  # "recompute" or "reentrant"
    batches: str = "plain"  # or "packed" or "padded"
    # How the groups of ranks differ: some leave the last layer out, or make a second forward.
    differences: tuple[str, ...] = ()


WINDOWS = {"sliding_window": 3}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
DENSE = {
    "llama": {},
    "qwen3": {},
    "phi3": {},  # fused projections
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
}
MIXTURES = {
    "qwen3_moe": BALANCED | {"moe_intermediate_size": 4},
    "mixtral": BALANCED,
    "gpt_oss": BALANCED | WINDOWS,  # sinks, and experts with biases
    "deepseek_v3": LATENT  # a dense layer, and shared experts
    | {"v_head_dim": 4, "moe_intermediate_size": 4, "num_key_value_heads": HEADS}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
COUNT_OF_EXPERTS = {"qwen3_moe": "num_experts", "deepseek_v3": "n_routed_experts"}


def build(language):
    import transformers
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()  # which an earlier Trainer on these ranks may have left
    settings = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 12}
    settings |= {"num_attention_heads": HEADS, "num_key_value_heads": language.key_value_heads}
    settings |= {"num_hidden_layers": language.layers, "head_dim": 4, "initializer_range": 0.1}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    settings |= {"tie_word_embeddings": language.tied, **(DENSE | MIXTURES)[language.family]}
    if language.experts:
        settings[COUNT_OF_EXPERTS.get(language.family, "num_local_experts")] = language.experts
        settings["num_experts_per_tok"] = language.experts_a_token
        settings["experts_implementation"] = "eager"
    config = transformers.AutoConfig.for_model(language.family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if language.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": language.recompute == "reentrant"})
    if language.lora:
        model = with_lora(model, language)
    for name, param in model.named_parameters():
        if any(part in name for part in language.frozen):
            param.requires_grad_(False)
    return model


def with_lora(model, language):
    """The final norm is trained too, so that one parameter has a gradient on every path."""
    import peft

    experts = ["experts.gate_up_proj", "experts.down_proj"] if language.experts else None
    modules = ["o_proj"] if language.experts else ["o_proj", "down_proj"]
    lora = peft.LoraConfig(
        r=2, target_modules=modules, target_parameters=experts, init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, lora)
    model.model.norm.requires_grad_(True)
    return adapted


@functools.cache
def parameter_names(family, layers, experts, tied, lora):
    language = Language(family, layers, experts=experts, tied=tied, lora=lora)
    return [name for name, _ in build(language).named_parameters()]


# Drawing

# The others need the forward of a `Network`.
LEFT_OUT = {"train_editing_in_forward", "evaluate_editing_in_forward", "replace_frozen"}
LEFT_OUT |= {"take_input_gradient"}


def draw_language(draw, precision):
    family = draw.choice([*DENSE, *MIXTURES, "qwen3_moe"])
    experts = draw.choice([4, 4, 6]) if family in MIXTURES else 0
    lora = draw.random() < 0.15
    differences = tuple(way for way in ("depth", "forwards") if draw.random() < 0.3)
    least_layers = 1 + ("depth" in differences) + (family == "deepseek_v3")
    parts = ["embed_tokens", "layers.0.", "layers.1.self_attn", "mlp.experts", "lm_head"]
    return Language(
        family,
        layers=max(least_layers, draw.choice([1, 2])),
        key_value_heads=draw.choice([2, 4]),
        experts=experts,
        # In 16 bits a rounding could change a token's choice, so there it takes every expert.
        experts_a_token=draw.choice([1, 2, 2]) if precision == "fp32" else experts,
        tied=draw.random() < 0.3,
        lora=lora,
        frozen=tuple(part for part in parts if not lora and draw.random() < 0.08),
        recompute=draw.choice([None, None, None, "recompute", "reentrant"]),
        batches=draw.choice(["plain", "packed", "padded"]),
        differences=differences,
    )


def draw_setup(draw, program, ranks):
    setup = programs.draw_setup(draw, ranks, program.quantized, program.optimizer)
    language, ours, parallel = program.model, setup.zeropp, {}
    sizes = [size for size in (2, 2, 3, 4) if ranks % size == 0]
    sharing = {None: ranks, "node": ours["ranks_per_node"], 1: 1}[ours.get("shard_size")]
    of_experts = [size for size in sizes if language.experts % size == sharing % size == 0]
    if language.experts and of_experts and draw.random() < 0.6:
        parallel["expert"] = draw.choice(of_experts)
    of_tensors = [size for size in sizes if language.key_value_heads % size == sharing % size == 0]
    of_tensors *= language.family != "gpt_oss"  # which has no plan for them
    kind = draw.choice(["sequence", "sequence", "tensor", "tensor", None])  # they do not combine
    if fitting := {"sequence": sizes, "tensor": of_tensors, None: []}[kind]:
        parallel[kind] = draw.choice(fitting)
    if draw.random() < 0.4:
        ours["tile_tokens"] = draw.choice([3, 5, 8])
    in_init = (setup.stage == 3 or bool(parallel.keys() - {"sequence"})) and draw.random() < 0.4
    return setup._replace(parallel=parallel, resumes_in_init=in_init)


def draw_actions(draw, program, count):
    language = program.model
    params = parameter_names(
        language.family, language.layers, language.experts, language.tied, language.lora
    )
    weights = {name: weight for name, weight in WEIGHTS.items() if name not in LEFT_OUT}
    weights |= {"train": 1, "train_with_idiom": 6, "train_reading_alone": 6}
    arguments = {
        "setup": lambda: draw_setup(draw, program, program.ranks),
        "reading": lambda: draw.choice([*programs.readings(program), "generate"]),
    }
    names = draw.choices(list(weights), list(weights.values()), k=count)
    actions, setup = [], program.setup
    for name in [*names, "train"]:
        action = programs.draw_action(draw, program, name, params, **arguments)
        while not is_possible(language, setup, *action):
            action = programs.draw_action(draw, program, name, params, **arguments)
        actions.append(action)
        setup = action[-1] if isinstance(action[-1], programs.Setup) else setup
    return actions


def is_possible(language, setup, name, *arguments):
    if name == "train_and_hand_over" and "tensor" in setup.parallel:  # a split model stays split
        return arguments[-1].parallel.get("tensor") == setup.parallel["tensor"]
    return not (language.experts and "copy_modules" in arguments)  # its routers' hooks can't pickle


def layout_of(seed):
    """The number of ranks, which is known without importing transformers."""
    return (random.Random(f"ranks {seed}").choice([2] * 13 + [4] * 5 + [1, 3]),)


def draw_program(seed):
    draw, (ranks,) = random.Random(seed), layout_of(seed)
    precision = draw.choice(["fp32"] * 14 + ["bf16", "fp16"])
    program = Program(
        ranks,
        draw_language(draw, precision),
        setup=None,
        actions=[],
        optimizer=draw.choice(OPTIMIZERS),
        clip=draw.choice([0.0, 0.1]),
        precision=precision,
        quantized=draw.random() < 0.15,
        early_hooks=tuple(kind for kind in ("gradient", "step") if draw.random() < 0.1),
    )
    program = program._replace(setup=draw_setup(draw, program, ranks))
    actions = draw_actions(draw, program, draw.randint(1, 3))
    if WITH_PARTNER & {name for name, *_ in actions}:
        program = program._replace(partner=draw_setup(draw, program, ranks))
    if draw.random() < 0.2:
        size = programs.ranks_of_sequel(seed, ranks)
        program = program._replace(sequel=(size, draw_setup(draw, program, size), [("train", 0)]))
    return program._replace(actions=actions)
