"""The estimate against what real engines hold and send."""

import json
import re
import subprocess
import sys
import tempfile

import oracle
import pytest
import torch
from engine.staging import separate_host_memory
from oracle import LOCO, config, estimate

from zeropp.cli.main import main
from zeropp.config import load_config
from zeropp.runtime.zero import stage3, stage_1_and_2

BF16 = {"bf16": {"enabled": True}}
CPU = {"device": "cpu"}
QWZ = {"zero_quantized_weights": True}
HPZ = {"zero_hpz_partition_size": 2}
NVME = {"device": "nvme", "nvme_path": tempfile.gettempdir()}
NARROW = {"enabled": True, "bf16_master_weights_and_grads": True}
DELTAS = {"weight_delta_bits": 4}
LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}


def model():
    stack = oracle.Stack(depth=3, block=lambda: oracle.Block(hidden=1000))
    stack.blocks[1].up.requires_grad_(False)
    return stack


def two_nodes(stage, accumulation=1, zero=None, ours=None, **top):
    return config(
        stage, accumulation, zero=zero, zeropp={"ranks_per_node": 2, **(ours or {})}, **top
    )


SETTINGS = {
    "stage 0": two_nodes(0, 2),
    "stage 1": two_nodes(1, 2, **BF16),
    "stage 2": two_nodes(2, 2, communication_data_type="bf16"),
    "stage 3": two_nodes(3, 2, **BF16),
    "offload optimizer": two_nodes(2, zero={"offload_optimizer": CPU}, **BF16),
    "offload both": two_nodes(3, zero={"offload_optimizer": CPU, "offload_param": CPU}),
    "NVMe": two_nodes(3, zero={"offload_optimizer": NVME, "offload_param": NVME}, **BF16),
    "hybrid": two_nodes(3, 2, ours={"shard_size": "node"}, **BF16),
    "local steps": two_nodes(2, ours={"local_steps": {"every": 1, "delay": 0}}),
    "smallest": two_nodes(3, 2, ours={"optimizer_state_bits": 8}, bf16=NARROW),
    "bf16 state": two_nodes(2, bf16={"enabled": True, "bf16_optimizer_states": True}),
    "LoCo on both hops": two_nodes(2, zero=LOCO, ours=DELTAS | {"intra_node_bits": 4}),
    "8-bit weights": two_nodes(3, zero=QWZ | {"zero_quantized_nontrainable_weights": True}),
    "ZeRO++": two_nodes(3, 2, LOCO | QWZ | HPZ, **BF16),
    "cross once": two_nodes(3, 2, LOCO, DELTAS | {"cross_node_every": "step", "gradient_bits": 2}),
}


def second_step(settings, optimizer=oracle.adamw):
    with separate_host_memory():
        engine = oracle.start(model, settings, optimizer)
    oracle.advance(engine, range(1))
    before = engine.stats()
    oracle.advance(engine, range(1, 2))
    after = engine.stats()
    del after["memory"]["buffers"]
    sent = [after[key] - before[key] for key in ("bytes_inside_node", "bytes_across_nodes")]
    return after["memory"], sent


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_the_estimate_is_what_an_engine_holds_and_sends(ranks, name):
    found = estimate(model(), SETTINGS[name], nodes=2, ranks_per_node=2)
    for memory, sent in ranks.run(4, second_step, SETTINGS[name]):
        assert found.memory == pytest.approx(memory, rel=0.01)
        assert [found.bytes_inside_node, found.bytes_across_nodes] == pytest.approx(sent, rel=0.01)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "Lion"},
        {"type": "AdamW", "params": {"amsgrad": True}},
        {"type": "SGD", "params": {"lr": 0.1}},
    ],
    ids=str,
)
@pytest.mark.slow
def test_it_counts_the_state_of_the_configs_optimizer(ranks, block):
    settings = SETTINGS["stage 3"] | {"optimizer": block}
    found = estimate(model(), settings, 2, 2, optimizer=block["type"])
    results = ranks.run(4, second_step, settings, oracle.configured)
    most = max(memory["optimizer"] for memory, _ in results)
    # An optimizer with no kernel keeps nothing for the padding between parameters.
    assert most <= found.memory["optimizer"] <= 1.05 * most


def eight_bit_adam(model):
    return pytest.importorskip("bitsandbytes.optim").AdamW8bit(model.parameters())


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("Muon", "stage 3"),
        ("Muon", "offload optimizer"),
        ("Lamb", "ZeRO++"),
        ("Adafactor", "stage 0"),
        ("Adafactor", "stage 2"),
        ("Adam8bit", "stage 1"),
    ],
)
@pytest.mark.slow
def test_with_owners_it_is_the_most_held_and_the_mean_sent(ranks, name, setting):
    settings, optimizer = SETTINGS[setting] | {"optimizer": {"type": name}}, oracle.configured
    if name == "Adam8bit":
        pytest.importorskip("bitsandbytes")
        settings, optimizer = SETTINGS[setting], eight_bit_adam
    found = estimate(model(), settings, 2, 2, optimizer=name)
    held, sent = zip(*ranks.run(4, second_step, settings, optimizer))
    most = {kind: max(memory[kind] for memory in held) for kind in held[0]}
    assert found.memory == pytest.approx(most, rel=0.01, abs=2100)  # steps, and two tables of codes
    means = [sum(each) / 4 for each in zip(*sent)]
    assert [found.bytes_inside_node, found.bytes_across_nodes] == pytest.approx(means, rel=0.01)


@pytest.mark.parametrize(("stage", "held"), [(2, 10_240), (3, 2_560)])
def test_packed_weights_count_whole_below_stage_3(stage, held):
    settings, quantized = two_nodes(stage, **BF16), model()
    codes = torch.zeros(10_240, dtype=torch.uint8)
    quantized.blocks[0].codes = torch.nn.Parameter(codes, requires_grad=False)
    plain, found = (estimate(each, settings, 2, 2) for each in (model(), quantized))
    assert found.memory == plain.memory | {"weights": plain.memory["weights"] + held}


def table(capsys, *args):
    assert main(["estimate", *map(str, args)]) == 0
    title, rows, *_ = capsys.readouterr().out.split("\n\n")
    header, *cells = (re.split(r"\s{3,}", row) for row in rows.splitlines())
    return title, {row[0]: dict(zip(header, row, strict=True)) for row in cells}


def test_a_parameter_count_gives_the_textbook_figures(capsys):
    title, rows = table(capsys, "8B", "--nodes", 2, "--ranks-per-node", 4, "--link-gbps", 8)
    assert title.startswith("8,000,000,000 parameters")
    assert rows["stage 0"]["device"] == "144.0 GB"  # 2 + 4 + 4 + 8 bytes a parameter
    assert rows["stage 2"]["device"] == "32.0 GB"
    assert rows["stage 3"]["device"] == rows["3, offload both"]["host"] == "18.0 GB"
    assert rows["3, both on NVMe"]["NVMe"] == "18.0 GB"
    assert rows["3, 8-bit state, bf16 masters"]["device"] == "6.0 GB"
    assert rows["stage 2"]["across"] == "4.0 GB"  # an eighth of the weights and of the gradients
    assert rows["stage 2"]["link"] == "16 s"
    assert rows["2, LoCo"]["errors"] == "1.0 GB"


@pytest.mark.slow
def test_a_hugging_face_config_is_planned_without_its_weights(capsys, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    own = tmp_path / "ds.json"
    own.write_text(json.dumps({"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}}))
    title, rows = table(capsys, tmp_path, "--nodes", 64, "--config", own)
    assert title.startswith("68,976,648,192 parameters")
    assert rows["stage 3"]["device"] == rows[str(own)]["device"] == "2.4 GB"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["seven"], "neither a parameter count"),
        (["0"], "from 1 to 1e15"),
        (["1e999"], "from 1 to 1e15"),
        (["7B", "--nodes", "0"], "--nodes must be above 0"),
        (["7B", "--link-gbps", "nan"], "--link-gbps must be above 0"),
        (["7B", "--config", "missing.json"], "cannot be read"),
        ([__file__], "parameter count"),
        (
            ["7B", "--config", '{"zero_optimisation": {"stage": 3}}', "--dtype", "fp16"],
            "Did you mean",
        ),
        (["7B", "--device-gb", "80", "--config", '{"train_batch_size": 12}'], "on 8 ranks"),
        (["7B", "--adapters", "few"], "such as 40M"),
        (["7B", "--write", "ds.json"], "--write needs --device-gb"),
        (["7B", "--device-gb", "8", "--activations-gb", "9"], "less than --device-gb"),
        (["7B", "--device-gb", "80", "--write", __file__], "File exists"),
    ],
)
def test_bad_arguments_are_explained(capsys, args, message):
    assert main(["estimate", *args]) == 1
    assert message in capsys.readouterr().err


def test_a_count_needs_no_torch(tmp_path):
    (tmp_path / "ds.json").write_text('{"optimizer": {"type": "Muon"}, "fp16": {"enabled": true}}')
    arguments = ["estimate", "7B", "--device-gb", "80", "--config", str(tmp_path / "ds.json")]
    script = f"from zeropp.cli.main import *; sys.exit(main({arguments}) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("1B --device-gb 80", "stage 1"),
        ("30B --device-gb 80 --activations-gb 1", "stage 3"),
        ("3B --ranks-per-node 1 --device-gb 24 --host-gb 128", "stage 2, optimizer on the host"),
        ("13B --ranks-per-node 1 --device-gb 24", "stage 3, optimizer and weights on the host"),
        (
            "13B --ranks-per-node 1 --device-gb 24 --host-gb 64 --nvme-path /nvme",
            "stage 3, optimizer and weights on NVMe",
        ),
        ("7B --ranks-per-node 1 --device-gb 24 --adapters 40M", "stage 1"),
        ("20B --nodes 4 --device-gb 80 --link-gbps 800 --activations-gb 45", "stage 3, hpZ"),
        ("7B --nodes 2 --device-gb 80 --link-gbps 25 --step-seconds 2", "stage 2, LoCo, deltas"),
        ("7B --nodes 2 --device-gb 80 --link-gbps 1 --step-seconds 5", "stage 2, local steps"),
        ("7B --nodes 4 --device-gb 80 --link-gbps 1 --step-seconds 5", "stage 2, LoCo, deltas"),
    ],
)
def test_the_least_intrusive_settings_that_fit_are_written(capsys, tmp_path, flags, expected):
    path = tmp_path / "ds.json"
    assert main(["estimate", *flags.split(), "--write", str(path)]) == 0
    said = capsys.readouterr().out
    assert f"Recommended: {expected}\n" in said
    assert ("It is exact" in said) != ("LoCo" in expected or "local" in expected)
    stage = load_config(path, 8).zero_optimization.stage
    assert expected.startswith(f"stage {stage}")


def test_the_written_config_keeps_the_users_other_keys(capsys, tmp_path):
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True, "offload_param": CPU}
    own = {"train_batch_size": "auto", "optimizer": {"type": "Lion"}, "zero_optimization": zero}
    own |= BF16
    flags = ["--config", json.dumps(own), "--write", str(tmp_path / "new.json")]
    assert main(["estimate", "1B", "--device-gb", "80", *flags]) == 0
    del zero["offload_param"]
    zero["stage"] = 1
    assert json.loads((tmp_path / "new.json").read_text()) == own


@pytest.mark.parametrize(
    ("own", "flags", "expected"),
    [
        ({"gradient_accumulation_steps": 8} | BF16, "", "Recommended: stage 2\n"),
        ({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 1}, "", "a step: 8\n"),
        ({"train_micro_batch_size_per_gpu": 2}, "--micro-batches 8", '_steps": 8'),
        ({"fp16": {"enabled": True, "loss_scale": 8}}, "", '"loss_scale": 8'),
        ({"zeropp": {"timeout_seconds": 9, "shard_size": 2}}, "", '"timeout_seconds": 9'),
        ({"zeropp": {"shard_size": 2}}, "", "leaves out your config's shard_size"),
        ({"bf16": NARROW}, "--nodes 2 --link-gbps 0.1", "Recommended: stage 2, LoCo, deltas"),
        ({}, "--optimizer muon --nvme-path /nvme", "--nvme-path is not used"),
        ({"bfloat16": {"enabled": True}}, "", '"bf16": {'),
        ({"train_batch_size": None}, "", '"train_micro_batch_size_per_gpu": 1'),
        ({"optimizer": {"type": "SGD"}}, "", "sets zero_allow_untested_optimizer to true"),
        ({}, "--ranks-per-node 1", "sets zero_force_ds_cpu_optimizer to false"),
        ({"zeropp": {"shard_size": 8}}, "--ranks-per-node 6", "has no row, since it cannot run"),
        (
            {"zero_optimization": {"offload_optimizer": NVME | {"buffer_count": 7}}},
            "--ranks-per-node 1 --host-gb 8",
            '"buffer_count": 7',
        ),
        (
            {"optimizer": {"type": "Muon"}},
            "--ranks-per-node 1 --host-gb 8 --activations-gb 40 --adapters 9M --nvme-path /nvme",
            "Recommended: stage 3, optimizer on the host, weights on NVMe",
        ),
    ],
)
def test_advice_builds_on_the_users_config(capsys, own, flags, expected):
    arguments = ["7B", "--device-gb", "48GB", "--config", json.dumps(own), *flags.split()]
    assert main(["estimate", *arguments]) == 0
    assert expected in capsys.readouterr().out


def test_the_host_needs_room_for_page_locked_buffers_as_torch_rounds_them():
    layer = torch.nn.Linear(2**20 + 2**10, 1, bias=False, device="meta")
    pinned, pageable = (
        estimate(layer, config(2, zero={"offload_optimizer": CPU | {"pin_memory": on}}), 1, 1)
        for on in (True, False)
    )
    assert pageable.peak_on_host == pageable.offloaded == pinned.offloaded
    assert pinned.peak_on_host - pinned.offloaded == 2 * 4 * (2**20 - 2**10)  # masters, gradients


def test_nothing_is_written_if_nothing_fits(capsys, tmp_path):
    flags = ["--device-gb", "24", "--host-gb", "64", "--write", str(tmp_path / "ds.json")]
    assert main(["estimate", "70B", *flags]) == 1
    assert "Nothing fits: give --nvme-path" in capsys.readouterr().out
    assert not any(tmp_path.iterdir())


def layers(count):
    """2**30 parameters in all."""
    sizes = [2**30 // count] * count
    return torch.nn.Sequential(*(torch.nn.Linear(n, 1, bias=False, device="meta") for n in sizes))


def gibibytes(capsys):
    rows = re.findall(r"([\d.]+) GiB \| +([\d.]+) GiB \| (.+)", capsys.readouterr().out)
    return {offloaded: (float(host), float(device)) for host, device, offloaded in rows}


def test_deepspeeds_functions_print_a_row_for_each_offload_choice(capsys):
    stage3.estimate_zero3_model_states_mem_needs_all_cold(2**30, 2**24, 4, 2, 1.0)
    cold = gibibytes(capsys)
    in_flight = 3 * 4 / 64
    assert cold["none"] == pytest.approx((0, 18 / 8 + in_flight), abs=0.01)
    assert cold["offload_optimizer, offload_param"] == pytest.approx((9, in_flight), abs=0.01)
    stage3.estimate_zero3_model_states_mem_needs_all_live(layers(64), 4, 2, 1.0)
    assert gibibytes(capsys) == cold

    stage_1_and_2.estimate_zero2_model_states_mem_needs_all_cold(2**30, 8)
    cold = gibibytes(capsys)
    assert list(cold) == ["offload_optimizer", "none"]
    assert cold["offload_optimizer"][0] == pytest.approx(1.5 * 18, abs=0.01)
    stage_1_and_2.estimate_zero2_model_states_mem_needs_all_live(layers(18), 8)
    assert gibibytes(capsys) == cold
