"""Trainer with split experts against the same Trainer under DDP."""

import pytest
import torch
from expert_runs import language_model, some, with_lora
from hf_runs import config_for, fine_tune
from safetensors.torch import load_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def train(pair, tmp_path_factory):
    pretrained = tmp_path_factory.mktemp("mixture")
    language_model("qwen3_moe", output_router_logits=False).save_pretrained(pretrained)

    def run(config, **changes):
        output = tmp_path_factory.mktemp("run")
        logged = pair.run(fine_tune, pretrained, output, config, num_train_epochs=1, **changes)[0]
        return logged, load_file(next(output.glob("*.safetensors")))

    return run


@pytest.mark.parametrize(
    ("stages", "prepare"), some([((2,), None)], [((2, 3), None), ((3,), with_lora)])
)
def test_trainer_logs_and_saves_what_it_does_under_ddp(train, stages, prepare):
    theirs, saved = train(None, prepare=prepare)
    for stage in stages:
        config = config_for(stage) | {"expert_parallel": {"enabled": True, "autoep_size": 2}}
        ours, our_saved = train(config, prepare=prepare)
        assert ours["born_sharded"]
        assert (ours["wrapper"], theirs["wrapper"]) == ("zeropp", "torch")
        for name in ("loss", "grad_norm", "final_loss"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4), name
        assert ours["generated"] == theirs["generated"]
        torch.testing.assert_close(our_saved, saved, atol=1e-4, rtol=0)
