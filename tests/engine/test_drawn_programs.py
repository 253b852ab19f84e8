"""Random models, configs and sequences of calls, against plain PyTorch.

Every fifth seed is a tiny transformers model, with tiles and the kinds of parallelism. The others
are small networks, which are quicker and take stranger paths. CI draws a few. To draw more:

    ZEROPP_CASES=5000 pytest tests/engine/test_drawn_programs.py

A failure prints its program. Shorten it and add it to REGRESSIONS under a name that says what it
shows, since a seed means something else as soon as the generator changes.

zeropp may refuse a program only for a reason in REFUSALS. The run ends by saying how many it
refused. With ZEROPP_REFUSED=FILE it lists them there, for replay_refused.py to show that an earlier
release did not get them right either.
"""

import os
from collections import Counter, defaultdict
from pathlib import Path

import language_players
import language_programs
import players
import pytest
from language_programs import Language
from programs import HOST, Block, Model, Program, Setup, draw_program
from ranks import Ranks

CASES = int(os.environ.get("ZEROPP_CASES", "45"))
FIRST_SEED = int(os.environ.get("ZEROPP_FIRST_SEED", "0"))


def at_stage_3(*paths, ranks=2, frozen=(), **zero):
    """Four steps. Blocks 0 to 2 have one branch, which some ranks skip in most of these batches.

    Blocks 3 and 4 have a branch for every row, so they are in every rank's graph.
    """
    model = Model([Block()] * 3 + [Block(branches=3)] * 2, list(paths), frozen=frozen)
    return Program(ranks, model, Setup(3, zero), [("train", batch) for batch in range(4)])


# With the first layer frozen, a rank that skips block 0 has no graph up to the next stop. If that
# stop is a read, only the other ranks' backward needs the weight that was read.
FIRST_LAYER = "first.weight", "first.bias"

# In each of these, a schedule that follows one rank's autograd issues different collectives.
REGRESSIONS = {
    "a read of the block just recomputed": at_stage_3(["call 1", "reentrant 0", "read 0"]),
    "a read of the block just recomputed, on four ranks": at_stage_3(
        ["call 1", "recompute 0", "reentrant 1", "read 1"], ranks=4
    ),
    "a read between two recomputes of its block": at_stage_3(
        ["call 1", "reentrant 0", "read 0", "recompute 0"], ["read 1", "reentrant 0"]
    ),
    "a read on a path that the last step's prefetches do not foresee": at_stage_3(
        ["call 2", "call 1", "reentrant 0", "read 0"], ["call 1"], stage3_prefetch_bucket_size=500
    ),
    "a read that some ranks need, then a call": at_stage_3(
        ["call 0", "read 2", "call 1"], frozen=FIRST_LAYER
    ),
    "a read that some ranks need, then recompute": at_stage_3(
        ["call 0", "read 2", "reentrant 1"], frozen=FIRST_LAYER
    ),
    "a read that some ranks need, then recompute of two blocks": at_stage_3(
        ["call 0", "read 2", "reentrant 3 4"], frozen=FIRST_LAYER
    ),
    "a read that some ranks need, then a read of the block called before it": at_stage_3(
        ["call 1", "read 0", "read 1"], frozen=(*FIRST_LAYER, "blocks.0.up.weight")
    ),
    "an edited cast that first comes in the second step": at_stage_3(["call 0"], ["cast 0"]),
    "step hooks of a combined optimizer": at_stage_3(["call 0"])._replace(
        optimizer="combined", early_hooks=("step",)
    ),
    "a step hook that edits a weight, after an overlapped step": at_stage_3(["call 0"])._replace(
        setup=Setup(2, {"offload_optimizer": HOST}, {"overlap_step": True}),
        actions=[("train_with_step_hook", 0, "given", "post", "first.weight"), ("train", 1)],
        optimizer="adamw",
    ),
    "a step hook that edits a replica, after its first delta": at_stage_3(["call 0"])._replace(
        setup=Setup(2, {}, {"ranks_per_node": 1, "weight_delta_bits": 4}),
        actions=[("train_with_step_hook", 0, "given", "post", "first.weight"), ("train", 1)],
        optimizer="adamw",
        quantized=True,
    ),
    "a look at the state of blocks that had no step before a resume": at_stage_3([])._replace(
        actions=[("train_and_move", 0, Setup(2)), ("train_with_idiom", 1, "read_state")],
        optimizer="adamw",
    ),
    "the strides of a tensor like a weight of one element": Program(
        1,
        Model([Block()], [[]], width=1),
        Setup(3),
        [("train_with_idiom", 0, "measure_parameters")],
    ),
    **{
        f"a backward through stage {first} with idle blocks, then through stage {second}": Program(
            2,
            Model([Block(), Block(branches=2)], [["call 0", "call 1"]], frozen=FIRST_LAYER),
            Setup(first, {"stage3_param_persistence_threshold": 0}),
            [("train_both", batch) for batch in range(8)],
            partner=Setup(second, {"stage3_param_persistence_threshold": 0}),
        )
        for first, second in [(1, 3), (2, 2)]
    },
}


@pytest.mark.parametrize("name", REGRESSIONS)
@pytest.mark.slow
def test_a_program_that_once_failed_matches_pytorch(ranks, tmp_path, name):
    assert not players.check(ranks, {name: REGRESSIONS[name]}, tmp_path)


@pytest.mark.parametrize("how", ["recompute", "reentrant"])
def test_one_checkpoint_around_two_blocks_that_some_ranks_skip(ranks, tmp_path, how):
    assert not players.check(ranks, {how: at_stage_3([f"{how} 1 0"])}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["expert", "tensor"])
def test_fp16_sums_of_a_layer_that_only_one_group_has_accumulated(ranks, tmp_path, kind):
    pytest.importorskip("peft")
    model = Language("qwen3_moe", 2, experts=4, experts_a_token=4, differences=("depth",))
    setup = Setup(1, {}, {"ranks_per_node": 2}, boundary=False, parallel={kind: 2})
    program = Program(4, model, setup, [("train", 0)], precision="fp16")
    assert not language_players.check(ranks, {kind: program}, tmp_path)


@pytest.mark.slow
def test_a_lone_forward_runs_the_experts_as_a_quantized_gather_gives_them(ranks, tmp_path):
    pytest.importorskip("peft")
    model = Language("deepseek_v3", 2, key_value_heads=4, experts=6, experts_a_token=1)
    setup = Setup(
        3, {"zero_quantized_weights": True}, {"ranks_per_node": 1}, parallel={"expert": 2}
    )
    action = "train_reading_alone", 18, 2, "before", "forward", "model.norm.weight"
    program = Program(4, model, setup, [action], quantized=True)
    assert not language_players.check(ranks, {"alone": program}, tmp_path)


def plain_backward_in_fp16(program, name, *_):
    plain = name in ("accumulate_by_plain_backward", "accumulate_into_inputs")
    return plain and program.precision == "fp16"


def assignment_in_a_recomputed_forward(program, name, *arguments):
    if name != "train_editing_in_forward" or "assign" not in arguments:
        return False
    return any(stop.startswith("recompute") for path in program.model.paths for stop in path)


def cast_edit_that_changed_nothing_at_first(program, name, *arguments):
    """A mask zeroes all of a weight with one row, and halving its cast then leaves no trace."""
    stops = [stop.split() for path in program.model.paths for stop in path]
    casts = {int(index) for how, *indices in stops if how == "cast" for index in indices}
    return "mask" in arguments and any(program.model.blocks[at].hidden == 1 for at in casts)


# Words of each error that may end a drawn program, and whether a program's action deserves it.
REFUSALS = {
    "skips the loss scaling that fp16 needs": plain_backward_in_fp16,
    ".data was replaced in a forward but not in its recompute": assignment_in_a_recomputed_forward,
    "edited a cast of a stage-3 weight": cast_edit_that_changed_nothing_at_first,
}


def is_deserved(refusal, program):
    """The error may come in a later action than its cause, such as at the next step."""
    return any(
        words in refusal.message and deserves(program, *action)
        for words, deserves in REFUSALS.items()
        for action in program.actions[: refusal.position + 1]
    )


def in_batches(seeds, layout_of, a_test):
    """Programs with the same layout of ranks run in a row, since a new group of ranks is slow."""
    layouts = defaultdict(list)
    for seed in seeds:
        layouts[layout_of(seed)].append(seed)
    for (*_, size), own in sorted(layouts.items()):
        for start in range(0, len(own), a_test):
            batch = own[start : start + a_test]
            yield pytest.param(batch, id=f"{size} ranks from seed {batch[0]}")


def layout_of_network(seed):
    program = draw_program(seed)
    return program.per_host or 0, program.ranks


SEEDS = range(FIRST_SEED, FIRST_SEED + CASES)
NETWORKS = [*in_batches((s for s in SEEDS if s % 5 < 4), layout_of_network, 20)]
LANGUAGES = [*in_batches((s for s in SEEDS if s % 5 == 4), language_programs.layout_of, 4)]


@pytest.fixture(scope="module")
def pools(ranks):
    """By the number of ranks that share memory."""
    own = {per_host: Ranks(per_host) for per_host in (1, 2)}
    yield own | {None: ranks}
    for pool in own.values():
        pool.stop()


@pytest.fixture(scope="module")
def outcomes(request):
    """Each drawn program's refusal by its name, or None if it matched. Reported at the end."""
    outcomes = {}
    yield outcomes
    refused = {name: refusal.message for name, refusal in outcomes.items() if refusal}
    if path := os.environ.get("ZEROPP_REFUSED"):
        Path(path).write_text("".join(f"{name}: {text!r}\n" for name, text in refused.items()))
    with request.config.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        share = len(refused) / max(1, len(outcomes))
        print(f"\n{len(refused)} of {len(outcomes)} drawn programs were refused ({share:.1%})")
        for message, count in Counter(refused.values()).most_common():
            print(f"{count:6}  {message}")


def judge(batch, refusals, outcomes):
    outcomes |= dict.fromkeys(batch) | refusals
    for name, refusal in refusals.items():
        assert is_deserved(refusal, batch[name]), f"{name}: {refusal}\n{batch[name]}"


@pytest.mark.parametrize("seeds", NETWORKS)
@pytest.mark.slow
def test_drawn_networks_match_pytorch_or_are_refused(pools, tmp_path, outcomes, seeds):
    batch = {f"seed {seed}": draw_program(seed) for seed in seeds}
    ranks = pools[next(iter(batch.values())).per_host]
    judge(batch, players.check(ranks, batch, tmp_path), outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", LANGUAGES)
def test_drawn_language_models_match_pytorch_or_are_refused(ranks, tmp_path, outcomes, seeds):
    pytest.importorskip("peft")
    batch = {f"seed {seed}": language_programs.draw_program(seed) for seed in seeds}
    judge(batch, language_players.check(ranks, batch, tmp_path), outcomes)
