import json
import re
from pathlib import Path

import pytest
import torch
from flat_configs import Z, nested, run_check, schema_keys
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from zeropp import log
from zeropp.config import Config, keys, load_config
from zeropp.config.params import OPTIMIZERS, SCHEDULERS
from zeropp.config.review import review
from zeropp.errors import ConfigError

ROOT = Path(__file__).parents[2]


def read(flat, ranks=4):
    return review(nested(flat), ranks, allow_auto=False)


def test_deepspeeds_keys_that_ask_for_nothing_here_pass_without_a_warning():
    off = {"deterministic_mode": False, "quantization.subchannel.fp8.enabled": False}
    _, found = read(off | {"checkpoint.universal_skip_expert_fp32": True})
    assert len(found.ignored) == 3 and not found.warnings and not found.errors


def test_defaults_and_dtypes():
    config, found = read({})
    assert (config.gradient_clipping, config.zero_optimization.stage) == (1.0, 0)
    assert config.dtype is config.wire_element is config.autocast_dtype is None
    assert config.accumulation_element.dtype is torch.float32
    assert not found.ignored and not found.warnings
    with pytest.raises(ValidationError, match="frozen"):
        config.zero_optimization.stage = 1
    config, _ = read(
        {
            "bfloat16.enabled": True,
            "communication_data_type": torch.float32,
            "data_types.grad_accum_dtype": "BF16",
            "torch_autocast": {"enabled": True, "dtype": "float16"},
        }
    )
    assert config.dtype is config.accumulation_element.dtype is torch.bfloat16
    assert (config.wire_element.dtype, config.autocast_dtype) == (torch.float32, torch.float16)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 9), st.sampled_from([None, "auto"]))
def test_any_two_batch_sizes_give_the_third(micro, steps, ranks, blank):
    whole = {
        "train_batch_size": micro * steps * ranks,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": steps,
    }
    for key in whole:
        assert load_config(whole | {key: blank}, ranks) == Config(**whole)
        with pytest.raises(ConfigError, match=rf"ranks \({ranks}\)"):
            load_config(whole | {key: blank, "train_batch_size": micro * steps * ranks + 1}, ranks)


@pytest.mark.parametrize(
    ("flat", "message"),
    [
        ({"train_micro_batch_size_per_gpu": None}, "batch size is missing"),
        ({"train_micro_batch_size_per_gpu": "auto"}, 'per_gpu is "auto", and has no default'),
        ({"train_micro_batch_size_per_gpu": 0}, "greater than or equal to 1"),
        ({"train_micro_batch_size_per_gpu": 1.5}, "fractional"),
        ({"train_micro_batch_size_per_gpu": True}, "should be a number"),
        ({"gradient_clipping": float("nan")}, "gradient_clipping is nan"),
        ({"gradient_cliping": 2}, "Did you mean gradient_clipping"),
        ({"Zero_Optimization.stage": 1}, "Did you mean zero_optimization"),
        ({"fp61.enabled": True}, "Did you mean fp16"),
        ({"stage": 2}, "Did you mean zero_optimization.stage"),
        ({Z + "gradient_clipping": 2}, "gradient_clipping, at the top level"),
        ({Z + "weight_delta_bits": 4}, "Did you mean zeropp.weight_delta_bits"),
        ({"fp16.enable": True}, "Did you mean enabled"),
        ({"fp16": {"enabled": True, "loss_scael": 128}}, "Did you mean loss_scale"),
        ({"fp16": {"enabled": True, "loss_scale": "dynamic"}}, "loss_scale is 'dynamic'"),
        ({"fp16.enabled": "maybe"}, "fp16.enabled is 'maybe'"),
        ({"fp16.enabled": True, "loss_scale": 128}, "Did you mean fp16.loss_scale"),
        ({"gradient_clipping": 0, "gradient_cliping": 1}, "Did you mean gradient_clipping"),
        ({"optimizer": {"type": "Adam", "lr": 0.1}}, "Did you mean optimizer.params.lr"),
        ({"optimizer": {"type": "Adam", "adam_w_mode": False}}, "params.adam_w_mode"),
        ({"optimizer": {"type": "Adam", "param": {"lr": 0.1}}}, "Did you mean params"),
        ({"optimizer": {"type": "Adam", "parameters": {"lr": 0.1}}}, "Did you mean params"),
        ({"scheduler": {"type": "WarmupLR", "args": {"warmup_num_steps": 5}}}, "mean params"),
        ({"zero": {"stage": 3, "overlap_comm": True}}, "Did you mean zero_optimization"),
        ({"optimizer": {"type": "Adam", "scheduler": {"type": "WarmupLR"}}}, "at the top level"),
        ({Z + "offload_optimiser.device": "cpu"}, "Did you mean offload_optimizer"),
        ({"zeropp.xyzzy": 1}, "zeropp.xyzzy is not a known key. This block takes gradient_bits"),
        ({"deterministic_mode": True}, "not supported. Call torch.use_deterministic_algorithms"),
        ({"quantization.subchannel.fp8.enabled": True}, "quantization is not supported"),
        ({"quantization.torchao.fp8.enabled": True}, "quantization is not supported"),
        ({"hifloat8.enabled": True}, "hifloat8 is not supported"),
        ({"hybrid_engine.enable": True}, "hybrid_engine is not supported"),
        ({"hybrid_engin.enabled": True}, "Did you mean hybrid_engine"),
        ({"tensor_parallel.partition_config": {"layer_specs": [{}]}}, "parallelize_module"),
        ({"tensor_parallel.tp.tp_size": "2"}, "Set tensor_parallel.autotp_size"),
        ({"pipeline.stages": 2}, "no pipeline stages"),
        ({"compression_training.head_pruning.shared_parameters.enabled": True}, "not supported"),
        ({Z + "offload_param.devise": "cpu"}, "Did you mean device"),
        ({"fp16": True}, "should be a block"),
        ({Z + "offload_optimizer.device": "NVMe"}, "nvme_path is missing"),
        (
            {Z + "offload_optimizer": {"device": "nvme", "nvme_path": "."}, "aio.que_depth": 1},
            "aio.que_depth",
        ),
        ({Z + "cpu_offload": True, Z + "offload_optimizer": {}}, "the same setting"),
        ({"fp16.enabled": True, "bf16.enabled": True}, "both true"),
        ({Z + "stage": 3, "gradient_allreduce_op": "sum"}, "needs stage 2 or lower"),
        ({Z + "stage": 3, Z + "zero_hpz_partition_size": 16}, r"one of \[1, 2, 4\]"),
        ({"zeropp.ranks_per_node": 3}, r"one of \[1, 2, 4\]"),
        ({"zeropp.weight_delta_bits": 4}, "needs zero_optimization.stage 1"),
        ({Z + "stage": 4, Z + "zero_quantized_gradients": True}, "0, 1, 2 or 3"),
        ({"zeropp.gradient_bits": 5}, "gradient_bits is 5"),
        ({"optimizer.params.lr": 1}, "optimizer.type is missing"),
        ({"optimizer.type": "AdmW"}, "Did you mean AdamW"),
        ({"optimizer.type": "OneBitAdam"}, "compresses gradients itself"),
        ({"optimizer.type": "Shampoo"}, "pass your own to initialize"),
        ({"optimizer.type": "Adam", "optimizer.params.lr": "auto"}, 'params.lr is "auto"'),
        ({"optimizer.type": "Adam", "optimizer.params.beta": [0, 0]}, "Did you mean betas"),
        ({"optimizer.type": "Adam", "optimizer.params.max_grad_norm": 1}, "gradient_clipping"),
        ({"optimizer.type": "SGD", "optimizer.params.momentun": 1}, "Did you mean momentum"),
        ({"scheduler.type": "WarmupDecayLR"}, "total_num_steps is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_mistake_gets_one_message(flat, message):
    with pytest.raises(ConfigError, match=f"has a problem:\n.*{message}"):
        read(flat)


ADAM = {"optimizer.type": "Adam"}
BF16 = {"bf16.enabled": True}
STAGE_2 = {Z + "stage": 2}
# Keys as public configs have them; the config that they amount to; whether they get a warning.
HARMLESS = [
    ({"fp16": {"enabled": False, "loss_scale": "dynamic", "opt_level": "O2"}}, {}, False),
    ({"fp16": {"enabled": False, "fp16_master_weights_and_grads": True}}, {}, False),
    ({"fp16": {"enable": False, "loss_scael": 0}}, {}, False),
    ({"fp16": False, "optimizer": {}, "scheduler": {}}, {}, False),
    ({"wandb": {"enabled": False, "name": "run", "team": 5}}, {}, False),
    ({Z + "offload_optimizer": {"device": "none", "pin_memory": 7, "mine": 1}}, {}, False),
    ({"hybrid_engine.max_out_tokens": 512}, {}, False),
    ({"amp": {"enabled": "auto", "opt_level": "auto"}}, {}, False),
    ({"compression_training.head_pruning.shared_parameters.enabled": False}, {}, False),
    ({"tensor_parallel": {"autotp_size": 0, "tp_overlap_comm": False}}, {}, False),
    ({"pipeline": {"stages": "auto", "activation_checkpoint_interval": 1}}, {}, False),
    ({"sequence_parallel_size": 1, "data_parallel_size": 4}, {}, False),
    ({"checkpoint.checkpoint_serialization": True}, {}, False),
    ({"steps_per_print": -1}, {}, False),
    (BF16 | {"bf16.loss_scale": 0, "bf16.hysteresis": 2, "bf16.auto_cast": False}, BF16, False),
    (BF16 | {"bfloat16.enabled": False}, BF16, False),
    *(({"gradient_clipping": off}, {"gradient_clipping": 0}, False) for off in (-1, False, "inf")),
    (
        ADAM | {"optimizer.params.torch_adam": "torch_impl"},
        ADAM | {"optimizer.params.torch_adam": True},
        False,
    ),
    (ADAM | {"optimizer.adam_w_mode": True}, ADAM, True),
    (STAGE_2 | {"offload_optimizer.device": "cpu"}, STAGE_2, True),
    (STAGE_2 | {"stage": 2}, STAGE_2, True),
    (STAGE_2 | {Z + "zeropp_loco_param.err_beta": 0.8}, STAGE_2, True),
    ({Z + "zero_quantized_gradients": True, Z + "zeropp_loco_param": {}}, {}, True),
    ({Z + "zero_quantized_weights": True}, {}, True),
    ({"stage": "sft"}, {}, True),
    ({"data_type.enabled": True}, {}, True),
    ({"initial_scale_power": 12}, {}, True),
    ({"gradient_cliping": 1.0}, {}, True),
    ({"step_per_print": 5}, {}, True),
    ({Z + "overlap_com": True}, {}, True),
    ({Z + "find_unused_parameters": True}, {}, True),
    ({Z + "reduce_bucket_size": "large"}, {}, True),
    ({"compile.offload_opt_states": True}, {}, True),
    ({"fp16": {"enabled": True, "opt_level": "O2"}}, {"fp16.enabled": True}, True),
]


@pytest.mark.parametrize(
    ("flat", "clean", "warned"), HARMLESS, ids=[str(row[0]) for row in HARMLESS]
)
def test_keys_that_do_nothing_are_accepted(flat, clean, warned):
    config, found = read(flat)
    assert config.model_dump() == read(clean)[0].model_dump()
    assert len(found.warnings) == warned


def test_a_loss_scale_under_autocast_is_not_in_a_block_that_is_off():
    with pytest.raises(ConfigError, match="loss_scale is 'dynamic'"):
        read({"torch_autocast": {"enabled": True, "dtype": "fp16"}, "fp16.loss_scale": "dynamic"})


def test_all_problems_come_together():
    flat = {"train_batch_size": 7, "fp16.enable": True, "amp.enabled": True}
    with pytest.raises(ConfigError, match="(?s)4 problems.*amp.*enable.*is 7.*ranks_per_node"):
        read(flat | {"zeropp.ranks_per_node": 3})


@pytest.mark.parametrize("key", keys.UNSUPPORTED)
def test_unsupported_keys_are_refused_unless_off(key):
    base = {"optimizer.type": "Adam", "fp16.enabled": True, "expert_parallel.enabled": True}
    with pytest.raises(ConfigError, match=f"{key} is not supported"):
        read(base | {key: {"enabled": True}})
    for off in (False, {"enabled": False}) if keys.UNSUPPORTED[key].can_be_off else ():
        assert read(base | {key: off})[0].model_dump() == read(base)[0].model_dump()


def test_hints_change_no_setting():
    base = {"optimizer.type": "Adam", Z + "offload_optimizer.device": "nvme"}
    base[Z + "offload_optimizer.nvme_path"] = "."
    config, found = read(base | dict.fromkeys(keys.HINTS, 1))
    assert config.model_dump() == read(base)[0].model_dump()
    assert found.ignored.keys() == keys.HINTS.keys()


def test_a_typo_in_any_setting_is_caught_if_it_matters():
    on = {f"{block}.enabled": True for block in ("fp16", "bf16", "torch_autocast")}
    on |= {f"{Z}offload_{name}.device": "cpu" for name in ("optimizer", "param")}
    on |= {f"{keys.ACTIVATIONS}.device": "cpu", "expert_parallel.enabled": True}
    for key, default in schema_keys():
        if key.startswith(("optimizer.", "scheduler.", "aio.", *keys.REPORTS)):
            continue
        block, _, name = key.rpartition(".")
        base = {switch: value for switch, value in on.items() if switch.startswith(f"{block}.")}
        base.pop(key, None)
        words = {"communication_data_type": "fp16", "gradient_allreduce_op": "sum", "device": "cpu"}
        other = not default if isinstance(default, bool) else words.get(name, 3)
        with pytest.raises(ConfigError, match=rf"Did you mean {name}\?"):
            read(base | {key + key[-1]: other})


def test_without_nvme_its_keys_may_hold_anything():
    junk = {"aio": {"block_size": 0, "mine": 1}, Z + "offload_optimizer.nvme_path": 5}
    config, found = read(junk | {Z + "offload_optimizer.buffer_count": 0})
    assert config.model_dump() == read({})[0].model_dump() and len(found.ignored) == 3


def test_old_spellings():
    zero = read(
        {
            Z + "stage": 3,
            Z + "cpu_offload": True,
            Z + "cpu_offload_param": False,
            Z + "stage3_gather_fp16_weights_on_model_save": True,
            Z + "stage3_max_live_parameters": 7,
        }
    )[0].zero_optimization
    assert (zero.offload_optimizer.device, zero.offload_param.device) == ("cpu", "none")
    assert zero.gather_16bit_weights_on_model_save and zero.max_live_parameters == 7
    assert read({"zero_optimization": True, "allgather_size": 5})[0].zero_optimization.stage == 1


def test_stage_3_settings_are_dropped_aloud_below_it():
    asked = {
        Z + "offload_param": {"device": "cpu"},
        Z + "zero_hpz_partition_size": 16,
        Z + "zero_quantized_nontrainable_weights": True,
    }
    config, found = read({Z + "stage": 2} | asked)
    assert config == read({Z + "stage": 2})[0]
    assert found.warnings == [f"{key} has no effect: it needs stage 3, not 2." for key in asked]


def test_what_hugging_face_injects_is_accepted_quietly():
    config = nested({"steps_per_print": float("inf"), "fp16.auto_cast": True})
    config["zero_optimization"] = {"offload_param": {"device": "none", "nvme_path": None}}
    config, found = review(config | dict.fromkeys(keys.STRAY, 0.9), 1, allow_auto=False)
    assert config.steps_per_print is None and not found.warnings
    with pytest.raises(ConfigError, match='Did you mean "zero_optimization": {"stage"'):
        load_config(nested({}) | {"zero_optimization.stage": 3}, 1)


def test_own_keys_and_leftover_autos_warn_once(monkeypatch):
    said = []
    monkeypatch.setattr(log, "_said", set())
    monkeypatch.setattr(log, "warn", said.append)
    for _ in range(2):
        config = load_config(nested({"eval_batch_size": 2, "bf16.enabled": "auto"}), 1)
    assert config.dtype is None
    assert len(said) == 2 and "eval_batch_size" in said[0] and "bf16.enabled" in said[1]


def test_init_can_load_an_unfilled_config():
    flat = {"train_batch_size": 7, "optimizer.type": "Adam", "optimizer.params.lr": "auto"}
    config = load_config(nested(flat | {"bf16.enabled": True}), 2, allow_auto=True)
    assert config.dtype is torch.bfloat16


def test_check_says_what_is_in_effect_and_what_is_not(capsys):
    flat = {Z + "stage": 2, Z + "overlap_comm": True, Z + "cpu_offload_param": True}
    assert run_check(json.dumps(nested(flat | {"bf16.enabled": "auto"})), "--ranks", "4") == 0
    effect, auto, ignored = re.split("Left as|Ignored:", capsys.readouterr().out)
    assert re.search(r"train_batch_size +4\n", effect) and re.search(r"\.stage +2\n", effect)
    assert "bf16.enabled" in auto and "bf16" not in effect
    assert re.search("offload_param +it needs stage 3", ignored) and "overlap_comm" in ignored


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bf16": {"enabled": True}}, "batch size is missing"),
        (nested({Z + "stage": 1, "optimizer.type": "SGD"}), "zero_allow_untested_optimizer"),
        (nested({"optimizer.type": "SGD", "optimizer.params.lr": -1}), "learning rate"),
    ],
)
def test_check_fails_where_training_would(config, message, capsys):
    assert run_check(json.dumps(config)) == 1
    assert message in capsys.readouterr().err


def test_check_passes_configs_of_real_projects():
    files = sorted((ROOT.parent / "shared/data/configs").glob("*.json"))
    if not files:
        pytest.skip("no sample configs beside the checkout")
    assert [run_check(file, "--ranks", "16") for file in files] == [0] * len(files)


def test_the_reference_is_in_step_with_the_schema():
    page = (ROOT / "docs/config.md").read_text()
    rest, hints, refused = re.split("\n## (?:Accepted hints|Unsupported keys)\n", page)
    documented, prefix = {}, ""
    for line in rest.splitlines():
        if line.startswith("#"):
            prefix = "".join(f"{name}." for name in re.findall("`(.+)`", line))
        elif row := re.match(r"\| `([\w.]+)` \| `([^`]+)` \|", line):
            documented[prefix + row[1]] = json.loads(row[2])
    assert documented == json.loads(json.dumps(dict(schema_keys())))

    for section, table in ((hints, keys.HINTS), (refused, keys.UNSUPPORTED)):
        cells = "".join(re.findall(r"^\|.*?\|.*?\|", section, re.MULTILINE))
        named = {name.split(".")[-1] for name in re.findall(r"`([\w.]+)`", cells)}
        blocks = {part for key in table for part in key.split(".")[:-1]}
        assert named - blocks == {key.split(".")[-1] for key in table} - blocks
    for name in (*OPTIMIZERS, *SCHEDULERS):
        assert f"`{name}`" in rest
    for name in ("Adam", "Lion", "Adagrad", *list(SCHEDULERS)[:5]):
        for param in (OPTIMIZERS | SCHEDULERS)[name].kinds:
            assert f"`{param}`" in rest
