import inspect
import math

import pytest
import torch
from ranks import Log

from zeropp.config import load_config
from zeropp.config.params import OPTIMIZERS, SCHEDULERS
from zeropp.data import RepeatingLoader, build_loader
from zeropp.errors import ConfigError, UntestedOptimizerError, UsageError, ZeRORuntimeException
from zeropp.ops.adagrad import DeepSpeedCPUAdagrad
from zeropp.ops.adam import DeepSpeedCPUAdam, FusedAdam
from zeropp.ops.lion import DeepSpeedCPULion, FusedLion
from zeropp.optim import schedules
from zeropp.optim.factory import build_optimizer, check_optimizer


def weights():
    return [torch.nn.Parameter(torch.linspace(-1, 1, 5))]


def config_of(stage=2, offload=False, **keys):
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu" if offload else "none"}}
    return load_config({"train_batch_size": 1, "zero_optimization": zero, **keys}, 1)


def schedule_of(name, params):
    named = config_of(scheduler={"type": name.lower(), "params": params}).scheduler
    return schedules.build_scheduler(named.type, named.params, torch.optim.Adam(weights(), 0.5))


WARMUP = {"warmup_num_steps": 4, "warmup_type": "linear", "total_num_steps": 10}
CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": 1}
RANGE = {"lr_range_test_min_lr": 0.1, "lr_range_test_step_size": 2, "lr_range_test_step_rate": 2}
# The rate of each update in turn.
CURVES = [
    (
        "WarmupLR",
        {"warmup_num_steps": 4, "warmup_min_lr": 0.1},
        [0.1, 0.1, 0.3, 0.1 + 0.4 * math.log(3, 4), 0.5, 0.5, 0.5],
    ),
    ("WarmupLR", {"warmup_num_steps": 0}, [0, 0, 0.5, 0.5]),
    (
        "WarmupDecayLR",
        {**WARMUP, "warmup_min_lr": 0.1, "warmup_max_lr": 1},
        [0.1, 0.1, 0.325, 0.55, 0.775, 1, 0.85, 0.7, 0.55, 0.4, 0.25, 0.1, 0.1],
    ),
    (
        "WarmupCosineLR",
        {**WARMUP, "warmup_min_ratio": 0.1, "cos_min_ratio": 0.2},
        [0, 0.05, 0.1625, 0.275, 0.3875, 0.47321, 0.4, 0.3, 0.2, 0.12679, 0.1, 0.1, 0.1],
    ),
    (
        "OneCycle",
        {**CYCLE, "cycle_first_step_size": 3, "cycle_second_step_size": 5}
        | {"decay_lr_rate": 0.5, "decay_step_size": 2},
        [0.1, 0.4, 0.7, 1, 0.82, 0.64, 0.46, 0.28, 0.1, 0.08, 0.06667, 0.05714],
    ),
    (
        "OneCycle",
        {**CYCLE, "cycle_first_step_size": 4, "cycle_first_stair_count": 2},
        [0.1, 0.1, 0.55, 0.55, 1, 0.55, 0.55, 0.1, 0.1, 0.1],
    ),
    ("LRRangeTest", RANGE, [0.1, 0.2, 0.3, 0.4]),
    ("LRRangeTest", {**RANGE, "lr_range_test_staircase": True}, [0.1, 0.1, 0.3, 0.3, 0.5]),
    ("StepLR", {"step_size": "2", "gamma": 0.1}, [0.5, 0.5, 0.05, 0.05, 0.005]),
]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("name", "params", "expected"), CURVES)
def test_curves_and_resuming(name, params, expected):
    schedule = schedule_of(name, params)
    for rate in expected:
        assert schedule.optimizer.param_groups[0]["lr"] == pytest.approx(rate, abs=1e-5)
        if name in schedules.VALID_LR_SCHEDULES:
            resumed = schedule_of(name, params)
            resumed.load_state_dict(schedule.state_dict())
            assert [resumed.optimizer.param_groups[0]["lr"]] == schedule.get_last_lr()
        schedule.step()


def test_one_cycle_moves_the_first_beta_against_the_rate():
    params = {"cycle_first_step_size": 2, "decay_step_size": 1, "decay_mom_rate": 0.01}
    schedule = schedule_of("OneCycle", CYCLE | params)
    for beta in (0.9, 0.85, 0.8, 0.85, 0.9, 0.909):
        assert schedule.optimizer.param_groups[0]["betas"] == pytest.approx((beta, 0.999))
        schedule.step()


def test_each_group_has_its_own_rate():
    optimizer = torch.optim.Adam([{"params": weights(), "lr": 1}, {"params": [], "lr": 2}])
    with pytest.raises(ConfigError, match="3 values, but the optimizer has 2 groups"):
        schedules.WarmupLR(optimizer, warmup_max_lr=[1, 2, 3])
    schedule = schedules.WarmupLR(optimizer, [0, 1], warmup_num_steps=2, warmup_type="linear")
    schedule.step(1)
    assert schedule.get_last_lr() == [0.5, 1.5]


PEAKED = [
    ("WarmupLR", "warmup_max_lr", {"warmup_num_steps": 3}),
    ("WarmupDecayLR", "warmup_max_lr", WARMUP | {"warmup_min_lr": 0.01}),
    ("OneCycle", "cycle_max_lr", {"cycle_min_lr": 0.01, "cycle_first_step_size": 4}),
    ("OneCycleLR", "max_lr", {"total_steps": 10, "pct_start": 0.5}),
]


def three_groups(wrap=float):
    own = [{"params": weights(), "lr": wrap(rate)} for rate in (2.0, 0.001)]
    return torch.optim.Adam([{"params": weights()}, *own], wrap(0.5))


def highest_rates(schedule):
    seen = []
    for _ in range(8):
        seen.append([float(group["lr"]) for group in schedule.optimizer.param_groups])
        schedule.step()
    return [max(rates) for rates in zip(*seen)]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("peak", [0.5, 0.25])
@pytest.mark.parametrize(("name", "key", "params"), PEAKED)
def test_one_peak_is_for_the_groups_without_a_rate_of_their_own(name, key, params, peak):
    with Log() as log:
        schedule = schedules.build_scheduler(name, params | {key: peak}, three_groups())
    assert highest_rates(schedule) == pytest.approx([peak, 2, 0.001])
    assert peak != 0.5 or not log.text


@pytest.mark.parametrize("name", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
def test_with_no_peak_each_group_rises_to_its_rate_in_its_own_tensor(name):
    optimizer = three_groups(torch.tensor)
    tensors = [group["lr"] for group in optimizer.param_groups]
    params = REQUIRED[name] | ({"warmup_min_ratio": 1} if "Cosine" in name else {})
    for first in (0.5, 0.5, 0.125):  # a second engine builds its schedule on the same optimizer
        if first == 0.125:
            tensors[0].fill_(first)
        schedule = schedules.build_scheduler(name, params, optimizer)
        assert highest_rates(schedule) == pytest.approx([first, 2, 0.001])
    assert all(group["lr"] is tensor for group, tensor in zip(optimizer.param_groups, tensors))


def test_groups_that_share_a_tensor_get_a_rate_each():
    optimizer = torch.optim.Adam([{"params": weights()} for _ in range(3)], torch.tensor(0.5))
    shared = optimizer.defaults["lr"]
    schedule = schedules.WarmupLR(optimizer, 0, [1, 1, 2], warmup_num_steps=2)
    assert highest_rates(schedule) == [1, 1, 2]
    assert [group["lr"] is shared for group in optimizer.param_groups] == [True, True, False]


REQUIRED = {
    "WarmupLR": {"warmup_num_steps": 3},
    "WarmupDecayLR": WARMUP,
    "WarmupCosineLR": WARMUP,
    "OneCycle": CYCLE | {"cycle_first_step_size": 2},
    "LRRangeTest": RANGE,
}


def arguments_named(*endings):
    return [
        (name, key) for name in REQUIRED for key in SCHEDULERS[name].kinds if key.endswith(endings)
    ]


def rates_and_betas(name, params, groups):
    """Of each update, for each group."""
    named = config_of(scheduler={"type": name, "params": REQUIRED[name] | params}).scheduler
    optimizer = torch.optim.Adam([{"params": weights()} for _ in range(groups)], 0.5)
    schedule, seen = schedules.build_scheduler(name, named.params, optimizer), []
    for _ in range(12):
        seen.append([(group["lr"], group["betas"]) for group in optimizer.param_groups])
        schedule.step()
    return list(zip(*seen))


@pytest.mark.parametrize(
    ("name", "key"), arguments_named("min_lr", "max_lr", "_mom", "warmup_min_ratio")
)
def test_a_list_gives_each_group_the_curve_of_its_own_value(name, key):
    alone = [rates_and_betas(name, {key: value}, 1)[0] for value in (0.25, 0.75)]
    assert rates_and_betas(name, {key: [0.25, 0.75]}, 2) == alone and alone[0] != alone[1]
    with pytest.raises(ConfigError, match=f"{key} has 2 values, but the optimizer has 3"):
        rates_and_betas(name, {key: [0.25, 0.75]}, 3)


@pytest.mark.parametrize("size", [-1, 0])
@pytest.mark.parametrize(("name", "key"), arguments_named("_steps", "_size", "_count"))
def test_a_size_gives_a_curve_or_is_refused_by_name(name, key, size):
    if size == 0 and key not in ("cycle_first_step_size", "lr_range_test_step_size"):
        assert all(0 <= rate <= 1 for rate, _ in rates_and_betas(name, {key: size}, 1)[0])
        return
    with pytest.raises(ConfigError, match=f"{key} is {size}, but"):
        schedule_of(name, REQUIRED[name] | {key: size})
    with pytest.raises(ConfigError, match=f"{key} is {size}, but"):
        getattr(schedules, name)(torch.optim.Adam(weights()), **REQUIRED[name] | {key: size})


def test_one_cycle_says_which_arguments_do_nothing():
    optimizer = torch.optim.SGD(weights(), momentum=0.5)
    with Log() as log:
        schedule = schedules.OneCycle(torch.optim.Adam(weights()), **CYCLE)
        assert schedule.get_mom() == [(0.9, 0.999)] and not log.text
        assert schedules.OneCycle(optimizer, **CYCLE, decay_lr_rate=1).get_mom() is None
    assert "until decay_step_size is set" in log.text and "momentum alone" in log.text


@pytest.mark.parametrize("name", schedules.VALID_LR_SCHEDULES)
def test_the_config_knows_each_schedules_arguments(name):
    _, *arguments = inspect.signature(getattr(schedules, name)).parameters.values()
    assert {a.name for a in arguments} == set(SCHEDULERS[name].kinds)
    assert {a.name for a in arguments if a.default is a.empty} == set(SCHEDULERS[name].required)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("name", "params", "reference"),
    [
        ("Adam", {}, torch.optim.AdamW),
        ("Adam", {"adam_w_mode": False}, torch.optim.Adam),
        ("Adam", {"adam_w_mode": False, "torch_adam": True}, torch.optim.Adam),
        ("AdamW", {"adam_w_mode": False}, torch.optim.AdamW),
        ("AdamW", {"amsgrad": True}, torch.optim.AdamW),
        ("Adagrad", {}, torch.optim.Adagrad),
        ("Adagrad", {"lr_decay": 0.5}, torch.optim.Adagrad),
        ("SGD", {"momentum": 0.9}, torch.optim.SGD),
    ],
)
def test_named_optimizers_step_as_torch_does(name, params, reference, offload):
    params = {"lr": 0.1, "weight_decay": 0.3, **params}
    ours, theirs = weights(), weights()
    config = config_of(offload=offload, optimizer={"type": name, "params": params})
    known = inspect.signature(reference).parameters
    optimizers = [
        build_optimizer(config, ours, torch.nn.Module()),
        reference(theirs, **{key: value for key, value in params.items() if key in known}),
    ]
    for step in range(3):
        for (weight,), optimizer in zip((ours, theirs), optimizers):
            weight.grad = torch.linspace(1, 2, 5) / 10**step
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_offload_picks_the_cpu_classes():
    built = {
        (name, offload): type(
            build_optimizer(
                config_of(offload=offload, optimizer={"type": name}), weights(), torch.nn.Module()
            )
        )
        for name in OPTIMIZERS
        for offload in (False, True)
    }
    assert (built["Adam", False], built["AdamW", True]) == (FusedAdam, DeepSpeedCPUAdam)
    assert (built["Lion", False], built["Lion", True]) == (FusedLion, DeepSpeedCPULion)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdagrad])
def test_the_offload_guard(kind):
    optimizer = kind(weights())
    with pytest.raises(ZeRORuntimeException, match='CPUAdam.*"zero_force_ds_cpu_optimizer": false'):
        check_optimizer(config_of(offload=True), optimizer, from_client=True)
    check_optimizer(config_of(offload=True), optimizer, from_client=False)
    check_optimizer(config_of(offload=True, zero_force_ds_cpu_optimizer=False), optimizer, True)
    check_optimizer(config_of(), optimizer, from_client=True)
    for made_for_it in (DeepSpeedCPUAdam, DeepSpeedCPULion):
        check_optimizer(config_of(offload=True), made_for_it(weights()), from_client=True)


@pytest.mark.parametrize("kind", [torch.optim.SGD, type("LambdaAdam", (torch.optim.Adam,), {})])
def test_untested_optimizers_need_permission(kind):
    optimizer = kind(weights())
    with pytest.raises(UntestedOptimizerError, match="zero_allow_untested_optimizer"):
        check_optimizer(config_of(), optimizer, from_client=False)
    check_optimizer(config_of(zero_allow_untested_optimizer=True), optimizer, True)
    check_optimizer(config_of(stage=0), optimizer, True)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("name", ["LBFGS", "SparseAdam", "AdaLomo"])
def test_optimizers_that_cannot_be_sharded_are_refused(name, stage):
    base = type(name, (torch.optim.SGD,), {})
    config = config_of(stage, zero_allow_untested_optimizer=True)
    for kind in (base, type("Mine", (base,), {})):
        with pytest.raises(UsageError, match=f"cannot run {name}: it"):
            check_optimizer(config, kind(weights()), from_client=True)


def test_ranks_share_out_each_epoch_in_a_new_order():
    loaders = [build_loader(range(11), 2, rank, 3, collate_fn=list) for rank in range(3)]
    epochs = [[list(loader) for loader in loaders] for _ in range(2)]
    for epoch in epochs:
        assert [len(batches) for batches in epoch] == [2, 2, 2]
        assert {item for batches in epoch for batch in batches for item in batch} == set(range(11))
    assert epochs[0] != epochs[1]
    loaders[0].data_sampler.set_epoch(0)
    repeating = RepeatingLoader(loaders[0])
    assert [next(repeating) for _ in range(4)] == epochs[0][0] + epochs[1][0]


def test_the_loader_drops_a_short_batch_and_refuses_streams():
    assert [len(batch) for batch in build_loader(range(5), 2, 0, 1, drop_last=True)] == [2, 2]
    with pytest.raises(UsageError, match="dataset with a length"):
        build_loader(iter(range(5)), 2, 0, 1)
