"""Arguments of transformers and accelerate take effect, or zeropp says that they do not."""

import math

import pytest
import torch
import transformers
from accelerate import Accelerator
from hf_runs import arguments, config_for, fine_tune, is_sharded, start_afresh
from ranks import Log
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import zeropp
from zeropp.integrations import ZeroppPlugin

pytestmark = pytest.mark.slow

NO_CLIPPING_KEY = {key: value for key, value in config_for(2).items() if key != "gradient_clipping"}


def losses_and_log(*args, **changes):
    with Log() as log:
        return fine_tune(*args, max_steps=3, **changes)["loss"], log.text


@pytest.mark.parametrize("limit", [0.05, 0, 1.0, math.inf])
@pytest.mark.sample("0.05", "0")
def test_max_grad_norm_applies_if_the_config_has_no_clipping(alone, pretrained, tmp_path, limit):
    changes = {"max_grad_norm": limit, "optim": "sgd", "learning_rate": 0.3, "warmup_steps": 0}
    config = NO_CLIPPING_KEY | {"zero_allow_untested_optimizer": True}
    expected, _ = alone.run(losses_and_log, pretrained, tmp_path, None, **changes)[0]
    losses, said = alone.run(losses_and_log, pretrained, tmp_path, config, **changes)[0]
    assert losses == pytest.approx(expected, rel=1e-4)
    assert said == ""


def clip_by_hand(max_norm, **plugin):
    """The norm before clipping, as older Trainers ask for it too, and the length of the update."""
    start_afresh()
    config = NO_CLIPPING_KEY | {"train_micro_batch_size_per_gpu": 1, "train_batch_size": 1}
    accelerator = Accelerator(deepspeed_plugin=ZeroppPlugin(hf_ds_config=config, **plugin))
    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
    accelerator.backward(model(torch.ones(4, device=accelerator.device)).sum())
    norms = accelerator.clip_grad_norm_(model.parameters(), max_norm), model.get_global_grad_norm()
    optimizer.step()
    return *map(float, norms), model.weight.norm().item()


@pytest.mark.parametrize(("max_norm", "length"), [(0.5, 0.25), (0.125, 0.125)])
def test_the_plugins_limit_applies_after_the_scripts(alone, max_norm, length):
    (got,) = alone.run(clip_by_hand, max_norm, gradient_clipping=0.25)
    assert got == pytest.approx((2, 2, length), rel=1e-5)


SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {"n_routed_experts": 32, "moe_intermediate_size": 8, "first_k_dense_replace": 0}
# The model that is saved, and what is changed on loading it.
RESIZED = {
    "head": (AutoModelForSequenceClassification, "bert", {}, {"num_labels": 40}),
    "tied": (AutoModelForCausalLM, "llama", {"tie_word_embeddings": True}, {"vocab_size": 40}),
    "experts and a buffer": (AutoModelForCausalLM, "glm4_moe", EXPERTS, {"n_routed_experts": 40}),
}


def save(case, folder):
    start_afresh()
    auto, kind, settings, _ = RESIZED[case]
    config = transformers.AutoConfig.for_model(kind, **SMALL, **settings)
    auto.from_config(config).save_pretrained(folder)


def load_resized(case, folder, config, ignore=True, own_init=False):
    auto, _, _, changes = RESIZED[case]
    args = arguments(folder, config)  # noqa: F841  transformers holds its config weakly
    with zeropp.zero.Init(enabled=own_init):
        model, info = auto.from_pretrained(
            folder, ignore_mismatched_sizes=ignore, output_loading_info=True, **changes
        )
    assert all(is_sharded(p) == bool(config or own_init) for p in model.parameters())
    with zeropp.zero.GatheredParameters(model.parameters()):
        tensors = [*model.named_parameters(), *model.named_buffers()]
        return {name: tensor.detach().cpu().clone() for name, tensor in tensors}, info


@pytest.mark.parametrize("own_init", [False, True], ids=["stage 3", "zero.Init"])
@pytest.mark.parametrize("case", RESIZED)
def test_mismatched_sizes_are_initialised_afresh(pair, case, own_init, tmp_path):
    pair.run(save, case, tmp_path)
    expected, report = pair.run(load_resized, case, tmp_path, None)[0]
    config = None if own_init else config_for(3)
    (first, info), (second, _) = pair.run(load_resized, case, tmp_path, config, own_init=own_init)
    assert info == report and report["mismatched_keys"] and first.keys() == expected.keys()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    fresh = {name for name, *_ in report["mismatched_keys"]}
    for name, tensor in first.items():
        if name in fresh:
            assert float(tensor.std()) == pytest.approx(float(expected[name].std()), rel=0.2), name
        else:
            assert torch.equal(tensor, expected[name]), name


def refusal(*args):
    with pytest.raises(RuntimeError) as error:
        load_resized(*args, ignore=False)
    return str(error.value)


def test_mismatched_sizes_raise_on_every_rank_unless_ignored(pair, tmp_path):
    pair.run(save, "head", tmp_path)
    for message in pair.run(refusal, "head", tmp_path, config_for(3)):
        assert "You set `ignore_mismatched_sizes` to `False`" in message
