"""`zeropp estimate` and `zeropp check` with tensor parallelism, against real engines."""

import json
import re

import oracle
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import zeropp
from zeropp.cli.main import main
from zeropp.config import load_config
from zeropp.estimate import tally
from zeropp.estimate.activations import Batch, Way, guess, ladder
from zeropp.estimate.architectures import build_without_weights
from zeropp.estimate.modules import outline_of_module
from zeropp.estimate.outline import outline_of_count
from zeropp.estimate.tracing import trace

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

TINY = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "vocab_size": 200}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 0}
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
WIDE = {"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 2}
WIDE |= {"num_attention_heads": 128, "num_key_value_heads": 8}
TOKENS = 32
CASES = {
    "stage 1": ("llama", {"attention_bias": True}, 1, {}),
    "stage 2": ("phi3", {}, 2, {}),
    "stage 3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}, 3, {}),
    "tiles": ("llama", {}, 3, {"zeropp": {"ranks_per_node": 2, "tile_tokens": TOKENS}}),
    "LoCo": ("llama", {}, 2, {"zero": oracle.LOCO, "bf16": {"enabled": True}}),
    "Muon": ("llama", {}, 3, {"optimizer": {"type": "Muon"}}),
}


def split_over(size):
    return {"tensor_parallel": {"autotp_size": size}}


def build(family, shape):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | shape, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config)


def save(folder, family, shape):
    (folder / "config.json").write_text(json.dumps({"model_type": family} | shape))
    return str(folder)


class SentByPairs(TorchDispatchMode):
    """Counts what DTensor's collectives send. Of two ranks, each sends its input."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it then comes back as operations on plain tensors
        if re.match(r"_c10d_functional.all_(reduce|gather)", str(func)):
            self.nbytes += args[0].nbytes
        return func(*args, **(kwargs or {}))


def second_step(family, shape, settings):
    engine = zeropp.initialize(model=build(family, shape), config=settings)[0]
    tokens = (torch.arange(TOKENS)[None] + dist.get_rank() // 2).to(engine.device)
    for _ in range(2):
        before = engine.stats()
        with SentByPairs() as layers:
            for _ in range(engine.gradient_accumulation_steps()):
                engine.backward(engine(input_ids=tokens, labels=tokens).loss)
                engine.step()
    after = engine.stats()
    del after["memory"]["buffers"]
    inside, across = (after[k] - before[k] for k in ("bytes_inside_node", "bytes_across_nodes"))
    return after["memory"], [inside + layers.nbytes, across]


@pytest.mark.parametrize("name", CASES)
def test_the_estimate_is_what_an_engine_holds_and_sends(ranks, name):
    family, shape, stage, others = CASES[name]
    top = {"zeropp": {"ranks_per_node": 2}, "optimizer": {"type": "AdamW"}} | split_over(2) | others
    settings = oracle.config(stage, 2, **top)
    config, optimizer = load_config(settings, 4), top["optimizer"]["type"]
    outline = outline_of_module(build(family, shape), config, optimizer)
    found = tally.estimate(outline, config, 2, 2, optimizer, TOKENS)
    results = ranks.run(4, second_step, family, shape, settings)
    for kind, size in found.memory.items():
        most = max(memory[kind] for memory, _ in results)
        assert size == pytest.approx(most, rel=0.01 if optimizer == "AdamW" else 0.05), kind
    means = [sum(sent[link] for _, sent in results) / 4 for link in range(2)]
    assert [found.bytes_inside_node, found.bytes_across_nodes] == pytest.approx(means, rel=0.01)


def test_a_group_of_two_nodes_sends_around_a_ring():
    config = load_config(oracle.config(3, **split_over(8)), 8)
    outline = outline_of_count(1e6, config)._replace(exchanged=16)
    found = tally.estimate(outline, config, 2, 4, tokens=1)
    each_edge = 4 * 16 * 7 / 8  # two of its eight edges cross
    assert (found.bytes_inside_node, found.bytes_across_nodes) == (each_edge * 6 / 8, each_edge / 4)


def test_a_count_is_guessed_as_llama_is_described(tmp_path):
    folder, batch = save(tmp_path, "llama", LLAMA_8B), Batch(1, 64_000)
    for way in ladder(Way(tensors=4), on_nvme=False)[::2]:
        traced = trace(build_without_weights(folder, torch.bfloat16), batch, way)
        assert guess(8.03e9, 2, batch, way) == pytest.approx(tuple(traced), rel=0.15), way
    config = load_config(oracle.config(3, **split_over(4)), 8)
    described = outline_of_module(build_without_weights(folder), config)
    assert outline_of_count(8.03e9, config).exchanged == pytest.approx(described.exchanged, rel=0.1)


@pytest.mark.parametrize("flags", ["", "--sequence-length 1k"])
def test_a_layer_that_is_too_large_is_split_and_a_step_keeps_its_batch(capsys, tmp_path, flags):
    path, own = tmp_path / "new.json", '{"train_batch_size": 16, "bf16": {"enabled": true}}'
    command = ["estimate", save(tmp_path, "llama", WIDE), "--config", own, *flags.split()]
    assert main([*command, "--device-gb", "6", "--write", str(path)]) == 0
    said, config = capsys.readouterr().out, load_config(path, 8)
    assert re.search(f"Recommended: .*tensor parallelism over {config.tensor_size}\n", said)
    assert re.search(r"not .*tensor parallelism over 2: it needs", said) and config.tensor_size == 4
    assert (config.train_batch_size, config.train_micro_batch_size_per_gpu) == (16, 2)
    assert main([*command, "--device-gb", "80"]) == 0
    assert "tensor parallelism" not in capsys.readouterr().out


def test_a_count_is_not_known_to_have_a_plan(capsys):
    assert main(["estimate", "405B", "--device-gb", "24"]) == 1
    assert "tensor parallelism tried too, give the model's config" in capsys.readouterr().out


def test_there_is_a_row_for_each_size_that_divides_the_heads(capsys, tmp_path):
    assert main(["estimate", save(tmp_path, "llama", TINY | {"num_key_value_heads": 4})]) == 0
    assert re.findall(r"3, tensors over (\d)", capsys.readouterr().out) == ["2", "4"]


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [
        ("llama", TINY, "num_key_value_heads is 2. Use one of [1, 2]"),
        ("gpt2", {"n_layer": 1}, "has no plan"),
    ],
)
def test_what_initialize_would_refuse_is_told(capsys, tmp_path, family, shape, message):
    command = ["estimate", save(tmp_path, family, shape), "--config", json.dumps(split_over(4))]
    assert main(command) == 0
    assert message in capsys.readouterr().out
    assert main([*command, "--device-gb", "80"]) == 1
    assert message in capsys.readouterr().err


def test_a_group_counts_as_one_batch(capsys):
    own = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 2} | split_over(4)
    assert main(["estimate", "7B", "--config", json.dumps(own), "--device-gb", "80"]) == 0
    said = capsys.readouterr().out
    assert "micro-batches a step: 4\n" in said and '"autotp_size": 4' in said
    assert main(["check", json.dumps(own), "--ranks", "8"]) == 0
    said = capsys.readouterr().out
    assert re.search(r"gradient_accumulation_steps +4\n", said) and "works on 2 at once\n" in said
    assert main(["check", json.dumps(own), "--ranks", "8", "--ranks-per-node", "2"]) == 0
    assert "use at most 2, a node's ranks" in capsys.readouterr().out


@pytest.mark.parametrize(("total", "size"), [(4, "4"), (8, "2"), (3, None), (24, None)])
@pytest.mark.parametrize("command", ["estimate 7B --nodes 2 --device-gb 80 --config", "check"])
def test_a_batch_below_the_least_is_told_the_size_that_keeps_it(capsys, command, total, size):
    flags = ["--ranks", "16"] * (command == "check")
    assert main([*command.split(), json.dumps({"train_batch_size": total}), *flags]) == 1
    assert re.findall(r'"autotp_size": (\d)', capsys.readouterr().err) == [size] * bool(size)
