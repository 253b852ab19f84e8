"""Stage 3: telling passes apart, and guessing the moves of one that has no routine yet.

Ranks must come to the same names and guesses, so only passes that all have made count here. See
Note [Ranks that differ].
"""

import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from zeropp.training.model import ShardedModel
from zeropp.training.moves import Kind, Move, Moves
from zeropp.training.routine import Pass
from zeropp.training.unit import Unit

# When ranks want different passes, those whose pass is lower in this order go alone.
_NO_GRAPH, _BACKWARD, _GRAPH = (level << 20 for level in (1, 2, 3))
_MOST_REPEATS = 4  # of one module's forward before a backward, that get routines of their own


def _inside_out(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for child_name, child in module.named_children():
        yield from _inside_out(f"{name}.{child_name}", child)
    yield name, module


class Passes:
    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self._forwards: list[Pass] = []  # that have recorded a graph since the last backward
        self._repeats: Counter[str] = Counter()  # by the module's name
        self._modules = {
            module: (name, place)
            for place, (name, module) in enumerate(_inside_out("model", model.module))
        }

    def _name(self, module: nn.Module, unit: Unit) -> tuple[str, int]:
        """`module` may be none of the model's, as when tiles run outside its forward."""
        return self._modules.get(module) or (f"the weights of {unit.name}", len(self._modules))

    def forward(self, module: nn.Module, unit: Unit, records: bool) -> tuple[str, int]:
        """Return the name and order of a forward of `module`, which `records` a graph or not."""
        name, place = self._name(module, unit)
        if not records:
            return f"a forward of {name} without gradients", _NO_GRAPH + place
        return f"forward {self._repeats[name] + 1} of {name}", _GRAPH + place

    def note_forward(self, module: nn.Module, unit: Unit, started: Pass) -> None:
        name, _ = self._name(module, unit)
        if self._repeats[name] < _MOST_REPEATS:
            self._repeats[name] += 1
            self._forwards.append(started)

    def backward(self, trains: bool) -> tuple[str, int]:
        forwards = zlib.crc32(" ".join(each.name for each in self._forwards).encode())
        return f"{'a backward' if trains else 'autograd.grad'} ({forwards:08x})", _BACKWARD

    def units_under(self, module: nn.Module) -> list[Unit]:
        modules = set(module.modules())
        return [unit for unit, each in self._model.entries.items() if not modules.isdisjoint(each)]

    def guess_forward(self, module: nn.Module, made: list[Move]) -> Moves:
        """Guess that `module` calls each unit inside it once, in the order of definition."""
        units = self.units_under(module)
        # A rank that skipped ahead to a later unit, such as a vision tower, would make gathers
        # while its expert group waits to trade tokens. So the last experts come last.
        places = [i for i, unit in enumerate(units) if any(b.holds_experts for b in unit.buckets)]
        if places:
            first, end = places[0], places[-1] + 1
            units = [*units[:first], *units[end:], *units[first:end]]
        return _without(made, [Move(Kind.FORWARD, unit.number) for unit in units])

    def take_backward_guess(self) -> Callable[[list[Move]], Moves]:
        forwards, self._forwards, self._repeats = self._forwards, [], Counter()
        return functools.partial(self._guess_backward, forwards)

    def _guess_backward(self, forwards: list[Pass], made: list[Move]) -> Moves:
        """Guess that it retraces all of `forwards`, or else the whole model."""
        units, moves = self._model.units, []
        paths = [tuple(each.made) for each in forwards]
        for called in reversed(paths or [self.guess_forward(self._model.module, [])]):
            entered: set[Unit] = set()
            for unit in (units[move.unit] for move in called[::-1] if move.kind is Kind.FORWARD):
                # An outer unit's call returns after those inside it, so backward meets it first.
                stops = [each for each in (*unit.ancestors[::-1], unit) if each not in entered]
                entered.update(each for each in stops if each.is_outer)
                moves += [Move(Kind.BACKWARD, each.number) for each in stops]
        return _without(made, [*moves, Move(Kind.FLUSH)])


def _without(made: list[Move], moves: list[Move]) -> Moves:
    """Return `moves`, less one for each that has been `made` already."""
    left, rest = Counter(move[:2] for move in made), []
    for move in moves:
        left[move[:2]] -= 1
        if left[move[:2]] < 0:
            rest.append(move)
    return tuple(rest)
