"""The players of players.py, for the programs of language_programs.py.

The ranks of a sequence group or a tensor group share a batch, and each has the whole batch's loss.
So a step follows the mean of all ranks' losses, as it does without such groups.
"""

import contextlib
import functools
import itertools
import math
import re

import language_programs
import oracle
import players
import torch
import torch.distributed as dist
from players import peak

from zeropp.state.pulls import pull_weights


def draw_batch(kind, number):
    """Lengths differ, and some are shorter than a sequence group."""
    generator = torch.Generator().manual_seed(number)
    length = [7, 4, 3, 8, 5][number % 5]
    tokens = torch.randint(3, language_programs.VOCABULARY, (2, length), generator=generator)
    index = torch.arange(length).expand(2, -1)
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(index < number % 3, -100)}
    if kind == "packed":
        starts = torch.rand(2, length, generator=generator) < 0.25
        batch["position_ids"] = index - (index * starts).cummax(1).values
    if kind == "padded":
        real = torch.stack([index[0] >= length // 3, index[0] < length * 0.8])
        batch |= {"attention_mask": real.long(), "labels": batch["labels"].masked_fill(~real, -100)}
    return {name: value.to(oracle.device()) for name, value in batch.items()}


class Player(players.Player):
    @property
    def always_used(self):
        return "base_model.model." * self.program.model.lora + "model.norm.weight"

    def new_model(self):
        return language_programs.build(self.program.model)

    def size_of(self, *kinds):
        """How many neighbours are in one group of each of these kinds."""
        return math.lcm(*(self.setup.parallel.get(kind, 1) for kind in kinds))

    def loss(self, batch, rank, through=None, wants_x=False):
        language, other = self.program.model, through.loss(batch + 1, rank) if through else 0
        number = 10 * batch + rank // self.size_of("sequence", "tensor")
        turn = batch + rank // self.size_of("sequence", "tensor", "expert")  # alike in any group
        depth = language.layers - ("depth" in language.differences and turn % 2)
        forwards = 1 + ("forwards" in language.differences and turn % 3 == 0)
        with self.first_layers(depth):
            batches = (draw_batch(language.batches, number + 7 * n) for n in range(forwards))
            return other + sum(self.forward(**self.own_part(each)).loss for each in batches)

    def own_part(self, batch):
        return batch

    @contextlib.contextmanager
    def first_layers(self, depth):
        config = self.working.config
        layers = config.num_hidden_layers
        config.num_hidden_layers = depth
        yield
        config.num_hidden_layers = layers

    @contextlib.contextmanager
    def without_reentrant_recompute(self):
        reenters = self.program.model.recompute == "reentrant"
        if reenters:
            self.working.gradient_checkpointing_enable({"use_reentrant": False})
        yield
        if reenters:
            self.working.gradient_checkpointing_enable({"use_reentrant": True})

    def reading(self, kind, name, batch, rank):
        if kind not in ("forward", "generate"):
            return super().reading(kind, name, batch, rank)
        inputs, model = draw_batch("plain", batch), self.working.eval()
        with torch.no_grad():
            if kind == "forward":
                value = model(**inputs).loss
            else:
                how = {"max_new_tokens": 2, "min_new_tokens": 2, "use_cache": True}
                how |= {"output_logits": True, "return_dict_in_generate": True}
                logits = model.generate(inputs["input_ids"], **how).logits
                # In 16 bits a rounding could change the first token, and so the second's logits.
                value = torch.stack(logits if self.dtype == torch.float32 else logits[:1])
        model.train()
        return value


class Sharded(Player, players.Sharded):
    extent = "full"
    seen = parts = None

    def config(self, setup):
        settings, sizes = super().config(setup), setup.parallel
        if "sequence" in sizes:
            settings["sequence_parallel_size"] = sizes["sequence"]
        if "expert" in sizes:
            settings["expert_parallel"] = {"enabled": True, "autoep_size": sizes["expert"]}
        if "tensor" in sizes:
            settings["tensor_parallel"] = {"autotp_size": sizes["tensor"]}
        return settings

    def own_part(self, batch):
        if (size := self.size_of("sequence")) == 1:
            return batch
        (part,) = self.engine.mpu.slices_of([] if self.rank % size else [batch])
        return part

    @property
    def has_coded_weights(self):
        setup = self.setup
        return "zero_quantized_weights" in setup.zero or "weight_delta_bits" in setup.zeropp

    def look_at_weights(self, *_):
        if self.seen is None:
            self.seen = {name: p.detach().clone() for name, p in self.model.named_parameters()}
            runtime = self.engine._runtime
            if self.has_coded_weights and runtime.schedule.is_alone:
                self.seen |= self.pulled_experts(runtime)
            elif self.has_coded_weights:
                self.parts = dict(self.own_parts(runtime))

    def pulled_experts(self, runtime):
        """A lone rank computes with these as a gather would code them, unlike a read."""
        for name, param in self.model.named_parameters():
            _, bucket, slot = runtime.model.homes[param]
            if bucket.holds_experts:
                yield name, pull_weights(bucket)[: slot.numel].view(slot.shape)

    def own_parts(self, runtime):
        """Split layers compute with quantized parts, though a read gives the exact whole.

        Yields each weight's name, with the places and the values of this rank's part.
        """
        for name, param in self.model.named_parameters():
            unit, bucket, slot = runtime.model.homes[param]
            if bucket.is_split:
                runtime.borrow(unit)
                places = torch.arange(slot.numel)
                if bucket.holds_parts:
                    places, values = slot.own_part(places.view(slot.shape)), slot.bound.detach()
                else:
                    start = runtime.model.meshes.experts.part * len(bucket.experts)
                    places, values = places[start:][: len(bucket.experts)], bucket.experts
                yield name, (places.flatten(), values.flatten()[: places.numel()].cpu().clone())

    def watching_weights(self):
        """Only a read inside a forward gives the weights as quantized gathers and deltas do."""
        if self.has_coded_weights:
            return self.model.get_input_embeddings().register_forward_pre_hook(self.look_at_weights)
        if self.lossy:
            self.look_at_weights()
        return contextlib.nullcontext()

    def take_seen(self):
        seen, parts, self.seen, self.parts = self.seen, self.parts, None, None
        if parts:
            dist.all_gather_object(everyones := [None] * dist.get_world_size(), parts)
            for name, (places, values) in itertools.chain(*map(dict.items, everyones)):
                seen[name].view(-1)[places] = values.to(seen[name])
        return seen or {}

    def loss(self, *args, **kwargs):
        with self.watching_weights():
            return super().loss(*args, **kwargs)

    def reading(self, *args):
        with self.watching_weights():
            return super().reading(*args)


class Plain(Player, players.Plain):
    ROUNDINGS = 32  # in 16 bits, tiles and groups round each layer's sums in other places

    def noted_in_pieces(self):
        return self.noted_by_all()

    def compare_result(self, what, actual, expected):
        return self.compare(what, actual, expected, self.ROUNDINGS * self.rounding * peak(expected))

    def sum_error(self, param):
        # Each rank codes its own term, which may be larger than the sum that is known here. A term
        # is that of a sequence's slice, and for the norms of queries and keys that of some heads.
        norms = (each for name, each in self.params.items() if re.search(r"\b[qk]_norm\b", name))
        heads = ["tensor"] * any(param is each for each in norms)
        coded = super().sum_error(param) * self.size_of("sequence", *heads)
        return coded + self.ROUNDINGS * self.rounding * self.summed[param]

    def losses(self, batches, through=None, wants_x=False):
        """One loss stands for those of all the ranks that share its batch."""
        both = [self, through] if through else [self]
        for player in both:
            player.follow_weights()
        noted = self.noted()
        size = math.gcd(*(player.size_of("sequence", "tensor") for player in both))
        for first in range(0, len(noted), size):
            loss = sum(self.loss(batch, first, through) for batch in batches)
            for rank in range(first, first + size):
                self.compare_result(f"the loss of rank {rank}", noted[rank], loss.detach())
            yield loss * size

    def differentiate(self, batch, take):
        """A rank gets its own term of each gradient, so only their sum can be compared."""
        self.counting = False
        ours = [take(loss) for loss in self.losses([batch])]
        self.counting = True
        theirs = self.noted()
        for name in ours[0]:
            zero = torch.zeros_like(self.params[name])
            actual, expected = (
                sum((torch.as_tensor(g[name]).to(zero) for g in each if g[name] is not None), zero)
                for each in (theirs, ours)
            )
            actual *= self.size_of("sequence")  # whose ranks' terms are added, and not averaged
            self.compare_result(f"the sum of the ranks' gradients of {name}", actual, expected)


check = functools.partial(players.check, sharded=Sharded, plain=Plain)
