"""What `zeropp estimate` writes runs, for drawn models, optimizers, configs and machines.

ZEROPP_CASES sets how many are drawn. Without it, only one case of each recommendation trains.
"""

import json
import math
import os
import random
import re

import oracle
import pytest
import torch

import zeropp
from zeropp.cli.main import main
from zeropp.config import load_config
from zeropp.config.params import OPTIMIZERS
from zeropp.errors import ZeroppError
from zeropp.estimate import optimizers
from zeropp.optim.combined import parts_of
from zeropp.optim.factory import build_optimizer, check_optimizer
from zeropp.plan.optimizers import check_settings

CASES = int(os.environ.get("ZEROPP_CASES", "80"))
BLOCKS = [{"type": name, "params": {}} for name in OPTIMIZERS] + [
    {"type": "AdamW", "params": {"amsgrad": True}},
    {"type": "Adam", "params": {"torch_adam": True}},
    {"type": "Muon", "params": {"amsgrad": True}},
    {"type": "Adagrad", "params": {"lr_decay": 0.1}},
    {"type": "Adagrad", "params": {"initial_accumulator_value": 0.1}},
    {"type": "SGD", "params": {"momentum": 0.9}},
    {"type": "RMSprop", "params": {"momentum": 0.9, "centered": True}},
]
PASSED = {"AdamW": oracle.adamw, "SGD": oracle.sgd, "Adafactor": oracle.adafactor}  # by the script
MACHINES = [(1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (2, 2), (2, 2), (2, 2)]
HUGGING_FACE = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 8, "vocab_size": 17}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
OWN_SETTINGS = [
    {"train_batch_size": 4},
    {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 1},
    {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
    {"bf16": {"enabled": True}, "fp16": {"enabled": False}},
    {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}, "fp16": {"enabled": False}},
    {"fp16": {"enabled": True, "loss_scale": 8}, "bf16": {"enabled": False}},
    {"zeropp": {"optimizer_state_bits": 8}},
    {"zeropp": {"overlap_step": True}},
    {"zeropp": {"shard_size": 2, "local_steps": {}}},
    {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}},
    {"zero_optimization": {"stage": 2, "cpu_offload": True}},
    {"gradient_allreduce_op": "sum"},
]


def verdict(check):
    try:
        check()
    except ZeroppError as error:
        return type(error)
    return None


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_an_optimizer_is_known_by_its_name_as_initialize_knows_it_when_built(block):
    name, model = block["type"], oracle.Stack(depth=1)
    nvme = {"offload_optimizer": {"device": "nvme", "nvme_path": "."}}
    for consents in (False, True):
        settings = oracle.config(2, zero=nvme, zero_allow_untested_optimizer=consents)
        config = load_config(settings | {"optimizer": block}, 1)
        built, traits = (
            build_optimizer(config, model.parameters(), model),
            optimizers.traits(name, config),
        )
        expected = verdict(lambda: check_optimizer(config, built, from_client=False))  # noqa: B023
        assert verdict(lambda: check_settings(config, traits)) is expected  # noqa: B023
    if name not in ("Lamb", "Adafactor"):  # all of whose tensors have owners
        model(oracle.draw(model, 0, 0).cpu()).backward()
        (last := parts_of(built)[-1]).step()
        kept = [v for v in last.state[model.head.bias].values() if torch.is_tensor(v) and v.dim()]
        assert len(kept) == optimizers.elementwise_states(name, config)


def draw_case(seed, folder):
    """The command's arguments, the number of ranks, and the optimizer that the script passes."""
    draw = random.Random(seed)
    nodes, per_node = draw.choice(MACHINES)
    # Each rank that runs one of transformers' models spends seconds importing it.
    model = draw.choice([*HUGGING_FACE, *["7B"] * 8]) if nodes * per_node < 3 else "7B"
    own = {"zeropp": {"ranks_per_node": per_node}}  # the test's ranks are all on one host
    for each in draw.sample(OWN_SETTINGS, draw.randrange(3)):
        own |= each | {"zeropp": own["zeropp"] | each.get("zeropp", {})}
    flags = {"nodes": nodes, "ranks-per-node": per_node, "nvme-path": folder, "activations-gb": 0}
    passed = draw.choice([*PASSED, *[None] * 7])
    if passed:
        flags["optimizer"] = passed
    else:
        own["optimizer"] = draw.choice(draw.choice([BLOCKS[:4], BLOCKS]))
    billions = 7 if model == "7B" else 1e-4
    if model != "7B":
        (folder / "config.json").write_text(
            json.dumps(TINY | HUGGING_FACE[model] | {"model_type": model})
        )
    # In bytes a parameter. On 2 x 2 ranks, hpZ is the choice only near 6.
    flags["device-gb"] = billions * draw.choice([6, *[2 ** draw.uniform(-1, 4.5)] * 3])
    flags["host-gb"] = billions * draw.choice([0.5, 18, 100])
    flags["step-seconds"] = billions * 2 ** draw.uniform(-8, 4)
    flags |= draw.choice([{}, {}, {"micro-batches": 2}, {"dtype": "bf16"}, {"dtype": "fp32"}])
    flags |= {"adapters": round(billions * 1e7)} if draw.random() < 0.2 else {}
    flags |= {"config": json.dumps(own), "write": folder / "written.json"}
    words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
    return ["7B" if model == "7B" else str(folder), *words], nodes * per_node, passed


def train_as_advised(folder, passed):
    """A parameter count has no model to go with it, so a small one stands in."""
    torch.manual_seed(0)
    tokens = torch.randint(17, (2, 6)).to(oracle.device())
    if described := (folder / "config.json").exists():
        from transformers import AutoConfig, AutoModelForCausalLM

        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    else:
        model = oracle.Stack(block=lambda: oracle.Block(hidden=200))
    optimizer = PASSED[passed](model) if passed else None
    engine = zeropp.initialize(model=model, optimizer=optimizer, config=folder / "written.json")[0]
    before = oracle.weights(engine)
    for _ in range(3 * engine.gradient_accumulation_steps()):  # local steps exchange in the second
        engine.backward(loss := engine(tokens, labels=tokens).loss if described else engine(tokens))
        engine.step()
    after = oracle.weights(engine)
    assert math.isfinite(loss.item()) and engine.global_steps == 3
    assert any(not torch.equal(after[name], before[name]) for name in before)


@pytest.mark.slow
@pytest.mark.timeout(180 + 2 * CASES)
def test_what_is_written_runs(ranks, capsys, tmp_path):
    pytest.importorskip("transformers")
    written, trained, advice = [], [], ""
    for seed in range(CASES):
        (folder := tmp_path / str(seed)).mkdir()
        arguments, size, passed = draw_case(seed, folder)
        status, said = main(["estimate", *arguments]), capsys.readouterr()
        assert (status == 0) == (folder / "written.json").exists()
        if status:
            assert "Nothing fits" in said.out or "Nothing is recommended" in said.err, said.err
        else:
            recommended = re.search(r"Recommended: .*\n", said.out)[0]
            written.append((size, seed, passed, arguments))
            if "ZEROPP_CASES" in os.environ or recommended not in advice:
                trained.append(written[-1])
            advice += recommended
    print(
        len(trained),
        len(written),
        *sorted(set(advice.splitlines())),
        sep="\n",
    )
    for size, seed, passed, arguments in sorted(trained):
        results = ranks.attempt(size, train_as_advised, tmp_path / str(seed), passed)
        assert results == [None] * size, f"seed {seed}: {arguments}"
    # The draws must not pass by getting no advice, or only the plainest.
    assert len(written) > CASES / 2
    for kind in ("stage 1", "hpZ", "LoCo", "local steps", "weights on the host", "weights on NVMe"):
        assert kind in advice


@pytest.mark.slow
def test_weights_on_nvme_run_beside_an_optimizer_with_no_kernel(ranks, capsys, tmp_path):
    """Only a narrow range of hosts gets this advice, and the draws miss it."""
    machine = "--ranks-per-node 2 --device-gb 6 --activations-gb 0 --host-gb 110 --optimizer SGD"
    places = ["--nvme-path", str(tmp_path), "--write", str(tmp_path / "written.json")]
    assert main(["estimate", "7B", *machine.split(), *places]) == 0
    assert "Recommended: stage 3, optimizer on the host, weights on NVMe" in capsys.readouterr().out
    ranks.run(2, train_as_advised, tmp_path, "SGD")
