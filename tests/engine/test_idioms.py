"""Ordinary PyTorch code gets PyTorch's results from sharded gradients, state and weights."""

import copy
import io
import tempfile
import warnings
from functools import partial

import oracle
import pytest
import torch
import torch.distributed as dist
from idioms import IDIOMS, ON_GRADIENTS, ON_STATE, ON_WEIGHTS, grads, seen_on_host, through_a_file
from oracle import Block, Stack, adamw, config
from staging import separate_host_memory
from torch import nn

import zeropp

HOST = {"device": "cpu"}
NVME = {"device": "nvme", "nvme_path": tempfile.gettempdir()}
SETUPS = {
    "0": (2, config(0, 2)),
    "1": (2, config(1, 2)),
    "2": (3, config(2, 2)),
    "3": (2, config(3, 2)),
    "3 on 2x2": (4, config(3, 2, zeropp={"ranks_per_node": 2, "cross_node_every": "step"})),
    "hybrid": (4, config(2, 2, zeropp={"ranks_per_node": 2, "shard_size": "node"})),
    "2 offloaded": (2, config(2, 2, zero={"offload_optimizer": HOST})),
    "3 offloaded": (2, config(3, 2, zero={"offload_optimizer": HOST, "offload_param": HOST})),
    "3 on NVMe": (2, config(3, 2, zero={"offload_optimizer": NVME, "offload_param": NVME})),
}


class Spare(Stack):
    """One layer is never used, and one weight is frozen."""

    def __init__(self):
        super().__init__(depth=2)
        self.spare = nn.Linear(3, 3)
        self.blocks[1].norm.bias.requires_grad_(False)


class Script:
    """A training loop on one rank or, given a number of `ranks`, on all their batches at once."""

    def __init__(self, settings, optimizer=adamw, ranks=None, make=Spare, given=True):
        self.model = oracle.build(make, 0).to(oracle.device())
        self.optimizer, self.engine = optimizer(self.model), None
        self.accumulation = settings["gradient_accumulation_steps"]
        self.ranks, self.batches = range(ranks) if ranks else [dist.get_rank()], 0
        if not ranks:
            with separate_host_memory():
                self.engine, returned, *_ = zeropp.initialize(
                    model=self.model, optimizer=self.optimizer, config=settings
                )
            self.optimizer = self.optimizer if given else returned

    def loss(self):
        self.batches += 1
        losses = [self.model(oracle.draw(self.model, self.batches, rank)) for rank in self.ranks]
        return sum(losses) / len(losses)

    def backward(self):
        if self.engine:
            self.engine.backward(self.loss())
        else:
            (self.loss() / self.accumulation).backward()

    def step(self):
        if self.engine:
            self.engine.step()
        elif self.batches % self.accumulation == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def weights(self):
        return oracle.weights(self.engine) if self.engine else dict(self.model.named_parameters())


def compare(ranks, size, play, settings, *arguments, tolerance=1e-5, **how):
    """`play` gets a `Script`, and returns what it saw."""
    results = ranks.run(size, run_script, play, settings, None, arguments, how)
    expected = run_script(play, settings, size, arguments, how)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


def run_script(play, settings, size, arguments, how):
    script = Script(settings, ranks=size, **how)
    return seen_on_host([play(script, *arguments), script.weights()])


def use_each(script, names):
    """Each idiom in the middle of one step's accumulation, and at its end."""
    seen = []
    for name in names:
        for _ in range(script.accumulation):
            script.backward()
            seen.append(seen_on_host(IDIOMS[name](script.model, script.optimizer)))
            script.step()
    return seen


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.sample("0", "2 offloaded", "3", "3 on 2x2")
@pytest.mark.slow
def test_gradients_are_pytorchs(ranks, setup):
    size, settings = SETUPS[setup]
    compare(ranks, size, use_each, settings, list(ON_GRADIENTS), optimizer=unclipped(setup))


def unclipped(setup):
    return adamw if "NVMe" in setup else oracle.sgd


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.sample("1", "hybrid", "3", "3 on NVMe")
def test_weights_are_pytorchs(ranks, setup):
    size, settings = SETUPS[setup]
    compare(ranks, size, use_each, settings | {"gradient_accumulation_steps": 1}, list(ON_WEIGHTS))


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("setup", ["0", "1", "2", "3", "3 on 2x2", "hybrid", "3 offloaded"])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adafactor", "normed", "combined"])
@pytest.mark.sample
@pytest.mark.slow
def test_optimizer_state_is_pytorchs(ranks, optimizer, setup, given):
    size, settings = SETUPS[setup]
    names = ["read_state", *ON_STATE, "read_state"]
    compare(
        ranks, size, use_each, settings, names, optimizer=getattr(oracle, optimizer), given=given
    )


@pytest.mark.slow
def test_state_on_nvme_is_pytorchs(ranks):
    compare(ranks, 2, use_each, SETUPS["3 on NVMe"][1], ["read_state", *ON_STATE, "read_state"])


def hold_across_steps(script):
    """A gradient keeps its values once it is cleared, while state goes on changing."""
    script.backward()
    held = grads(script.model)[:2] + [grad.detach().view(-1) for grad in grads(script.model)[2:]]
    script.step()
    state = script.optimizer.state[script.model.head.weight]
    moment, taken = state["exp_avg"], script.optimizer.state.pop(script.model.embed.weight)
    for _ in range(2):
        script.backward()
        script.step()
    script.optimizer.state[script.model.embed.weight] = taken
    seen = seen_on_host([held, moment, state["step"], taken])
    script.backward()
    script.step()
    return seen


def hook_gradients(script):
    seen = []

    def halve(param):
        seen.append(param.grad.norm())
        param.grad.mul_(0.5)

    for param in (script.model.head.weight, script.model.spare.weight):
        param.register_post_accumulate_grad_hook(halve)
    for _ in range(4):
        script.backward()
        script.step()
    return seen


def step_in_backward(script):
    """Each parameter of the head has an optimizer of its own too, which its hook steps."""
    own = {p: torch.optim.SGD([p], lr=0.1) for p in script.model.head.parameters()}

    def step(param):
        own[param].step()
        own[param].zero_grad()

    for param in own:
        param.register_post_accumulate_grad_hook(step)
    for _ in range(4):
        script.backward()
        script.step()


def scale_by_torch(script):
    """The loop of a DDP script, with not a word of the engine. The second step overflows."""
    scaler, seen = torch.amp.GradScaler(oracle.device().type, init_scale=1024), []
    for step in range(4):
        scaler.scale(script.loss()).backward()
        if step == 1:
            script.model.head.bias.grad[-1] = float("inf")
        if step < 3:
            scaler.unscale_(script.optimizer)
            seen.append(nn.utils.clip_grad_norm_(script.model.parameters(), 0.1).nan_to_num(0, 0))
        scaler.step(script.optimizer)
        scaler.update()
        script.optimizer.zero_grad()
    return seen, torch.tensor(scaler.get_scale())


def step_by_hand(script):
    script.backward()
    with torch.no_grad():
        script.model.head.weight -= 0.1 * script.model.head.weight.grad
    script.model.head.bias.data = script.model.head.bias.data - 0.1 * script.model.head.bias.grad
    if script.engine:
        dist.all_reduce(script.model.embed.weight.grad)
        script.model.embed.weight.grad /= dist.get_world_size()
    script.step()


def load_a_submodule(script):
    torch.manual_seed(5)
    script.model.blocks[1].load_state_dict(Block().state_dict())
    with pytest.raises(RuntimeError, match=r"size mismatch for up.weight.*\[29, 13\]"):
        script.model.blocks[0].load_state_dict({"up.weight": torch.zeros(3, 3)}, strict=False)
    script.backward()
    script.step()


def keep_a_backup_over_a_step(script):
    weight = script.model.blocks[0].up.weight
    backup, weight.data = weight.data, torch.ones_like(weight)
    script.backward()
    script.step()
    with zeropp.zero.GatheredParameters(script.model.head.weight):
        gathered, script.model.head.weight.data = (
            script.model.head.weight.data,
            torch.ones(17, 13).to(weight.device),
        )
    script.backward()
    script.step()
    weight.data = backup
    return gathered


def run_copies(script):
    script.backward()
    script.step()
    batch = oracle.draw(script.model, 0, 0)
    pickled = through_a_file(script.model, weights_only=False)
    return [each(batch) for each in (copy.deepcopy(script.model), pickled)]


def assign_before_a_plain_backward(script):
    for param in script.model.head.parameters():
        param.grad = torch.ones_like(param)
    script.loss().backward()
    script.model.embed.weight.grad = 0.5 * script.model.embed.weight.grad
    script.loss().backward()
    script.optimizer.step()


def use_gradients_in_the_graph(script):
    """As elastic weight consolidation does, and a mask that is chosen by the gradients."""
    weight, bias = script.model.head.parameters()
    script.backward()
    fisher, mask = weight.grad**2, bias.grad > 0
    script.step()
    bias.register_hook(lambda grad: grad * mask)
    for _ in range(2):
        (script.loss() + 50 * (fisher * weight**2).sum()).backward()
        script.step()


def keep_gradients_as_zeros(script):
    """They can be read after the step, and zeros let momentum move a layer that is not used."""
    (script.loss() + script.model.spare(script.model.spare.bias).sum()).backward()
    seen = []
    for owner in (script.optimizer, script.model):
        script.optimizer.step()
        seen.append(nn.utils.get_total_norm(grads(script.model)))
        owner.zero_grad(set_to_none=False)
        seen.append(script.model.spare.weight.grad.cpu().clone())
        script.backward()
    script.step()
    return seen


def edit_by_detours(script):
    for _ in range(2):
        script.backward()
        grad = script.model.head.weight.grad
        if grad.is_cpu:
            grad.numpy()[:9] = 0
        seen = torch.add(script.model.head.bias.grad, 1, out=torch.empty(0, device=grad.device))
        script.step()
        script.optimizer.state[script.model.head.bias]["step"].data.fill_(9)
    return seen


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    "play",
    [
        assign_before_a_plain_backward,
        use_gradients_in_the_graph,
        keep_gradients_as_zeros,
        edit_by_detours,
        hold_across_steps,
        scale_by_torch,
        step_by_hand,
        load_a_submodule,
        keep_a_backup_over_a_step,
        run_copies,
    ],
)
def test_a_script_gets_pytorchs_result(ranks, play, stage):
    compare(ranks, 2, play, config(stage))


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("play", [hook_gradients, step_in_backward])
def test_post_accumulate_hooks_get_the_gradient(ranks, play, stage):
    compare(ranks, 2, play, config(stage, accumulation=2))


def fused_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, fused=True)


def test_grad_scaler_unscales_for_an_optimizer_that_would_do_so_itself(ranks):
    compare(ranks, 2, scale_by_torch, config(2), optimizer=fused_adamw)


def write_in_one_step(script):
    """The gradient is far above DeepSpeed's default limit of 1."""
    for step in range(3):
        loss = 100 * script.loss()
        loss.backward()
        if step == 1:
            script.model.head.bias.grad.mul_(2)
        elif not script.engine:
            nn.utils.clip_grad_norm_(script.model.parameters(), 1.0)
        script.optimizer.step()
        script.optimizer.zero_grad()


@pytest.mark.parametrize("stage", [1, 3])
def test_default_clipping_spares_a_step_in_which_the_script_wrote(ranks, stage):
    settings = {key: value for key, value in config(stage).items() if key != "gradient_clipping"}
    compare(ranks, 2, write_in_one_step, settings, optimizer=partial(slow_sgd))


def slow_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def clip_in_16_bits(settings, by_script):
    engine = oracle.start(Stack, settings, oracle.sgd)
    for step in range(3):
        engine.backward(engine(oracle.draw(engine.module, step, engine.global_rank)))
        if by_script:
            for grad in grads(engine.module):  # each would round to zero in fp16
                grad.mul_(2**-30)
            for param in engine.module.parameters():
                param.grad = param.grad * 2.0**15 * 2.0**15
            nn.utils.clip_grad_value_(engine.module.parameters(), 1e4)
        engine.step()
    return oracle.weights(engine)


@pytest.mark.parametrize(
    "precision", [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 256}}]
)
def test_work_on_a_16_bit_gradient_keeps_the_precision_of_its_sum(ranks, precision):
    runs = [
        ranks.run(2, clip_in_16_bits, config(3, **precision), each)[0] for each in (True, False)
    ]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def compare_16_bit_gradients():
    engine = oracle.start(Stack, config(3, bf16={"enabled": True}))
    engine.backward(engine(oracle.draw(engine.module, 0, engine.global_rank)))
    for grad in grads(engine.module):
        assert (grad == grad.full_tensor()).all() and (grad.abs() >= grad.abs().max()).any()


def test_comparisons_are_of_the_values_that_a_script_sees(ranks):
    ranks.run(2, compare_16_bit_gradients)


def meet_the_limits(stage):
    script = Script(config(stage), optimizer=lambda model: adamw(model.blocks))
    script.backward()
    assert script.model.spare.weight.grad is None
    with pytest.raises(zeropp.errors.UsageError, match="head.weight was used, but"):
        script.model.head.weight.grad.norm()
    script.step()

    weight = script.model.blocks[0].up.weight
    count = script.optimizer.state[weight]["step"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of a reference cycle
        script.loss().backward(create_graph=True)
    with pytest.raises(zeropp.errors.UsageError, match=r"use torch.autograd.grad"):
        weight.grad.square()
    nn.utils.clip_grad_norm_(weight, 1.0)
    script.step()

    script.backward()
    count.zero_()
    with pytest.raises(zeropp.errors.UsageError, match="kept over a step"):
        script.step()


@pytest.mark.parametrize("stage", [1, 3])
def test_what_would_differ_from_pytorch_raises(ranks, stage):
    ranks.run(2, meet_the_limits, stage)


def count_messages(depth):
    engine = oracle.start(partial(Stack, depth), config(3))
    engine.backward(engine(oracle.draw(engine.module, 0, 0)))
    presence, before = engine._manager.mesh.world._presence, engine.stats()["bytes_inside_node"]
    start = presence.agreements
    nn.utils.clip_grad_norm_(engine.module.parameters(), 0.01)
    for param in engine.module.parameters():
        param.grad.mul_(torch.ones_like(param)).clamp_(-1, 1)[:1].zero_()
        param.grad = param.grad.abs().sqrt()
    return presence.agreements - start, engine.stats()["bytes_inside_node"] - before


def test_clipping_sends_one_message_and_element_wise_work_none(ranks):
    for depth in (1, 8):
        assert ranks.run(2, count_messages, depth) == [(1, 0)] * 2


def under_init():
    with zeropp.zero.Init():
        model = oracle.build(Stack, 0)
    shapes = [
        (p.shape, p.ndim, p.numel(), p.ds_shape, p.ds_status.name) for p in model.parameters()
    ]
    return shapes, dict(through_a_file(model.state_dict()))


def test_a_model_under_init_has_its_shapes_and_values(ranks):
    plain = oracle.build(Stack, 0)
    expected = [(p.shape, p.ndim, p.numel(), p.shape, "NOT_AVAILABLE") for p in plain.parameters()]
    for shapes, values in ranks.run(2, under_init):
        assert shapes == expected
        torch.testing.assert_close(values, dict(plain.state_dict()), rtol=0, atol=0)


def pickle_of_model():
    torch.save(oracle.start(Stack, config(3)).module, file := io.BytesIO())
    return b"zeropp" in file.getvalue()


def test_a_pickled_model_loads_without_zeropp(ranks):
    assert ranks.run(2, pickle_of_model) == [False] * 2


ALONE = {
    "write": lambda script: script.model.head.weight.grad.zero_(),
    "drop": lambda script: setattr(script.model.head.weight, "grad", None),
}


def on_rank_0_alone(name):
    script = Script(config(3))
    for step in range(2):
        script.backward()
        if step and dist.get_rank() == 0:
            ALONE[name](script)
        script.step()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("write", "Only some ranks changed a gradient"),
        ("drop", "Only some ranks changed a gradient"),
    ],
)
def test_a_rank_that_acts_alone_gets_an_error_on_all(ranks, name, message):
    for failure in ranks.attempt(2, on_rank_0_alone, name):
        assert "ZeroppError" in failure.kinds and message in failure.message


def assign_own_gradient():
    script = Script(config(2))
    weight = script.model.head.weight
    (weight.grad,) = torch.autograd.grad(script.loss(), weight)
    with pytest.raises(zeropp.errors.UsageError, match="Ranks assigned different tensors"):
        script.step()


def test_gradients_that_differ_by_rank_are_refused(ranks):
    ranks.run(2, assign_own_gradient)


def save_in_client_state(folder):
    script = Script(config(3))
    script.backward()
    script.step()
    kept = {"best": script.model.state_dict(), "state": script.optimizer.state_dict()["state"]}
    script.engine.save_checkpoint(folder, client_state=kept)
    assert script.engine.save_16bit_model(folder)  # with no flag in the config
    loaded = script.engine.load_checkpoint(folder)[1]
    return seen_on_host([loaded, torch.load(folder / "pytorch_model.bin")]), seen_on_host(
        [kept, kept["best"]]
    )


@pytest.mark.slow
def test_checkpoints_and_exports_hold_sharded_values_whole(ranks, tmp_path):
    for loaded, saved in ranks.run(2, save_in_client_state, tmp_path):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
