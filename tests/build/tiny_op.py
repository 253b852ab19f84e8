"""An op that compiles in a fraction of a second, and a compiler that keeps a log."""

import shutil
from pathlib import Path

from zeropp.op_builder import CUDAOpBuilder, OpBuilder
from zeropp.op_builder.builder import Source

MODULE = """
#include <Python.h>
#include "answer.h"
int extra();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "zeropp_tiny"};
PyMODINIT_FUNC PyInit_zeropp_tiny() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", ANSWER + extra());
  return module;
}
"""

# Notes each link, and stalls in it for as long as the file `stall` exists.
COMPILER = """#!/bin/sh
case "$*" in *-shared*)
  echo link >> "{folder}/links"
  if [ -e "{folder}/stall" ]; then echo half > op.so; fi
  while [ -e "{folder}/stall" ] && [ "$STALL" ]; do sleep 0.05; done
esac
exec {real} "$@"
"""


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.csrc = self.folder / "csrc"
        self.cache = self.folder / "cache"
        self.compiler = self.folder / "compiler"

    def create(self):
        self.csrc.mkdir(parents=True)
        (self.csrc / "module.cpp").write_text(MODULE)
        (self.csrc / "answer.h").write_text("#define ANSWER 40\n")
        (self.csrc / "extra.cpp").write_text("int extra() { return EXTRA; }\n")
        (self.csrc / "extra.cu").write_text("__global__ void k() {}\nint extra() { return 2; }\n")
        self.compiler.write_text(COMPILER.format(folder=self.folder, real=shutil.which("g++")))
        self.compiler.chmod(0o755)
        return self

    def links(self):
        log = self.folder / "links"
        return len(log.read_text().split()) if log.exists() else 0

    def builder(self, extra=2):
        """A new class each time, so that `load` starts afresh as it would in a new process."""

        class Tiny(OpBuilder):
            name = "tiny"
            csrc = self.csrc
            sources = (Source("module.cpp"), Source("extra.cpp", (f"-DEXTRA={extra}",)))

        return Tiny()

    def cuda_builder(self):
        class TinyCuda(CUDAOpBuilder):
            name = "tiny"
            csrc = self.csrc
            sources = (Source("module.cpp"), Source("extra.cu"))

        return TinyCuda()


def isolated_project(tmp_path, monkeypatch, name="project"):
    project = Project(tmp_path / name).create()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("ZEROPP_CACHE_DIR", str(project.cache))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    for variable in ("CXX", "TORCH_CUDA_ARCH_LIST", "DS_SKIP_CUDA_CHECK"):
        monkeypatch.delenv(variable, raising=False)
    return project
