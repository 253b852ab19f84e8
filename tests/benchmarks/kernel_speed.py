"""Each kernel's bandwidth beside a streaming copy's, and Adam and LoCo beside their rivals.

    python tests/benchmarks/kernel_speed.py [--device cuda] [--threads N] [--only WORD]

A kernel's bytes are those that it must read plus those that it must write. The copy is the faster
of memcpy and a plain loop. Each round times the baseline and then the kernel, so drift cancels.
"""

import argparse
import statistics
import time
from functools import partial

import torch

from zeropp.formats import QUANT_GROUP, message_bytes
from zeropp.ops import instruction_set
from zeropp.ops.adam import DeepSpeedCPUAdam
from zeropp.ops.partition import decode, encode, fingerprint, pack
from zeropp.ops.quant import Feedback, Received, accumulate, quantize
from zeropp.ops.step import ADAMW, Codes, Segment, add_squared_norm, fused_step

ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
FIRST = ADAMW.coefficients(ADAM, 1)


def seconds(run):
    if torch.get_default_device().type == "cpu":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()  # keeps the GPU busy while Python queues the timed call
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def race(baseline, kernel, rounds):
    """The kernel's median time, and the baseline's time over the kernel's in each round."""
    times = [(seconds(baseline), seconds(kernel)) for _ in range(rounds + 1)][1:]
    return statistics.median(own for _, own in times), sorted(other / own for other, own in times)


def spread(ratios, form):
    return f"{statistics.median(ratios):{form}} ({ratios[0]:{form}} to {ratios[-1]:{form}})"


def blank_messages(numel, bits):
    return torch.zeros(1, message_bytes(numel, bits), dtype=torch.uint8)


def blank_codes(numel):
    scales = torch.zeros(numel // QUANT_GROUP, dtype=torch.bfloat16)
    return Codes(torch.zeros(numel, dtype=torch.uint8), scales)


def kernels(wide):
    """Yields a name, a call, and the tensors that it moves, twice if both read and written."""
    numel, order = len(wide), torch.zeros(1, dtype=torch.int32)
    error, other = blank_messages(numel, 8), wide.flip(0)
    loco, peer = Feedback(error, 0.8), Received(blank_messages(numel, 8), 8)
    encode(other, peer.rows[0], 8)
    codes = [blank_codes(numel), blank_codes(numel)]
    for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        x, out = wide.to(dtype), other.to(dtype, copy=True)
        for bits in (8, 4, 3, 2):
            rows, name = blank_messages(numel, bits), f"{bits}-bit {label}"
            send = partial(quantize, x, rows, bits, 1, order)
            yield f"quantize, {name}", send, [x, rows]
            yield f"LoCo, {name}", partial(send, feedback=loco), [x, rows, error, error]
            hop = partial(send, received=peer, feedback=loco)
            yield f"sum and LoCo, {name}", hop, [x, peer.rows, rows, error, error]
            total = partial(accumulate, x, other, received=Received(rows, bits), add=True)
            yield f"accumulate, {name}", total, [x, rows, other, other]
            yield f"encode, {name}", partial(encode, x, rows[0], bits), [x, rows]
            yield f"decode, {name}", partial(decode, rows, out, bits), [rows, out]
            delta = partial(encode, wide, rows[0], bits, base=out)
            yield f"encode a delta, {name}", delta, [wide, out, rows]
            yield (
                f"add a delta, {name}",
                partial(decode, rows, out, bits, add=True),
                [rows, out, out],
            )
        parts = x.chunk(16)
        offsets = [index * len(parts[0]) for index in range(16)]
        yield f"pack, {label}", partial(pack, parts, offsets, out), [x, out]
        hashes = torch.empty(numel // QUANT_GROUP, dtype=torch.int32)
        yield f"fingerprint, {label}", partial(fingerprint, x, hashes), [x, hashes]
        norm = torch.zeros(1, dtype=torch.float64)
        yield f"squared norm, {label}", partial(add_squared_norm, x, norm), [x]
        state, copies = [torch.zeros(numel), torch.zeros(numel)], [out] * (label != "fp32")
        step = partial(fused_step, ADAMW, [Segment(0, numel, FIRST)], other, x, state)
        moved = [x, *copies, *2 * [other, *state]]
        yield f"Adam, {label}", partial(step, copy=out if copies else None), moved
        step = partial(fused_step, ADAMW, [Segment(0, numel, FIRST, 0)], other, x, codes)
        moved = [x, *copies, *2 * [other, *codes[0], *codes[1]]]
        yield f"Adam, 8-bit state, {label}", partial(step, copy=out if copies else None), moved
    weights, grad = other.bfloat16(), wide.bfloat16()
    step = partial(fused_step, ADAMW, [Segment(0, numel, FIRST, 0)], weights, grad, codes)
    yield "Adam, 8-bit state, bf16 masters", step, [grad, *2 * [weights, *codes[0], *codes[1]]]


def eager_loco(gradient, codes, scales, beta):
    """The 4-bit LoCo kernel's maths, in place wherever torch allows."""

    def rounded(x, top):
        scale = (x.abs().amax(1, keepdim=True) / top).bfloat16().float().clamp_(min=2.0**-126)
        return (x / scale).round_(), scale

    error = codes * scales
    x = gradient.view(-1, QUANT_GROUP) + error
    sent, scale = rounded(x, 7)
    nibbles = sent.to(torch.int8)
    message = nibbles[:, ::2] & 15 | nibbles[:, 1::2] << 4
    new_codes, new_scales = rounded(error.lerp_(x.addcmul_(sent, scale, value=-1), 1 - beta), 127)
    codes.copy_(new_codes)
    scales.copy_(new_scales)
    return message, scale


def duels(wide):
    """Yields a name, the way to beat, and ours."""
    param = wide.clone().requires_grad_()
    param.grad = wide
    theirs, ours = torch.optim.AdamW([param], **ADAM, fused=True), DeepSpeedCPUAdam([param], **ADAM)
    # Both step the same memory, since where its pages lie changes the speed by up to a tenth.
    theirs.step()
    moments = {key: theirs.state[param][key] for key in ADAMW.state_keys}
    ours.state[param] = {"step": 1, **moments}
    yield "Adam against AdamW(fused=True)", theirs.step, ours.step

    # Offload's job: bf16 gradients in, fp32 masters, bf16 weights out. torch allocates nothing.
    numel, grad, weights = len(wide), wide.bfloat16(), wide.bfloat16()
    param.grad = wide.clone()

    def in_torch():
        param.grad.copy_(grad)
        theirs.step()
        weights.copy_(param.detach())

    def job(state, seed=None):
        segments = [Segment(0, numel, FIRST, seed)]
        return partial(fused_step, ADAMW, segments, param.detach(), grad, state, copy=weights)

    in_fp32 = job(list(moments.values()))
    yield "Offload's job against torch", in_torch, in_fp32
    yield "8-bit state against fp32 state", in_fp32, job([blank_codes(numel) for _ in "mv"], 0)

    order = torch.zeros(1, dtype=torch.int32)
    state = (
        torch.zeros(numel // QUANT_GROUP, QUANT_GROUP, dtype=torch.int8),
        torch.zeros(numel // QUANT_GROUP, 1),
    )
    feedback = Feedback(blank_messages(numel, 8), 0.8)
    loco = partial(quantize, wide, blank_messages(numel, 4), 4, 1, order, feedback=feedback)
    yield "4-bit LoCo against eager torch", partial(eager_loco, wide, *state, 0.8), loco


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--mebi-values", type=int, default=64, help="keep it far above the cache")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="words to look for in rows' names")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_default_device(args.device)
    wide = torch.randn(args.mebi_values << 20)
    target = torch.empty_like(wide)
    library, loop = partial(target.copy_, wide), partial(torch.neg, wide, out=target)
    copy = loop if statistics.median(race(library, loop, args.rounds)[1]) > 1 else library
    cpu = f"{instruction_set()}, {args.threads} threads"
    print(f"{cpu if wide.is_cpu else torch.cuda.get_device_name()}, {len(wide):,} values")
    copy_seconds, _ = race(copy, copy, args.rounds)
    print(f"{'streaming copy':32}{2 * wide.nbytes / copy_seconds / 1e9:7.1f} GB/s")

    for name, kernel, tensors in kernels(wide):
        if not any(word in name for word in args.only):
            kernel()  # later rows read what this one writes
            continue
        moved = sum(tensor.nbytes for tensor in tensors)
        taken, ratios = race(copy, kernel, args.rounds)
        shares = [ratio * moved / (2 * wide.nbytes) for ratio in ratios]
        print(f"{name:32}{moved / taken / 1e9:7.1f} GB/s {spread(shares, '4.0%')} of the copy")
    for name, theirs, ours in duels(wide):
        if any(word in name for word in args.only):
            taken, ratios = race(theirs, ours, args.rounds)
            print(f"{name:32}{taken * 1e3:7.1f} ms   {spread(ratios, '.2f')} times as fast")


if __name__ == "__main__":
    main()
