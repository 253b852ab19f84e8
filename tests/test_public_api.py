"""The public names and signatures. Programs written against a release must keep working.

So lines of public_api.txt are never changed or removed. `python tests/test_public_api.py` prints
the present ones, for adding those of a new name.
"""

import argparse
import importlib
import inspect
from pathlib import Path

from zeropp.cli.main import COMMANDS
from zeropp.getters import SettingGetters

MODULES = [
    "zeropp",
    "zeropp.accelerator",
    "zeropp.comm",
    "zeropp.errors",
    "zeropp.integrations",
    "zeropp.op_builder",
    "zeropp.ops",
    "zeropp.ops.adagrad",
    "zeropp.ops.adam",
    "zeropp.ops.lion",
    "zeropp.runtime.engine",
    "zeropp.runtime.lr_schedules",
    "zeropp.runtime.sequence_parallel.ulysses_sp",
    "zeropp.runtime.zero.partition_parameters",
    "zeropp.runtime.zero.stage3",
    "zeropp.runtime.zero.stage_1_and_2",
    "zeropp.runtime.zero.utils",
    "zeropp.utils",
    "zeropp.utils.groups",
    "zeropp.utils.zero_to_fp32",
    "zeropp.zero",
]
# The first two have accelerate's and transformers' signatures; only `initialize` makes an engine.
NAME_ONLY = {"ZeroppPlugin", "TrainingArguments", "DeepSpeedEngine"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def exported(module):
    if hasattr(module, "__all__"):
        return module.__all__
    defined = [
        n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
    ]
    return [name for name in defined if not name.startswith("_")]


def describe():
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted(exported(module)):
            value = None if name in NAME_ONLY else getattr(module, name)
            function = value.__init__ if inspect.isclass(value) else value
            ours = inspect.isfunction(function) and function.__module__.startswith("zeropp")
            yield f"{path}.{name}{signature(value) if ours else ''}"
    engine = importlib.import_module("zeropp").DeepSpeedEngine
    for name, method in sorted((vars(SettingGetters) | vars(engine)).items()):
        if callable(method) and not name.startswith("_"):
            yield f"engine.{name}{signature(method)}"
    for command in sorted(COMMANDS):
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"zeropp.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"$ zeropp {command} {flag}"


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(describe()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(describe()))
