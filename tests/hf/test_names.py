"""Each name that is provided only for others: who needs it, and that it does its job."""

import csv
import importlib
import io
import pkgutil
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from ranks import Log

import zeropp.integrations
from zeropp.errors import UsageError
from zeropp.integrations.names import NAMES

# Under `deepspeed.`. A module stands for all the names that `NAMES` has in it.
NEEDED_BY = {
    "accelerate": "initialize checkpoint.utils launcher.runner",
    "transformers": "runtime.zero.partition_parameters",
    "Lightning": "init_distributed utils.logging checkpointing runtime.base_optimizer "
    "utils.zero_to_fp32",
    "OpenRLHF": "runtime.zero.offload_config",
    "DeepSpeedExamples": "moe.layer moe.utils compression.helper get_accelerator accelerator",
    "DiffSynth": "checkpointing.is_configured",
    "MMEngine": "ops.lamb runtime.fp16.onebit",
    "scripts at large": "runtime.utils ops.op_builder comm utils runtime.zero zero "
    "runtime.activation_checkpointing.checkpointing runtime.fp16.onebit.adam "
    "runtime.activation_checkpointing.offload_activations "
    "runtime.fp16.onebit.lamb runtime.fp16.onebit.zoadam",
}
ABSENT = {
    "moe.layer.MoE": "expert parallelism",
    "runtime.fp16.onebit.OnebitAdam": "1-bit optimizers",
    "runtime.fp16.onebit.zoadam.ZeroOneAdam": "1-bit optimizers",
}


def facade():
    zeropp.integrations.enable()
    return importlib.import_module("deepspeed")


def start(stage, **top):
    model = oracle.build(oracle.Stack, 0)
    config = oracle.config(stage, **top)
    return facade().initialize(model=model, optimizer=oracle.sgd(model), config=config)[0]


def resolve_all():
    facade()
    for module, names in NAMES.items():
        for name, value in names.items():
            assert pkgutil.resolve_name(f"deepspeed.{module}".rstrip(".") + f":{name}") is value
    for path, feature in ABSENT.items():
        with pytest.raises(UsageError, match=f"lacks .*{feature}"):
            pkgutil.resolve_name(f"deepspeed.{path}")()


def test_every_name_imports_and_is_needed_by_someone(alone):
    alone.run(resolve_all)
    needed = {path for paths in NEEDED_BY.values() for path in paths.split()}
    assert needed - {"checkpointing.is_configured"} == NAMES.keys() - {""} | NAMES[""].keys()


def recompute(on_host):
    checkpointing, calls = facade().checkpointing, []
    checkpointing.configure(None, checkpoint_in_cpu=on_host)

    class Recomputing(oracle.Stack):
        def run(self, x):
            for block in self.blocks:
                block.norm.register_forward_pre_hook(lambda *_: calls.append(1))
                x = checkpointing.checkpoint(block, x)
            return x

    trained = oracle.train_sharded(Recomputing, oracle.config(3), steps=1)
    assert checkpointing.is_configured() and len(calls) == 2 * 3
    return trained


@pytest.mark.parametrize("on_host", [False, True])
def test_checkpoint_recomputes(pair, on_host):
    expected = oracle.train_plain(oracle.Stack, 2, oracle.config(3), steps=1)
    oracle.assert_same(pair.run(recompute, on_host), expected)


def train_by_hand(stage):
    engine = start(stage, accumulation=2)
    norms = []
    for step in range(3):
        batches = [oracle.draw(engine.module, step, 2 * engine.global_rank + n) for n in range(2)]
        with engine.coalesce_grad_reduction():
            engine.scale(engine(batches[0])).backward()
            engine.step()
        engine.scale(engine(batches[1])).backward()
        engine.allreduce_gradients()
        engine.step()
        norms.append(engine.get_global_grad_norm())
    return norms, oracle.weights(engine)


@pytest.mark.parametrize("stage", [1, 3])
def test_scaling_and_reducing_by_hand_trains_as_usual(pair, stage):
    expected = oracle.train_plain(oracle.Stack, 2, oracle.config(stage, 2), oracle.sgd)
    oracle.assert_same(pair.run(train_by_hand, stage), expected)


def use_the_engine(folder):
    deepspeed = facade()
    engine = start(3, csv_monitor={"enabled": True, "output_path": str(folder), "job_name": "a"})
    timer = engine.tput_timer
    with mock.patch("zeropp.integrations.names.engines.time") as clock:
        clock.perf_counter.side_effect = range(1, 99, 2)
        oracle.advance(engine, range(4))
    assert timer.avg_samples_per_sec() == engine.train_batch_size() / 2

    engine.monitor.write_events([("Eval/=score", 0.25, 7)])
    assert engine.data_parallel_group is deepspeed.comm.get_world_group() is dist.group.WORLD
    assert deepspeed.utils.groups._get_data_parallel_world_size() == 2
    assert isinstance(engine.optimizer, deepspeed.runtime.base_optimizer.DeepSpeedOptimizer)

    head = engine.module.head.weight
    assert head.partition_numel() == -(-13 * 17 // 2)
    with deepspeed.runtime.zero.unwrap_model_for_generation(engine) as model:
        assert head.ds_status.name == "AVAILABLE" and model is engine
        assert engine.module_state_dict()["head.weight"].shape == (17, 13)
    assert head.ds_status.name == "NOT_AVAILABLE"

    kinds = deepspeed.runtime.zero.offload_config.OffloadStateTypeEnum
    host = deepspeed.runtime.zero.offload_config.OffloadDeviceEnum.cpu
    with mock.patch.object(engine._runtime, "park", wraps=engine._runtime.park) as park:
        engine.optimizer.offload_states([kinds.optim_states, kinds.hp_params], host)
    engine.optimizer.reload_states()
    assert park.call_count == 1
    return oracle.advance(engine, range(4, 5)), oracle.weights(engine)


def test_the_engines_further_names(pair, tmp_path):
    norms, weights = oracle.train_plain(oracle.Stack, 2, oracle.config(3), oracle.sgd, steps=5)
    oracle.assert_same(pair.run(use_the_engine, tmp_path), (norms[4:], weights))
    rows = csv.reader(io.StringIO((tmp_path / "a/Eval_=score.csv").read_text()))
    assert list(rows) == [["step", "'=score"], ["7", "0.25"]]


def use_the_helpers():
    deepspeed, model = facade(), oracle.Stack()
    utils, helper = deepspeed.utils, deepspeed.compression.helper
    assert utils.set_z3_leaf_modules_by_name(model, ["blocks.1"]) == ([model.blocks[1]], [])
    utils.set_z3_leaf_modules_by_suffix(model, ["ead"])
    assert utils.get_z3_leaf_modules(model) == [model.blocks[1], model.head]
    utils.unset_z3_leaf_modules(model, [oracle.Block])
    assert [m for m in model.modules() if utils.z3_leaf_module(m)] == [model.head]
    with pytest.raises(UsageError, match="no module for"):
        utils.set_z3_leaf_modules_by_name(model, ["block.1"])

    helper.recursive_setattr(model, "blocks.0.up", layer := torch.nn.Linear(1, 1))
    assert helper.recursive_getattr(model, "blocks.0.up") is layer is model.blocks[0].up
    groups = {"params": list(model.parameters())}
    assert deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(groups) == [
        groups
    ]
    assert deepspeed.ops.op_builder.CPUAdamBuilder().load() is not None

    lamb = deepspeed.ops.lamb.FusedLamb([weight := torch.nn.Parameter(torch.ones(4))], 0.1, False)
    weight.grad = torch.ones(4)
    lamb.step()
    torch.testing.assert_close(weight.data, torch.full((4,), 0.9))

    device = deepspeed.get_accelerator()
    device.manual_seed_all(3)
    state, first = device.get_rng_state(), torch.rand(2, device=device.device_name())
    device.set_rng_state(state)
    assert torch.equal(torch.rand(2, device=device.device_name()), first)
    before = device.memory_allocated()
    held = torch.ones(2**24, device=device.device_name())
    assert device.memory_allocated() - before >= 0.9 * held.nbytes and device.is_bf16_supported()
    with Log() as log:
        deepspeed.runtime.utils.see_memory_usage("quiet")
        deepspeed.runtime.utils.see_memory_usage("loud", force=True)
    assert log.text.startswith("loud: ") and "GiB allocated" in log.text


def test_the_helpers_do_their_jobs(alone):
    alone.run(use_the_helpers)
