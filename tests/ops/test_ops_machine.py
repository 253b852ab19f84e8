"""How the ops meet the machine: instruction sets, threads, streams and very large buffers."""

import os
import platform
import re
import subprocess
import sys
import threading

import ops_reference as reference
import pytest
import torch
from ops_reference import assert_same, heavy_tailed
from ops_targets import INSTRUCTION_SETS

from zeropp.errors import UsageError
from zeropp.formats import QUANT_GROUP, message_bytes
from zeropp.op_builder import (
    CPUAdamBuilder,
    CrossEntropyBuilder,
    LocoQuantBuilder,
    PartitionGatherBuilder,
)
from zeropp.ops import instruction_set
from zeropp.ops.partition import decode, encode, fingerprint, pack
from zeropp.ops.quant import Feedback, Received, accumulate, quantize
from zeropp.ops.step import ADAGRAD, Segment, add_squared_norm, fused_step

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_widest_instruction_set_is_chosen(monkeypatch):
    monkeypatch.delenv("ZEROPP_ISA", raising=False)
    assert instruction_set() == INSTRUCTION_SETS[-1]


@pytest.mark.parametrize("name", ["portable", "avx2", "avx512", "sse9"])
def test_an_instruction_set_can_be_forced_only_if_it_runs(monkeypatch, name):
    monkeypatch.setenv("ZEROPP_ISA", name)
    if name in INSTRUCTION_SETS:
        assert instruction_set() == name
    else:
        with pytest.raises(UsageError, match=f"ZEROPP_ISA is '{name}'"):
            pack([], [], torch.empty(4))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="there is one instruction set")
@pytest.mark.parametrize(
    "builder", [LocoQuantBuilder, PartitionGatherBuilder, CPUAdamBuilder, CrossEntropyBuilder]
)
def test_wide_instructions_stay_in_the_functions_of_their_target(builder):
    """See Note [Plain data] in csrc/common/job.h."""
    command = ["objdump", "-dC", "--no-show-raw-insn", builder().load().__file__]
    functions = subprocess.check_output(command, text=True).split("\n\n")
    for registers, owners in (("%zmm", r"avx512|Target\)2"), (":\tv", r"avx|Target\)[12]")):
        names = [body.partition("\n")[0] for body in functions if registers in body]
        assert names and all(re.search(owners, name) for name in names), names


def test_other_threads_run_during_a_kernel():
    values, hashes = torch.zeros(1 << 24), torch.empty(1 << 17, dtype=torch.int32)
    capsules = [torch.utils.dlpack.to_dlpack(tensor) for tensor in (values, hashes)]
    native, ran, stop = PartitionGatherBuilder().load(), [], threading.Event()

    def work():
        for _ in range(100):
            native.fingerprint((1, -1, 0), *capsules)
            if stop.is_set():
                ran.append("alongside")
                break

    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(100)  # so the worker gives up the GIL only by choice
    try:
        worker.start()
        stop.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran


@needs_gpu
def test_cuda_kernels_queue_on_the_current_stream():
    values, out, stream = (
        torch.zeros(QUANT_GROUP).cuda(),
        torch.zeros(QUANT_GROUP).cuda(),
        torch.cuda.Stream(),
    )
    accumulate(values, out)
    values.fill_(0)  # loading a kernel for the first time waits for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        accumulate(values.fill_(1), out)
    assert not stream.query()
    stream.synchronize()
    assert out.eq(1).all()


@needs_gpu
def test_cpu_and_cuda_tensors_do_not_mix():
    on_cpu, on_gpu = torch.zeros(QUANT_GROUP), torch.zeros(QUANT_GROUP).cuda()
    for values, out in ((on_cpu, on_gpu), (on_gpu, on_cpu)):
        with pytest.raises(UsageError, match="not on the device"):
            accumulate(values, out)


@pytest.mark.skipif(not os.environ.get("ZEROPP_TEST_LARGE"), reason="set ZEROPP_TEST_LARGE; 11 GB")
def test_more_than_two_billion_elements(device):
    tail, numel = heavy_tailed(3 * QUANT_GROUP).bfloat16(), 2**31 + 3 * QUANT_GROUP
    size, order = len(tail), torch.zeros(1, dtype=torch.int32, device=device)
    values = torch.empty(numel, dtype=torch.bfloat16, device=device)

    def assert_ends_with(expected):
        assert_same(values[-size:], expected.bfloat16())
        assert not values[:-size].view(torch.int64).any()

    pack([tail.to(device)], [2**31], values)
    assert_ends_with(tail)
    total = torch.zeros(1, dtype=torch.float64, device=device)
    add_squared_norm(values, total)
    assert total.item() == pytest.approx(tail.double().square().sum().item())
    hashes = torch.empty(numel // QUANT_GROUP, dtype=torch.int32, device=device)
    fingerprint(values, hashes)
    assert hashes[-3:].all() and not hashes[:-3].any()

    message = torch.zeros(1, message_bytes(numel, 8), dtype=torch.uint8, device=device)
    error = torch.zeros_like(message)
    quantize(values, message, 8, 1, order, feedback=Feedback(error, 0.0))
    sent, kept = reference.loco(tail.float(), 8, reference.encode(tail * 0, 8), 0.0, 1.0)
    decode(error, values, 8)
    assert_ends_with(reference.decode(kept, size, 8))
    accumulate(values.zero_(), values, received=Received(message, 8))
    decoded = reference.decode(sent, size, 8).bfloat16()
    assert_ends_with(decoded)
    encode(values, message[0], 8)
    decode(message, values.fill_(1), 8)
    assert_ends_with(reference.decode(reference.encode(decoded, 8), size, 8))

    del message, error
    values[-size:], state = 2, torch.zeros_like(values)
    group = {"lr": 0.5, "eps": 1e-10, "weight_decay": 0}
    fused_step(
        ADAGRAD, [Segment(0, numel, ADAGRAD.coefficients(group, 1))], values, values, [state]
    )
    assert_ends_with(torch.full((size,), 1.5))
