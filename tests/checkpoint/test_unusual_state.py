"""Models that changed after `initialize`, and optimizers that keep more than moments."""

import collections
import copy

import pytest
import tiny
import torch
import torch.distributed as dist
from ranks import Log
from saved_runs import LOCO, assert_same, start, train_and_save, weights
from torch import nn

from zeropp.checkpoint.folder import open_checkpoint
from zeropp.errors import CheckpointError
from zeropp.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

UNITS = {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}


class Distilled(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.student = nn.Linear(4, 4)
        self.target = nn.Linear(4, 4).requires_grad_(False)
        self.other = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, inputs):
        return self.target(inputs)


def replace_module(model):
    model.target = copy.deepcopy(model.student).requires_grad_(False)


def replace_parameter(model):
    model.target.weight = nn.Parameter(torch.full((4, 4), 0.5).to(model.student.bias.device), False)


def swap_modules(model):
    model.target, model.other = model.other, model.target


def remove_trained(model):
    del model.student


def saves_the_live_model(change, folder):
    for stage, codes in [(0, False), (2, False), (3, False), (3, True)]:
        config = tiny.config(stage, UNITS | {"zero_quantized_nontrainable_weights": codes})
        engine = start(config, model=Distilled(0))
        change(engine.module)
        live = weights(engine)
        engine.save_checkpoint(folder)
        engine.save_16bit_model(folder)
        assert_same(get_fp32_state_dict_from_zero_checkpoint(folder), live)
        assert_same(torch.load(folder / "pytorch_model.bin"), live)
        for changed in (False, True):
            resumed = start(config, model=Distilled(1))
            if changed:
                change(resumed.module)
            resumed.load_checkpoint(folder, load_module_strict=change is not remove_trained)
            found = {name: value for name, value in weights(resumed).items() if name in live}
            # Weights are at most 0.5, so 8-bit codes round them by less than 0.5 / 127.
            torch.testing.assert_close(found, live, rtol=0, atol=codes * 0.5 / 127)


@pytest.mark.parametrize(
    "change", [replace_module, replace_parameter, swap_modules, remove_trained]
)
@pytest.mark.slow
def test_a_model_is_saved_as_it_is_now(ranks, tmp_path, change):
    ranks.run(2, saves_the_live_model, change, tmp_path)


def borrows_a_module(folder):
    engine, lender = (start(tiny.config(3, UNITS), model=Distilled(seed)) for seed in (0, 1))
    engine.module.target = lender.module.target
    for save in (engine.save_checkpoint, engine.save_16bit_model):
        with pytest.raises(CheckpointError, match="target.weight.*another engine"):
            save(folder)


def test_another_engines_shards_are_not_saved_empty(ranks, tmp_path):
    ranks.run(2, borrows_a_module, tmp_path)


# Each makes a state from a gradient, and then updates it and returns a direction.
KEEPS = {
    "counter": (lambda g: g.new_zeros(1), lambda s, g: g / s.add_(1)),
    "norm": (lambda g: g.new_ones(()), lambda s, g: g / s.add_(g.norm())),
    "column": (lambda g: g.new_zeros(len(g), 1), lambda s, g: s.add_(g[:, None])[:, 0]),
    "stack": (lambda g: g.new_zeros(2, len(g)), lambda s, g: s.copy_(s.flip(0) + g)[0]),
    "pair": (lambda g: g.new_ones(2), lambda s, g: g * s.mul_(0.9).sum()),
    "history": (lambda g: collections.deque(maxlen=3), lambda s, g: s.append(g.clone()) or sum(s)),
}


class Keeping(torch.optim.Optimizer):
    def __init__(self, params, kind, key):
        super().__init__(params, {"lr": 0.05, "kind": kind, "key": key})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            make, update = KEEPS[group["kind"]]
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state[group["key"]] = make(param.grad)
                param -= group["lr"] * update(state[group["key"]], param.grad)


def keeping(kind, stage, seed, steps="auto", key="kept"):
    torch.manual_seed(seed)
    model = nn.Linear(129, 1, bias=False)  # on two ranks, the second has one element
    config = {"train_batch_size": 2, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": stage}
    config["zeropp"] = {"optimizer_steps": steps}
    return start(config, model=model, optimizer=Keeping(model.parameters(), kind, key))


def advance(engine):
    for _ in range(2):
        engine.backward(engine(torch.linspace(-1, 2, 129, device=engine.device)).sin().sum())
        engine.step()
    return weights(engine)


def resumes_with(kind, folder):
    engine = keeping(kind, 2, seed=0, steps="slices")
    advance(engine)
    engine.save_checkpoint(folder)
    expected = advance(engine)
    same = keeping(kind, 3, seed=1)
    same.load_checkpoint(folder)
    assert_same(advance(same), expected)

    unsharded = keeping(kind, 0, seed=1)
    before = weights(unsharded)
    if kind == "counter":
        unsharded.load_checkpoint(folder)
        assert_same(advance(unsharded), expected)
    elif kind == "norm":
        with Log() as log:
            unsharded.load_checkpoint(folder)
        assert dist.get_rank() or "['kept'] differed among the shards" in log.text
    else:
        with pytest.raises(CheckpointError, match=r"\['kept'\] for weight.*load_optimizer_states"):
            unsharded.load_checkpoint(folder)
        assert_same(weights(unsharded), before)
        unsharded.load_checkpoint(folder, load_optimizer_states=False)


@pytest.mark.parametrize("kind", KEEPS)
@pytest.mark.slow
def test_optimizer_state_of_any_shape_resumes_or_says_why_not(ranks, tmp_path, kind):
    ranks.run(2, resumes_with, kind, tmp_path)


def resumes_anywhere(kind, folder, key="kept"):
    engine = keeping(kind, 2, seed=0, key=key)
    advance(engine)
    engine.save_checkpoint(folder)
    expected = advance(engine)
    for stage in (3, 0):
        resumed = keeping(kind, stage, seed=1, key=key)
        resumed.load_checkpoint(folder)
        torch.testing.assert_close(advance(resumed), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["counter", "norm", "pair", "history"])
@pytest.mark.slow
def test_such_state_resumes_at_any_stage_if_it_was_made_on_sharded_tensors(ranks, tmp_path, kind):
    ranks.run(2, resumes_anywhere, kind, tmp_path)


def test_a_key_may_contain_the_prefix_of_shared_state(ranks, tmp_path):
    ranks.run(2, resumes_anywhere, "history", tmp_path, "unshared.kept")


def without_errors(folder):
    def config(keep):
        ours = {"ranks_per_node": 1, "weight_delta_bits": 4, "save_loco_errors": keep}
        return tiny.config(2, LOCO, zeropp=ours)

    def kinds(keep):
        train_and_save(config(keep), folder / str(keep))
        return {
            key.rpartition("/")[2] for key in open_checkpoint(folder / str(keep)).section("local/")
        }

    assert kinds(True) == {"replica", "error0", "error_gains"} and kinds(False) == {"replica"}
    fresh, trained = start(config(True)), start(config(True))
    tiny.train(trained, range(2))
    with Log() as log:
        fresh.load_checkpoint(folder / "False")
    assert dist.get_rank() or "saved without LoCo's errors" in log.text
    trained.load_checkpoint(folder / "False")
    assert tiny.train(fresh, range(3, 6)) == tiny.train(trained, range(3, 6))


@pytest.mark.slow
def test_locos_errors_can_be_left_out(ranks, tmp_path):
    ranks.run(2, without_errors, tmp_path)
