"""Recognise, by name, optimizers whose update of one element depends on others."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_NAMES = (
    "muon adafactor lamb lars larc lbfgs shampoo soap kron psgd dion scion galore apollo "
    "prodigy dadapt novograd adammini sm3 came lomo stableadamw adamp sgdp ranger sparseadam "
    "schedulefree 8bit 4bit fp8 onebit zeroone"
)


def refusal(name: str) -> str | None:
    """Why the optimizer called `name` cannot step a shard, or None if it can."""
    words = [word.lower() for word in _WORD.findall(name[:100])]
    runs = {"".join(words[i : i + n]) for i in range(len(words)) for n in (1, 2, 3)}
    if runs.isdisjoint(_NAMES.split()):
        return None
    return (
        f"{name[:100]} is not element-wise: it needs whole tensors, and ZeRO steps flat slices of "
        "them, which would change its maths. zeropp refuses it at every stage. Use an "
        "element-wise optimizer, such as AdamW, Lion, Adagrad or SGD."
    )
