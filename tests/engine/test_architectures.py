"""Stock torch.nn layers and transformers architectures, unmodified, against plain PyTorch.

CI runs every layer and a few architectures at stage 3. ZEROPP_FULL_SWEEP=1 runs all of both at
stages 1 to 3.
"""

import os
from functools import partial

import oracle
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves

FULL = os.environ.get("ZEROPP_FULL_SWEEP") == "1"
STAGES = [1, 2, 3] if FULL else [3]
SEQUENCE, IMAGE, TOKENS = (2, 5, 8), (2, 4, 6, 6), None
encoder_layer = partial(nn.TransformerEncoderLayer, 8, 2, 16, 0.0, batch_first=True)

# How to build the layer, the shape of its inputs, and how many it takes.
LAYERS = {
    "Bilinear": (partial(nn.Bilinear, 8, 8, 3), SEQUENCE, 2),
    "Conv1d": (partial(nn.Conv1d, 5, 3, 3), SEQUENCE, 1),
    "channels-last Conv2d": (
        lambda: nn.Conv2d(4, 3, 3).to(memory_format=torch.channels_last),
        IMAGE,
        1,
    ),
    "ConvTranspose2d": (partial(nn.ConvTranspose2d, 4, 2, 3), IMAGE, 1),
    "Conv3d": (partial(nn.Conv3d, 2, 2, 2), IMAGE, 1),
    "BatchNorm2d": (partial(nn.BatchNorm2d, 4), IMAGE, 1),
    "InstanceNorm2d": (partial(nn.InstanceNorm2d, 4, affine=True), IMAGE, 1),
    "GroupNorm": (partial(nn.GroupNorm, 2, 4), IMAGE, 1),
    "RMSNorm": (partial(nn.RMSNorm, 8), SEQUENCE, 1),
    "PReLU": (partial(nn.PReLU, 5), SEQUENCE, 1),
    "RNN": (partial(nn.RNN, 8, 5), SEQUENCE, 1),
    "LSTM": (partial(nn.LSTM, 8, 5, 2, bidirectional=True), SEQUENCE, 1),
    "GRU": (partial(nn.GRU, 8, 5), SEQUENCE, 1),
    "LSTMCell": (partial(nn.LSTMCell, 8, 5), (3, 8), 1),
    "MultiheadAttention": (partial(nn.MultiheadAttention, 8, 2, add_bias_kv=True), SEQUENCE, 3),
    "TransformerEncoder": (lambda: nn.TransformerEncoder(encoder_layer(), 2), SEQUENCE, 1),
    "Transformer": (partial(nn.Transformer, 8, 2, 1, 1, 16, 0.0, batch_first=True), SEQUENCE, 2),
    "padded Embedding": (partial(nn.Embedding, 9, 4, padding_idx=0), TOKENS, 1),
    "EmbeddingBag": (partial(nn.EmbeddingBag, 9, 4), TOKENS, 1),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Linear(8, 3)), SEQUENCE, 1),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(8, 8)), SEQUENCE, 1),
    "weight_norm by hook": (lambda: nn.utils.weight_norm(nn.Linear(8, 3)), SEQUENCE, 1),
}


def loss_of(outputs):
    tensors = [
        leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.requires_grad
    ]
    return sum((tensor.float() + 0.5).sin().mean() for tensor in tensors)


class Layers(nn.Module):
    def __init__(self, name):
        super().__init__()
        make, self.shape, self.inputs = LAYERS[name]
        self.layers = nn.ModuleList(make() for _ in range(2))

    def batch(self, generator):
        if self.shape is TOKENS:
            return torch.randint(9, (3, 4), generator=generator)
        return torch.randn(self.shape, generator=generator)

    def forward(self, x):
        return loss_of([layer(*[x] * self.inputs) for layer in self.layers])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", LAYERS)
def test_stock_layer_matches_pytorch(ranks, name, stage):
    oracle.check(
        ranks, 2, partial(Layers, name), oracle.config(stage), optimizer=oracle.sgd, steps=2
    )


TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
MOE = LLAMA | {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
PAIR = {"vocab_size": 50, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PAIR |= {"decoder_start_token_id": 0}
T5 = PAIR | {"d_kv": 8, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
BART = PAIR | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 24)]
}
VISION = {
    key: TEXT[key]
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
}
VISION |= {"image_size": 32, "patch_size": 8}
STAGED = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SPEECH = TEXT | {
    "conv_dim": [8, 8],
    "conv_stride": [4, 4],
    "conv_kernel": [4, 4],
    "apply_spec_augment": False,
}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}

# The Auto class, the kind of input, and a tiny config.
ARCHITECTURES = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "olmo2"],
        ("ForCausalLM", "text", LLAMA),
    ),
    **dict.fromkeys(["gpt2", "gpt_neox", "bloom", "falcon"], ("ForCausalLM", "text", TEXT)),
    "opt": ("ForCausalLM", "text", TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 8}),
    **dict.fromkeys(
        ["bert", "roberta", "electra", "albert", "distilbert", "deberta-v2"],
        ("ForMaskedLM", "text", TEXT),
    ),
    "t5": ("ForSeq2SeqLM", "text", T5),
    **dict.fromkeys(["bart", "pegasus", "m2m_100"], ("ForSeq2SeqLM", "text", BART)),
    "mixtral": ("ForCausalLM", "text", LLAMA | {"num_local_experts": 4}),
    "qwen3_moe": ("ForCausalLM", "text", MOE | {"num_experts": 16}),
    "switch_transformers": (
        "ForSeq2SeqLM",
        "text",
        T5
        | {
            "num_experts": 8,
            "num_sparse_encoder_layers": 2,
            "num_sparse_decoder_layers": 2,
            "router_jitter_noise": 0.0,
        },
    ),
    **dict.fromkeys(["mamba", "falcon_mamba"], ("ForCausalLM", "text", TEXT | {"state_size": 4})),
    "rwkv": ("ForCausalLM", "text", TEXT),
    **dict.fromkeys(
        ["vit", "dinov2", "clip_vision_model", "siglip_vision_model"], ("", "image", VISION)
    ),
    "swin": (
        "",
        "image",
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    ),
    "resnet": ("", "image", STAGED | {"embedding_size": 8}),
    "convnext": ("", "image", STAGED | {"num_stages": 2}),
    **dict.fromkeys(["wav2vec2", "hubert", "wavlm"], ("", "wave", SPEECH)),
    "whisper": ("ForSpeechSeq2Seq", "mel", BART | {"num_mel_bins": 8, "max_source_positions": 8}),
}
IN_CI = ["llama", "gpt2", "bert", "t5", "mixtral", "mamba", "vit", "wav2vec2"]


class Architecture(nn.Module):
    def __init__(self, name):
        import transformers

        super().__init__()
        head, self.kind, sizes = ARCHITECTURES[name]
        config = transformers.AutoConfig.for_model(name, **sizes)
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        self.model = getattr(transformers, f"AutoModel{head}").from_config(config)

    def batch(self, generator):
        tokens = torch.randint(3, 50, (2, 6), generator=generator)
        noise = partial(torch.randn, generator=generator)
        return {
            "text": {"input_ids": tokens, "labels": tokens},
            "image": {"pixel_values": noise(2, 3, 32, 32)},
            "wave": {"input_values": noise(2, 200)},
            "mel": {"input_features": noise(2, 8, 16), "labels": tokens},
        }[self.kind]

    def forward(self, batch):
        output = self.model(**batch)
        return output.loss if "labels" in batch else loss_of(dict(output))


def gentle_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.01)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ARCHITECTURES if FULL else IN_CI)
def test_architecture_matches_pytorch(ranks, name, stage):
    pytest.importorskip("transformers")
    oracle.check(
        ranks, 2, partial(Architecture, name), oracle.config(stage), optimizer=gentle_sgd, steps=2
    )
