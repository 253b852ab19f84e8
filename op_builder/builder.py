"""Turns an op's sources into a Python module: prebuilt, cached or compiled on first use."""

import importlib
import importlib.util
import os
import platform
import sysconfig
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from . import cache, cuda
from .cache import LIBRARY, Build
from .toolchain import BuildError, Step, binding_includes, find_compiler, find_ninja, run_steps

_COMPILED_SUFFIXES = (".cpp", ".cu")
_loaded: dict[type, ModuleType] = {}
_loading = threading.Lock()


class Source(NamedTuple):
    path: str  # inside csrc
    flags: tuple[str, ...] = ()


class Plan(NamedTuple):
    steps: list[Step]
    facts: dict[str, Any]


class OpBuilder:
    """A CPU op. A subclass gives its name, its sources and any flags that they all share."""

    name: ClassVar[str]
    sources: ClassVar[Sequence[Source]]
    flags: ClassVar[Sequence[str]] = ()
    deepspeed_names: ClassVar[Sequence[str]] = ()  # DS_BUILD_<NAME> switches this op too

    # The same place in a checkout (beside op_builder) and in a wheel (inside zeropp).
    csrc: ClassVar[Path] = Path(__file__).resolve().parent.parent / "csrc"
    host_flags: ClassVar[Sequence[str]] = ("-fPIC", "-fvisibility=hidden", "-fopenmp")

    def load(self) -> ModuleType:
        """The op's module, compiled first if no build of it fits this machine."""
        if type(self) not in _loaded:
            importlib.import_module("torch")  # first, so that the op shares its OpenMP runtime
            build = self._find() or self._build_to_load()
            with _loading:  # pybind11 refuses to register a module's classes twice
                if type(self) not in _loaded:
                    _loaded[type(self)] = self._import(build)
        return _loaded[type(self)]

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether `load` has a build to use, or the tools to make one."""
        state, detail = self.status()
        if verbose and state == "unavailable":
            cache.logger.warning(f"{self.name}: {detail}")
        return state != "unavailable"

    def status(self) -> tuple[str, str]:
        """Prebuilt, cached, buildable or unavailable, and a few words on where or why."""
        try:
            if build := self._find():
                state = "prebuilt" if build.library.is_relative_to(cache.PREBUILT) else "cached"
                return state, self._describe(build.facts)
            return "buildable", self._describe(self._runnable_plan().facts)
        except BuildError as error:
            return "unavailable", self._explain(error)

    def _key(self) -> str:
        """Names what is built, whatever builds it: sources, every header, flags and Python ABI."""
        headers = [
            str(path.relative_to(self.csrc))
            for path in self.csrc.rglob("[!.]*")
            if path.is_file() and path.suffix not in _COMPILED_SUFFIXES
        ]
        names = sorted({*headers, *(source.path for source in self.sources)})
        try:
            contents = [(name, (self.csrc / name).read_bytes()) for name in names]
        except OSError as error:
            raise BuildError(f"{self.name} lacks a source ({error}). Reinstall zeropp.") from error
        flags = [self._flags(source) for source in self.sources]
        return f"{self.name}-{cache.digest(contents, flags, sysconfig.get_config_var('SOABI'))}"

    def _find(self) -> Build | None:
        key = self._key()
        cached = list(cache.builds_in(cache.readable_folders(), key))
        # With tools at hand only their own work counts. Without them, anyone's does.
        with suppress(BuildError):
            tools = self._runnable_plan().facts["tools"]
            cached = [build for build in cached if build.facts["tools"] == tools]
        builds = [*cache.builds_in([cache.PREBUILT], key), *cached]
        return next((build for build in builds if not self._misfit(build.facts)), None)

    def build(self, folder: Path) -> Build:
        """Compiles into a cache folder, unless the very same build is there or on its way."""
        plan, key = self._plan(), self._key()
        try:
            with cache.workspace(folder, key) as scratch:
                for build in cache.builds_in([folder], key):
                    if build.facts == plan.facts:
                        return build
                # A warning, so that the pause is explained however logging is set up.
                cache.logger.warning(f"Building {self.name} into {folder} (needed once)")
                run_steps(plan.steps, scratch, self.name)
                return cache.publish(scratch / LIBRARY, folder, key, plan.facts)
        except OSError as error:
            raise BuildError(
                f"{self.name} cannot be built in {folder}: {error}. "
                "Set ZEROPP_CACHE_DIR to a folder that you can write."
            ) from error

    def _build_to_load(self) -> Build:
        try:
            self._runnable_plan()
        except BuildError as error:
            raise BuildError(f"{self.name} must be compiled. {self._explain(error)}") from None
        return self.build(cache.writable_folder())

    def _explain(self, error: BuildError) -> str:
        """Why the op cannot be compiled, and then why the builds at hand are of no use."""
        lines = [str(error)]
        with suppress(BuildError):
            for build in cache.builds_in([cache.PREBUILT, *cache.readable_folders()], self._key()):
                lines.append(f"{build.library} does not fit here. {self._misfit(build.facts)}")
        return "\n".join(lines)

    def _import(self, build: Build) -> ModuleType:
        spec = importlib.util.spec_from_file_location(f"zeropp_{self.name}", build.library)
        assert spec and spec.loader
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except ImportError as error:
            raise BuildError(
                f"{self.name} does not load: {error}. Delete {build.library.parent} to have it "
                "compiled again, or set ZEROPP_CACHE_DIR to a folder where code may be run."
            ) from error
        return module

    def _flags(self, source: Source) -> list[str]:
        host = list(self.host_flags)
        if source.path.endswith(".cu"):
            host = [f"-Xcompiler={flag}" for flag in host]
        module = f"-DZPP_MODULE=zeropp_{self.name}"
        return ["-std=c++17", "-O3", module, *host, *self.flags, *source.flags]

    def _steps(self, compilers: dict[str, list[str]], linker: list[str]) -> list[Step]:
        find_ninja()
        includes = [f"-I{self.csrc}", *binding_includes()]
        steps = []
        for index, source in enumerate(self.sources):
            path = self.csrc / source.path
            output = f"{index}_{path.stem}.o"
            options = [*includes, *self._flags(source), "-c", str(path), "-o", output]
            steps.append(Step(output, [*compilers[path.suffix], *options]))
        objects = [step.output for step in steps]
        return [*steps, Step(LIBRARY, [*linker, "-shared", *objects, "-o", LIBRARY], objects)]

    def _plan(self) -> Plan:
        compiler = find_compiler()
        steps = self._steps({".cpp": [*compiler.command]}, [*compiler.command, "-fopenmp"])
        return Plan(steps, {"tools": [compiler.version, *compiler.command, *platform.libc_ver()]})

    def _runnable_plan(self) -> Plan:
        plan = self._plan()
        if reason := self._misfit(plan.facts):
            raise BuildError(reason)
        return plan

    def _misfit(self, facts: dict[str, Any]) -> str | None:
        """Why a build cannot run here. CPU ops choose their instructions at run time."""
        return None

    def _describe(self, facts: dict[str, Any]) -> str:
        return str(facts["tools"][0])


class CUDAOpBuilder(OpBuilder):
    """A CUDA op. It links the CUDA runtime statically, so torch's CUDA version is no concern."""

    host_flags = ("-fPIC", "-fvisibility=hidden")

    def _plan(self) -> Plan:
        compiler, toolkit = find_compiler(), cuda.find_toolkit()
        named = cuda.parse_archs(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
        archs = cuda.choose_archs(toolkit, cuda.find_driver(), named)
        home = toolkit.home
        # The last word of "ccache g++" is the compiler, and nvcc takes only one.
        host = [word for word in compiler.command if not word.startswith("-")][-1]
        nvcc = [str(toolkit.nvcc), "-ccbin", host, *(arch.flag() for arch in archs)]
        compilers = {".cpp": [*compiler.command, f"-I{home / 'include'}"], ".cu": nvcc}
        steps = self._steps(compilers, [*nvcc, f"-L{home / 'lib'}"])
        facts = {
            "tools": [compiler.version, cuda.dotted(toolkit.version), *platform.libc_ver()],
            "toolkit": list(toolkit.version),
            "archs": ";".join(map(str, archs)),
        }
        return Plan(steps, facts)

    def _misfit(self, facts: dict[str, Any]) -> str | None:
        major, minor = facts["toolkit"]
        return cuda.misfit((major, minor), cuda.parse_archs(facts["archs"]), cuda.find_driver())

    def _describe(self, facts: dict[str, Any]) -> str:
        return f"CUDA {cuda.dotted(facts['toolkit'])} for {facts['archs']}"
