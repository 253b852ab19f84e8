"""The script of docs/long-sequences.md trains the same model with each of the page's configs."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
from staging import separate_host_memory

transformers = pytest.importorskip("transformers")
PAGE = (Path(__file__).parents[2] / "docs/long-sequences.md").read_text()


def fences(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def shrunk(text, folder):
    """With tiny tiles, groups of two, and fp32 and SGD so that runs can be compared closely."""
    text = text.replace("4096", "48").replace(": 4,", ": 2,").replace("/mnt/nvme", folder)
    sgd = {
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
        "zero_allow_untested_optimizer": True,
    }
    return json.loads(text) | {"bf16": {"enabled": False}} | sgd


def run_script(folder, config):
    names, arguments = {}, ["train.py", folder, json.dumps(config), "130"]
    with mock.patch.object(sys, "argv", arguments), separate_host_memory():
        exec(fences("py")[0].replace("(16,", "(4,"), names)
        engine = names["engine"]
        offloader = engine._manager.offloader
        return (
            oracle.weights(engine),
            engine.global_steps,
            bool(offloader and offloader.arena.nbytes),
        )


@pytest.mark.slow
def test_every_config_trains_the_same_model(ranks, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=100)
    )
    model.save_pretrained(folder := str(tmp_path))
    runs = [ranks.run(2, run_script, folder, shrunk(each, folder))[0] for each in fences("json")]
    assert [run[1:] for run in runs] == [(2, False)] * 2 + [(2, True)] * 3
    assert (runs[0][0]["lm_head.weight"] - model.lm_head.weight).abs().max() > 1e-3
    for weights, *_ in runs[1:]:
        torch.testing.assert_close(weights, runs[0][0], rtol=0, atol=1e-5)
