"""Runs the real AVX-512 object code in Bochs, for machines that lack those instructions."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from zeropp.op_builder import (
    CPUAdamBuilder,
    CrossEntropyBuilder,
    LocoQuantBuilder,
    PartitionGatherBuilder,
)
from zeropp.op_builder.toolchain import Step, run_steps

pytestmark = pytest.mark.slow

SOURCES = Path(__file__).parent / "bochs"
MACHINE = """
cpu: model=corei7_skylake_x, reset_on_triple_fault=0, ips=100000000
floppya: 1_44=boot.bin, status=inserted
boot: floppy
port_e9_hack: enabled=1
display_library: term
sound: driver=dummy
speaker: enabled=0
panic: action=fatal
log: bochs.log
"""
BLOCK = 128 << 10  # Bochs loads a longer image wrongly, and says nothing
# It loads four images at most, so .bss is left to the machine's memory, which starts as zeros.
LAYOUT = """SECTIONS {
  . = 0x100000; .all : { *(.entry) *(.text* .rodata* .data* .got*) }
  . = 0x200000; .bss : { *(.bss*) }
}"""


@pytest.mark.skipif(not shutil.which("bochs"), reason="needs bochs, bochs-term and vgabios")
def test_avx512_writes_the_bytes_that_avx2_does(tmp_path):
    steps = []
    for builder in (LocoQuantBuilder, PartitionGatherBuilder, CPUAdamBuilder, CrossEntropyBuilder):
        op = builder()
        for source in op.sources:
            if {"-DZPP_ISA=avx2", "-DZPP_ISA=avx512"} & set(source.flags):
                steps.append((op._flags(source), op.csrc / source.path))
    steps.append((["-std=c++17", "-O1", "-fno-builtin"], SOURCES / "main.cpp"))
    common = ["g++", f"-I{CPUAdamBuilder.csrc}", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-c"]
    steps = [
        Step(f"{index}.o", [*common, *flags, str(path), "-o", f"{index}.o"])
        for index, (flags, path) in enumerate(steps)
    ]
    objects = [step.output for step in steps]
    steps += [
        Step("program", ["ld", "-Tlayout.ld", *objects, "-o", "program"], objects),
        Step(
            "program.bin", ["objcopy", "-Obinary", "-j.all", "program", "program.bin"], ["program"]
        ),
        Step("boot.o", ["as", str(SOURCES / "boot.S"), "-o", "boot.o"]),
        Step(
            "boot.bin",
            ["ld", "-Ttext=0x7c00", "-e0", "--oformat=binary", "boot.o", "-o", "boot.bin"],
            ["boot.o"],
        ),
    ]
    (tmp_path / "layout.ld").write_text(LAYOUT)
    run_steps(steps, tmp_path, "the emulated program")
    program, machine = (tmp_path / "program.bin").read_bytes(), MACHINE
    for number, start in enumerate(range(0, len(program), BLOCK), 1):
        (tmp_path / f"part{number}").write_bytes(program[start : start + BLOCK])
        machine += f"optramimage{number}: file=part{number}, address={0x100000 + start:#x}\n"
    (tmp_path / "bochsrc").write_text(machine)
    run = subprocess.run(
        ["bochs", "-q", "-f", "bochsrc"],
        input="continue\n",  # to its debugger, if it was built with one
        cwd=tmp_path,
        env=os.environ | {"TERM": "vt100"},
        capture_output=True,
        errors="replace",
        timeout=120,
    )
    assert "same: 432, different: 0" in run.stdout, run.stdout + run.stderr[-500:]
