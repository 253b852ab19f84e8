"""Configs written as dotted keys."""

import argparse

from zeropp.cli import check
from zeropp.config import Config
from zeropp.config.kinds import block_of, kinds_of

Z = "zero_optimization."


def nested(flat):
    tree = {"train_micro_batch_size_per_gpu": 1}
    for key, value in flat.items():
        *outer, name = key.split(".")
        block = tree
        for part in outer:
            block = block.setdefault(part, {})
        block[name] = value
    return tree


def schema_keys(block=Config, prefix=""):
    for name, kind in kinds_of(block).items():
        if inner := block_of(kind):
            yield from schema_keys(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, block.model_fields[name].default


def run_check(config, *flags):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    return check.run(parser.parse_args([str(config), *flags]))
