"""With `zeropp.init_on_device`, transformers builds and loads a stage-3 model on the rank's GPU."""

import pytest
import torch
from hf_runs import arguments, config_for, is_sharded
from transformers import AutoConfig, AutoModelForCausalLM

import zeropp
from zeropp.comm.bootstrap import local_device

pytestmark = pytest.mark.slow


def build_and_load(pretrained, folder):
    plain = AutoModelForCausalLM.from_pretrained(pretrained).state_dict()
    args = arguments(folder, config_for(3) | {"zeropp": {"init_on_device": True}})  # noqa: F841
    built = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(pretrained))
    loaded = AutoModelForCausalLM.from_pretrained(pretrained)
    for model in built, loaded:
        assert all(is_sharded(p) and p.device == local_device() for p in model.parameters())
    with zeropp.zero.GatheredParameters([*built.parameters(), *loaded.parameters()]):
        torch.testing.assert_close(loaded.state_dict(), plain, rtol=0, atol=0, check_device=False)
        return built.get_input_embeddings().weight.std().item(), built.config.initializer_range


def test_from_config_and_from_pretrained(pair, pretrained, tmp_path):
    for spread, expected in pair.run(build_and_load, pretrained, tmp_path):
        assert spread == pytest.approx(expected, rel=0.1)
