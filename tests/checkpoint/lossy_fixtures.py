"""The runs behind fixtures/zeropp-lossy, whose checkpoints hold errors, replicas or codes."""

import contextlib
from functools import partial
from pathlib import Path

import oracle
from saved_runs import in_format_2

import zeropp

FOLDER = Path(__file__).parent / "fixtures" / "zeropp-lossy"
BEFORE, AFTER = range(3), range(3, 6)  # the steps on either side of the checkpoint

_BF16 = {"bf16": {"enabled": True}}
# The scale doubles in the last step before the checkpoint, so the saved errors lag behind it.
_FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 3}}
_FROZEN = {"zero_quantized_nontrainable_weights": True}
_ZEROPP = oracle.LOCO | _FROZEN | {"zero_hpz_partition_size": 2, "zero_quantized_weights": True}
_DELTAS = {"weight_delta_bits": 4}


def _case(nodes, per_node, stage, zero, ours, precision):
    ours = ours | {"ranks_per_node": per_node}
    return nodes * per_node, oracle.config(stage, zero=zero, zeropp=ours, **precision)


CASES = {  # the number of ranks, and the config
    "loco-stage2-fp16": _case(1, 2, 2, oracle.LOCO, {}, _FP16),
    "deltas-stage2": _case(2, 1, 2, {}, _DELTAS, _BF16),
    "deltas-stage3": _case(2, 1, 3, {}, _DELTAS, {}),
    "frozen-stage3": _case(1, 2, 3, _FROZEN, {}, _BF16),
    "loco-deltas-stage2-2x2": _case(2, 2, 2, oracle.LOCO, _DELTAS | {"intra_node_bits": 4}, {}),
    "loco-deltas-stage3-2x2": _case(2, 2, 3, oracle.LOCO, _DELTAS, _BF16),
    "zeropp-stage3-2x2": _case(2, 2, 3, _ZEROPP, {}, _BF16),
    "loco-deltas-format2": _case(2, 1, 3, oracle.LOCO, _DELTAS, _BF16),
}


def start(name, seed=0):
    model = oracle.build(partial(oracle.Portable, columns=19), seed)
    optimizer = (oracle.adamw if "loco" in name else oracle.portable_sgd)(model)
    return zeropp.initialize(model=model, optimizer=optimizer, config=CASES[name][1])[0]


def save_and_carry_on(name, folder):
    """Returns the hashes of a run that was never stopped."""
    engine = start(name)
    oracle.advance(engine, BEFORE)
    with in_format_2() if "format2" in name else contextlib.nullcontext():
        engine.save_checkpoint(folder)
    unbroken = start(name)
    oracle.advance(unbroken, [*BEFORE, *AFTER])
    return oracle.digest_weights(unbroken)


def resume(name, directory=None):
    engine = start(name, seed=7)  # so that frozen weights, too, can only come from the files
    oracle.advance(engine, [50])  # leaves errors and replicas that loading must replace
    engine.load_checkpoint(directory or FOLDER / name)
    oracle.advance(engine, AFTER)
    return oracle.digest_weights(engine)
