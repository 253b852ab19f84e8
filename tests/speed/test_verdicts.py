"""What is blamed for a slow run, and what is advised, from given figures."""

import random
import statistics

import pytest
from oracle import LOCO

from zeropp.comm.stopwatch import Channel
from zeropp.config.review import review
from zeropp.estimate import tally
from zeropp.estimate.outline import outline_of_count
from zeropp.monitor import link_advice
from zeropp.monitor.verdicts import RankTimes, judge, steady_mean
from zeropp.plan.tokens import ExpertLayer

ACROSS, INSIDE = Channel("state", True), Channel("state", False)


def cluster(size=512, step=1.05, links=0.04, in_links=None, last_batch=0.0, **by_rank):
    """A step computes for a second. What a rank does not spend itself, it waits for the others."""
    ranks = []
    for rank in range(size):
        own = {"compute": 1.0, "script": 0.01, "loader": 0.0, "tokens": 4096}
        own |= {key: each(rank) for key, each in by_rank.items() if each(rank) is not None}
        waited = max(step - own["compute"] - own["script"] - own["loader"], 0)
        own |= {key: [own[key]] * 4 for key in ("compute", "script")}
        busy = in_links or max(waited, links)
        ranks.append(RankTimes(f"node{rank // 8}", communication=waited, in_links=busy, **own))
    return judge(ranks, {ACROSS: links}, last_batch, lambda *_: ("Advice.", ()))


def named(findings):
    return [(each.cause, each.ranks, each.hosts) for each in findings]


@pytest.mark.parametrize("size", [2, 512])
@pytest.mark.parametrize(("cause", "own"), [("compute", 2.0), ("script", 1.01), ("loader", 1.0)])
def test_one_slow_rank_is_named_with_its_cause_and_the_link_is_not(size, cause, own):
    late = size - 1
    found = cluster(size, 2.05, **{cause: {late: own}.get})
    assert named(found) == [(cause, [late], [f"node{late // 8}"])]
    assert f"1,000 ms of a 2,050 ms step for rank {late} on node{late // 8}." in found[0].text


def test_a_slow_host_is_named_in_one_line():
    (found,) = cluster(step=2.05, compute=lambda rank: 2.0 if rank // 8 == 5 else None)
    assert found.ranks == list(range(40, 48)) and "4 more on node5" in found.text


def test_ranks_that_wait_for_a_loader_outside_our_queue_are_not_blamed():
    """As in Trainer's count of tokens, and in the collectives of tensor parallelism."""
    for place in "script", "compute":
        waits = {
            place: lambda rank, base=1.01 if place == "script" else 2.0: base if rank else None
        }
        assert named(cluster(2, 2.05, loader={0: 1.0}.get, **waits)) == [("loader", [0], ["node0"])]


def test_a_rank_with_more_tokens_is_not_called_a_slow_gpu():
    (found,) = cluster(step=2.05, compute={7: 2.0}.get, tokens={7: 8192}.get)
    assert "2.0 times their tokens" in found.text and "throttled" not in found.text


def test_a_loader_that_is_slow_everywhere_names_no_rank():
    assert named(cluster(step=2.05, loader=lambda _: 1.0)) == [("loader", [], [])]


def test_loaders_that_stall_in_turn_are_named_though_each_is_seldom_late():
    found = cluster(step=2.05, last_batch=1.0, loader=lambda _: 0.01)
    assert named(found) == [("loader", [], [])] and found[0].seconds == 1


def test_a_slow_link_is_named_alone_or_beside_a_slow_rank():
    assert named(cluster(step=3.0, links=2.5)) == [("link", [], [])]
    both = cluster(step=4.0, links=2.0, compute={3: 2.0}.get)
    assert [each.cause for each in both] == ["link", "compute"]


def test_ranks_that_are_late_in_turn_are_no_slow_link():
    """The link is busy for half a step, but would hide behind compute."""
    late = {"step": 2.0, "links": 1.0, "in_links": 2.0}
    assert named(cluster(**late, longest_batch=lambda _: 2.0)) == [("uneven", [], [])]
    assert "balancing loss" in cluster(**late, expert_imbalance=lambda _: 2.0)[0].text
    assert cluster(**late) == []


def test_a_healthy_run_with_noise_and_one_long_step_gets_no_blame():
    draw, ranks = random.Random(0), []
    for _ in range(512):
        compute = [draw.uniform(0.85, 1.15) for _ in range(4)]
        stall = [30 * (step == 1 and draw.random() < 0.1) for step in range(4)]
        waits = steady_mean([1.2 - each for each in compute])
        own = compute, stall, steady_mean(stall), waits, 0.9
        ranks.append(RankTimes("host", *own))
    assert judge(ranks, {ACROSS: 0.8}, 0.0, None) == []


def verdict_on(computes):
    """Of ranks that compute for so many seconds in each step, and then wait for the slowest."""
    steps, ranks = [max(each) for each in zip(*computes)], []
    for own in computes:
        waits = steady_mean([step - each for step, each in zip(steps, own)])
        ranks.append(RankTimes("host", own, [0.0] * len(own), 0.0, waits, 0.0))
    return judge(ranks, {}, 0.0, None)


@pytest.mark.parametrize("size", [2, 8, 512])
def test_a_slow_rank_is_named_among_steps_of_very_different_lengths(size):
    """As when batches are grouped by length. Its short steps are faster than the others' long."""
    draw = random.Random(size)
    lengths = [draw.uniform(0.3, 1.7) for _ in range(18)]
    computes = [[each * draw.uniform(0.9, 1.1) for each in lengths] for _ in range(size)]
    assert verdict_on(computes) == []
    computes[1] = [2 * each for each in computes[1]]
    (found,) = verdict_on(computes)
    assert (found.cause, found.ranks) == ("compute", [1])
    assert found.seconds == pytest.approx(statistics.median(lengths), rel=0.15)


def test_random_lengths_seldom_get_a_rank_blamed_after_few_steps():
    draw = random.Random(0)
    runs = [[[draw.uniform(0.5, 1.5) for _ in range(5)] for _ in range(8)] for _ in range(300)]
    assert sum(map(bool, map(verdict_on, runs))) <= 1


def test_workers_that_deliver_late_together_are_seen():
    assert steady_mean(([8.0] + [0.0] * 7) * 6) > 0.8


def merged(first, second):
    return link_advice._merged(first, second)


def drawn_run(draw):
    nodes, per_node, stage = draw.choice([1, 2, 64]), draw.choice([1, 8]), draw.randrange(4)
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": draw.choice([1, 8]),
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": draw.random() < 0.2},
    }
    extras = [{"zero_optimization": LOCO}, {"zeropp": {"weight_delta_bits": 4}}] * (stage > 0)
    extras += [{"zeropp": {"cross_node_every": "step"}}] * (stage > 1)
    third = {"zero_hpz_partition_size": per_node}, {"offload_param": {"device": "cpu"}}
    extras += [{"zero_optimization": each} for each in third] * (stage == 3)
    for extra in extras:
        settings = merged(settings, extra) if draw.random() < 0.4 else settings
    return settings, nodes, per_node, draw.choice([0, 1e12])


@pytest.mark.parametrize("seed", range(3))
def test_advice_is_new_is_accepted_fits_and_sends_less(seed):
    draw, advised = random.Random(seed), 0
    for settings, nodes, per_node, spare in (drawn_run(draw) for _ in range(12)):

        def planned(own, nodes=nodes, per_node=per_node):
            config, _ = review(own, nodes * per_node, allow_auto=False)
            outline = outline_of_count(1e8, config, largest_layer=5e7)
            return config, outline, tally.estimate(outline, config, nodes, per_node)

        config, outline, before = planned(settings)
        steps = config.gradient_accumulation_steps
        run = link_advice.Run(outline, config, nodes, per_node, 1, steps, 4096, spare, {})
        text, changes = link_advice.advise(run, ACROSS if nodes > 1 else INSIDE)
        assert text
        for change, line in zip(changes, text.strip().splitlines(), strict=False):
            assert link_advice._not_yet_in(change, config.model_dump()) == change
            after = planned(merged(settings, change))[2]
            key = "bytes_across_nodes" if nodes > 1 else "bytes_inside_node"
            assert f"{getattr(after, key) / getattr(before, key):.0%} of the bytes" in line
            assert getattr(after, key) < getattr(before, key)
            assert after.peak_on_device - before.peak_on_device <= spare
            assert ("lossy" in line) == any(w in str(change) for w in ("quantized", "bits", "loco"))
            advised += 1
    assert advised


def run_of_64_ranks(settings):
    batch = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 8}
    config, _ = review(settings | batch | {"bf16": {"enabled": True}}, 64, allow_auto=False)
    outline = outline_of_count(7e9, config, largest_layer=2e8)
    return link_advice.Run(outline, config, 8, 8, 1, 8, 4096, 1e10, {})


def test_advice_says_what_it_adds_to_the_host():
    zero = {f"offload_{kind}": {"device": "cpu"} for kind in ("optimizer", "param")} | {"stage": 3}
    settings = {"zero_optimization": zero}
    run = run_of_64_ranks(settings)
    before = tally.estimate(run.outline, run.config, 8, 8)
    text, changes = link_advice.advise(run, ACROSS)
    growths = []
    for change, line in zip(changes, text.strip().splitlines(), strict=True):
        after = tally.estimate(run.outline, run_of_64_ranks(merged(settings, change)).config, 8, 8)
        growths.append(after.peak_on_host - before.peak_on_host)
        assert (f"{growths[-1] / 1e6:,.0f} MB more of the host" in line) == (growths[-1] > 0)
    assert max(growths) > 0


@pytest.mark.parametrize("has_experts", [False, True])
def test_a_larger_micro_batch_is_advised_only_if_the_bytes_do_not_grow_with_it(has_experts):
    experts = {"expert_parallel": {"enabled": has_experts, "autoep_size": 64}}
    run = run_of_64_ranks({"zero_optimization": {"stage": 3}} | experts)._replace(tokens=10**6)
    layers = (ExpertLayer(experts=64, top_k=8, width=4096),) * 32 * has_experts
    planner = link_advice._Planner(
        run._replace(outline=run.outline._replace(expert_layers=layers)), across_nodes=True
    )
    assert ("micro-batch" in planner.larger_batches()) != has_experts
