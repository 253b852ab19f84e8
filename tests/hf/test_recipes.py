"""The files and commands of docs/recipes.md, as they are written there, with their sizes shrunk."""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.request import Request, urlopen

import pytest
import torch
import torch.distributed as dist
import transformers
from hf_runs import VOCABULARY, start_afresh
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from zeropp.engine import DeepSpeedEngine
from zeropp.sequence.tiles.forward import Forward

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "recipes.md").read_text()
FILES = dict(re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
LINES = re.sub(r" \\\n +", " ", PAGE).splitlines()
SMALLER = {
    '"tile_tokens": 4096': '"tile_tokens": 96',
    '"sequence_parallel_size": 4': '"sequence_parallel_size": 2',
    '"gradient_accumulation_steps": 4': '"gradient_accumulation_steps": 2',
    '"autoep_size": 16': '"autoep_size": 2',
}
DENSE, LARGE, MIXTURE = "Qwen/Qwen3-8B", "Qwen/Qwen3-32B", "Qwen/Qwen3-30B-A3B"
TEXT = "to be or not to be, that is the question " * 25
TINY = "--length 64 --learning_rate 1e-2"


@pytest.fixture(scope="module")
def home(tmp_path_factory, pretrained):
    """A folder with the page's files, its data, and tiny models under its models' names."""
    home = tmp_path_factory.mktemp("recipes")
    for name, text in FILES.items():
        for size, smaller in SMALLER.items():
            text = text.replace(size, smaller)
        (home / name).write_text(text)
    (home / "text.txt").write_text(TEXT)
    tasks = [{"prompt": TEXT[:length], "answer": "x"} for length in range(1, 25)]
    (home / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    sizes |= {"vocab_size": len(VOCABULARY), "eos_token_id": 0, "initializer_range": 0.05}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    dense, mixture = (
        transformers.Qwen3Config(**sizes),
        transformers.Qwen3MoeConfig(**sizes | experts),
    )
    for name, config in {DENSE: dense, LARGE: dense, MIXTURE: mixture}.items():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(home / name)
        AutoTokenizer.from_pretrained(pretrained).save_pretrained(home / name)
    return home


def command(ending):
    """The words of the page's one command that ends so."""
    (line,) = [line for line in LINES if line.endswith(ending)]
    return shlex.split(line)


def run_script(folder, words, preempted_at=None):
    """On a rank, do what the launcher's child would. Returns its output and last step's figures.

    The last rank gets SIGTERM in the step `preempted_at`.
    """
    start_afresh()
    report, step = {}, DeepSpeedEngine._step

    def watched_step(engine, *args, **kwargs):
        if engine.global_steps == preempted_at and dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)
        step(engine, *args, **kwargs)
        report.update(engine.stats(), steps=engine.global_steps)
        offloader = engine._manager.offloader
        report["offloaded"] = bool(offloader and offloader.arena.nbytes)
        report["tiled"] = any(map(Forward.of, engine.module.modules()))

    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(mock.patch.object(DeepSpeedEngine, "_step", watched_step))
        # As on a GPU, so that offload to the host moves something.
        stack.enter_context(mock.patch("zeropp.plan.policy.has_own_memory", lambda device: True))
        local_rank = f"--local_rank={dist.get_rank()}"
        stack.enter_context(mock.patch.object(sys, "argv", [words[0], local_rank, *words[1:]]))
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        os.chdir(folder)
        runpy.run_path(words[0], run_name="__main__")
    return SimpleNamespace(printed=output.getvalue(), **report)


def launch(ranks, home, ending, more, **options):
    """Run a command of the page's, with `more` flags. Returns rank 0's report, and `out`."""
    words = command(ending)
    assert words[:2] == ["zeropp", "launch"]
    script = next(index for index, word in enumerate(words) if word.endswith(".py"))
    words, on_two_nodes = [*words[script:], *shlex.split(more)], "--hostfile" in words
    if words[0] == "train.py" and not torch.cuda.is_available():
        words += ["--use_cpu"]  # or Trainer refuses bf16
    if on_two_nodes:  # each rank plays one
        config = json.loads((home / dict(pairwise(words))["--deepspeed"]).read_text())
        config["zeropp"] = config.get("zeropp", {}) | {"ranks_per_node": 1}
        (home / "on_two_nodes.json").write_text(json.dumps(config))
        words += ["--deepspeed", "on_two_nodes.json"]
    report = ranks.run(run_script, home, words, **options)[0]
    if (home / "out").exists():
        report.out = (home / "out").rename(home / f"out{len([*home.iterdir()])}")
    return report


def printed(run, name):
    return [float(value) for value in re.findall(rf"\b{name}[': ]+([\d.]+)", run.printed)]


def load(folder, **options):
    start_afresh()
    options |= {"dtype": torch.float32, "output_loading_info": True}
    model, problems = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(problems.values())
    return model


@torch.no_grad()
def loss_of(model):
    tokens = torch.tensor([[VOCABULARY.index(letter) for letter in TEXT[:64]]])
    return model.train()(input_ids=tokens, labels=tokens).loss.item()  # 4 bits repack in eval mode


def check_learnt(start, trained):
    assert loss_of(trained) < 0.7 * loss_of(start)


def gap(run, wanted, start):
    """How far apart two runs ended, as a share of how far the second one went."""
    a, b, c = (
        torch.nn.utils.parameters_to_vector(load(folder).parameters()).detach()
        for folder in (run.out, wanted.out, start)
    )
    return ((a - b).norm() / (b - c).norm()).item()


def test_full_fine_tuning(pair, home):
    full = launch(pair, home, "--deepspeed stage3.json", TINY)
    check_learnt(load(home / DENSE), load(full.out))
    assert AutoTokenizer.from_pretrained(full.out)("to").input_ids == [20, 15]


@pytest.mark.parametrize("ending", ["--learning_rate 2e-4", "--nf4"], ids=["lora", "qlora"])
def test_lora(pair, home, ending):
    options = {}
    if ending == "--nf4":
        pytest.importorskip("bitsandbytes")
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options = {"quantization_config": nf4, "device_map": "cpu"}
    run = launch(pair, home, ending, f"{TINY} --num_train_epochs 2")
    adapted = PeftModel.from_pretrained(load(home / LARGE, **options), run.out)
    check_learnt(load(home / LARGE), adapted)
    assert not (run.out / "model.safetensors").exists()


def test_long_sequences(pair, home):
    more = f"{TINY} --length 256"
    plain = launch(pair, home, "--deepspeed stage3.json", more)
    long, longer = (
        launch(pair, home, f"{n}.json --length 32768", more) for n in ("long", "longer")
    )
    assert not plain.offloaded and not plain.tiled
    for run in (long, longer):
        assert run.offloaded and run.tiled and run.steps == plain.steps
        assert gap(run, plain, home / DENSE) < 0.1
    assert longer.bytes_inside_node > 1.5 * long.bytes_inside_node


def test_a_mixture_of_experts(pair, home):
    """In bf16, rounding soon routes some token otherwise, so only the first steps compare."""
    logged = f"{TINY} --logging_steps 1"
    run = launch(pair, home, "--length 4096", logged)
    plain = launch(pair, home, "--length 4096", f"{logged} --deepspeed stage3.json --max_steps 1")
    assert run.token_bytes_across_nodes > 0
    check_learnt(load(home / MIXTURE), load(run.out))
    for name in ("loss", "grad_norm"):
        assert printed(run, name)[0] == pytest.approx(printed(plain, name)[0], rel=0.01)


def test_two_nodes_on_a_slow_link(pair, home):
    tiny = f"{TINY} --length 32 --max_steps 6"
    slow, slower = (f"{name}.json --gradient_accumulation_steps 4" for name in ("slow", "slower"))
    exact = launch(pair, home, slow, f"{tiny} --deepspeed stage3.json")
    coded, local = launch(pair, home, slow, tiny), launch(pair, home, slower, tiny)
    for run in (coded, local):
        check_learnt(load(home / DENSE), load(run.out))
    sent = [run.bytes_across_nodes for run in (exact, coded, local)]
    assert sent[0] > 8 * sent[1] and sent[1] > 5 * sent[2] > 0


def test_preemptible_machines(pair, alone, home):
    def run(ranks, folder, **options):
        more = f"{TINY} --steps 6 --batch 4 --checkpoints {folder}"
        return launch(ranks, home, "--checkpoints run", more, **options)

    unbroken, stopped = run(pair, "unbroken"), run(pair, "run", preempted_at=2)
    assert (unbroken.steps, stopped.steps) == (6, 3) and not hasattr(stopped, "out")
    assert (home / "run/latest").read_text() == "global_step3"
    check_learnt(load(home / DENSE), load(unbroken.out))
    # A run that began again would get the signal too, and stop.
    assert gap(run(pair, "run", preempted_at=0), unbroken, home / DENSE) == 0
    assert gap(run(alone, "run", preempted_at=0), unbroken, home / DENSE) < 0.1


@pytest.fixture
def server(home):
    """The page's `vllm serve` on a free port of loopback, and its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = command("--port 8000")
    program = words.index("vllm")
    env = os.environ | dict(word.split("=") for word in words[:program])
    env |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    start = [sys.executable, Path(__file__).with_name("inference_server.py")]
    small = ["--port", str(port)]
    if vllm := os.environ.get("ZEROPP_VLLM"):
        start, small = [vllm], [*small, "--enforce-eager", "--kv-cache-memory-bytes", "50000000"]
    words = [*start, *words[program + 1 :], *small]
    with subprocess.Popen(words, cwd=home, env=env, start_new_session=True) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            while not answers(f"{url}/health"):
                assert process.poll() is None, "the server has ended"
                time.sleep(0.2)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def answers(url):
    with contextlib.suppress(OSError), urlopen(url):
        return True
    return False


@torch.no_grad()
def error_in_chances(model, prompt, answer):
    """The most by which the server's log-probabilities of its answer differ from `model`'s."""
    tokens = torch.tensor(answer["token_ids"])
    logits = model(torch.tensor([prompt + answer["token_ids"]])).logits[0, len(prompt) - 1 : -1]
    chances = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
    return (chances - torch.tensor(answer["logprobs"]["token_logprobs"])).abs().max().item()


def test_grpo_with_an_inference_server(pair, home, server):
    more = f"--server {server} --length 8 --steps 8 --learning_rate 3e-3"
    run = launch(pair, home, "--server http://127.0.0.1:8000", more)
    rewards = printed(run, "reward")
    assert len(rewards) == 8 and sum(rewards[-2:]) / 2 > sum(rewards[:2]) / 2 + 0.2

    prompt = [20, 15]
    body = {"prompt": prompt, "n": 4, "max_tokens": 8, "logprobs": 0, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    with urlopen(Request(f"{server}/v1/completions", json.dumps(body).encode(), headers)) as reply:
        choices = json.load(reply)["choices"]
    trained, first = (
        max(error_in_chances(model, prompt, choice) for choice in choices)
        for model in (load(run.out), load(home / DENSE))
    )
    assert trained < 0.05 and first > 1


@pytest.mark.parametrize(
    ("name", "saved"),
    [("accelerate_loop", "latest"), ("trainer_lora", "adapter_model.safetensors")],
)
def test_the_small_examples_learn_and_save(pair, pretrained, tmp_path, name, saved):
    """test_hf_launch.py runs the third."""
    words = [str(DOCS / f"examples/{name}.py"), "--model", str(pretrained)]
    losses = printed(pair.run(run_script, tmp_path, words)[0], "loss")
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert (tmp_path / "output" / name / saved).exists()
