"""`zeropp estimate` counts the model that will be trained, and times what a token uses of it."""

import json
import re

import pytest
import torch

from zeropp.cli.main import main
from zeropp.estimate.architectures import build_without_weights
from zeropp.estimate.experts import active_parameters

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TEXT = {"num_hidden_layers": 2, "tie_word_embeddings": False}
TOWERS = {"text_config": TEXT, "vision_config": {"num_hidden_layers": 1}}
TWO_STACKS = {"encoder_layers": 1, "decoder_layers": 1}
SMALL = {"num_hidden_layers": 1}


def save(folder, model_type, settings, architecture=None):
    named = {"architectures": [architecture]} if architecture else {}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | settings | named))
    return str(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "named", "trained"),
    [
        ("llama", TEXT, None, "LlamaForCausalLM"),
        ("llama", TEXT | {"tie_word_embeddings": True}, None, "LlamaForCausalLM"),
        ("llama", TEXT, "LLaMAForCausalLM", "LlamaForCausalLM"),
        ("mistral", TEXT, "LlamaForCausalLM", "MistralForCausalLM"),
        ("llama", TEXT, "LlamaModel", "LlamaModel"),
        ("llama", TEXT, "MyForSequenceClassification", "LlamaForSequenceClassification"),
        ("qwen2", TEXT | {"num_labels": 7}, *["Qwen2ForTokenClassification"] * 2),
        ("bert", SMALL, None, "BertForMaskedLM"),
        ("t5", {"num_layers": 1}, None, "T5ForConditionalGeneration"),
        ("bart", TWO_STACKS, None, "BartForConditionalGeneration"),
        ("whisper", TWO_STACKS, None, "WhisperForConditionalGeneration"),
        ("gemma3", TOWERS, None, "Gemma3ForConditionalGeneration"),
        ("llama4", TOWERS, None, "Llama4ForConditionalGeneration"),
        ("vit", SMALL | {"num_labels": 1000}, None, "ViTForImageClassification"),
        ("clip", TOWERS, None, "CLIPModel"),
    ],
)
def test_the_head_is_counted(tmp_path, model_type, settings, named, trained):
    found = build_without_weights(save(tmp_path, model_type, settings, named))
    with torch.device("meta"):
        expected = getattr(transformers, trained)(transformers.AutoConfig.from_pretrained(tmp_path))
    assert type(found) is type(expected)
    assert found.num_parameters() == expected.num_parameters()


def test_a_config_may_name_a_kernel_that_is_missing_or_one_part_of_itself(tmp_path):
    settings = TOWERS | {"attn_implementation": "flash_attention_2"}
    found = build_without_weights(save(tmp_path, "gemma3", settings, "Gemma3ForCausalLM"))
    assert len(found.model.layers) == 2


# Each family's keys for its count of experts and for how many a token uses, and its other settings.
ONE_LAYER = {"num_hidden_layers": 1}
PER_TOKEN = "num_experts_per_tok"
FAMILIES = {
    "mixtral": ("num_local_experts", PER_TOKEN, ONE_LAYER),
    "qwen2_moe": ("num_experts", PER_TOKEN, ONE_LAYER),  # with a shared expert
    "deepseek_v3": ("n_routed_experts", PER_TOKEN, {"num_hidden_layers": 4}),  # three are dense
    "gpt_oss": ("num_local_experts", PER_TOKEN, {"num_hidden_layers": 2}),
    "llama4_text": ("num_local_experts", PER_TOKEN, ONE_LAYER),
    "granitemoeshared": ("num_local_experts", PER_TOKEN, ONE_LAYER),
    "jetmoe": ("num_local_experts", PER_TOKEN, ONE_LAYER),  # its attention has experts too
    "ernie4_5_moe": ("moe_num_experts", "moe_k", {"num_hidden_layers": 2}),
    "hunyuan_v1_moe": ("num_experts", "moe_topk", ONE_LAYER | {"head_dim": 128}),
    "aria_text": ("moe_num_experts", "moe_topk", ONE_LAYER),
    "gemma4_text": (
        "num_experts",
        "top_k_experts",
        {"num_hidden_layers": 6, "enable_moe_block": True, "moe_intermediate_size": 1024},
    ),
    "nllb-moe": ("num_experts", None, {"encoder_layers": 4, "decoder_layers": 4}),  # always 2
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_uses_as_much_as_a_model_with_only_its_experts_has(tmp_path, family):
    def build(experts):
        count, top_k, settings = FAMILIES[family]
        settings = settings | {count: experts} | ({top_k: 2} if top_k else {})
        return build_without_weights(save(tmp_path, family, settings))

    wide, narrow = build(16), build(2)
    assert wide.num_parameters() > 1.1 * narrow.num_parameters()
    # The wide one's routers are a little larger.
    assert active_parameters(wide) == pytest.approx(narrow.num_parameters(), rel=0.001)


DBRX = {"d_model": 64, "n_heads": 2, "n_layers": 1, "attn_config": {"rope_theta": 1e4}}
DBRX["ffn_config"] = {"hidden_size": 64, "ffn_hidden_size": 9, "moe_num_experts": 8, "moe_top_k": 3}
DOGE = ONE_LAYER | {"is_moe": True, "hidden_size": 64, "num_experts": 100, PER_TOKEN: 4}


@pytest.mark.parametrize(
    ("family", "settings", "idle"), [("dbrx", DBRX, 5 * 3 * 9 * 64), ("doge", DOGE, 96 * 2 * 64)]
)
def test_experts_may_be_rows_of_a_matrix(tmp_path, family, settings, idle):
    model = build_without_weights(save(tmp_path, family, settings))
    assert active_parameters(model) == model.num_parameters() - idle


def test_time_follows_the_active_parameters_and_memory_all_of_them(capsys, tmp_path):
    def said(model, *flags):
        main(["estimate", model, "--nodes", "4", "--device-gb", "80", *flags])
        text = capsys.readouterr().out
        return text, float(re.search(r"computes for (\S+) s", text)[1])

    text, seconds = said(save(tmp_path, "mixtral", {}))  # 8x7B: 46.7B, of which 12.9B are active
    assert text.startswith("46,702,792,704 parameters")
    assert "MixtralForCausalLM" in text and "a token uses 12,879,925,248" in text
    assert seconds == said("12.88B")[1]
    # A frozen weight needs no gradient, which is a third of the work.
    assert said("12.88B", "--adapters", "1M")[1] == pytest.approx(seconds * 2 / 3, rel=0.01)
