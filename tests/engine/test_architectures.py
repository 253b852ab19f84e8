"""Stock torch.nn layers and transformers architectures, unmodified, against plain PyTorch.

CI runs every layer and a few architectures at stage 3. ZEROPP_FULL_SWEEP=1 runs all of both at
stages 1 to 3.
"""

import os
from functools import partial

import oracle
import pytest
import torch
from architectures import ARCHITECTURES, Architecture, gentle_sgd, loss_of
from torch import nn
from torch.nn.utils import parametrizations

pytestmark = pytest.mark.slow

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


IN_CI = ["llama", "gpt2", "bert", "t5", "mixtral", "mamba", "vit", "wav2vec2"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ARCHITECTURES if FULL else IN_CI)
def test_architecture_matches_pytorch(ranks, name, stage):
    pytest.importorskip("transformers")
    oracle.check(
        ranks, 2, partial(Architecture, name), oracle.config(stage), optimizer=gentle_sgd, steps=2
    )
