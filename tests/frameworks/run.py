"""Train, resume and export through each framework's own commands, on 2 ranks of this checkout.

    python tests/frameworks/run.py [FRAMEWORK ...] [--configs FOLDER] [--keep FOLDER]

Each framework gets an environment of its own, with the versions that it pins, under
~/.cache/zeropp-frameworks. What it exports must load in plain transformers and have learnt, and a
resumed run must export the same weights.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from recipes import FRAMEWORKS, Job
from tokenizers.pre_tokenizers import ByteLevel

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path.home() / ".cache/zeropp-frameworks"
CASES = {"stage-2": (2, False), "stage-3": (3, False), "stage-3-lora": (3, True)}
SAMPLES = [
    {"instruction": f"What is {n} and {n}?", "input": "", "output": f"The sum of them is {2 * n}."}
    for n in range(32)
]


def uv(*words):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *words], check=True)


def install(name, framework):
    """The words that precede its commands, and its variables."""
    home = CACHE / name
    uv("venv", "--allow-existing", home)
    (home / "left-out.txt").write_text("\n".join(framework.left_out))
    pins = "torch==2.13.0", "-r", PROJECT / "requirements.txt", *framework.requirements
    uv("pip", "install", "--exact", "--python", home, "--excludes", home / "left-out.txt", *pins)
    (packages,) = home.glob("lib/*/site-packages")
    files = {file: (packages / file).read_text() for file in framework.lifted}
    files = {file: text.replace(*framework.lifted[file]) for file, text in files.items()}
    for file, text in (files | framework.stand_ins).items():
        (path := packages / file).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link into uv's cache
        path.write_text(text)
    if framework.needs_cuda:
        return [PROJECT / "tests/cuda_lane/run", "--"], {"PYTHONPATH": str(packages)}
    return [], {"PYTHONPATH": str(PROJECT), "PATH": f"{home}/bin:{os.environ['PATH']}"}


def make_inputs(folder):
    """A tiny Qwen2 that reads bytes, and the samples."""
    marks = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: n for n, token in enumerate(marks + sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=marks)
    tokenizer.save_pretrained(folder / "model")
    config = transformers.Qwen2Config(
        vocab_size=288,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.Qwen2ForCausalLM(config).save_pretrained(folder / "model")
    (folder / "data.json").write_text(json.dumps(SAMPLES))


def judge(folder, inputs):
    """The loss on the answers, and the weights, in a process that has no zeropp."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.tensor(tokenizer([sample["output"] for sample in SAMPLES[5:]]).input_ids)
    with torch.no_grad():
        return model(tokens, labels=tokens).loss.item(), model.state_dict()


def call(framework, start, words, log):
    prefix, variables = start
    with log.open("w") as output:
        environment = os.environ | framework.environment | variables | {"OMP_NUM_THREADS": "1"}
        words = [*prefix, *words[1:]] if prefix else words
        how = {"env": environment, "stdout": output, "stderr": output, "cwd": log.parent}
        failed = subprocess.run(words, **how, timeout=600).returncode
    assert not failed, f"{log} ends:\n{log.read_text()[-3000:]}"


def run(framework, start, job):
    call(framework, start, framework.train(job), job.output.with_suffix(".log"))
    assert list((job.resume or job.output).rglob("manifest.json")), "it did not run on zeropp"
    merge, exported = framework.export(job)
    if merge:
        call(framework, start, merge, job.output.with_suffix(".export.log"))
    return judge(exported, job.inputs)


def check(framework, start, job):
    before = judge(job.inputs / "model", job.inputs)[0]
    loss, weights = run(framework, start, job)
    assert loss < before - 0.05, f"the loss went from {before} to {loss}"
    again = job._replace(output=job.output.with_name(f"{job.output.name}-again"), resume=job.output)
    torch.testing.assert_close(run(framework, start, again)[1], weights, rtol=0, atol=0)
    return f"loss {before:.3f} to {loss:.3f}, and the same bits after a resume"


def check_internals(framework, start, name, folder):
    words = ["python", Path(__file__).resolve().with_name("internals.py"), name, folder]
    call(framework, start, words, folder / f"{name}-internals.log")
    return "adapted"


def check_all(args, folder):
    failures = 0
    make_inputs(folder)
    for name in args.frameworks or FRAMEWORKS:
        framework = FRAMEWORKS[name]
        if framework.needs_configs and not args.configs.is_dir():
            print(f"{name}: skipped, as its ds configs are not in {args.configs}")
            continue
        start = install(name, framework)
        checks = {"internals": (check_internals, name, folder)} if framework.has_internals else {}
        for case in args.cases:
            job = Job(folder, args.configs.resolve(), *CASES[case], folder / f"{name}-{case}")
            checks[case] = check, job
        for case, (function, *arguments) in checks.items():
            try:
                outcome = function(framework, start, *arguments)
            except AssertionError as error:
                outcome, failures = f"FAILED: {error}", failures + 1
            print(f"{name} {case}: {outcome}", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("frameworks", nargs="*", help=f"of {', '.join(FRAMEWORKS)}; all by default")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--configs",
        type=Path,
        default=PROJECT.parent / "shared/data/configs",
        help="holds LLaMA-Factory's and axolotl's ds configs, under the names in recipes.py",
    )
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and outputs")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        if args.keep:
            args.keep.mkdir(parents=True)
        sys.exit(check_all(args, (args.keep or Path(temporary)).resolve()))


if __name__ == "__main__":
    main()
