"""Finds the host's build tools, and runs them."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11

from zeropp.errors import ZeroppError


class BuildError(ZeroppError, RuntimeError):
    """A native op cannot be compiled or loaded here."""


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str


class Step(NamedTuple):
    """One command of a build, run in the build folder once its inputs exist."""

    output: str
    command: Sequence[str]
    inputs: Sequence[str] = ()


def output_of(*command: str) -> str:
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"`{shlex.join(command)}` does not run: {error}") from error


def find_compiler() -> Compiler:
    # g++ comes first because torch's Linux wheels use its OpenMP runtime.
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *options in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if path := shutil.which(name):
            command = (os.path.abspath(path), *options)
            return Compiler(command, output_of(*command, "--version").partition("\n")[0])
    cause = f"CXX names {chosen[0]}, which was not found" if chosen else "No C++ compiler was found"
    raise BuildError(
        f"{cause}. Install g++ (`apt install g++`, `dnf install gcc-c++` or `conda install gxx`) "
        "or point CXX to a C++17 compiler with OpenMP. A wheel built with ZEROPP_BUILD_OPS=1 "
        "needs none."
    )


def binding_includes() -> list[str]:
    python = sysconfig.get_path("include")
    if not Path(python, "Python.h").exists():
        version = sysconfig.get_python_version()
        raise BuildError(
            f"Python.h is missing from {python}. Install Python's headers "
            f"(`apt install python{version}-dev` or `dnf install python{version}-devel`)."
        )
    return ["-isystem", python, "-isystem", pybind11.get_include()]


def find_ninja() -> str:
    if path := shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja"):
        return path
    raise BuildError("Ninja was not found. Run `pip install --force-reinstall ninja`.")


def run_steps(steps: Sequence[Step], folder: Path, what: str) -> None:
    lines = ["rule run", "  command = $line", "  description = $out"]
    for step in steps:
        lines.append(f"build {step.output}: run {' '.join(step.inputs)}")
        lines.append(f"  line = {shlex.join(step.command).replace('$', '$$')}")
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    result = subprocess.run(
        [find_ninja(), *jobs], cwd=folder, capture_output=True, errors="replace", check=False
    )
    if result.returncode:
        raise BuildError(f"Compiling {what} failed:\n{result.stdout}{result.stderr}".rstrip())
