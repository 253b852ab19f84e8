"""Every setting in the schema changes something, and one that cannot here says so.

Each case runs a probe on an engine without the setting and on one with it. Whether the change is
the right one is for the tests of that feature.
"""

import functools
import json
import math
import os
import re
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from flat_configs import Z, nested, run_check, schema_keys
from ranks import Log
from torch import nn

import zeropp
from zeropp.comm.mesh import Mesh
from zeropp.config import load_config
from zeropp.plan.policy import choose_policy


class Model(oracle.Stack):
    def __init__(self):
        super().__init__(depth=2)
        self.blocks = nn.ModuleList([nn.Sequential(*self.blocks), oracle.Block()])
        self.embed.requires_grad_(False)
        self.register_buffer("table", torch.ones(1))


def start(flat, optimizer=None):
    model = oracle.build(Model, 0)
    given = optimizer and optimizer(model.parameters())
    config = nested({"optimizer.type": "Adam"} | flat)
    return zeropp.initialize(model=model, optimizer=given, config=config)[0]


def started(flat):
    return start(flat).training


def trained(flat):
    engine = start(flat)
    oracle.advance(engine, range(2))
    return engine


def weights(flat):
    return oracle.digest(oracle.weights(trained(flat)).values())


def norms(flat):
    return oracle.advance(start(flat), range(3))


def batches(flat):
    return [len(batch) for batch in start(flat).deepspeed_io(range(14))]


def passed_optimizer(flat):
    return type(start(flat, torch.optim.SGD).optimizer).__name__


def overflows(flat):
    engine, seen = start(flat), []
    for factor in (1, math.inf, 1, math.inf):
        engine.backward(factor * engine(oracle.draw(engine, 0, 0)))
        engine.step()
        seen.append((engine.optimizer.loss_scale, engine.was_step_applied()))
    return seen


def dtypes(flat):
    engine = start(flat)
    ones = torch.ones(1, 1, device=engine.device)
    engine.module.forward = lambda x: (x.dtype, (ones @ ones).dtype)
    return engine(ones), [t.dtype for t in (*engine.parameters(), *engine.buffers())]


def sent(flat):
    stats = trained(flat).stats()
    return stats["bytes_inside_node"], stats["bytes_across_nodes"]


def memory(flat):
    return trained(flat).stats()["memory"] | {"buffers": None}  # the pool is shared


def places_on_a_gpu(flat):
    policy = choose_policy(load_config(nested(flat), 1), [], 1, torch.device("cuda"))
    return policy.weights_place, policy.optimizer_place, policy.activations_place.page_locked


def disks(flat):
    bucket = start(flat)._runtime.model.buckets[-1]
    found = [store.disk.settings for store in (bucket.working, bucket.gradients.total)]
    return repr(found).replace(os.getcwd(), "")


def activations_disk(flat):
    return repr(start(flat)._runtime.model.policy.activations_place.disk).replace(os.getcwd(), "")


def stepping_thread(flat):
    names = []
    with mock.patch("zeropp.optim.fused_updater.fused_step") as step:
        step.side_effect = lambda *_, **__: names.append(threading.current_thread().name)
        weights(flat)
    return names[0]


def order_of_gathers(flat):
    engine, seen, submit = trained(flat), [], Mesh.submit
    for module in engine.modules():
        module.register_forward_hook(lambda *_: seen.append("a module returns"))

    def noting(mesh, what, *args, **kwargs):
        seen.append(what)
        return submit(mesh, what, *args, **kwargs)

    with mock.patch.object(Mesh, "submit", noting):
        oracle.advance(engine, range(1))
    return seen


def timeout(flat):
    return start(flat)._manager.mesh.control.timeout_seconds


def told_to_frameworks(flat):
    return start(flat).zero_gather_16bit_weights_on_model_save()


def saved_under_own_tags(flat):
    return start(flat).save_checkpoint("run", tag=dist.get_rank())


def saved_to_own_disks(flat):
    return start(flat).save_checkpoint(f"disk{dist.get_rank()}")


def saved_bytes(flat):
    trained(flat).save_checkpoint("run")
    return sum(file.stat().st_size for file in Path().rglob("*.safetensors"))


def kept_checkpoints(flat):
    engine = trained(flat)
    for tag in "ab":
        engine.save_checkpoint("run", tag)
    return len(list(Path().rglob("manifest.json")))


def compiled(flat):
    with mock.patch.object(torch, "compile") as compile_:
        start(flat)
    return repr([call.kwargs for call in compile_.mock_calls])


def said(flat):
    with Log() as log:
        trained(flat)
    return re.sub(r"[\d.]+", "", log.text)


def monitors(flat):
    library = mock.Mock(run=None)
    with mock.patch.dict(sys.modules, {"wandb": library, "torch.utils.tensorboard": library}):
        trained(flat)
    opened = [*library.init.call_args_list, *library.SummaryWriter.call_args_list]
    return repr(opened), sorted(Path().rglob("*.csv")) if dist.get_rank() == 0 else None


def normed_weights(flat):
    settings = nested(flat) | {"zero_allow_untested_optimizer": True, "train_batch_size": 2}
    engine = oracle.start(oracle.Stack, settings, oracle.normed)
    oracle.advance(engine, range(1))
    return oracle.digest(oracle.weights(engine).values())


def observe(probe, flat, folder):
    """What the probe returns on this rank, or the kind of error that refuses it."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        return probe(flat)
    except zeropp.ZeroppError as error:
        return Refused(type(error).__name__)
    finally:
        os.chdir(before)


class Refused(str):
    pass


BF16, FP16 = {"bf16.enabled": True}, {"fp16.enabled": True}
SCALED = FP16 | {"fp16.initial_scale_power": 4}
STAGE_2, STAGE_3 = {Z + "stage": 2}, {Z + "stage": 3, Z + "param_persistence_threshold": 0}
NODES = {"zeropp.ranks_per_node": 1}
QUANTIZED = STAGE_2 | {Z + "zero_quantized_gradients": True}
LOCO = QUANTIZED | {Z + "zeropp_loco_param.reset_T": 100}
OFFLOADED = {Z + "offload_optimizer.device": "cpu"}
LOCAL = STAGE_2 | NODES
ON_NVME = STAGE_3 | {
    f"{Z}offload_{name}.{key}": value
    for name in ("optimizer", "param")
    for key, value in (("device", "nvme"), ("nvme_path", "nvme"))
}
A = "zeropp.offload_activations."
SPILLED = {A + "device": "nvme", A + "nvme_path": "nvme"}
# Gradients so small that halving them before they travel in fp16 loses bits.
TINY = FP16 | {"fp16.loss_scale": 2**-14}
TWICE = {"gradient_accumulation_steps": 2}
NO_MICRO_BATCH = {"train_micro_batch_size_per_gpu": None, "train_batch_size": 2}

# Each key: a value, what shows its effect, and the other settings that it needs.
ON_TWO_RANKS = {
    "train_batch_size": (4, batches, NO_MICRO_BATCH),
    "train_micro_batch_size_per_gpu": (2, batches, {}),
    "gradient_accumulation_steps": (2, weights, {}),
    "managed_gradient_accumulation": (False, weights, TWICE),
    "sequence_parallel_size": (2, started, {}),  # which refuses a model with no attention
    # Together these two refuse a model with no experts.
    "expert_parallel.enabled": (True, started, STAGE_2 | {"expert_parallel.autoep_size": 2}),
    "expert_parallel.autoep_size": (2, started, STAGE_2 | {"expert_parallel.enabled": True}),
    "tensor_parallel.autotp_size": (2, started, {}),  # which refuses a model with no plan
    "dataloader_drop_last": (True, batches, {"train_micro_batch_size_per_gpu": 2}),
    "optimizer.type": ("Lion", weights, {}),
    "optimizer.params": ({"lr": 0.1}, weights, {}),
    "scheduler.type": ("WarmupLR", weights, {}),
    "scheduler.params": ({"warmup_min_lr": 0.1}, weights, {"scheduler.type": "WarmupLR"}),
    "gradient_clipping": (1e-6, weights, {}),
    "zero_force_ds_cpu_optimizer": (False, passed_optimizer, OFFLOADED),
    "zero_allow_untested_optimizer": (True, passed_optimizer, STAGE_2),
    "fp16.enabled": (True, dtypes, {}),
    "fp16.auto_cast": (True, dtypes, FP16),
    "fp16.loss_scale": (8, overflows, SCALED),
    "fp16.initial_scale_power": (3, overflows, SCALED),
    "fp16.loss_scale_window": (1, overflows, SCALED),
    "fp16.hysteresis": (1, overflows, SCALED),
    "fp16.consecutive_hysteresis": (True, overflows, SCALED),
    "fp16.min_loss_scale": (12, overflows, SCALED),
    "bf16.enabled": (True, dtypes, {}),
    "bf16.check_grad_overflow": (False, overflows, BF16),
    "torch_autocast.enabled": (True, dtypes, {}),
    "torch_autocast.dtype": ("fp16", dtypes, {"torch_autocast.enabled": True}),
    "data_types.grad_accum_dtype": ("bf16", memory, STAGE_2),
    "bf16.bf16_master_weights_and_grads": (True, memory, BF16),
    "bf16.bf16_optimizer_states": (True, memory, BF16),
    "zeropp.optimizer_state_bits": (8, memory, {}),
    "zeropp.overlap_step": (True, stepping_thread, OFFLOADED),
    A + "device": ("cpu", places_on_a_gpu, {}),
    A + "pin_memory": (False, places_on_a_gpu, {A + "device": "cpu"}),
    A + "nvme_path": ("other", activations_disk, SPILLED),
    A + "buffer_count": (2, activations_disk, SPILLED),
    "zeropp.shard_size": (1, memory, STAGE_2),
    Z + "mics_shard_size": (1, memory, STAGE_2),
    "zeropp.local_steps.every": (1, weights, LOCAL | {"zeropp.local_steps.delay": 0}),
    "zeropp.local_steps.bits": (4, weights, LOCAL | {"zeropp.local_steps.every": 1}),
    "zeropp.local_steps.delay": (0, weights, LOCAL | {"zeropp.local_steps.every": 1}),
    "aio.block_size": (8192, disks, ON_NVME),
    "aio.queue_depth": (3, disks, ON_NVME),
    Z + "offload_optimizer.nvme_path": ("other", disks, ON_NVME),
    Z + "offload_optimizer.buffer_count": (2, disks, ON_NVME),
    Z + "offload_param.nvme_path": ("other", disks, ON_NVME),
    Z + "offload_param.buffer_count": (2, disks, ON_NVME),
    "data_types.param_dtype": ("fp16", started, BF16),
    "data_types.buffer_dtype": ("bf16", dtypes, BF16),
    "data_types.keep_in_fp32_modules": (["head"], dtypes, BF16),
    "communication_data_type": ("bf16", sent, STAGE_2),
    "prescale_gradients": (True, norms, TINY),
    "gradient_predivide_factor": (2, norms, TINY),
    "gradient_allreduce_op": ("sum", norms, {}),
    Z + "stage": (2, memory, {}),
    Z + "offload_optimizer.device": ("cpu", places_on_a_gpu, STAGE_2),
    Z + "offload_optimizer.pin_memory": (False, places_on_a_gpu, STAGE_2 | OFFLOADED),
    Z + "offload_param.device": ("cpu", places_on_a_gpu, STAGE_3),
    Z + "offload_param.pin_memory": (
        False,
        places_on_a_gpu,
        STAGE_3 | {Z + "offload_param.device": "cpu"},
    ),
    Z + "gather_16bit_weights_on_model_save": (True, told_to_frameworks, STAGE_3),
    Z + "zero_quantized_weights": (True, sent, STAGE_3),
    Z + "zero_quantized_nontrainable_weights": (True, memory, STAGE_3),
    Z + "zero_quantized_gradients": (True, sent, STAGE_2),
    Z + "zeropp_loco_param.err_beta": (0.1, weights, LOCO),
    Z + "zeropp_loco_param.reset_T": (1, weights, LOCO),
    Z + "leaf_module.classes": (["ModuleList"], order_of_gathers, STAGE_3),
    Z + "leaf_module.names": (["blocks"], order_of_gathers, STAGE_3),
    Z + "leaf_module.name_suffixes": (["ocks"], order_of_gathers, STAGE_3),
    Z + "prefetch_bucket_size": (0, order_of_gathers, STAGE_3),
    Z + "param_persistence_threshold": (10**4, order_of_gathers, STAGE_3),
    Z + "max_live_parameters": (1000, order_of_gathers, STAGE_3),
    "zeropp.gradient_bits": (2, sent, QUANTIZED),
    "zeropp.weight_delta_bits": (4, sent, STAGE_2),
    "zeropp.cross_node_every": ("step", sent, STAGE_2 | NODES | TWICE),
    "zeropp.ranks_per_node": (1, sent, STAGE_2),
    "zeropp.flat_collectives": (True, said, {}),  # what it does on NCCL is tested in the CUDA lane
    "zeropp.flat_bf16_sums": (True, said, {}),  # likewise
    "zeropp.init_on_device": (True, said, {}),  # likewise
    "zeropp.optimizer_steps": ("slices", normed_weights, STAGE_2),
    "zeropp.tile_tokens": (4, said, {}),  # this model is not from transformers
    "zeropp.timeout_seconds": (500, timeout, {}),
    "zeropp.save_loco_errors": (False, saved_bytes, LOCO),
    "zeropp.keep_checkpoints": (1, kept_checkpoints, {}),
    "checkpoint.tag_validation": ("fail", saved_under_own_tags, {}),
    "checkpoint.use_node_local_storage": (True, saved_to_own_disks, NODES),
    "compile.enabled": (True, compiled, {}),
    "compile.backend": ("eager", compiled, {"compile.enabled": True}),
    "compile.kwargs": ({"dynamic": True}, compiled, {"compile.enabled": True}),
    "steps_per_print": (1, said, {}),
    "wall_clock_breakdown": (True, said, {}),
    "dump_state": (True, said, {}),
}
for monitor in ("tensorboard", "csv_monitor", "wandb"):
    ON_TWO_RANKS[f"{monitor}.enabled"] = (True, monitors, {})
    for name in ("group", "team", "project") if monitor == "wandb" else ("output_path", "job_name"):
        ON_TWO_RANKS[f"{monitor}.{name}"] = ("mine", monitors, {f"{monitor}.enabled": True})
ON_FOUR_RANKS = {
    Z + "zero_hpz_partition_size": (2, memory, STAGE_3),
    "zeropp.intra_node_bits": (4, sent, QUANTIZED | {"zeropp.ranks_per_node": 2}),
}
CASES = ON_TWO_RANKS | ON_FOUR_RANKS
# These exist to refuse something, or to stop refusing it. No other may pass by an error.
GUARDS = (started, passed_optimizer, saved_under_own_tags, saved_to_own_disks)


def test_every_setting_has_a_case():
    assert set(CASES) == {key for key, _ in schema_keys()}


@pytest.fixture(scope="module")
def observed(ranks):
    @functools.cache
    def run(size, probe, flat, attempt=0):
        with tempfile.TemporaryDirectory() as folder:
            return ranks.run(size, observe, probe, json.loads(flat), folder)[0]

    return run


@pytest.mark.parametrize("key", CASES)
@pytest.mark.slow
def test_a_setting_changes_something(observed, key):
    value, probe, needs = CASES[key]
    run = functools.partial(observed, 4 if key in ON_FOUR_RANKS else 2, probe)
    without, changed = run(json.dumps(needs)), run(json.dumps(needs | {key: value}))
    assert without != changed and without == run(json.dumps(needs), attempt=1)
    assert isinstance(without, Refused) + isinstance(changed, Refused) == (probe in GUARDS)


DELTAS, QWZ = "zeropp.weight_delta_bits", Z + "zero_quantized_weights"
HPZ, BOTH = Z + "zero_hpz_partition_size", {DELTAS: 4, QWZ: True}


@pytest.mark.parametrize(
    ("flat", "idle"),
    [
        (STAGE_3 | BOTH, [DELTAS]),
        (STAGE_3 | BOTH | NODES, [QWZ]),
        (STAGE_3 | BOTH | {HPZ: 2}, [HPZ, DELTAS]),
        (STAGE_2 | BOTH, [QWZ]),
        (QUANTIZED | {"zeropp.intra_node_bits": 4}, ["zeropp.intra_node_bits"]),
        (STAGE_2 | TWICE | {"zeropp.cross_node_every": "step"}, ["zeropp.cross_node_every"]),
        (STAGE_2 | TWICE | {"zeropp.cross_node_every": "step"} | NODES, []),
        (
            TINY | {"prescale_gradients": True, "gradient_predivide_factor": 8},
            ["gradient_predivide_factor"],
        ),
    ],
)
@pytest.mark.slow
def test_a_setting_that_can_do_nothing_says_so(ranks, capsys, flat, idle):
    assert re.findall(r"(\S+) has no effect", ranks.run(2, warnings, flat)[0]) == idle
    assert run_check(json.dumps(nested(flat)), "--ranks", "2") == 0
    ignored = capsys.readouterr().out.partition("Ignored:")[2]
    assert re.findall(r"^  (\S+)", ignored, re.MULTILINE) == idle
    rest = {key: value for key, value in flat.items() if key not in idle}
    for probe in (sent, weights):
        assert ranks.run(2, probe, flat) == ranks.run(2, probe, rest)


def warnings(flat):
    with Log() as log:
        start(flat)
    return log.text


@pytest.mark.parametrize(
    ("flags", "idle"), [([], QWZ), (["--ranks-per-node", "16"], DELTAS)], ids=["8 a node", "16"]
)
def test_check_knows_the_size_of_a_node(capsys, flags, idle):
    assert run_check(json.dumps(nested(STAGE_3 | BOTH)), "--ranks", "16", *flags) == 0
    assert capsys.readouterr().out.partition("Ignored:")[2].split()[0] == idle
    assert run_check("{}", "--ranks", "16", "--ranks-per-node", "3") == 2


@pytest.mark.parametrize(
    ("enabled", "ignored"), [(True, False), ("auto", False), (False, True)], ids=str
)
def test_check_lists_the_settings_of_a_block_that_is_off(capsys, enabled, ignored):
    assert run_check(json.dumps(nested({"fp16.enabled": enabled, "fp16.hysteresis": 3}))) == 0
    assert ("fp16.hysteresis  it needs fp16.enabled" in capsys.readouterr().out) == ignored


def masked_weights_move(flat):
    model = nn.Linear(256, 1, bias=False)
    nn.init.zeros_(model.weight)
    engine = zeropp.initialize(model=model, config=nested({"optimizer.type": "Adam"} | flat))[0]
    inputs = torch.linspace(1, 2, 256) * (torch.arange(256) % 3 != 0)
    engine.backward(engine(inputs.to(engine.device)).sum())
    engine.step()
    return bool(model.weight[0, ::3].any())


@pytest.mark.parametrize("key", ["zeropp.gradient_bits", DELTAS])
@pytest.mark.parametrize("bits", [4, 3, 2])
def test_check_states_the_widths_that_disturb_zeros(ranks, capsys, key, bits):
    flat = QUANTIZED | {key: bits}
    assert run_check(json.dumps(nested(flat)), "--ranks", "2") == 0
    stated = key in capsys.readouterr().out.partition("Limits:")[2]
    assert ranks.run(2, masked_weights_move, flat)[0] == stated == (bits < 4)
