"""A few steps in every mode, and the script that records what they give in record.json.

    PYTHONPATH=CHECKOUT:tests python tests/engine/recorded_runs.py

CHECKOUT holds the zeropp whose behaviour is to be kept. Runs that are in the record already stay
as they are, so to change one on purpose, delete its line first.
"""

import json
from pathlib import Path
from typing import NamedTuple

import oracle
import torch
from staging import CPU, separate_host_memory

import zeropp

RECORD = Path(__file__).with_name("record.json")
STEPS = 5
LAYOUTS = {"1": (1, 1), "2": (2, 2), "2x1": (2, 1), "3": (3, 3), "2x2": (4, 2)}  # ranks, to a node


def zero(**keys):
    return {"zero_optimization": keys}


def ours(**keys):
    return {"zeropp": keys}


def fused(name, **params):
    return {"optimizer": {"type": name, "params": {"lr": 0.01, "weight_decay": 0.1, **params}}}


# A run is named by the words that make up its config. Without an optimizer, it has a client's SGD.
WORDS = {
    **{f"stage{stage}": zero(stage=stage) for stage in range(4)},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2}},
    "overflow": {"fp16": {"initial_scale_power": 12, "loss_scale_window": 1, "hysteresis": 1}},
    "accumulate": {"gradient_accumulation_steps": 3},
    "clip": {"gradient_clipping": 1.0},
    "bf16-sums": {"data_types": {"grad_accum_dtype": "bf16"}},
    "bf16-wire": {"communication_data_type": "bf16"},
    "fp32-wire": {"communication_data_type": "fp32"},
    "prescale": {"prescale_gradients": True},
    "predivide": {"gradient_predivide_factor": 1.5},
    "adamw": fused("AdamW"),
    "adam": fused("Adam", adam_w_mode=False),
    "lion": fused("Lion"),
    "adagrad": fused("Adagrad"),
    "offload": zero(offload_optimizer=CPU),
    "offload-weights": zero(offload_param=CPU),
    "merged": zero(stage3_param_persistence_threshold=1000),
    "no-prefetch": zero(stage3_prefetch_bucket_size=0),
    "qgz": zero(zero_quantized_gradients=True),
    "loco": zero(zero_quantized_gradients=True, zeropp_loco_param={"err_beta": 0.8, "reset_T": 3}),
    **{f"gradients{bits}": ours(gradient_bits=bits) for bits in (8, 3, 2)},
    **{f"inside-{bits}": ours(intra_node_bits=bits) for bits in (4, "exact")},
    **{f"deltas{bits}": ours(weight_delta_bits=bits) for bits in (8, 4, 3, 2)},
    "qwz": zero(zero_quantized_weights=True),
    "hpz": zero(zero_hpz_partition_size=2),
    "frozen8": zero(zero_quantized_nontrainable_weights=True),
    "once-a-step": ours(cross_node_every="step"),
    # These change the script and not the config.
    **{word: {} for word in ("recompute", "reentrant", "skip", "init", "edit", "own-optimizer")},
}

_EVERYWHERE = [
    *(f"stage{stage}" for stage in range(4)),
    *(f"stage{stage} bf16 adamw accumulate clip" for stage in range(4)),
    "stage1 fp16 adamw",
    "stage2 fp16 accumulate clip",
    "stage3 fp16 adamw offload",
    "stage2 bf16 adamw offload accumulate",
    "stage3 bf16 offload offload-weights accumulate clip",
    "stage2 loco adamw",
    "stage3 bf16 init adamw",
    "stage2 bf16 own-optimizer edit skip",
    "stage3 bf16 loco qwz frozen8 accumulate recompute",
]
_ON_FEW_RANKS = [
    "stage0 fp16 overflow adamw",
    "stage3 fp16 overflow accumulate",
    "stage0 adam offload",
    "stage1 lion offload",
    "stage2 adagrad clip",
    "stage3 own-optimizer offload-weights",
    "stage3 reentrant accumulate",
    "stage2 reentrant bf16",
    "stage3 merged no-prefetch recompute",
    "stage3 frozen8 offload-weights",
    "stage2 init",
    "stage3 bf16 edit skip adamw",
]
_WITH_PEERS = [
    "stage0 bf16-wire accumulate",
    "stage2 bf16 fp32-wire prescale",
    "stage1 bf16 bf16-sums accumulate predivide",
    "stage3 bf16 bf16-sums accumulate once-a-step",
    "stage1 qgz accumulate",
    "stage3 qgz gradients8 qwz",
    "stage1 bf16 loco deltas4 adamw accumulate",
    "stage2 bf16 loco gradients2 deltas2",
    "stage3 loco gradients3 deltas3 adamw clip",
    "stage2 bf16 qwz offload",
    "stage2 fp16 overflow loco deltas8",
    "stage2 bf16 loco deltas4 edit skip",
    "stage3 bf16 loco deltas4 frozen8 init edit skip",
]
_ON_TWO_NODES_OF_TWO = [
    "stage2 accumulate once-a-step",
    "stage3 hpz",
    "stage3 bf16 hpz qwz init edit",
    "stage3 bf16 hpz recompute accumulate once-a-step",
    "stage3 bf16 hpz qwz adamw",
    "stage3 bf16 hpz frozen8 offload-weights",
    "stage2 qgz inside-4",
    "stage2 bf16 loco inside-4 accumulate",
    "stage3 bf16 loco inside-exact accumulate once-a-step",
    "stage3 fp16 loco inside-4 hpz qwz reentrant",
    "stage3 bf16 loco hpz qwz frozen8 adamw accumulate clip once-a-step",
    "stage3 bf16 loco hpz deltas4 adamw offload offload-weights accumulate once-a-step",
]
RUNS = {
    "1": [*_EVERYWHERE, *_ON_FEW_RANKS],
    "2": [*_EVERYWHERE, *_ON_FEW_RANKS, "stage3 bf16 hpz qwz", "stage2 qgz gradients2 deltas4"],
    "2x1": [*_WITH_PEERS, "stage3 bf16 hpz loco"],
    "3": [*_EVERYWHERE, *_WITH_PEERS],
    "2x2": [*_EVERYWHERE, *_WITH_PEERS, *_ON_TWO_NODES_OF_TWO],
}


class Run(NamedTuple):
    layout: str
    words: str

    def __str__(self):
        return f"{self.layout}: {self.words}"

    @property
    def size(self):
        return LAYOUTS[self.layout][0]

    @property
    def settings(self):
        settings = oracle.config(0, zeropp={"ranks_per_node": LAYOUTS[self.layout][1]})
        for word in self.words.split():
            for key, value in WORDS[word].items():
                settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
        return settings

    def has(self, word):
        return word in self.words.split()

    def make(self):
        recompute = next(filter(self.has, ["recompute", "reentrant"]), None)
        with zeropp.zero.Init(enabled=self.has("init")):
            return oracle.Portable(recompute=recompute, skip=self.has("skip"))


ALL_RUNS = [Run(layout, words) for layout, runs in RUNS.items() for words in runs]


class Damped(torch.optim.Optimizer):
    """An optimizer that zeropp knows nothing about."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in filter(lambda param: param.grad is not None, group["params"]):
                size = self.state[param].setdefault("size", torch.ones_like(param))
                size.mul_(0.9).add_(param.grad.abs())
                param.sub_(param.grad / size * group["lr"])


def edit(model, step):
    """Change one weight from one rank, and another from all of them."""
    if step == 1:
        with zeropp.zero.GatheredParameters(model.blocks[0].up, modifier_rank=0):
            if torch.distributed.get_rank() == 0:
                model.blocks[0].up.data[100:200] *= 0.5
    if step == 2:
        with torch.no_grad():
            model.blocks[3].down.mul_(0.75)


def train(run):
    model, settings = oracle.build(run.make, torch.distributed.get_rank()), run.settings
    if "optimizer" in settings:
        trained = {"model_parameters": model.parameters()}
    elif run.has("own-optimizer"):
        trained = {"optimizer": Damped(model.parameters())}
    else:
        trained = {"optimizer": oracle.portable_sgd(model)}
    with separate_host_memory():
        engine = zeropp.initialize(model=model, config=settings, **trained)[0]
    norms = oracle.advance(engine, range(STEPS), between=edit if run.has("edit") else None)
    engine.empty_partition_cache()  # so that the last step's weights have been sent too
    stats = engine.stats()
    return {
        "inside": stats["bytes_inside_node"],
        "across": stats["bytes_across_nodes"],
        "skipped": engine.skipped_steps,
        "norm": f"{norms[-1]:.6g}",  # its last bits depend on the instruction set
        **oracle.digest_weights(engine),
    }


def measure(ranks, run):
    """The line of the record for `run`, on which all ranks must agree."""
    first, *others = lines = ranks.run(run.size, train, run)
    if run.has("edit"):  # a single parameter is sent by the ranks that have it, so take the mean
        means = {key: sum(line[key] for line in lines) // run.size for key in ("inside", "across")}
        first, *others = (line | means for line in lines)
    assert all(other == first for other in others), [first, *others]
    return first


def extend_record():
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    with oracle.ranks_of_this_checkout() as ranks:
        lines = [
            f'"{run}": {json.dumps(record.get(str(run)) or measure(ranks, run))}'
            for run in ALL_RUNS
        ]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    extend_record()
