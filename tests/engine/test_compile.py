"""`engine.compile` makes one graph of each module inside a unit, and trains as PyTorch does."""

import contextvars
import copy
import inspect
import os
import pickle
from collections import Counter
from functools import partial
from typing import NamedTuple

import oracle
import pytest
import torch
import user_models as models
from architectures import Architecture, gentle_sgd
from oracle import Block, Stack, config, sgd
from ranks import Log
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchscript import needs_torchscript

import zeropp

pytestmark = pytest.mark.slow

STEPS = 2


class Counting:
    """A back end that counts its graphs, and how often each ran."""

    def __init__(self, backend="aot_eager"):
        torch.compiler.reset()
        counters.clear()
        self._compile = torch._dynamo.lookup_backend(backend)
        self.graphs, self.runs = [], Counter()  # a graph is known by its number of linear layers

    def __call__(self, graph, inputs):
        linears = sum(
            node.target is nn.functional.linear
            for part in graph.modules()
            for node in part.graph.nodes
        )
        run = self._compile(graph, inputs)
        self.graphs.append(linears)

        def counted(*args):
            self.runs[linears] += 1
            return run(*args)

        return counted


class Compiled(NamedTuple):
    graphs: list[int]
    runs: dict[int, float]  # in a step
    breaks: int
    said: str


def train_compiled(make, settings, backend, optimizer, **how):
    engine, counting = oracle.start(make, settings, optimizer), Counting(backend)
    keys = list(engine.module.state_dict())
    with Log() as log:
        engine.compile(counting)
        norms = oracle.advance(engine, range(STEPS), **how)
    assert list(engine.module.state_dict()) == keys
    runs = {linears: count / STEPS for linears, count in counting.runs.items()}
    breaks = counters["graph_break"].total() + counters["unimplemented"].total()
    return (norms, oracle.weights(engine)), Compiled(
        sorted(counting.graphs), runs, breaks, log.text
    )


def check(ranks, make, settings, backend="aot_eager", size=2, optimizer=sgd, **how):
    """Compares with plain PyTorch, and returns what rank 0 compiled."""
    outcomes = ranks.run(size, train_compiled, make, settings, backend, optimizer, **how)
    results, compiled = zip(*outcomes)
    oracle.assert_same(results, oracle.train_plain(make, size, settings, optimizer, STEPS, **how))
    return compiled[0]


class Unlisted(Stack):
    """It has no list of blocks, so all of it is in the root."""

    def __init__(self):
        super().__init__(depth=0)
        self.only = Block()

    def run(self, x):
        return self.only(x)


class DeepHead(Stack):
    """At stage 3, each layer of its head has hooks, so it does not share the blocks' graph."""

    def __init__(self):
        super().__init__()
        self.head = Block()

    def loss(self, logits, tokens):
        return logits.square().mean()


class Borrower(Block):
    def forward(self, x):
        return super().forward(x) + self.head(x)[..., :13]


class SharesItsHead(Stack):
    def __init__(self):
        super().__init__(block=Borrower)
        for block in self.blocks:
            block.head = self.head


class Hooked(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[1].up.register_forward_hook(lambda module, args, output: 2 * output)


class Remembering(Block):
    def forward(self, x):
        return checkpoint(self.remember, x, use_reentrant=False)

    def remember(self, x):
        self.last_shape = x.shape
        return super().forward(x)


MERGED, SPLIT = {"stage3_param_persistence_threshold": 1000}, {"max_live_parameters": 500}
# The embedding's graph has no linear layer, the head's has one, and a block's has two.
BLOCKS = [0, 1, 2], {0: 1, 1: 1, 2: 3}
RECOMPUTED = {0: 1, 1: 1, 2: 6}
# The model, its ZeRO settings, the graphs that it needs, and their runs in a step.
CASES = {
    "tied weights": (models.Tied, {}, *BLOCKS),
    "merged units": (Stack, MERGED, *BLOCKS),
    "split blocks": (Stack, SPLIT, [0, 0, 1, 1, 1], {0: 4, 1: 7}),
    "no units": (Unlisted, {}, [3], {3: 1}),
    "a head of several layers": (DeepHead, {}, [0, 2, 2], {0: 1, 2: 4}),
    "a module that blocks share with the root": (SharesItsHead, {}, [0, 1, 3], {0: 1, 1: 1, 3: 3}),
    "recompute": (partial(Stack, recompute="plain"), {}, [0, 1, 2], RECOMPUTED),
    # Its first pass runs without autograd, which takes a graph of its own.
    "reentrant recompute": (partial(Stack, recompute="reentrant"), {}, [0, 1, 2, 2], RECOMPUTED),
    "recompute inside a block, with a side effect": (
        partial(Stack, block=Remembering),
        {},
        *BLOCKS,
    ),
    "a hook inside one block": (Hooked, {}, [0, 1, 2, 2], BLOCKS[1]),
}


@pytest.mark.parametrize(("case", "stage"), [*((case, 3) for case in CASES), ("tied weights", 1)])
@pytest.mark.sample(
    "tied weights-3",
    "merged units-3",
    "split blocks-3",
    "a module that blocks share with the root-3",
    "reentrant recompute-3",
    "recompute inside a block, with a side effect-3",
    "tied weights-1",
)
def test_each_module_in_a_unit_is_one_graph(ranks, case, stage):
    make, zero, graphs, runs = CASES[case]
    compiled = check(ranks, make, config(stage, zero=zero))
    assert compiled[:3] == (graphs, runs, 0)
    assert "eagerly" not in compiled.said
    assert compiled.said.count("blocks.0 is too large for one unit") == (zero is SPLIT)


def test_a_leaf_module_is_one_graph_however_large(ranks):
    settings = config(3, zero=SPLIT | {"leaf_module": {"classes": ["Block"]}})
    compiled = check(ranks, Stack, settings, "eager")
    assert compiled[:3] == (*BLOCKS, 0)
    assert "too large" not in compiled.said


def checkpointed_llama():
    llama = Architecture("llama")
    llama.model.config.use_cache = False
    llama.model.lm_head.weight = llama.model.get_input_embeddings().weight
    llama.model.gradient_checkpointing_enable()
    return llama


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_layers_of_a_llama_share_one_graph(ranks):
    pytest.importorskip("transformers")
    compiled = check(ranks, checkpointed_llama, config(3), optimizer=gentle_sgd)
    assert (compiled.graphs, compiled.breaks) == ([0, 0, 1, 7], 0)
    assert compiled.runs[7] in (2, 4)  # by its version, transformers recomputes inside or around


@pytest.mark.skipif("CUDA_LANE" in os.environ, reason="the CUDA lane cannot run Triton")
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.sample("3")
def test_inductor_matches_pytorch(ranks, stage):
    assert check(ranks, models.Tied, config(stage), "inductor")[:3] == (*BLOCKS, 0)


def matrices_saved_under_autocast(backend):
    """Stage 3 passes on to these hooks whatever it does not free. Also the norm of the gradient."""
    settings = config(3, torch_autocast={"enabled": True, "dtype": "bf16"})
    engine, sizes = oracle.start(Stack, settings, sgd), []
    if backend:
        engine.compile(Counting(backend))

    def pack(tensor):
        sizes.append(tensor.numel())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        norms = oracle.advance(engine, range(1))
    assert 4 * 6 * 29 in sizes  # a block's hidden activations
    return sizes.count(13 * 29), norms


def test_stage_3_keeps_no_cast_of_a_weight_for_backward(ranks):
    expected = ranks.run(2, matrices_saved_under_autocast, None)
    assert ranks.run(2, matrices_saved_under_autocast, "aot_eager") == expected
    assert expected[0][0] == 0


class Named(Block):
    def forward(self, x):
        return super().forward(x) * (1 if self.name == "first" else 0.9)


class Unequal(Stack):
    """Dynamo makes a graph for each name, and there are more than its limit of 8."""

    def __init__(self):
        super().__init__(depth=10, block=Named)
        for index, block in enumerate(self.blocks):
            block.name = str(index)


def test_blocks_that_need_a_graph_each_all_get_one(ranks):
    compiled = check(ranks, Unequal, config(3), "eager")
    assert compiled[:3] == ([0, 1, *[2] * 10], {0: 1, 1: 1, 2: 10}, 0)


class Labelled(nn.Linear):
    def forward(self, x, label):
        return super().forward(x) * len(label)


def call_with_ten_labels():
    engine, counting = oracle.start(partial(Labelled, 2, 2), config(2), sgd), Counting("eager")
    with Log() as log:
        engine.compile(counting)
        for length in [*range(10), 0]:
            engine(torch.ones(2, device=engine.device), "x" * length)
    return len(counting.graphs), counting.runs[1], log.text


def test_too_many_graphs_are_reported_as_such_and_the_first_are_kept(ranks):
    [(graphs, runs, said)] = ranks.run(1, call_with_ten_labels)
    assert (graphs, runs) == (8, 9)
    assert "Labelled has been compiled too often" in said and "one graph" not in said


def script_after_compiling():
    engine, x = oracle.start(Block, config(2), sgd), torch.ones(13, device=oracle.device())
    engine.compile(Counting())
    models = copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module)), engine.module
    for model in models:
        with Log() as log:
            torch.testing.assert_close(torch.jit.script(model)(x), engine(x))
        assert ("has undone engine.compile" in log.text) == (model is engine.module)


@needs_torchscript
def test_a_compiled_model_and_its_copies_can_be_scripted(ranks):
    ranks.run(1, script_after_compiling)


def order_of_backward():
    """When each block's backward starts, and when its first weight's gradient is ready."""
    engine, events = oracle.start(Stack, config(2), sgd), []
    engine.compile(Counting())
    for index, block in enumerate(engine.module.blocks):
        block.register_full_backward_pre_hook(lambda *_, i=index: events.append(f"start {i}"))
        block.up.weight.register_hook(lambda _, i=index: events.append(f"gradient {i}"))
    oracle.advance(engine, range(1))
    return events


def test_gradients_arrive_block_by_block(ranks):
    expected = [f"{event} {index}" for index in (2, 1, 0) for event in ("start", "gradient")]
    assert ranks.run(2, order_of_backward) == [expected] * 2


class Breaking(Block):
    def forward(self, x):
        hidden = torch.tanh(self.up(self.norm(x)))
        torch._dynamo.graph_break()
        return x + self.down(hidden)


def test_a_block_that_breaks_its_graph_is_reported_and_compiled_in_parts(ranks):
    compiled = check(ranks, partial(Stack, block=Breaking), config(3))
    assert compiled.said.count("Breaking does not compile as one graph") == 1
    assert compiled.runs[1] == 2 * 3 + 1


def insist_on_one_graph():
    engine = oracle.start(partial(Stack, block=Breaking), config(3), sgd)
    engine.compile(Counting(), {"fullgraph": True})
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        oracle.advance(engine, range(1))


def test_fullgraph_makes_a_break_an_error(ranks):
    ranks.run(1, insist_on_one_graph)


def call_parts(forward, backward, batch):
    model = getattr(forward, "module", forward)
    x = model.blocks[0](model.embed(batch))  # with no call of the root to gather the shared head
    backward(model.blocks[1].forward(x).square().mean())


def test_a_script_may_call_the_parts_of_a_compiled_model(ranks):
    compiled = check(ranks, SharesItsHead, config(3), loop=call_parts)
    assert compiled[:3] == ([0, 1, 3], {0: 1, 1: 1, 3: 1}, 0)  # the eager block calls the head
    assert "Borrower runs eagerly when its forward is called directly" in compiled.said


def count_flops_then_train():
    engine, counting = oracle.start(Stack, config(2), sgd), Counting()
    engine.compile(counting)
    with Log() as log, FlopCounterMode(display=False):
        engine(oracle.draw(engine.module, 0, 0))
    oracle.advance(engine, range(1))
    return counting.runs, log.text


def test_a_call_under_a_dispatch_mode_is_reported_and_later_ones_are_compiled(ranks):
    runs, said = ranks.run(1, count_flops_then_train)[0]
    assert runs == BLOCKS[1]
    assert "Block runs eagerly under a TorchDispatchMode" in said


def compile_twice_and_copy():
    engine, first, second = oracle.start(Stack, config(2), sgd), Counting(), Counting()
    engine.compile(first)
    engine.compile(second)
    assert list(inspect.signature(engine.module.blocks[0].forward).parameters) == ["x"]
    batch = oracle.draw(engine.module, 0, 0)
    copies = [copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module))]
    before = [model(batch) for model in copies]
    oracle.advance(engine, range(1))
    assert [model(batch) for model in copies] == before  # so they use their own weights
    return first.runs, second.runs


def test_the_last_compile_counts_and_copies_of_the_model_are_eager(ranks):
    assert ranks.run(1, compile_twice_and_copy) == [({}, BLOCKS[1])]


def compile_then_initialize_again(stages):
    engine, counting = oracle.start(Stack, config(stages[0]), sgd), Counting("eager")
    engine.compile(counting)
    model, settings = engine.module, config(stages[1], zero=SPLIT)
    engine = zeropp.initialize(model=model, optimizer=sgd(model), config=settings)[0]
    with Log() as log:
        oracle.advance(engine, range(1))
    return counting.runs, log.text


@pytest.mark.parametrize("stages", [(2, 3), (3, 2)], ids=str)
def test_a_new_engine_compiles_the_model_by_its_own_units(ranks, stages):
    assert ranks.run(1, compile_then_initialize_again, stages) == [(CASES["split blocks"][3], "")]


def state_around_a_step():
    def state():
        configs = torch._dynamo.config, torch._functorch.config, torch.compiler.config
        names = "recompile_limit", "joint_custom_pass", "cache_key_tag"
        return [*map(getattr, configs, names)], len(contextvars.copy_context())

    engine = oracle.start(Stack, config(3), sgd)
    engine.compile(Counting("eager"))
    oracle.advance(engine, range(1))
    before = state()
    oracle.advance(engine, range(1))
    return before, state()


def test_a_compiled_step_leaves_nothing_behind_in_torch(ranks):
    before, after = ranks.run(1, state_around_a_step)[0]
    assert before == after
    assert after[0] == [torch._dynamo.config.recompile_limit, None, ""]


def said_of_cuda_graphs(stage, options):
    engine = oracle.start(Stack, config(stage), sgd)
    with Log() as log:
        engine.compile(compile_kwargs=options)
    return "A CUDA graph holds" in log.text


def test_cuda_graphs_get_a_warning_at_stage_3(ranks):
    for stage, options, warned in [
        (3, {"mode": "reduce-overhead"}, True),
        (3, {"options": {"triton.cudagraphs": True}}, True),
        (3, {"mode": "max-autotune-no-cudagraphs"}, False),
        (2, {"mode": "reduce-overhead"}, False),
    ]:
        assert ranks.run(1, said_of_cuda_graphs, stage, options) == [warned]


def train_compiled_by_torch(stage):
    engine, counting = oracle.start(Stack, config(stage), sgd), Counting()
    engine.module.compile(backend=counting)
    norms = oracle.advance(engine, range(STEPS))
    return (norms, oracle.weights(engine)), counting.runs


@pytest.mark.parametrize(("stage", "linears", "count"), [(2, 7, 1), (3, 2, 3)])
def test_a_script_may_compile_the_whole_module_itself(ranks, stage, linears, count):
    """Below stage 3 the model is one graph, and at stage 3 each block is."""
    results, runs = zip(*ranks.run(2, train_compiled_by_torch, stage))
    oracle.assert_same(results, oracle.train_plain(Stack, 2, config(stage), sgd, STEPS))
    assert runs[0][linears] == STEPS * count
