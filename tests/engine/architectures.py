"""Tiny versions of the architectures in transformers."""

from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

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


def loss_of(outputs):
    tensors = [
        leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.requires_grad
    ]
    return sum((tensor.float() + 0.5).sin().mean() for tensor in tensors)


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
