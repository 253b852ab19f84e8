"""What an optimizer's name says of how it can be sharded."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_WHOLE_TENSORS = (
    "muon adafactor lamb lars larc shampoo soap kron psgd dion scion galore apollo novograd "
    "adammini sm3 came stableadamw adamp sgdp ranger 8bit 4bit fp8"
)
_REFUSED = {
    "lbfgs prodigy dadapt": "it keeps statistics over all tensors together, and no rank has all",
    "lomo": "it steps during backward, before gradients are summed over the ranks",
    "schedulefree": "its train() and eval() rewrite the weights from state that is sharded",
    "sparseadam": "it needs sparse gradients, and those summed over the ranks are dense",
    "onebit zeroone": "it compresses gradients itself, as zero_quantized_gradients does here",
}


def _mentions(name: str, known: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name[:100])]
    runs = {"".join(words[i : i + n]) for i in range(len(words)) for n in (1, 2, 3)}
    return not runs.isdisjoint(known.split())


def needs_whole_tensors(name: str) -> bool:
    return _mentions(name, _WHOLE_TENSORS)


def refusal(name: str) -> str | None:
    """Why zeropp cannot run the optimizer called `name`, or None if the name gives no reason."""
    for known, why in _REFUSED.items():
        if _mentions(name, known):
            return f"zeropp cannot run {name[:100]}: {why}. Use another, such as AdamW or Muon."
    return None
