"""What a transformers model is told when it runs out of memory, and that each step helps."""

import pytest
import torch
from memory_limits import MIB, advice, followed, on_new_ranks, only

import zeropp

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SETTINGS = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
TOKENS, ROOM = 1024, 64 * MIB


def step(sizes, settings, recompute):
    """Return the error's text, or None if the step fits."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 16}
    config = transformers.LlamaConfig(**shape | sizes, num_attention_heads=1)
    model = transformers.LlamaForCausalLM(config).train()
    if recompute:
        exec(recompute, {"model": model})
    engine, *_ = zeropp.initialize(model=model, config=settings)

    def train(length):
        tokens = torch.zeros(1, length, dtype=torch.long, device=engine.device)
        engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
        engine.step()

    train(8)
    try:
        with only(ROOM):
            train(TOKENS)
    except RuntimeError as error:
        return str(error)
    return None


def follow_the_advice():
    """Large logits need tiles, and many layers need recompute."""
    vocabulary = {"vocab_size": 16384}
    text = step(vocabulary, SETTINGS, None)
    assert "zeropp.tile_tokens" in advice(text)[0] and "micro_batch" not in text
    tiled = followed(SETTINGS, advice(text)[0])
    assert step(vocabulary, tiled, None) is None

    layers = {"num_hidden_layers": 24, "intermediate_size": 512}
    line = advice(step(layers, SETTINGS, None))[0]
    recompute = line.removeprefix("Recompute: call ").removesuffix(".")
    assert step(layers, SETTINGS, recompute) is None

    text = step({"vocab_size": 1 << 18}, tiled, recompute)
    assert advice(text) and "tile_tokens" not in text and "Recompute" not in text


def test_the_first_advice_makes_the_step_fit_and_is_not_given_twice():
    on_new_ranks(1, follow_the_advice)
