"""`zeropp estimate` on a config.json that is wrong."""

import json

import estimate_fuzz
import pytest

from zeropp.cli.main import main

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "llama", "num_hidden_layers": 10**9},
        {"model_type": "gpt2", "n_layer": 10**9},
        {"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}},
    ],
)
def test_an_impossible_depth_is_refused_before_it_is_built(capsys, tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert main(["estimate", str(tmp_path)]) == 1
    assert "is 1,000,000,000, and at most 10,000 are counted" in capsys.readouterr().err


def test_damaged_configs_give_a_table_or_a_message(tmp_path):
    assert {estimate_fuzz.run_case(seed, tmp_path) for seed in range(12)} == {True, False}
