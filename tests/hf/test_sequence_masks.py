"""Attention in pieces against transformers' dense masks, and every family against itself."""

import contextlib
import os
import random
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
import transformers
from sequence_runs import FULL_SWEEP, GQA, KINDS, MIXED, build, draw, register, slices, to_device
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from zeropp.errors import UsageError
from zeropp.plan import attention_blocks
from zeropp.sequence import fitness, pieces
from zeropp.sequence.reach import Pattern, Reach

MAKERS = {
    "create_causal_mask": lambda n: Pattern(),
    "create_sliding_window_causal_mask": lambda n: Pattern(window=n),
    "create_chunked_causal_mask": lambda n: Pattern(chunk=n),
    "create_bidirectional_mask": lambda n: Pattern(causal=False),
    "create_bidirectional_sliding_window_mask": lambda n: Pattern(causal=False, window=n),
}


def in_pieces(pattern, positions, real, inputs):
    def core(query, key, value, sinks, mask):
        causal = mask is None and pattern.causal
        return scaled_dot_product_attention(query, key, value, mask, is_causal=causal).transpose(
            1, 2
        )

    reach = Reach.of(pattern, inputs[0].shape[2], positions, real)
    return pieces.Pieces.plan(reach, pattern.causal, False, inputs[0]).attend(core, *inputs, None)


@pytest.mark.parametrize("maker", MAKERS)
def test_pieces_give_what_the_dense_mask_does(maker):
    for seed in range(int(os.environ.get("ZEROPP_CASES", "25"))):
        drawn = random.Random(seed)
        torch.manual_seed(seed)
        length, size = drawn.randint(1, 30), drawn.randint(1, 9)
        index, positions, real = torch.arange(length), None, None
        if seed % 3 == 1:
            positions = index - (index * (torch.rand(length) < 0.2)).cummax(0).values
        elif seed % 3 == 2:
            real = (index >= drawn.randint(0, 6)) & (index < length - drawn.randint(0, 6))
            real &= torch.rand(length) > drawn.choice([0, 0.2])
        config = transformers.PreTrainedConfig(
            sliding_window=size, attention_chunk_size=size, attn_implementation="eager"
        )
        dense = getattr(masking_utils, maker)(
            config,
            torch.zeros(1, length, 1),
            None if real is None else real[None],
            cache=None,
            position_ids=None if positions is None else positions[None],
        )
        inputs = torch.randn(3, 1, 2, length, 4, dtype=torch.float64, requires_grad=True)
        theirs = scaled_dot_product_attention(*inputs, None if dense is None else dense == 0)
        with mock.patch.object(attention_blocks, "_MOST_QUERIES", drawn.randint(1, 8)):
            ours = in_pieces(MAKERS[maker](size), positions, real, inputs.unbind()).transpose(1, 2)
        grads = [torch.autograd.grad(each.sin().sum(), inputs) for each in (ours, theirs)]
        torch.testing.assert_close((ours, grads[0]), (theirs, grads[1]), msg=f"seed {seed}")


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.numel = max(self.numel, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["documents", "window", "padding"])
def test_no_mask_spans_the_sequence(kind):
    length = 8192
    index, inputs = torch.arange(length), torch.randn(3, 1, 1, length, 4, requires_grad=True)
    pattern = Pattern(window=128 if kind == "window" else None)
    positions = index % 3000 if kind == "documents" else None
    real = (index > 99) & (index < length - 99) if kind == "padding" else None
    with Largest() as largest:
        in_pieces(pattern, positions, real, inputs.unbind()).sum().backward()
    assert largest.numel < length**2 / 12


SMALL = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "sliding_window": 5}
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
SMALL |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "ffn_dim": 8, "rotary_dim": 4}
SMALL |= dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim"], 8)
SMALL |= {"output_router_logits": True, "vocab_size_per_layer_input": 40}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
SPECIAL = {
    "gemma3": {"text_config": GQA | {"sliding_window": 5}, "vision_config": VISION},
    "gemma4_text": MIXED | {"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 4},
}


def tiny(family):
    """Return a working model of a few thousand parameters, if these settings make one."""
    if family in SPECIAL:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SPECIAL[family])
        return transformers.AutoModelForCausalLM.from_config(config).eval().to(oracle.device())
    defaults = transformers.AutoConfig.for_model(family)
    own = {name: value for name, value in SMALL.items() if hasattr(defaults, name)}
    for heads in ({}, {"num_key_value_heads": 4}):
        settings = {
            k: v for k, v in (GQA | heads).items() if k != "head_dim" or hasattr(defaults, k)
        }
        for attempt in (settings, {k: v for k, v in settings.items() if k != "head_dim"}):
            with contextlib.suppress(Exception):
                config = transformers.AutoConfig.for_model(family, **attempt | own)
                with torch.device("meta"):
                    outline = transformers.AutoModelForCausalLM.from_config(config)
                if outline.num_parameters() < 5e6:
                    torch.manual_seed(0)
                    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
                    model(**draw("packed", 0), use_cache=False).loss.backward()
                    return model.to(oracle.device())
    return None


def compare(family):
    """Return "exact", or else why not."""
    model = None
    with contextlib.suppress(Exception):
        try:  # before building it, as recurrent layers are slow on a CPU
            fitness.check_config(transformers.AutoConfig.for_model(family), 2)
        except UsageError as error:
            return f"refused: {error}"
        model = tiny(family)
    if model is None:
        return "not built"

    def gradient(loss):
        model.zero_grad()
        loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    batches = [to_device(draw(kind, 0)) for kind in KINDS]
    for batch in batches:
        batch.setdefault("position_ids", torch.arange(23, device=oracle.device()).expand(2, -1))
    wholes = [gradient(model(**batch, use_cache=False).loss) for batch in batches]
    try:
        mpu = register(model, None, 2)
        for kind, whole, batch in zip(KINDS, wholes, batches, strict=True):
            own = next(iter(slices([batch], mpu)))
            loss = model(**own, labels=own["shift_labels"]).loss
            dist.all_reduce(ours := gradient(mpu.sequence_mean(loss, own["shift_labels"])))
            if not (ours - whole).norm() < 1e-4 * whole.norm():
                return f"wrong on a {kind} batch"
    except UsageError as error:
        return f"refused: {error}"
    return "exact"


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if FULL_SWEEP else ["gemma3"])
def test_every_family_is_exact_or_refused(pair, family):
    outcome = pair.run(compare, family)[0]
    print(family, outcome)
    if outcome == "not built":
        pytest.skip("the tiny settings make no model of this family")
    assert outcome == "exact" or (outcome.startswith("refused") and family not in SPECIAL), outcome


def through_another_kernel():
    """As flash attention does, it takes a small mask, and finds documents by the positions."""

    def attend(module, query, key, value, real, position_ids, sliding_window, scaling, **_):
        index, length = torch.arange(query.shape[2], device=query.device), query.shape[2]
        assert position_ids.shape[1] == length and (real is None or real.shape == (2, length))
        back = index[:, None] - index
        mask = (back >= 0) & (back < sliding_window) & (back <= position_ids[:, :, None])
        mask = mask if real is None else mask & real[:, None]
        key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
        output = scaled_dot_product_attention(query, key, value, mask[:, None], scale=scaling)
        return output.transpose(1, 2), None

    transformers.AttentionInterface.register("compact", attend)
    transformers.AttentionMaskInterface.register("compact", masking_utils.flash_attention_mask)
    model = build("mistral", attn_implementation="compact").to(oracle.device())
    mpu = register(model, "compact", 2)
    for batch in (draw("packed", 0), draw("padded", 0)):
        whole = build("mistral")(**batch).logits.tensor_split(2, 1)[dist.get_rank()]
        part = model(**next(iter(slices([batch], mpu)))).logits
        torch.testing.assert_close(part.cpu(), whole, atol=2e-5, rtol=0)


@pytest.mark.slow
def test_other_kernels_get_the_whole_sequences_mask_and_positions(pair):
    pair.run(through_another_kernel)
