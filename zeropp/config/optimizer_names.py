"""What an optimizer's name says of how it can be sharded."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_WHOLE_TENSORS = {
    *("muon", "singledevicemuon", "singledevicemuonwithauxadam"),
    *("adafactor", "lamb", "shampoo", "soap"),
}
_REFUSED = {
    "lbfgs": "its step runs forward and backward again, many times",
    "lomo": "it steps during backward, before gradients are summed over the ranks",
    "sparseadam": "it needs sparse gradients, and those summed over the ranks are dense",
    "onebit zeroone": "it compresses gradients itself, as zero_quantized_gradients does here",
}


def _mentions(name: str, known: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name[:100])]
    runs = {"".join(words[i : i + n]) for i in range(len(words)) for n in (1, 2, 3)}
    return not runs.isdisjoint(known.split())


def needs_whole_tensors(name: str) -> bool:
    return name.lower() in _WHOLE_TENSORS or _mentions(name, "8bit 4bit fp8")


def refusal(name: str) -> str | None:
    """Why zeropp cannot run the optimizer called `name`, or None if the name gives no reason."""
    for known, why in _REFUSED.items():
        if _mentions(name, known):
            return f"zeropp cannot run {name[:100]}: {why}. Use another, such as AdamW or Muon."
    return None
