"""Damage models' config.json at random: `zeropp estimate` prints its table or one message.

A long run: python tests/speed/estimate_fuzz.py SECONDS [SEED]
"""

import collections
import contextlib
import io
import json
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import transformers

from zeropp.cli.main import main

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "llama": SMALL | {"architectures": ["LlamaForCausalLM"]},
    "qwen3_moe": SMALL | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gpt2": {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "gemma2": SMALL | {"sliding_window": 4},
}
VALUES = [None, True, 0, 0, 1, 3, -1, 0.5, 1e9, 10**9, 10**9, 2**63, "", "8", "x", [], [1], {}]
SNIPPETS = [b"", b",", b"}", b"\0", b"\xff", b"\xef\xbb\xbf", b"// a\n", b"[" * 5000]


def damaged(rng):
    family = rng.choice(sorted(MODELS))
    tree = json.loads(transformers.AutoConfig.for_model(family, **MODELS[family]).to_json_string())
    for _ in range(rng.randint(1, 2)):
        key = rng.choice(sorted(rng.choice([tree, MODELS[family]])))
        tree[key] = rng.choice(VALUES)
        if rng.random() < 0.05:
            del tree[key]
    data = bytearray(json.dumps(rng.choice([tree] * 30 + [[tree], 7])).encode())
    if rng.random() < 0.1:
        at = rng.choice([0, rng.randrange(len(data))])
        data[at : at + rng.choice([0, 1, len(data)])] = rng.choice(SNIPPETS)
    return bytes(data)


def run_case(seed, folder):
    """Return whether the case was accepted. Anything but zeropp's own errors escapes."""
    rng, printed, said = random.Random(seed), io.StringIO(), io.StringIO()
    (folder / "config.json").write_bytes(damaged(rng))
    flags = ["--sequence-length", "64", "--device-gb", "80"] * (rng.random() < 0.2)
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(said):
        status = main(["estimate", str(folder), "--nodes", "2", *flags])
    assert status == 0 or said.getvalue() or "Nothing fits" in printed.getvalue()
    return status == 0


class TooSlow(BaseException):
    pass


def stop(*_):
    raise TooSlow


def fuzz(seconds, seed=0):
    outcomes, end = collections.Counter(), time.process_time() + seconds
    signal.signal(signal.SIGPROF, stop)
    with tempfile.TemporaryDirectory() as folder:
        while time.process_time() < end:
            signal.setitimer(signal.ITIMER_PROF, 30)
            try:
                outcomes["accepted" if run_case(seed, Path(folder)) else "refused"] += 1
            except (Exception, TooSlow) as error:
                outcomes[type(error).__name__] += 1
                print(f"seed {seed}:", *traceback.format_exception(error)[-2:], flush=True)
            seed += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{outcomes.total()} cases: {dict(outcomes)}; peak memory {peak} MB")
    return bool(outcomes.keys() - {"accepted", "refused"})


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    sys.exit(fuzz(*map(int, sys.argv[1:])))
