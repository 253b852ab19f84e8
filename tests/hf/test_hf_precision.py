"""A transformers model trained in 16 bits has the dtypes that `from_pretrained` would give it."""

import random

import numpy
import pytest
import torch
import transformers
from hf_runs import arguments, config_for, samples, start_afresh
from peft import LoraConfig, get_peft_model
from ranks import Log
from transformers import AutoModel, AutoModelForCausalLM, Trainer

import zeropp

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LLAMA = {"model_type": "llama"} | SMALL | HEADS
VISION = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
MODELS = {
    "llama": SMALL | HEADS,  # buffers built in fp32
    "t5": {"vocab_size": 32, "d_model": 16, "d_ff": 16, "num_layers": 1},  # a list, for fp16 only
    "glm4_moe": SMALL | HEADS | EXPERTS | {"first_k_dense_replace": 0},  # a list for both
    "xglm": {"vocab_size": 32, "d_model": 16, "ffn_dim": 16, "num_layers": 1},  # a 16-bit buffer
    "gpt_oss": SMALL | HEADS | {"num_local_experts": 4, "head_dim": 8},  # parameters in a list
    "llava": {"text_config": LLAMA, "vision_config": VISION | SMALL | {"num_attention_heads": 2}},
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def saved(kind, folder, auto=AutoModel):
    start_afresh()
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **MODELS[kind]))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.linspace(8, 8.01, len(buffer)))
    model.save_pretrained(folder)


def dtypes(model):
    return {name: t.dtype for name, t in [*model.named_parameters(), *model.named_buffers()]}


def assert_like(model, expected):
    assert dtypes(model) == dtypes(expected)
    buffers = [{name: b.cpu() for name, b in m.named_buffers()} for m in (model, expected)]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)


def initialize_from_fp32(kind, folder):
    saved(kind, folder)
    for block, dtype in DTYPES.items():
        model = AutoModel.from_pretrained(folder, dtype=torch.float32)
        random_state = torch.get_rng_state()
        with Log() as log:
            zeropp.initialize(model=model, config={"train_batch_size": 1, block: {"enabled": True}})
        assert log.text == "" and torch.equal(random_state, torch.get_rng_state())
        assert_like(model, AutoModel.from_pretrained(folder, dtype=dtype))


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_loaded_in_fp32(alone, kind, tmp_path):
    alone.run(initialize_from_fp32, kind, tmp_path)


def train_in_bf16(folder, stage, loaded_in, lora):
    def load(dtype):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return get_peft_model(model, LoraConfig(target_modules=["q_proj"])) if lora else model

    start_afresh()
    expected = load(torch.bfloat16)
    for name, param in expected.named_parameters():
        param.data = param.data.bfloat16() if "lora" in name else param.data
    config = config_for(stage) | {"data_types": {"keep_in_fp32_modules": "auto"}}
    args = arguments(folder, config | {"bf16": {"enabled": "auto"}}, bf16=True, max_steps=1)
    model = load(loaded_in)
    Trainer(model, args, train_dataset=samples(8)).train()
    assert_like(model, expected)


@pytest.mark.parametrize(
    ("kind", "stage", "loaded_in", "lora"),
    [
        ("llama", 2, torch.float32, True),
        ("glm4_moe", 3, torch.float32, False),
        ("glm4_moe", 3, torch.bfloat16, False),
    ],
    ids=str,
)
def test_under_trainer(alone, kind, stage, loaded_in, lora, tmp_path):
    alone.run(saved, kind, tmp_path, AutoModelForCausalLM)
    alone.run(train_in_bf16, tmp_path, stage, loaded_in, lora)


class NeedsMore(transformers.LlamaForCausalLM):
    def __init__(self, config, shift):
        super().__init__(config)
        self.register_buffer("shift", shift)


def initialize_a_subclass():
    start_afresh()
    model = NeedsMore(transformers.LlamaConfig(**MODELS["llama"]), torch.tensor(1.001))
    with Log() as log:
        zeropp.initialize(model=model, config={"train_batch_size": 1, "bf16": {"enabled": True}})
    return model.model.rotary_emb.inv_freq.dtype, model.shift.dtype, log.text


def test_a_model_that_its_config_alone_cannot_build(alone):
    inner, own, said = alone.run(initialize_a_subclass)[0]
    assert (inner, own) == (torch.float32, torch.float32)
    assert "NeedsMore cannot be built from its config" in said


class WithAProjection(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("rotation", torch.from_numpy(numpy.random.rand(32, 32)).float())
        self.mixing = torch.nn.Parameter(torch.eye(32, dtype=torch.float32) * random.random())

    def forward(self, tokens):
        return super().forward(tokens).logits @ self.rotation @ self.mixing


def run_a_subclass_that_counts_on_the_cast():
    start_afresh()
    model = WithAProjection(transformers.LlamaConfig(**MODELS["llama"]))
    generators = random.getstate(), numpy.random.get_state()[2]
    config = {"train_batch_size": 1, "bf16": {"enabled": True}}
    engine = zeropp.initialize(model=model, config=config)[0]
    assert generators == (random.getstate(), numpy.random.get_state()[2])
    output = engine(torch.arange(4, device=engine.device)[None])
    return output.dtype, model.model.rotary_emb.inv_freq.dtype


def test_what_a_subclass_adds_is_cast_and_its_constructor_draws_nothing_more(alone):
    assert alone.run(run_a_subclass_that_counts_on_the_cast) == [(torch.bfloat16, torch.float32)]
