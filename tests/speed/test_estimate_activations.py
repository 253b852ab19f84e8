"""`zeropp estimate` works out activations, and recommends the ways to shrink them in order."""

import contextlib
import itertools
import json
import re

import pytest
import torch
from ranks import Log

from zeropp.cli.main import main
from zeropp.config import load_config
from zeropp.estimate.activations import Batch, Way, guess, ladder
from zeropp.estimate.architectures import build_without_weights
from zeropp.estimate.tracing import trace
from zeropp.plan.policy import Place
from zeropp.sequence.tiles.models import set_tile_tokens
from zeropp.training.activations import Offloader

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 3, "vocab_size": 1000}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
FAMILIES = {
    "llama": SMALL,
    "olmo2": SMALL | {"eos_token_id": 1},  # its norms follow the attention and the MLP
    "qwen3_moe": SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
}
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}


def save(folder, family, settings):
    pytest.importorskip("transformers")
    (folder / "config.json").write_text(json.dumps({"model_type": family} | settings))
    return str(folder)


def measured_peak(folder, batch, way):
    """The most that torch's CPU allocator has handed out in a real forward and backward."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).train()
    if way.recompute:
        model.activation_checkpointing_enable()
    set_tile_tokens(model, way.tile_tokens)
    offloader, tokens = (
        Offloader(torch.device("cpu"), Place("cpu", True)),
        torch.randint(999, batch),
    )

    def step():
        with offloader.hooks() if way.offload != "none" else contextlib.nullcontext():
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()

    step()  # makes the gradients, and the room for what is offloaded
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


@pytest.mark.every_case
@pytest.mark.parametrize("batch", [Batch(2, 256), Batch(1, 1024)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample
def test_activations_are_within_15_percent_of_the_measured_peak(tmp_path, family, batch):
    folder, ratios = save(tmp_path, family, FAMILIES[family]), {}
    for way in [Way(), Way(True), Way(True, 256), Way(True, 256, "cpu")]:
        estimated = trace(build_without_weights(folder), batch, way).device
        ratios[way.name] = round(estimated / measured_peak(folder, batch, way), 3)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.15)


@pytest.mark.parametrize("family", ["gemma2", "mistral"], ids=["eager", "sdpa with a window"])
def test_so_they_are_where_attention_makes_matrices_of_tokens(tmp_path, family):
    settings = SMALL | {"num_hidden_layers": 2, "vocab_size": 1000, "sliding_window": 64}
    folder, batch, way = save(tmp_path, family, settings), Batch(1, 1024), Way(True, 128)
    estimated = trace(build_without_weights(folder), batch, way).device
    assert estimated == pytest.approx(measured_peak(folder, batch, way), rel=0.15)


def test_the_output_names_the_attention_and_the_way_to_a_smaller_one(capsys, tmp_path):
    folder = save(tmp_path, "gemma2", SMALL | {"num_hidden_layers": 1})
    flags = f"estimate {folder} --ranks-per-node 1 --device-gb 8 --sequence-length 32k".split()
    assert main(flags) == 1
    said = capsys.readouterr().out
    assert "with eager attention, its default" in said and "use flash attention" in said
    assert main([*flags, "--attention", "flash_attention_2"]) == 0
    assert "with flash attention\n" in capsys.readouterr().out


def test_a_count_is_guessed_as_llama_is_traced(tmp_path):
    folder, batch = save(tmp_path, "llama", LLAMA_8B), Batch(1, 64_000)
    for way in ladder(Way(), on_nvme=False):
        traced = trace(build_without_weights(folder, torch.bfloat16), batch, way)
        assert guess(8.03e9, 2, batch, way) == pytest.approx(tuple(traced), rel=0.15), way


def advise(capsys, folder, model, flags):
    path = folder / "written.json"
    assert main(["estimate", model, *flags.split(), "--write", str(path)]) == 0
    said = capsys.readouterr().out
    return re.search("Recommended: (.*)", said)[1], load_config(path, 8), said


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--sequence-length 1k", "all kept"),
        ("--sequence-length 16,000", "recompute"),
        ("--sequence-length 16,000 --micro-batch-size 4", "recompute, tiles"),
        ("--sequence-length 256k", "recompute, tiles, offload"),
        ("--sequence-length 256k --host-gb 99 --nvme-path /n", "recompute, tiles, offload to NVMe"),
        ("--sequence-length 1M", "recompute, tiles, offload, sequence parallelism over 2"),
        ("--sequence-length 256k --host-gb 9", "recompute, tiles, sequence parallelism over 2"),
    ],
)
def test_each_way_is_recommended_only_when_those_before_it_fall_short(
    capsys, tmp_path, flags, expected
):
    name, config, said = advise(capsys, tmp_path, "8B", f"--device-gb 80 {flags}")
    assert name.partition("; ")[2] == expected
    assert ("activation_checkpointing_enable" in said) == ("recompute" in expected)
    assert bool(config.zeropp.tile_tokens) == ("tiles" in expected)
    place = "nvme" if "NVMe" in expected else "cpu" if "offload" in expected else "none"
    assert config.zeropp.offload_activations.device == place
    assert config.sequence_parallel_size == (2 if "over 2" in expected else 1)
    assert config.train_batch_size == 8 * (4 if "size 4" in flags else 1)


@pytest.mark.parametrize(
    ("own", "flags", "sizes"),
    [
        ({"train_batch_size": 64}, "", (64, 8, 1)),
        ({"train_batch_size": 64}, "--micro-batch-size 2", (64, 2, 4)),
        (
            {"train_batch_size": 64, "gradient_accumulation_steps": 2},
            "--micro-batch-size 1",
            (16, 1, 2),
        ),
        ({"train_batch_size": 8, "sequence_parallel_size": 2}, "--micro-batch-size 1", (8, 1, 2)),
    ],
)
def test_the_batch_sizes_and_the_settings_of_a_config_are_kept(capsys, tmp_path, own, flags, sizes):
    own = own | {"zeropp": {"tile_tokens": 512}}
    flags += f" --device-gb 80 --sequence-length 2k --config {json.dumps(own).replace(' ', '')}"
    _, config, said = advise(capsys, tmp_path, "1B", flags)
    micro, steps = config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps
    assert (config.train_batch_size, micro, steps) == sizes and f"for {micro} x 2,048" in said
    assert config.zeropp.tile_tokens == 512


def test_a_longer_sequence_computes_for_longer_than_its_tokens_alone(capsys):
    def seconds(length):
        flags = f"7B --nodes 2 --device-gb 80 --activations-gb 9 --sequence-length {length}"
        main(["estimate", *flags.split()])
        return float(re.search(r"computes for (\S+) s", capsys.readouterr().out)[1])

    assert 10 < seconds("32k") / seconds("4k") < 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sequence-length 0", "must be from 1 to"),
        ("--micro-batch-size 2", "needs --sequence-length"),
        ("--attention sdpa", "needs --sequence-length"),
        ("--sequence-length 9 --micro-batch-size 0", "must be above 0"),
    ],
)
def test_bad_arguments_are_explained(capsys, flags, message):
    assert main(["estimate", "7B", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_group_is_no_larger_than_the_heads_allow(capsys, tmp_path):
    flags = ["estimate", save(tmp_path, "llama", SMALL), "--device-gb", "1", "--sequence-length"]
    assert main([*flags, "1M"]) == 0
    assert "sequence parallelism over 4\n" in capsys.readouterr().out
    assert main([*flags, "2M"]) == 1
    assert "shorten the micro-batch" in capsys.readouterr().out


def test_a_model_that_cannot_be_traced_is_guessed_and_says_why(capsys, tmp_path):
    folder = save(tmp_path, "bert", {"num_hidden_layers": 1})
    with Log() as log:
        assert main(["estimate", folder, "--sequence-length", "1000"]) == 0
    assert "guessed for a Llama" in capsys.readouterr().out and "(512)" in log.text
