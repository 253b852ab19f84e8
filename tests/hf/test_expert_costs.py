"""What expert parallelism sends and holds, and what it tells the user of that."""

import csv
import json
from functools import partial

import oracle
import pytest
import torch
import torch.distributed as dist
import transformers
from expert_runs import Mixture, config, language_model, sgd, some
from ranks import Log
from torch.utils._python_dispatch import TorchDispatchMode

import zeropp
from zeropp.cli.main import main
from zeropp.config import load_config
from zeropp.errors import ConfigError
from zeropp.estimate import tally
from zeropp.estimate.modules import outline_of_module

NODES = {"ranks_per_node": 2}
ROW = 4 * 32 * 4 + 2 * (4 + 2 * 4)  # a token's bytes over one hop, there and back in both passes


class Fixed(Mixture):
    """Its routers choose the given experts, of 8, for every one of 10 tokens."""

    def __init__(self, experts):
        super().__init__()
        for layer in self.lm.model.layers:
            layer.mlp.experts.register_forward_pre_hook(
                lambda _, args: (args[0], args[1].new_tensor(experts).expand(10, -1), args[2])
            )

    def batch(self, generator):
        return torch.randint(3, 40, (2, 5), generator=generator)


def stats_of_a_step(make, settings):
    engine = oracle.start(make, settings, sgd)
    oracle.advance(engine, range(1))
    before = engine.stats()
    oracle.advance(engine, range(1, 2))
    stats = engine.stats()
    engine.destroy()
    return stats | {key: stats[key] - before[key] for key in stats if "bytes_" in key}


@pytest.mark.slow
def test_a_token_crosses_to_a_node_once_and_the_figures_say_so(ranks, tmp_path):
    monitor = {"enabled": True, "output_path": str(tmp_path)}
    settings = config(3, 4, zeropp=NODES, csv_monitor=monitor)
    # Experts 2 and 6 are on ranks 2 and 3, which make up the second node.
    found = ranks.run(4, stats_of_a_step, partial(Fixed, [2, 6]), settings)
    assert sum(each["token_bytes_across_nodes"] for each in found) == 2 * 20 * ROW
    assert sum(each["token_bytes_inside_node"] for each in found) == 2 * 40 * ROW
    assert list(found[0]["expert_loads"].values()) == [[0, 0, 40, 0, 0, 0, 40, 0]] * 2
    assert list(found[0]["expert_imbalance"].values()) == [2, 2]
    last = {
        file.stem: [*csv.reader(file.read_text().splitlines())][-1]
        for file in tmp_path.rglob("*.csv")
    }
    assert [float(row[1]) for name, row in last.items() if "imbalance" in name] == [2, 2]
    assert any("token_bytes_across_nodes" in name for name in last)


class Even(Mixture):
    """Its 28 tokens choose every pair of 8 experts once."""

    def __init__(self):
        super().__init__()
        pairs = torch.combinations(torch.arange(8))
        for layer in self.lm.model.layers:
            layer.mlp.experts.register_forward_pre_hook(lambda _, x: (x[0], pairs.to(x[1]), x[2]))

    def batch(self, generator):
        return torch.randint(3, 40, (2, 14), generator=generator)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "size", "zero"), some([(3, 4, {})], [(3, 4, {}), (1, 2, {}), (3, 2, oracle.LOCO)])
)
def test_the_estimate_has_the_engines_bytes_and_memory(ranks, stage, size, zero):
    settings = config(stage, size, 2, zero=zero, zeropp=NODES)
    loaded = load_config(settings, 4)
    expected = tally.estimate(outline_of_module(Even(), loaded), loaded, 2, 2, tokens=28)
    for found in ranks.run(4, stats_of_a_step, Even, settings):
        assert found["bytes_across_nodes"] == expected.bytes_across_nodes
        assert found["bytes_inside_node"] == expected.bytes_inside_node
        for kind in "weights", "gradients", "errors":
            assert found["memory"][kind] == expected.memory[kind], kind


def said_in_training(width, size):
    with Log() as log:
        make = partial(Mixture, moe_intermediate_size=width)
        oracle.advance(oracle.start(make, config(3, size), sgd), range(2))
    return log.text.count('"autoep_size": 2')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "size", "times"), some([(64, 1, 1)], [(64, 1, 1), (64, 2, 0), (1, 1, 0)])
)
def test_a_stage_3_job_that_would_gain_much_says_so_once(ranks, width, size, times):
    assert ranks.run(2, said_in_training, width, size) == [times, 0]


@pytest.mark.slow
def test_the_command_recommends_a_size(tmp_path, capsys):
    transformers.Qwen3MoeConfig(num_hidden_layers=4).save_pretrained(tmp_path)
    written = tmp_path / "written.json"
    flags = "--nodes", "2", "--device-gb", "80", "--write", str(written)
    assert main(["estimate", str(tmp_path), *flags]) == 0
    printed = capsys.readouterr().out
    assert "3, experts over 8" in printed and "times fewer bytes across nodes" in printed
    assert json.loads(written.read_text())["expert_parallel"] == {
        "enabled": True,
        "autoep_size": 16,
    }


class Largest(TorchDispatchMode):
    """The most bytes that any operation has written. A fresh host tensor takes no memory."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_fresh = func is torch.ops.aten.empty.memory_format or func.is_view
        if isinstance(result, torch.Tensor) and not is_fresh:
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


WIDE = {"num_experts": 8, "moe_intermediate_size": 333}


def build_under_init():
    settings = config(3, 4, zeropp=NODES)
    with Largest() as largest:
        with zeropp.zero.Init(config_dict_or_path=settings):
            model = language_model("qwen3_moe", **WIDE)
        param = model.model.layers[0].mlp.experts.down_proj
        with zeropp.zero.GatheredParameters(param, modifier_rank=0), torch.no_grad():
            if dist.get_rank() == 0:
                param.mul_(2)
        engine = zeropp.initialize(model=model, optimizer=sgd(model), config=settings)[0]
    return largest.nbytes, oracle.weights(engine)


def read_beside_a_modifier():
    with zeropp.zero.Init(config_dict_or_path=config(3, 2)):
        param = language_model("mixtral").model.layers[0].mlp.experts.down_proj
    with zeropp.zero.GatheredParameters(param, modifier_rank=1), torch.no_grad():
        seen = param.clone() if dist.get_rank() < 3 else None
        if dist.get_rank() == 1:
            param.add_(1)
    with zeropp.zero.GatheredParameters(param):
        return seen, param.detach().clone()


@pytest.mark.slow
def test_init_has_a_tensor_of_experts_whole_on_one_rank_only(ranks):
    expected = {n: p.detach() for n, p in language_model("qwen3_moe", **WIDE).named_parameters()}
    (down := expected["model.layers.0.mlp.experts.down_proj"]).mul_(2)
    for rank, (largest, weights) in enumerate(ranks.run(4, build_under_init)):
        assert largest < down.nbytes or rank == 0
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    plain = language_model("mixtral").model.layers[0].mlp.experts.down_proj
    for seen, after in ranks.run(4, read_beside_a_modifier):
        assert (seen is None or torch.equal(seen, plain)) and torch.equal(after, plain + 1)


# DeepSpeed's defaults, as a config that it has written out holds them.
DEFAULTS = {"validate_folding_routing": False, "async_split_plan": False, "use_grouped_mm": True}
DEFAULTS |= {"expert_tensor_parallel_size": 1, "preset_model": "qwen3_moe", "top_k": "auto"}
DEFAULTS |= {"route_norm": None, "route_scale": 1.0, "comm_backend": "comm", "comm_num_sm": 12}
DEFAULTS |= {"load_balance_coeff": None, "comm_max_tokens_per_rank": 0, "gate_up_impl": "separate"}


def size_with(**keys):
    settings = config(2, 2)
    settings["expert_parallel"] |= keys
    return load_config(settings, 4).expert_size


def test_deepspeeds_keys_are_accepted_unless_they_would_change_the_result():
    assert (size_with(**DEFAULTS), size_with(enabled=False, top_k=3)) == (2, 1)
    refused = {"top_k": 3, "route_norm": False, "route_scale": 2.5, "score_func": "sigmoid"}
    refused |= {"load_balance_coeff": 0.001, "expert_tensor_parallel_size": 2}
    for key, value in refused.items():
        with pytest.raises(ConfigError, match=f"expert_parallel.{key} is not supported"):
            size_with(**{key: value})
