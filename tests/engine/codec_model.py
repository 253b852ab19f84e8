"""ZeRO++ as docs/zeropp.md describes it, in plain torch, with every rank played in one process.

It trains an `oracle.Portable`, whose gradients have the same bits wherever they are computed. So
the model and the engine round the same values to the same codes, and can be compared closely.
"""

import copy

import oracle
import torch
from ops import ops_reference as kernels
from torch import nn

GROUP = kernels.GROUP


def padded(values, multiple):
    return nn.functional.pad(values.detach().flatten(), (0, -values.numel() % multiple))


def coded(values, bits, unbiased):
    """What the receiver of `values` decodes."""
    codes, scales = kernels.quantize_groups(values, bits, unbiased)
    return kernels.dequantize_groups(codes, scales, bits).flatten()


class Hop:
    """Ranks `stride` apart sum each other's chunks, in `bits` and with LoCo if `beta` is given."""

    def __init__(self, size, stride, bits, beta):
        self.size, self.stride, self.bits, self.beta = size, stride, bits, beta
        self.errors = {}  # by bucket, sender and receiver

    def send(self, chunk, route):
        if self.bits is None:
            return chunk
        if self.beta is None:
            return coded(chunk, self.bits, unbiased=True)
        error = self.errors.get(route, kernels.encode(torch.zeros_like(chunk), 8))
        message, self.errors[route] = kernels.loco(chunk, self.bits, error, self.beta, gain=1.0)
        return kernels.decode(message, len(chunk), self.bits)

    def cross(self, bucket, values):
        """Takes each rank's values, and gives each rank the sum of one chunk of them."""
        sums = []
        for rank in range(len(values)):
            position = rank // self.stride % self.size
            total = values[rank].chunk(self.size)[position]  # what a rank keeps is never coded
            for other in range(self.size):
                if other != position:
                    peer = rank + (other - position) * self.stride
                    chunk = values[peer].chunk(self.size)[position]
                    total = total + self.send(chunk, (bucket, peer, rank))
            sums.append(total)
        return sums


class Cluster:
    def __init__(self, nodes, per_node, settings):
        self.nodes, self.per_node, self.size = nodes, per_node, nodes * per_node
        self.zero, self.ours = settings["zero_optimization"], settings["zeropp"]
        self.stage, self.micro_batches = self.zero["stage"], settings["gradient_accumulation_steps"]
        self.dtype = torch.bfloat16 if "bf16" in settings else torch.float32
        self.loco = self.zero.get("zeropp_loco_param", {})
        self.hops = self.plan_hops()

        self.masters = oracle.build(oracle.Portable, 0)
        self.optimizer = oracle.portable_sgd(self.masters)
        self.params = dict(self.masters.named_parameters())
        self.buckets = {}  # the names of each unit's trainable parameters
        for name, param in self.params.items():
            if param.requires_grad:
                self.buckets.setdefault(name.rpartition(".")[0], []).append(name)
        self.replicas = {
            name: padded(param, GROUP).to(self.dtype) for name, param in self.params.items()
        }

    def plan_hops(self):
        slow = inner = (None, None)
        if self.zero.get("zero_quantized_gradients"):
            slow = inner = (self.ours.get("gradient_bits", 4), self.loco.get("err_beta"))
            if self.nodes > 1:
                choices = {"exact": (None, None), 8: (8, None), 4: (4, slow[1])}
                inner = choices[self.ours.get("intra_node_bits", 8)]
        return [Hop(self.per_node, 1, *inner), Hop(self.nodes, self.per_node, *slow)]

    # Weights

    @property
    def has_replica(self):
        """Whether ranks keep a copy of weights that they do not own."""
        by_node = (
            self.zero.get("zero_hpz_partition_size", 1) > 1 or "weight_delta_bits" in self.ours
        )
        return self.stage < 3 or (by_node and self.nodes > 1)

    def publish(self, name):
        master, replica = padded(self.params[name], GROUP), self.replicas[name]
        if self.has_replica and (bits := self.ours.get("weight_delta_bits")):
            delta = master.to(self.dtype).float() - replica.float()
            master = replica.float() + coded(delta, bits, unbiased=False)
        elif self.has_replica and self.zero.get("zero_quantized_weights"):
            master = coded(master, 8, unbiased=False)
        self.replicas[name] = master.to(self.dtype)

    def working_model(self):
        model = copy.deepcopy(self.masters).to(self.dtype)
        for name, param in model.named_parameters():
            values = self.replicas[name]
            if not param.requires_grad and self.zero.get("zero_quantized_nontrainable_weights"):
                values = coded(padded(self.params[name], GROUP), 8, unbiased=False)
            elif self.zero.get("zero_quantized_weights") and not self.has_replica:
                values = coded(values, 8, unbiased=False)
            param.data.copy_(values[: param.numel()].view_as(param))
        return model

    # Gradients

    def local_gradients(self, model, step, index):
        model.zero_grad()
        (model(oracle.draw(model, step, index).cpu()) / self.micro_batches).backward()
        grads = {name: param.grad for name, param in model.named_parameters()}
        return {
            bucket: padded(
                torch.cat([padded(grads[name], GROUP) for name in names]), GROUP * self.size
            ).float()
            for bucket, names in self.buckets.items()
        }

    def average(self, bucket, micro_batches):
        """From each micro-batch's gradients on each rank, the mean that the owners get."""
        # Micro-batches take some hops one by one, and the others once, as a sum.
        once_a_step = self.ours.get("cross_node_every") == "step"
        early = 0 if self.stage < 2 else 1 if once_a_step and self.nodes > 1 else 2
        for hop in self.hops[:early]:
            micro_batches = [hop.cross(bucket, values) for values in micro_batches]
        if early < 2:
            micro_batches = [[sum(terms) for terms in zip(*micro_batches)]]
        for hop in self.hops[early:]:
            micro_batches = [hop.cross(bucket, values) for values in micro_batches]
        owners = sorted(range(self.size), key=lambda rank: rank % self.per_node)
        return sum(
            torch.cat([shards[rank] for rank in owners]) * (1 / self.size)
            for shards in micro_batches
        )

    def step(self, step):
        model, count = self.working_model(), self.micro_batches
        local = [
            [self.local_gradients(model, step, rank * count + micro) for rank in range(self.size)]
            for micro in range(count)
        ]
        for bucket, names in self.buckets.items():
            flat = self.average(bucket, [[grads[bucket] for grads in ranks] for ranks in local])
            for param in map(self.params.get, names):
                param.grad = flat[: param.numel()].view_as(param)
                flat = flat[len(padded(param, GROUP)) :]
        self.optimizer.step()
        for names in self.buckets.values():
            for name in names:
                self.publish(name)
        if self.loco and (step + 1) % self.loco["reset_T"] == 0:
            for hop in self.hops:
                hop.errors.clear()


def train(nodes, per_node, settings, steps):
    """The trainable masters after `steps`, and the weights that the next forward computes with."""
    cluster = Cluster(nodes, per_node, settings)
    for step in range(steps):
        cluster.step(step)
    model = cluster.working_model()
    model(oracle.draw(model, 99, 0).cpu())
    masters = {name: p.detach() for name, p in cluster.params.items() if p.requires_grad}
    return masters, model.seen
